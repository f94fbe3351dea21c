"""What depends on a run: its forks, runs whose settings name it, reusing sweeps, and links."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..base.errors import UserError
from ..launch.replay import working_directory
from ..records.finding import default_outputs, run_of
from ..records.inputs import held_weights, input_paths
from ..records.record import REUSED_FILE, RUN_FILE, RunRecord
from ..records.settings import flatten, key_with_role
from ..records.summary import Summary

LINK = "a link"
FORK = "a fork"


class Use(NamedTuple):
    user: Path  # a run, a sweep's job or a link
    how: str  # a setting's key, LINK or FORK
    used: Path  # a file or a run, by its `real_name`
    has_own_copy: bool = False
    first_weights: str | None = None  # the fingerprint of those that the user began with
    is_vital: bool = False  # the user's checkpoints do not load without it


def real_name(path: Path) -> Path:
    """The one name of a file, a folder or a link, whichever links lead to the folder above it."""
    return Path(os.path.realpath(path.parent), path.name)


def used_by(run: RunRecord, settings: Mapping[str, Any] | None = None) -> dict[str, Path]:
    """By setting, the other runs, or files within them, that this one reads.

    Whoever has its flat `settings` at hand saves the time that its config takes to parse.
    """
    # The items of a list are KEY.0, KEY.1 and so on.
    inputs = {f"{key}." for attempt in run.data["attempts"] for key in attempt["inputs"]}
    if not inputs:
        return {}
    if not settings or "parsed" in run.attempt:  # whose names are those of the script's parser
        settings = flatten(run.config)
    naming = {
        key: value
        for key, value in settings.items()
        if any(name.startswith(f"{key}.") for name in inputs)
    }
    paths = input_paths(naming, working_directory(run.attempt))
    own = run.path.resolve()
    return {key: path for key, path in paths.items() if _holder_of(path) not in (None, own)}


def _holder_of(path: Path) -> Path | None:
    path = Path(os.path.realpath(path))
    return next((one for one in (path, *path.parents) if os.path.isfile(one / RUN_FILE)), None)


def users_of(run: Path) -> Iterator[Use]:
    run = run.resolve()
    for use in uses_around([run]):
        if use.used.is_relative_to(run) and not real_name(use.user).is_relative_to(run):
            yield use


def uses_around(places: Sequence[Path], known: Sequence[Summary] = ()) -> Iterator[Use]:
    """Those found in these places, in outputs/, and in the working folder and its subfolders."""
    settings = {run.path: run.settings for run in known}
    seen: dict[str, float] = {}  # how deep each folder has been searched

    def visit(folder: Path, depth: float) -> Iterator[Use]:
        real = os.path.realpath(folder)
        if seen.get(real, -1) >= depth or not os.access(folder, os.R_OK | os.X_OK):
            return
        is_new = real not in seen
        seen[real] = depth
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                if not re.fullmatch(r"source(_\d+)?|media|\..*", entry.name):
                    yield from visit(Path(entry), depth - 1)
            elif is_new:
                with suppress(UserError, KeyError, TypeError):  # a damaged record
                    yield from _uses_in(entry, settings.get(str(folder)))

    for place in (default_outputs(), *places):
        yield from visit(place, float("inf"))
    yield from visit(Path.cwd(), 1)


def _uses_in(file: os.DirEntry[str], settings: Mapping[str, Any] | None) -> Iterator[Use]:
    if file.is_symlink():
        yield from (Use(Path(file), LINK, target) for target in _targets_of(Path(file)))
    elif file.name == REUSED_FILE:
        job = Path(file).parent
        yield Use(job, "skip_finished", run_of(job).resolve())
    elif file.name == RUN_FILE:
        yield from _uses_of(RunRecord.read(Path(file).parent), settings)


def _targets_of(link: Path) -> list[Path]:
    """A link may lead to another, as paper.pt to best.pt."""
    targets: list[Path] = []
    while link.is_symlink() and (link := real_name(link.parent / link.readlink())) not in targets:
        targets.append(link)
    return targets


def _uses_of(run: RunRecord, settings: Mapping[str, Any] | None) -> Iterator[Use]:
    if forks := [attempt for attempt in run.data["attempts"] if "fork" in attempt]:
        parent = working_directory(forks[-1]) / forks[-1]["fork"]["parent"]
        yield Use(run.path, FORK, parent.resolve(), has_own_copy=True)
    for key, path in used_by(run, settings).items():
        use = Use(run.path, key, Path(os.path.realpath(path)))
        if key == key_with_role("first weights"):
            is_held = bool(held_weights(run))
            is_partial = flatten(run.config).get("checkpoint.trainable_only", False)
            use = use._replace(
                has_own_copy=is_held,
                first_weights=run.data["attempts"][0]["inputs"].get(key),
                is_vital=is_partial and not is_held,
            )
        yield use
