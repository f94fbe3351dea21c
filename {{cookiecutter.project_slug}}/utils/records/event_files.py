"""The curves in the event files that a script has written for TensorBoard."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

from .curve import Curve
from .own_files import latest_files

log = logging.getLogger(__name__)
# A resume may write to a folder of another time, such as Jan31_09-30-00 or 2026-01-31.
TIME = re.compile(r"[A-Z][a-z]{2}\d\d|\d{4}-\d\d-\d\d|\d\d[-:_]\d\d[-:_]\d\d|\d{6,}(\.\d+)?")
FILE_NAME = re.compile(r"tfevents\.\d+\.(?P<host>.*?)(?P<pid>\.\d+)?(\.\d+)?$")
Writer = tuple[str, int]  # its folder without the time, and its number among those that share it


def event_curves(run: Path) -> list[Curve]:
    """A step that was written twice counts once, with its later value."""
    found: dict[str, dict[Writer, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    sources = {}
    for writer, file in _event_files(run):
        for tag, step, value in _scalars(file):
            found[tag][writer][step] = value
            sources[tag, writer] = file.relative_to(run).as_posix()
    curves = []
    for tag, by_writer in found.items():
        for writer, points in by_writer.items():
            curve = Curve(_name(tag, writer, list(by_writer)), sources[tag, writer])
            curve.steps.extend(sorted(points))
            curve.values.extend(points[step] for step in sorted(points))
            curves.append(curve)
    return curves


def _event_files(run: Path) -> Iterator[tuple[Writer, Path]]:
    """The oldest first. A writer of a later attempt continues that of an earlier one."""
    folders_seen: dict[tuple[str, str, str], list[Path]] = defaultdict(list)
    for file in sorted(latest_files(run).values(), key=lambda file: file.name):
        if process := FILE_NAME.search(file.name):
            folder = file.parent.relative_to(run).as_posix()
            folder = TIME.sub("", folder).replace(f"__{process['host']}", "")
            seen = folders_seen[folder, process["host"], process["pid"]]
            if file.parent not in seen:
                seen.append(file.parent)
            yield (folder, seen.index(file.parent) + 1), file


def _name(tag: str, writer: Writer, writers: list[Writer]) -> str:
    """The tag, after whatever tells its writer from the others."""
    folder, number = writer
    shared = os.path.commonpath([other for other, _ in writers])
    parts = [*PurePosixPath(folder).parts[len(Path(shared).parts) :]]
    if (folder, 2) in writers:
        parts.append(str(number))
    is_named_by_the_folder = parts and parts[-1].startswith(tag)  # as add_scalars does it
    return "/".join(parts if is_named_by_the_folder else [*parts, tag])


@cache
def _say_that_tensorboard_is_missing() -> None:
    log.warning("TensorBoard's scores are left out. To read them: pip install tensorboard")


def _scalars(file: Path) -> Iterator[tuple[str, int, float]]:
    try:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    except ModuleNotFoundError:  # on a machine that only reads runs
        _say_that_tensorboard_is_missing()
        return
    for event in LegacyEventFileLoader(str(file)).Load():
        for entry in event.summary.value:
            is_scalar = entry.metadata.plugin_data.plugin_name == "scalars"
            values = [*entry.tensor.float_val, *entry.tensor.double_val] if is_scalar else []
            for value in [entry.simple_value] if entry.HasField("simple_value") else values:
                yield entry.tag, event.step, float(f"{value:.7g}")  # it was stored in 32 bits
