"""Which runs depend on which: through a setting that names a run, or as a sweep's reused job."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..base.errors import UserError
from ..launch.replay import working_directory
from ..records import RUN_FILE, RunRecord, default_outputs, run_folders
from ..records.inputs import input_paths
from ..records.record import REUSED_FILE, run_of


def used_by(run: RunRecord) -> dict[str, Path]:
    """By setting, the other runs, or files within them, that this one reads."""
    if not run.attempt["inputs"]:
        return {}
    paths = input_paths(run.config, working_directory(run.attempt))
    real = {key: Path(os.path.abspath(path)) for key, path in paths.items()}
    return {key: path for key, path in real.items() if holder_of(path) not in (None, run.path)}


def holder_of(path: Path) -> Path | None:
    return next((one for one in (path, *path.parents) if (one / RUN_FILE).is_file()), None)


def users_of(paths: Sequence[Path]) -> Iterator[tuple[Path, str, Path]]:
    """Each other run that needs one of these files or folders, with the setting and its path."""

    def is_among(path: Path) -> bool:
        return any(path.is_relative_to(other) for other in paths)

    for folder in dict.fromkeys(run_folders(default_outputs())):
        with suppress(UserError, KeyError):  # a damaged one
            used = {} if is_among(folder) else used_by(RunRecord.read(folder))
            yield from ((folder, key, path) for key, path in used.items() if is_among(path))
    for depth in range(1, 5):
        for file in default_outputs().glob("*/" * depth + REUSED_FILE):
            if is_among(run_of(file.parent)) and not is_among(file):
                yield file.parent, "skip_finished", run_of(file.parent)
