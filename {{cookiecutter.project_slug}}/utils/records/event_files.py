"""The curves in the event files that a script has written for TensorBoard."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from .curve import Curve
from .own_files import latest_files

STAMP = re.compile(r"[A-Z][a-z]{2}\d\d|\d{2,}")  # a resume may write to a folder of another time


def event_curves(run: Path) -> list[Curve]:
    """A step that was written twice counts once, with its later value."""
    files = [path for name, path in latest_files(run).items() if "tfevents" in name]
    found: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    sources = {}
    for file in sorted(files, key=lambda file: file.name):  # which begins with the time
        for tag, step, value in _scalars(file):
            key = tag, STAMP.sub("", file.parent.name)
            found[key][step] = value
            sources[key] = file
    uses = Counter(tag for tag, _ in found)
    curves = []
    for (tag, folder), points in found.items():
        name = tag if uses[tag] == 1 else folder if folder.startswith(tag) else f"{folder}/{tag}"
        curve = Curve(name, sources[tag, folder].relative_to(run).as_posix())
        curve.steps.extend(sorted(points))
        curve.values.extend(points[step] for step in sorted(points))
        curves.append(curve)
    return curves


def _scalars(file: Path) -> Iterator[tuple[str, int, float]]:
    try:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    except ModuleNotFoundError:  # on a machine that only reads runs
        return
    for event in LegacyEventFileLoader(str(file)).Load():
        for entry in event.summary.value:
            is_scalar = entry.metadata.plugin_data.plugin_name == "scalars"
            values = [*entry.tensor.float_val, *entry.tensor.double_val] if is_scalar else []
            for value in [entry.simple_value] if entry.HasField("simple_value") else values:
                yield entry.tag, event.step, float(f"{value:.7g}")  # it was stored in 32 bits
