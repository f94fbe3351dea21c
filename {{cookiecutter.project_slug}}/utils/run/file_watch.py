"""The files that a run opens: which named ones it writes, and what it takes from a model hub."""

import os
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..base.files import ROOT
from ..records.inputs import NAMED_PATH, fingerprint

_opened: dict[str, set[str]] = {}  # a watched path -> "read" and "write", as far as seen
read_in_project: set[str] = set()  # the names of files, since the job began
_PROJECT = f"{ROOT}{os.sep}"
hub_revisions: dict[str, str] = {}  # by repository
HUB_FILE = re.compile(r"(?:models|datasets)--([^/\\]+)[/\\]snapshots[/\\]([0-9a-f]{40})")


def _note_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(arguments[0], str | os.PathLike):
        name, how = arguments[0], "write" if arguments[2] & (os.O_WRONLY | os.O_RDWR) else "read"
    elif event == "os.rename":
        name, how = arguments[1], "write"
    else:
        return
    name = os.path.abspath(os.fsdecode(name)) + os.sep
    if how == "read" and name.startswith(_PROJECT):
        read_in_project.add(name[len(_PROJECT) : -1].replace(os.sep, "/"))
    if cached := HUB_FILE.search(name):  # whichever library reads the cache
        hub_revisions[cached[1].replace("--", "/")] = cached[2]
    for path, seen in _opened.items():
        if name.startswith(path):
            seen.add(how)


@cache
def _start_listening() -> None:
    sys.addaudithook(_note_open)


class FileWatch:
    def __init__(self, paths: Mapping[str, Path]) -> None:
        self._paths: dict[str, Path] = {}
        self._seen: dict[str, set[str]] = {}
        self._since = time.time()
        _opened.clear()
        for key, path in paths.items():
            self.add(key, path)
        hub_revisions.clear()
        read_in_project.clear()
        _start_listening()

    def add(self, key: str, path: Path) -> None:
        self._paths[key] = path
        self._seen[key] = _opened.setdefault(os.path.abspath(path) + os.sep, set())

    def has(self, path: Path) -> bool:
        return os.path.abspath(path) + os.sep in _opened

    def _has_changed(self, path: Path) -> bool:
        with suppress(OSError):
            inner = [Path(e) for e in os.scandir(path) if e.is_dir()] if path.is_dir() else []
            return any(self._since <= p.stat().st_mtime <= time.time() for p in [path, *inner])
        return False

    def prepared(self) -> dict[str, str]:
        """New fingerprints for what the set-up has added to, as a download or a cache does."""
        return {
            key: fingerprint(path)
            for key, path in self._paths.items()
            if "write" in self._seen[key] or (path.is_dir() and self._has_changed(path))
        }

    def outputs(self) -> list[str]:
        return [key for key in self._paths if self._is_output(key)]

    def _is_output(self, key: str) -> bool:
        path, seen = self._paths[key], self._seen[key]
        if key.startswith(("args.", NAMED_PATH)):  # a foreign script often reads what it saved
            is_download = path.is_dir() and "data" in path.name.lower()
            return not is_download and ("write" in seen or self._has_changed(path))
        if key.startswith("data."):
            return "write" in seen and not path.is_dir()
        # torch.save writes unseen, so a file that has changed without being read counts too.
        return "write" in seen or (not seen and self._has_changed(path))
