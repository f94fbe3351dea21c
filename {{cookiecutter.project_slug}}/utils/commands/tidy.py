"""`runs.py delete` and `prune`. Each shows a plan, asks, and removes only what is in it."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..base.errors import UserError, require
from ..base.files import MANIFEST, ROOT, is_locked, size_of, try_lock, writing
from ..base.text import first_few, format_size, format_table, printable, short_path
from ..records.checkpoint_file import read_checkpoint
from ..records.finding import (
    default_outputs,
    find_folder,
    host_of,
    is_ours,
    is_sweep,
    run_folders,
    walk,
)
from ..records.inputs import fingerprint
from ..records.mending import mend
from ..records.record import (
    DELETING,
    LOCK_FILE,
    RUN_FILE,
    SPARE_MANIFEST,
    SPARE_RUN_FILE,
    RunRecord,
    annotations,
)
from ..records.record import FILE as NOTES_FILE
from ..records.summary import Summary
from ..records.written import WRITTEN_FILE, contents_of
from .dependants import FORK, LINK, Use, real_name, uses_around
from .listing import asks_for_a_tag, matching, select

# These tell which files are a run's own, and what the run was, so they go after all the others.
RECORDS = (WRITTEN_FILE, LOCK_FILE, NOTES_FILE, "config.yaml", SPARE_RUN_FILE)


@dataclass
class Plan:
    question: str = ""
    files: dict[Path, list[Path]] = field(default_factory=dict)  # what goes, by run or sweep
    rows: list[list[object]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def add(self, run: Summary, state: str, files: list[Path]) -> None:
        folder = Path(run.path)
        self.files[folder] = files
        labels = " ".join([*(f"#{tag}" for tag in run.tags), *(f'"{note}"' for note in run.notes)])
        size = format_size(sum(map(size_of, files)))
        self.rows.append([run.short_name, short_path(folder), state, size, labels])


def delete(places: list[str], filters: list[str], yes: bool, dry_run: bool) -> None:
    """Delete what runs wrote. Your own files stay. A sweep goes once all of its jobs have."""
    require(places or filters, "name the runs to delete, or give --filter")
    if plan := _agreed(lambda: _plan_to_delete(places, filters), yes, dry_run):
        _delete(plan)
        print(f"deleted {_count(plan)}")


def prune(places: list[str], filters: list[str], yes: bool, dry_run: bool) -> None:
    """Delete the checkpoints and profiles that no run needs. best.pt and last.pt stay."""
    if plan := _agreed(lambda: _plan_to_prune(places, filters), yes, dry_run):
        for folder, files in plan.files.items():
            with _held(folder):
                mend(RunRecord.read(folder))  # so that the two links are there
                for file in files:
                    file.unlink(missing_ok=True)
        print(f"pruned {len(plan.files)} run(s)")


def _agreed(make_plan: Callable[[], Plan], yes: bool, dry_run: bool) -> Plan | None:
    plan = make_plan()
    if plan.rows:
        print(format_table(plan.rows))
    for remark in plan.remarks:
        print(printable(remark))
    if not plan.files:
        print("there is nothing to remove")
        return None
    question = f"{plan.question}, to free {format_size(_freed(plan))}?"
    if dry_run or yes:
        print(question, "No: this was a dry run." if dry_run else "Yes.", flush=True)
        return None if dry_run else plan
    with suppress(EOFError):
        if input(f"{question} [y/N] ").strip().lower() in ("y", "yes"):
            is_same = make_plan() == plan
            require(is_same, "nothing was removed, since the runs changed meanwhile; ask again")
            return plan
    sys.exit("nothing was removed; answer y, or give --yes")


def _freed(plan: Plan) -> int:
    """A file that a fork or a child shares takes its room until its last name goes."""
    names = defaultdict(list)
    for files in plan.files.values():
        for facts in map(os.lstat, files):
            names[facts.st_dev, facts.st_ino].append(facts)
    return sum(same[0].st_size for same in names.values() if len(same) >= same[0].st_nlink)


def _count(plan: Plan) -> str:
    sweeps = sum(row[2] == "sweep" for row in plan.rows)
    return f"{len(plan.rows) - sweeps} run(s)" + (f" and {sweeps} sweep(s)" if sweeps else "")


def _tops(places: Sequence[str]) -> list[Path]:
    return [find_folder(place) for place in places] or [default_outputs()]


def _is_meant(folder: Path, top: Path) -> bool:
    """A run stands for itself, a sweep for its jobs too, and any other folder for all in it."""
    if folder == top or not folder.is_relative_to(top):
        return folder == top
    if not is_sweep(top):
        return not is_ours(top)
    is_stamped = re.match(r"\d{4}-\d\d-\d\d_", folder.name)  # `name=` has put it there
    return host_of(folder) == top.resolve() and not is_stamped and not is_sweep(folder)


def _is_half_deleted(folder: Path) -> bool:
    return any((folder / name).exists() for name in DELETING.values())


def _chosen(places: Sequence[str], filters: Sequence[str], plan: Plan) -> list[Summary]:
    """Real runs in those places: not what a sweep reuses. A half deleted one passes any filter."""
    tops = _tops(places)
    working = [Path.cwd(), ROOT]
    whole: list[Summary] = []
    begun: list[Summary] = []
    for run in {os.path.realpath(run.path): run for run in select(places)}.values():
        folder = Path(run.path)
        is_real = run.status != "damaged" or is_ours(folder)
        if is_real and any(_is_meant(folder, top) for top in tops):
            (begun if _is_half_deleted(folder) else whole).append(run)
    try:
        matches = matching(whole, filters)
    except UserError:
        if not begun:  # or else they may have been the only runs with the filter's key
            raise
        matches = []
    chosen = []
    for run in matches:
        folder = Path(run.path)
        require(not folder.is_symlink(), f"{folder} is a link; name the folder that it leads to")
        holds_more = any(one.is_relative_to(folder.resolve()) for one in working)
        require(not holds_more, f"{folder} holds your working folder, so it is left as it is")
        if run.status == "damaged":
            with suppress(UserError):
                run.tags = annotations(folder)["tags"]
                run.notes = annotations(folder)["notes"]
        if filters and run.tags and not asks_for_a_tag(filters):
            plan.remarks.append(
                f"{short_path(folder)} is passed over, since it is tagged {', '.join(run.tags)}; "
                "name it without a filter, or ask for its tag"
            )
        else:
            chosen.append(run)
    return chosen + begun


def _emptied_sweeps(tops: list[Path], filters: Sequence[str], runs: set[Path]) -> Iterator[Path]:
    found = (one for top in tops for one, _ in walk(top) if is_sweep(one) and _is_meant(one, top))
    for sweep in {folder.resolve(): folder for folder in found if is_ours(folder)}.values():
        jobs = {
            job
            for job in filter(is_ours, run_folders(sweep))
            if _is_meant(job, sweep) or not job.is_relative_to(sweep)  # a reused run
        }
        if not filters or _is_half_deleted(sweep) or (jobs and jobs <= runs):
            require(not is_locked(sweep / LOCK_FILE), f"{sweep} is still running; stop it first")
            yield sweep


def _plan_to_delete(places: list[str], filters: list[str]) -> Plan:
    plan = Plan()
    tops = _tops(places)
    runs = _chosen(places, filters, plan)
    live = [short_path(Path(run.path)) for run in runs if run.status == "running"]
    require(not live, f"nothing was deleted, since {', '.join(live)} is running; stop it first")
    sweeps = _emptied_sweeps(tops, filters, {Path(run.path) for run in runs})
    doomed = [*(Summary(str(sweep), "sweep") for sweep in sweeps), *runs]
    contents = {run.path: contents_of(Path(run.path)) for run in doomed}
    folders = {Path(run.path).resolve(): Path(run.path) for run in doomed}
    owners = {real_name(file): Path(path) for path, own in contents.items() for file in own.written}
    linked = set()
    for use in uses_around(tops, runs):
        owner = owners.get(use.used) or folders.get(use.used)
        if owner is None or real_name(use.user) in owners or real_name(use.user) in folders:
            continue
        if use.how == LINK and use.used in owners and use.used.name not in DELETING:
            linked.add(use.used)
            file = short_path(owner / use.used.relative_to(owner.resolve()))
            plan.remarks.append(f"{file} stays, since {short_path(use.user)} is a link to it")
        else:
            plan.remarks.append(_dependant(use, owner))
    for run in doomed:
        own = contents[run.path]
        plan.add(run, run.status, [file for file in own.written if real_name(file) not in linked])
        if own.users:
            names = [file.relative_to(run.path) for file in own.users]
            plan.remarks.append(
                f"{len(names)} file(s) stay in {short_path(Path(run.path))}, since no run is known "
                f"to have written them: {first_few(names, 20)}"
            )
        for inner in own.inner:
            if inner.resolve() not in folders:
                plan.remarks.append(f"{short_path(inner)} stays: it only lies in that folder")
    plan.question = f"Delete {_count(plan)}"
    return plan


def _dependant(use: Use, owner: Path) -> str:
    user = short_path(use.user)
    require(
        not use.is_vital,
        f"nothing was deleted, since {user} cannot be loaded without the weights of "
        f"{short_path(owner)}, and has no copy of them. Delete both, or `prune` in place of this.",
    )
    how = "as its fork" if use.how == FORK else f"through {use.how}"
    outcome = "; it has its own copy of what it needs" if use.has_own_copy else ""
    return f"{user} depends on {short_path(owner)}, {how}{outcome}"


def _delete(plan: Plan) -> None:
    """Each record is renamed first and removed last, so a second command can finish the work."""
    for folder in plan.files:
        with _held(folder):
            for name, while_deleting in DELETING.items():
                if (folder / name).exists():
                    (folder / name).replace(folder / while_deleting)
    for folder, files in plan.files.items():
        subfolders = contents_of(folder).folders
        records = [folder / name for name in RECORDS]
        manifests = [file for file in files if file.name in (MANIFEST, SPARE_MANIFEST)]
        late = {*records, *manifests, *(folder / name for name in DELETING.values())}
        with writing(folder):
            for file in [*(file for file in files if file not in late), *manifests]:
                file.unlink(missing_ok=True)
            _remove_empty(subfolders)
            for file in records:
                if file in files or file.name == LOCK_FILE:  # which `_held` may have made
                    file.unlink(missing_ok=True)
    for folder in sorted(plan.files, reverse=True):  # a sweep's jobs come before it
        with writing(folder):
            for name in DELETING.values():
                (folder / name).unlink(missing_ok=True)
        _remove_empty([folder])


def _remove_empty(folders: Sequence[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _plan_to_prune(places: list[str], filters: list[str]) -> Plan:
    plan = Plan()
    runs = _chosen(places, filters, plan)
    uses = defaultdict(list)  # by the folder of the file that is used
    for use in uses_around(_tops(places), runs):
        if not use.has_own_copy:
            uses[use.used.parent].append(use)
    for run in runs:
        folder = Path(run.path)
        if run.status == "running":
            plan.remarks.append(f"{short_path(folder)} is running, so it is left as it is")
        elif run.status != "damaged" and (folder / RUN_FILE).exists():
            real = folder.resolve()
            near = uses[real] + uses[real / "checkpoints"]
            files = []
            for file in _spare_files(RunRecord.read(folder), plan):
                if need := _first_need(real / file.relative_to(folder), near):
                    plan.remarks.append(
                        f"{short_path(file)} stays, since {short_path(need.user)} needs it"
                    )
                else:
                    files.append(file)
            if files:
                plan.add(run, f"{len(files)} file(s)", files)
    plan.question = f"Prune {len(plan.files)} run(s)"
    return plan


def _first_need(file: Path, uses: Sequence[Use]) -> Use | None:
    """A child that names a run needs the checkpoint that was the best when the child began."""
    digest = fingerprint(file) if any(use.first_weights for use in uses) else ""
    return next((use for use in uses if use.used == file or use.first_weights == digest), None)


def _spare_files(run: RunRecord, plan: Plan) -> list[Path]:
    """A resume needs the last checkpoint of each earlier loop too."""
    folder = run.path / "checkpoints"
    steps = run.checkpoint_steps()
    files = [file for file in [run.path / "profile.json"] if file.is_file()]
    if folder.is_symlink() or not steps:
        return files
    try:
        newest = read_checkpoint(run.step_file(steps[-1]), hash_tensors=False)
    except UserError as error:
        plan.remarks.append(f"{error}, so the checkpoints before it stay")
        return files
    kept = {steps[-1], run.data["best"].get("step"), *newest.get("run.place", {}).get("kept", ())}
    kept.add(newest.get("run.best", newest.get("best", {})).get("step"))
    files += [run.step_file(step) for step in steps if step not in kept]
    return [*files, *sorted(folder.glob("s*_[0-9]*.pt.damaged"))]


@contextmanager
def _held(folder: Path) -> Iterator[None]:
    """It may have been resumed a moment ago."""
    with writing(folder):
        lock = try_lock(folder / LOCK_FILE)
        if lock is None:
            raise UserError(f"{folder} has just been started again, so it was left as it is")
        with lock:
            yield
