"""Which of the machinery's files are as the template wrote them, and so no part of an experiment.

A list gives each file's marks: the start of its SHA-256, and git's name for its contents.
"""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..base.errors import UserError
from ..base.files import PACKAGE, ROOT
from .record import read_json, read_manifest

LIST = "records/_template.json"  # in the machinery's folder; generating a project writes it
COMMANDS = ("runs.py", "eval.py", "predict.py", "runbook.py")  # no training imports these
Marks = dict[str, list[list[str]]]
_own: dict[str, dict[str, str]] = {}  # by the digest of a whole snapshot


def marks_of(data: bytes) -> list[str]:
    """git's name is that of the text with Unix line ends, whatever a checkout has made of them."""
    text = data.replace(b"\r\n", b"\n")
    blob = hashlib.sha1(b"blob %d\0%b" % (len(text), text), usedforsecurity=False)
    return [hashlib.sha256(data).hexdigest()[:12], blob.hexdigest()]


@cache
def _released() -> Marks:
    """For the releases that kept no list of their own."""
    return read_json(Path(__file__).with_name("_released.json"))


def known_marks(root: Path, package: str = PACKAGE) -> Marks:
    """By name within this project or snapshot."""
    own = read_json(root / package / LIST)["files"] if (root / package / LIST).exists() else {}
    released = _released() if package == "utils" else {}
    return {name: own.get(name, []) + released.get(name, []) for name in own | released}


def own_among(hashes: Mapping[str, str], root: Path = ROOT) -> dict[str, str]:
    known = known_marks(root)
    return {
        name: digest
        for name, digest in hashes.items()
        if name not in COMMANDS and name != f"{PACKAGE}/{LIST}"
        if all(digest[:12] != marks[0] for marks in known.get(name, ()))
    }


def own_files(run: Path, attempt: Mapping[str, Any]) -> dict[str, str]:
    """The digest of each file in the attempt's snapshot that an update would not change."""
    source, whole = run / attempt["source"], attempt["source_digest"]
    if whole not in _own:
        with suppress(UserError):  # the snapshot is gone
            _own[whole] = own_among(read_manifest(source)["files"], source)
    return _own.get(whole, {"all.py": attempt["code_digest"]})
