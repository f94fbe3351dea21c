"""The files that a run opens: which ones it writes, and what it takes from a model hub."""

import os
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..base.files import ROOT
from ..records.inputs import NAMED_PATH, fingerprint
from ..records.written import is_machinery_file, note_written

_opened: dict[str, set[str]] = {}  # a watched path -> "read" and "write", as far as seen
_updatable: dict[str, dict[str, Any]] = {}  # its files that may be written, as they were at first
_MOST_WATCHED = 1000  # of those, for each path
read_in_project: set[str] = set()  # the names of files, since the job began
_PROJECT = f"{ROOT}{os.sep}"
hub_revisions: dict[str, str] = {}  # by repository
HUB_FILE = re.compile(r"(?:models|datasets)--([^/\\]+)[/\\]snapshots[/\\]([0-9a-f]{40})")
_own_folder: list[str] = []  # the run's, as it was named and with its links resolved


def note_new_files(folder: Path | None) -> None:
    """From now on, keep a list of what this process and its workers create in the run's folder."""
    _own_folder[:] = [os.path.abspath(folder), os.path.realpath(folder)] if folder else []
    _start_listening()


def _note_creation(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("os.mkdir", "torch.save") or (event == "open" and arguments[2] & os.O_CREAT):
        target = arguments[0]
    elif event in ("os.rename", "os.link", "os.symlink"):
        target = arguments[1]
    else:
        return
    if not isinstance(target, str | os.PathLike) or os.path.lexists(target):
        return  # a file that was there before the script wrote to it is not the script's
    path = Path(os.path.abspath(os.fsdecode(target)))
    for folder in filter(path.is_relative_to, set(_own_folder)):
        created = [path]
        if event == "os.rename":
            source = Path(os.fsdecode(arguments[0]))
            created += [path / inner.relative_to(source) for inner in source.rglob("*")]
        for name in (one.relative_to(folder).as_posix() for one in created):
            if not is_machinery_file(name) and name not in ("checkpoints", "media", ".hydra"):
                with suppress(OSError):  # the script's own write will say that the disk is full
                    note_written(Path(folder), name)


def _note_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(arguments[0], str | os.PathLike):
        name = arguments[0]
        how = "write" if arguments[2] & (os.O_WRONLY | os.O_RDWR) else "read"
    elif event == "os.rename":
        name = arguments[1]
        how = "write"
    else:
        return
    name = os.path.abspath(os.fsdecode(name)) + os.sep
    if event == "open" and arguments[2] & (os.O_RDWR | os.O_TRUNC | os.O_APPEND) == os.O_RDWR:
        how = "update"  # as np.memmap opens a file by default, even if it only reads
    if how != "write" and name.startswith(_PROJECT):
        read_in_project.add(name[len(_PROJECT) : -1].replace(os.sep, "/"))
    if cached := HUB_FILE.search(name):  # whichever library reads the cache
        hub_revisions[cached[1].replace("--", "/")] = cached[2]
    for path, seen in _opened.items():
        if name.startswith(path):
            seen.add("read" if how == "update" else how)
            if how == "update" and len(updated := _updatable.setdefault(path, {})) < _MOST_WATCHED:
                updated.setdefault(name, _stamp(name))


def _stamp(name: str) -> tuple[int, int] | None:
    with suppress(OSError):
        facts = os.stat(name.removesuffix(os.sep))
        return facts.st_size, facts.st_mtime_ns
    return None


@cache
def _start_listening() -> None:
    sys.addaudithook(_note_open)
    sys.addaudithook(_note_creation)
    open_writer = torch.serialization._open_zipfile_writer

    def announce_and_open(name_or_buffer: Any) -> Any:
        sys.audit("torch.save", name_or_buffer)  # which opens its file where Python cannot see it
        return open_writer(name_or_buffer)

    torch.serialization._open_zipfile_writer = announce_and_open


class FileWatch:
    def __init__(self, paths: Mapping[str, Path]) -> None:
        self._paths: dict[str, Path] = {}
        self._seen: dict[str, set[str]] = {}
        self._since = time.time()
        _opened.clear()
        _updatable.clear()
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

    def _was_written(self, key: str) -> bool:
        stamps = dict(_updatable.get(os.path.abspath(self._paths[key]) + os.sep, {}))
        return "write" in self._seen[key] or any(_stamp(name) != stamps[name] for name in stamps)

    def prepared(self) -> dict[str, str]:
        """New fingerprints for what the set-up has added to, as a download or a cache does."""
        return {
            key: fingerprint(path)
            for key, path in self._paths.items()
            if self._was_written(key) or (path.is_dir() and self._has_changed(path))
        }

    def outputs(self) -> list[str]:
        return [key for key in self._paths if self._is_output(key)]

    def _is_output(self, key: str) -> bool:
        path = self._paths[key]
        seen = self._seen[key]
        was_written = self._was_written(key)
        if key.startswith(("args.", NAMED_PATH)):  # a foreign script often reads what it saved
            is_download = path.is_dir() and "data" in path.name.lower()
            return not is_download and (was_written or self._has_changed(path))
        if key.startswith("data."):
            return was_written and not path.is_dir()
        # torch.save writes unseen, so a file that has changed without being read counts too.
        return was_written or (not seen and self._has_changed(path))
