"""Which files in the folder of a run or a sweep are its own, and which a user put there.

The machinery's files are known by their names, and a snapshot's by its manifest. A script's are
noted in written.jsonl just before it creates them, so a kill loses no note. Any other file is the
user's, and so is one of the script's that was edited after the run.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..base.errors import UserError, require
from ..base.files import MANIFEST
from ..base.text import first_few
from .finding import is_ours, is_run_or_sweep, is_sweep
from .record import BEAT_SECONDS, LOCK_FILE, REUSED_FILE, RUN_FILE, SPARE_MANIFEST, read_manifest

WRITTEN_FILE = "written.jsonl"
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
    r"\.submitit(/.*)?",
    r"\.source(_\d+)?\.tmp(/.*)?|source(_\d+)?/(.*/)?__pycache__(/[^/]*\.pyc)?",
]
_MACHINERY_FILE = re.compile("|".join(_FILES))
_MACHINERY_FOLDER = re.compile(
    rf"checkpoints|media|\.hydra|tensorboard|wandb|eval|{_EVAL}|source(_\d+)?(/.*)?"
)


@dataclass
class Contents:
    written: list[Path] = field(default_factory=list)  # files and links
    folders: list[Path] = field(default_factory=list)  # those that the run made, innermost first
    users: list[Path] = field(default_factory=list)  # files, links and empty folders
    inner: list[Path] = field(default_factory=list)  # runs and sweeps, whose files are their own


def is_machinery_file(name: str) -> bool:
    """For a name within the folder. A kill may have left the file under its temporary name."""
    final_name = re.sub(r"(^|/)\.([^/]+)\.tmp$", r"\1\2", name)
    return any(_MACHINERY_FILE.fullmatch(one) for one in (name, final_name))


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
