"""The template's record: which of a project's files are the template's, and as it wrote them.

Those files are replaced by `runs.py update`, and are no part of an experiment. The record gives
two marks for each: the start of its SHA-256, and git's name for its contents.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..base.errors import UserError
from ..base.files import PACKAGE, ROOT
from .record import read_json, read_manifest
from .redact import without_credentials

# In the machinery's folder. Earlier projects and stored snapshots have it here, so it cannot move.
RECORD = "records/_template.json"
COMMANDS = ("runs.py", "eval.py", "predict.py")  # no training imports these
Marks = dict[str, list[list[str]]]  # by file, the two marks of each version that is the template's
_own: dict[str, dict[str, str]] = {}  # by the digest of a whole snapshot


def marks_of(data: bytes) -> list[str]:
    return [hashlib.sha256(data).hexdigest()[:12], blob_name(data)]


def blob_name(data: bytes) -> str:
    """git's name for the text with Unix line ends, whatever a checkout has made of them."""
    text = data.replace(b"\r\n", b"\n")
    return hashlib.sha1(b"blob %d\0%b" % (len(text), text), usedforsecurity=False).hexdigest()


def read_template_record(root: Path, package: str = PACKAGE) -> dict[str, Any]:
    """Of a project or a snapshot. Without a record, no file is known to be the template's."""
    file = root / package / RECORD
    found = read_json(file) if file.exists() else {}
    return {"origin": None, "version": 1, "files": {}} | found


def format_template_record(origin: str | None, version: int, files: Marks) -> bytes:
    record = {"origin": origin and without_credentials(origin), "version": version, "files": files}
    return json.dumps(record, indent=1, sort_keys=True).encode() + b"\n"


def known_marks(root: Path) -> Marks:
    return read_template_record(root)["files"]


def edited_among(hashes: Mapping[str, str], root: Path = ROOT) -> dict[str, str]:
    """Of these files with their digests, the ones that are not as the template wrote them."""
    known = known_marks(root)
    return {
        name: digest
        for name, digest in hashes.items()
        if all(digest[:12] != marks[0] for marks in known.get(name, ()))
    }


def own_among(hashes: Mapping[str, str], root: Path = ROOT) -> dict[str, str]:
    """Of those, the ones that can be part of an experiment."""
    apart = (*COMMANDS, f"{PACKAGE}/{RECORD}")
    edited = edited_among(hashes, root)
    return {name: digest for name, digest in edited.items() if name not in apart}


def own_files(run: Path, attempt: Mapping[str, Any]) -> dict[str, str]:
    """The digest of each file in the attempt's snapshot that an update would not change."""
    source = run / attempt["source"]
    whole = attempt["source_digest"]
    if whole not in _own:
        with suppress(UserError):  # the snapshot is gone
            _own[whole] = own_among(read_manifest(source)["files"], source)
    return _own.get(whole, {"all.py": attempt["code_digest"]})
