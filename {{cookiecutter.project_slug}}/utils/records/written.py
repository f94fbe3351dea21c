"""The files that a run writes, as opposed to those that it reads or that a user put there.

The machinery's files are known by their names, and a snapshot's by its manifest. A script's are
noted in written.jsonl just before it creates them, so a kill loses no note. Any other file in the
folder is the user's, and so is one of the script's that was edited after the run.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, wraps
from pathlib import Path
from typing import Any

from ..base.errors import UserError, require
from ..base.files import MANIFEST, ROOT
from ..base.text import first_few
from .finding import is_ours, is_run_or_sweep, is_sweep
from .inputs import NAMED_PATH, fingerprint
from .record import BEAT_SECONDS, LOCK_FILE, REUSED_FILE, RUN_FILE, SPARE_MANIFEST, read_manifest

WRITTEN_FILE = "written.jsonl"
UNSEEN_WRITE = "unseen write"  # an audit event of our own
_EVAL = r"eval/[^/]+_(best|last)(_[0-9a-f]{8})?"
_FILES = [
    r"(run|sweep|reused|halving|data|inputs|notes|profile)\.json",
    r"\.(lock|progress|witness\.json|run\.json\.spare|(run|sweep)\.json\.deleting)",
    r"(config|multirun|optimization_results)\.yaml|\.hydra/(config|hydra|overrides)\.yaml",
    r"command\.sh|requirements\.txt|train\.log|(metrics|written)\.jsonl",
    r"curves\.png|memory\.(csv|png)|media/[^/]+_\d{8,}\.(png|txt)",
    r"checkpoints/((step|scored)_\d{8,}\.pt(\.damaged)?|\.?(best|last|first)\.pt(\.stale)?)",
    rf"{_EVAL}/(scores\.json|per_class\.csv|confusion\.png)",
    r"tensorboard/events\.out\.tfevents\.[^/]+",
    r"wandb/(latest-run|debug[\w.-]*\.log|(offline-)?run-[\d_]+-[0-9a-f]{12}(/.*)?)",
    r"(\.submitit|\.work|file_versions)(/.*)?",
    r"\.source(_\d+)?\.tmp(/.*)?|source(_\d+)?/(.*/)?__pycache__(/[^/]*\.pyc)?",
]
_MACHINERY_FILE = re.compile("|".join(_FILES))
_MACHINERY_FOLDER = re.compile(
    rf"checkpoints|media|\.hydra|tensorboard|wandb|eval|{_EVAL}|source(_\d+)?(/.*)?"
    r"|(\.work|file_versions)(/.*)?"
)


_opened: dict[str, set[str]] = {}  # a watched path -> "read" and "write", as far as seen
_updatable: dict[str, dict[str, Any]] = {}  # its files that may be written, as they were at first
_MOST_WATCHED = 1000  # of those, for each path
read_in_project: set[str] = set()  # the names of files, since the job began
_PROJECT = f"{ROOT}{os.sep}"
hub_revisions: dict[str, str] = {}  # by repository
HUB_FILE = re.compile(r"(?:models|datasets)--([^/\\]+)[/\\]snapshots[/\\]([0-9a-f]{40})")
stand_ins: dict[str, Path] = {}  # the top of a workplace, and the folder that it stands for
_own_folder: list[str] = []  # the run's, as it was named and with its links resolved


@dataclass
class Contents:
    written: list[Path] = field(default_factory=list)  # files and links
    folders: list[Path] = field(default_factory=list)  # those that the run made, innermost first
    users: list[Path] = field(default_factory=list)  # files, links and empty folders
    inner: list[Path] = field(default_factory=list)  # runs and sweeps, whose files are their own


def is_machinery_file(name: str) -> bool:
    """For a name within the folder. A kill may have left the file under its temporary name."""
    if _MACHINERY_FILE.fullmatch(name):
        return True
    final_name = re.sub(r"(^|/)\.([^/]+)\.tmp$", r"\1\2", name)
    return final_name != name and is_machinery_file(final_name)


def is_the_machinerys(name: str) -> bool:
    """A file or a folder."""
    return not name or is_machinery_file(name) or bool(_MACHINERY_FOLDER.fullmatch(name))


def announcing(write: Callable[..., Any], position: int) -> Callable[..., Any]:
    """For a function whose C code opens the file that this argument names."""

    @wraps(write)
    def announce_and_write(*args: Any, **options: Any) -> Any:
        sys.audit(UNSEEN_WRITE, args[position] if position < len(args) else options.get("filename"))
        return write(*args, **options)

    return announce_and_write


def note_written(folder: Path, name: str) -> None:
    with (folder / WRITTEN_FILE).open("a") as file:
        file.write(json.dumps(name) + "\n")


def contents_of(folder: Path) -> Contents:
    """No link is followed."""
    own_names = _snapshot_files(folder) | _script_files(folder) | _unstarted_jobs(folder)
    contents = Contents()

    def visit(parent: Path) -> None:
        for entry in sorted(os.scandir(parent), key=lambda entry: entry.name):
            path = Path(entry)
            name = path.relative_to(folder).as_posix()
            is_own = name in own_names or is_machinery_file(name)
            if not entry.is_dir(follow_symlinks=False):
                (contents.written if is_own else contents.users).append(path)
            elif not os.access(path, os.R_OK | os.X_OK):
                contents.users.append(path)
            elif is_run_or_sweep(path):
                contents.inner.append(path)
            else:
                visit(path)
                if is_own or _MACHINERY_FOLDER.fullmatch(name):
                    contents.folders.append(path)
                elif not os.listdir(path):
                    contents.users.append(path)

    visit(folder)
    return contents


def check_names_are_free(folder: Path) -> None:
    """A user's file with the name of one of ours would be overwritten, and later deleted."""
    if not folder.is_dir() or is_ours(folder) or (folder / RUN_FILE).exists():
        return
    names = [file.relative_to(folder).as_posix() for file in contents_of(folder).written]
    taken = [name for name in names if not name.endswith((LOCK_FILE, ".tmp"))]  # from a kill
    require(
        not taken,
        f"{folder} is not a run folder, but holds {first_few(taken, 8)}; choose another folder",
    )


