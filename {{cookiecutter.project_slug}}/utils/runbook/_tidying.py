"""`runs.py delete` and `prune`. Each shows what would go, and asks first."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..base.errors import UserError, require
from ..base.files import ROOT, is_locked, size_of, try_lock, writing
from ..base.text import format_size, format_table, printable, short_path
from ..records import LOCK_FILE, RUN_FILE, SWEEP_FILE, RunRecord, default_outputs, run_folders
from ..records.checkpoint_file import read_checkpoint
from ..records.mending import mend
from ..records.record import find_folder
from ..records.summary import Summary
from ._links import users_of
from .listing import select


def delete(places: list[str], filters: list[str], yes: bool, dry_run: bool) -> None:
    """Delete whole runs. A sweep's folder goes too once all of its jobs have."""
    require(places or filters, "name the runs to delete, or give --filter")
    runs = _chosen(places, filters)
    live = [short_path(Path(run.path)) for run in runs if run.status == "running"]
    require(not live, f"nothing was deleted, since {', '.join(live)} is running; stop it first")
    folders = [Path(run.path) for run in runs]
    tops = [find_folder(place) for place in places] or [default_outputs()]
    sweeps = [
        sweep
        for sweep in dict.fromkeys(folder.parent for folder in folders)
        if (sweep / SWEEP_FILE).exists() and any(sweep.is_relative_to(top) for top in tops)
        if all(job in folders for job in run_folders(sweep) if job.is_relative_to(sweep))
    ]
    for sweep in sweeps:
        require(not is_locked(sweep / LOCK_FILE), f"the sweep in {sweep} is running; stop it first")
    doomed = [folder for folder in folders if folder.parent not in sweeps] + sweeps
    rows = [
        (run.short_name, short_path(Path(run.path)), run.status, size_of(run.path)) for run in runs
    ]
    if _is_agreed(f"Delete {len(runs)} run(s)", rows, doomed, yes, dry_run):
        for folder in doomed:
            _delete(folder)
        print(f"deleted {len(runs)} run(s)")


def prune(places: list[str], filters: list[str], yes: bool, dry_run: bool) -> None:
    """Delete the checkpoints and profiles that no run needs. best.pt and last.pt stay."""
    spare = {}
    for run in _chosen(places, filters):
        if run.status == "running":
            print(printable(f"{short_path(Path(run.path))} is running, so it is left as it is"))
        elif run.status != "damaged":
            spare[run.path] = run, _spare_files(RunRecord.read(Path(run.path)))
    rows = [
        (run.short_name, short_path(Path(path)), f"{len(files)} file(s)", sum(map(size_of, files)))
        for path, (run, files) in spare.items()
        if files
    ]
    doomed = [file for _, files in spare.values() for file in files]
    if _is_agreed(f"Prune {len(rows)} run(s)", rows, doomed, yes, dry_run):
        for path, (_, files) in spare.items():
            with _held(Path(path)):
                mend(RunRecord.read(Path(path)))  # so that the two links are there
                for file in files:
                    file.unlink(missing_ok=True)
        print(f"pruned {len(rows)} run(s)")


def _chosen(places: Sequence[str], filters: Sequence[str]) -> list[Summary]:
    """Only real run folders that lie in those places: not what a sweep reuses, nor a link."""
    tops = [find_folder(place) for place in places] or [default_outputs()]
    chosen = []
    for run in select(places, filters):
        path = Path(run.path)
        if (path / RUN_FILE).is_file() and any(path.is_relative_to(top) for top in tops):
            require(not path.is_symlink(), f"{path} is a link; name the folder that it leads to")
            holds_more = any(f.is_relative_to(path.resolve()) for f in (Path.cwd(), ROOT))
            require(not holds_more, f"{path} holds your working folder, so it is left as it is")
            chosen.append(run)
    return chosen


def _spare_files(run: RunRecord) -> list[Path]:
    """A resume needs the last checkpoint of each earlier loop too."""
    folder, steps = run.path / "checkpoints", run.checkpoint_steps()
    files = [file for file in [run.path / "profile.json"] if file.is_file()]
    if folder.is_symlink() or not steps:
        return files
    try:
        newest = read_checkpoint(run.step_file(steps[-1]), hash_tensors=False)
    except UserError as error:
        print(printable(f"{error}, so the checkpoints before it stay"))
        return files
    kept = {steps[-1], run.data["best"].get("step"), *newest.get("run.place", {}).get("kept", ())}
    kept.add(newest.get("run.best", newest.get("best", {})).get("step"))
    files += [run.step_file(step) for step in steps if step not in kept]
    return [*files, *folder.glob("*.damaged")]


def _is_agreed(
    question: str,
    rows: Sequence[tuple[object, object, object, int]],
    doomed: Sequence[Path],
    yes: bool,
    dry_run: bool,
) -> bool:
    if not rows:
        print("there is nothing to remove")
        return False
    print(format_table([[*row[:-1], format_size(row[-1])] for row in rows]))
    for user, key, used in users_of(doomed):
        print(printable(f"{short_path(user)} depends on {short_path(used)}, through {key}"))
    question += f", to free {format_size(sum(map(size_of, doomed)))}?"
    if dry_run or yes:
        print(question, "No: this was a dry run." if dry_run else "Yes.")
        return not dry_run
    with suppress(EOFError):
        if input(f"{question} [y/N] ").strip().lower() in ("y", "yes"):
            return True
    sys.exit("nothing was removed; answer y, or give --yes")


@contextmanager
def _held(folder: Path) -> Iterator[None]:
    """It may have been resumed while the question was open."""
    with writing(folder):
        lock = try_lock(folder / LOCK_FILE)
        if lock is None:
            raise UserError(f"{folder} has just been started again, so it was left as it is")
        with lock:
            yield


def _delete(folder: Path) -> None:
    """One rename takes it out of every list, so a kill leaves no half of a run behind."""
    gone = folder.with_name(f".{folder.name}.deleted")
    with _held(folder):
        for earlier in folder.parent.glob(".*.deleted"):  # from a delete that was killed
            shutil.rmtree(earlier)
        if os.name != "nt":  # which cannot rename a folder with an open file in it
            folder.rename(gone)
    with writing(folder):
        shutil.rmtree(gone if gone.exists() else folder.rename(gone))
