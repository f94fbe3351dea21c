"""What makes two runs the same experiment.

A `Signature` is what a run was asked to do, and an `Origin` is the code and data that did it.

A resume and `reproduce` need the signature's script and settings to be the same.
A ranking's repeats have the same signature and origin, apart from their seeds and folds.
`skip_finished` needs all of both to be the same.
"""

import ast
import hashlib
import warnings
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from .record import RunRecord, script_of
from .redact import STAND_IN, is_secret, masked
from .settings import about, flatten, table
from .template_files import own_files

DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_meanings: dict[str, str] = {}  # by the digest of a file


@dataclass
class Signature:
    name: str
    script: str | None
    settings: dict[str, Any]  # those that a resume may not change freely
    rounding: dict[str, Any]  # what a resume may change, although the bits depend on it


def signature(config: Mapping[str, Any], attempt: Mapping[str, Any] | None = None) -> Signature:
    """With an attempt, a file counts by its contents wherever it lies. Secrets never count."""
    attempt = attempt or {}
    flat = flatten(config)
    settings = {
        key: _without_places(key, value, attempt)
        for key, value in flat.items()
        if about(key).resume != "free" and value != about(key).before
        if not is_secret(key, value) and not STAND_IN.fullmatch(str(value))
    }
    return Signature(
        name=str(flat.get("name")),
        script=attempt.get("script"),
        settings=settings,
        rounding=rounding({"settings": flat, **attempt}),
    )


def is_in_signature(key: str) -> bool:
    """Other settings, such as `log_every`, make no difference to a run's results."""
    return key == "name" or about(key).resume != "free" or about(key).changes_bits


def rounding(attempt: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that the attempt did not have counts with its usual value."""
    usual = {key: entry.before for key, entry in table().items() if entry.changes_bits}
    given = {key: value for key, value in attempt["settings"].items() if about(key).changes_bits}
    return usual | given | {"processes": attempt.get("processes", 1)}


def _without_places(key: str, value: Any, attempt: Mapping[str, Any]) -> Any:
    if isinstance(value, list):
        return [_without_places(f"{key}.{n}", item, attempt) for n, item in enumerate(value)]
    if isinstance(value, dict):
        return {n: _without_places(f"{key}.{n}", item, attempt) for n, item in value.items()}
    if key in attempt.get("inputs", {}):
        return f"contents {attempt['inputs'][key]}"
    if isinstance(value, str) and attempt.get("folder"):
        value = value.replace(attempt["folder"], "RUN")
    return masked(value) if isinstance(value, str) else value


@dataclass
class Origin:
    used: frozenset[str]  # the project's files that the run imported or read
    # For each attempt whose steps survive: the digests of its files, and all else about it.
    attempts: list[tuple[dict[str, str], str]]
    sources: list[Path]  # the snapshot of each

    def versions(self, relevant: Iterable[str]) -> list[str]:
        """One, unless something changed on the way. Other files than these make no difference."""
        names = sorted(relevant)
        texts = (
            repr(([_meaning(source / name, files.get(name)) for name in names], rest))
            for (files, rest), source in zip(self.attempts, self.sources, strict=True)
        )
        return [text for text, _ in groupby(texts)]

    def digest(self, relevant: Iterable[str]) -> str:
        return f"{zlib.crc32(repr(self.versions(relevant)).encode()):08x}"

    def has_code(self, files: Mapping[str, str]) -> bool:
        """Whether each file that the run used had this digest, from start to end."""
        return all(own.get(n) == files.get(n) for own, _ in self.attempts for n in self.used)


def _meaning(file: Path, digest: str | None) -> str | None:
    """Stands for a file's code, whatever its comments, docstrings and layout."""
    if digest and digest not in _meanings and file.suffix == ".py":
        with suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the script's own escapes
            tree = ast.parse(file.read_bytes())
            for node in ast.walk(tree):
                if isinstance(node, DOCUMENTED) and ast.get_docstring(node) is not None:
                    del node.body[0]
            _meanings[digest] = hashlib.sha256(ascii(ast.dump(tree)).encode()).hexdigest()
    return _meanings.get(digest or "", digest)


def origin_of(run: RunRecord) -> Origin:
    attempts = run.surviving_attempts or [run.attempt]
    snapshots = [own_files(run.path, attempt) for attempt in attempts]
    used = {script_of(run.attempt)}
    for attempt, files in zip(attempts, snapshots, strict=True):
        everything = [name for name in files if name.endswith(".py")]  # if it is not on record
        used.update(name for name in attempt.get("used", everything) if not name.endswith(".yaml"))
    outside = {n: e["digest"] for a in attempts for n, e in a.get("outside", {}).items()}
    around = sorted(outside.values()) + sorted(run.attempt.get("hub", {}).values())
    rests = [repr((sorted(a["inputs"].items()), rounding(a), around)) for a in attempts]
    sources = [run.path / attempt["source"] for attempt in attempts]
    return Origin(frozenset(used), list(zip(snapshots, rests, strict=True)), sources)