def _snapshot_files(folder: Path) -> set[str]:
    names = set()
    for source in folder.glob("source*"):
        if re.fullmatch(r"source(_\d+)?", source.name):
            with suppress(UserError, KeyError, TypeError):
                files = [*read_manifest(source)["files"], MANIFEST, SPARE_MANIFEST]
                names |= {f"{source.name}/{name}" for name in files}
    return names


def _unstarted_jobs(folder: Path) -> set[str]:
    """A sweep's job that was refused, or that reuses a run, has a folder but no record."""
    jobs = [name for name in os.listdir(folder) if name.isdigit()] if is_sweep(folder) else []
    inside = ("train.log", LOCK_FILE, REUSED_FILE)
    return {*jobs, *(f"{job}/{name}" for job in jobs for name in inside)}


def _script_files(folder: Path) -> set[str]:
    notes = folder / WRITTEN_FILE
    if not notes.exists():
        return set()
    # A live run touches its lock at every beat, so it wrote nothing much later than that.
    last_sign = max(file.stat().st_mtime for file in (notes, folder / LOCK_FILE) if file.exists())
    names = set()
    for line in notes.read_bytes().splitlines():
        with suppress(ValueError, TypeError, OSError):  # a torn line, or a file that is gone
            name = json.loads(line)
            path = folder / name
            if path.lstat().st_mtime < last_sign + 2 * BEAT_SECONDS or path.is_dir():
                names.add(name)
    return names


def note_new_files(folder: Path | None) -> None:
    """From now on, keep a list of what this process and its workers create in the run's folder."""
    _own_folder[:] = [os.path.abspath(folder), os.path.realpath(folder)] if folder else []
    _start_listening()


def _note_creation(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("os.mkdir", UNSEEN_WRITE) or (event == "open" and arguments[2] & os.O_CREAT):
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


def in_the_project(path: str) -> str:
    """What a path in a run's workplace stands for. Any other stays as it is."""
    for top, real in stand_ins.items():
        if path.startswith(top):
            return os.path.join(real, path[len(top) :])
    return path


def _note_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(arguments[0], str | os.PathLike):
        name = arguments[0]
        how = "write" if arguments[2] & (os.O_WRONLY | os.O_RDWR) else "read"
    elif event == "os.rename":
        name = arguments[1]
        how = "write"
    elif event == UNSEEN_WRITE and isinstance(arguments[0], str | os.PathLike):
        name = arguments[0]
        how = "write"
    else:
        return
    name = in_the_project(os.path.abspath(os.fsdecode(name))) + os.sep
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

    def unread_folders(self) -> list[str]:
        """Such as one for results, which other runs write to. Only workers may have read data."""
        folders = (
            key for key, path in self._paths.items() if "data" not in f"{key}{path.name}".lower()
        )
        return [key for key in folders if not self._seen[key] and self._paths[key].is_dir()]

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
