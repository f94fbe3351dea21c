"""The pictures: curves, memory and a confusion matrix. matplotlib is imported on first use."""

import csv
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from .files import atomic_open

MOST_PANELS = 12
DASHES = ["-", "--", ":", "-."]  # for when the colours have run out
MEMORY_NAMES = {
    "process_mib": "process",
    "workers_mib": "its workers",
    "torch_gpu_mib": "GPU, torch's tensors",
    "gpu_mib": "GPU, whole card",
}
STYLE: Any = {
    "text.parse_math": False,  # a $ in a user's label is just a $
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.fonttype": "none",  # text stays text
}


@contextmanager
def _figure(
    path: Path, width: float, height: float, layout: Any = None, dpi: int = 110
) -> Iterator[Any]:
    """An automatic layout doubles the drawing time, so the pictures of every run go without."""
    for name in ("matplotlib", "PIL", "fontTools"):  # or a script's own log gets their debugging
        logging.getLogger(name).setLevel(logging.WARNING)
    import matplotlib
    from matplotlib.figure import Figure  # not pyplot, which keeps figures and may open windows

    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # as of a letter that the font lacks
        figure = Figure(figsize=(width, height), dpi=dpi, layout=layout)
        yield figure
        with atomic_open(path) as file:
            form = path.suffix[1:].lower()
            options: Any = {"pil_kwargs": {"compress_level": 3}} if form == "png" else {}
            figure.savefig(file, format=form, **options)


def _shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


class Line(NamedTuple):
    label: str
    colour: int
    repeats: Sequence[tuple[Sequence[float], Sequence[float]]]  # the steps and values of each


def plot_curves(
    panels: Mapping[tuple[str, str], Sequence[Line]],
    path: Path,
    loops: Iterable[int] = (),
    for_a_paper: bool = False,
) -> None:
    """The panels are keyed by their title and by what their steps count.

    `loops` are the steps at which a loop began. Each but the first gets a dotted line.
    """
    shown = list(panels.items())[:MOST_PANELS] or [(("loss", "step"), [])]
    labels = {line.label for _, lines in shown for line in lines}
    has_bands = any(len(line.repeats) > 1 for _, lines in shown for line in lines)
    columns = min(len(shown), 2 if len(shown) == 4 else 3)
    rows = -(-len(shown) // columns)
    width = max(3.8 * columns, 4.6 if for_a_paper else 7.6)
    letters = int(15 * width)
    across = max(1, min(len(labels) + 1, letters // (8 + max(map(len, labels), default=0))))
    below = 0.65 + 0.2 * (-(-(len(labels) + 1) // across) + has_bands)  # inches, for the legend
    height = 2.6 * rows + below
    with _figure(path, width, height, dpi=200 if for_a_paper else 110) as figure:
        figure.subplots_adjust(0.7 / width, below / height, 0.98, 1 - 0.35 / height, 0.27, 0.42)
        legend = {}
        for index, ((title, axis), lines) in enumerate(shown):
            axes = figure.add_subplot(rows, columns, index + 1, xlabel=axis)
            (axes.set_ylabel if for_a_paper else axes.set_title)(_shorten(title, 40))
            axes.locator_params(axis="x", integer=True, nbins=6)
            for line in lines:
                legend[line.colour] = _draw(axes, line), _shorten(line.label, letters)
            for step in sorted(set(loops) - {0}) if axis == "step" else ():
                legend[sys.maxsize] = axes.axvline(step + 0.5, color="0.6", ls=":"), "next loop"
        if entries := [legend[colour] for colour in sorted(legend) if legend[colour][1]]:
            title = "Bands span the lowest and the highest repeat." if has_bands else ""
            figure.legend(
                *zip(*entries, strict=True), title=title, loc="lower center", ncols=across
            )


def _draw(axes: Any, line: Line) -> Any:
    """At each step, the repeats that have come so far are averaged."""
    import numpy as np

    repeats = [points for points in line.repeats if points[0]]
    steps = sorted({step for own, _ in repeats for step in own})
    values = np.array([np.interp(steps, *own, left=np.nan, right=np.nan) for own in repeats])
    colour = f"C{line.colour % 10}"
    if len(repeats) > 1:
        band = np.nanmin(values, axis=0), np.nanmax(values, axis=0)
        axes.fill_between(steps, *band, color=colour, alpha=0.2, linewidth=0)
    style = {"linestyle": DASHES[line.colour // 10 % 4], "marker": "." if len(steps) < 40 else ""}
    return axes.plot(steps, np.nanmean(values, axis=0) if repeats else [], color=colour, **style)[0]


def memory_rows(path: Path) -> Iterator[tuple[float, str, dict[str, float]]]:
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        for row in csv.DictReader(file):
            with suppress(ValueError, TypeError):  # a torn line
                sizes = {name: float(row[name]) for name in MEMORY_NAMES}
                yield float(row["seconds"]), row["label"], sizes


def plot_memory(rows: Iterable[tuple[float, str, dict[str, float]]], path: Path) -> None:
    """Rows are (seconds, label, sizes). However many there are, a bounded number is held."""
    points: list[tuple[float, dict[str, float]]] = []
    marks: list[tuple[float, str]] = []
    stride = 1
    for index, (seconds, label, sizes) in enumerate(rows):
        if index % stride:  # merged rows keep their highest values
            sizes = _highest(points.pop()[1], sizes)
        elif len(points) == 2000:
            pairs = zip(points[::2], points[1::2], strict=True)
            points = [(b[0], _highest(a[1], b[1])) for a, b in pairs]
            stride = stride * 2
        points.append((seconds, sizes))
        if label:
            marks = [*(marks[::2] if len(marks) > 400 else marks), (seconds, label)]
    end = points[-1][0] if points else 0
    unit = "hours" if end > 7200 else "minutes" if end > 300 else "seconds"
    scale = {"hours": 3600, "minutes": 60, "seconds": 1}[unit]
    with _figure(path, 8, 4.2) as figure:
        from matplotlib.collections import LineCollection

        axes = figure.add_subplot(xlabel=unit, ylabel="MiB")
        for key, name in MEMORY_NAMES.items():
            series = [sizes[key] for _, sizes in points]
            if any(series):
                times = [seconds / scale for seconds, _ in points]
                axes.step(times, series, where="pre", label=f"{name}, peak {max(series):,.0f} MiB")
        shown = marks if len(marks) <= 30 else [*marks[: -1 : len(marks) // 25], marks[-1]]
        place = -1.0
        along = axes.get_xaxis_transform()  # x in time, y in the axes' height
        lines = [[(seconds / scale, 0.0), (seconds / scale, 1.0)] for seconds, _ in shown]
        for number, (seconds, label) in enumerate(shown):  # slide labels apart
            room = 1.05 - (len(shown) - number) / 45
            place = min(max(place + 1 / 45, seconds / (end or 1)), room)
            lines[number].append((place * end / scale, 1.06))
            style: Any = {"rotation": 90, "ha": "center", "fontsize": 8, "transform": along}
            axes.text(place * end / scale, 1.08, _shorten(label, 22), **style)
        style = {"colors": "0.8", "linewidths": 0.6, "clip_on": False, "zorder": 0}
        axes.add_collection(LineCollection(lines, transform=along, **style), autolim=False)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
        longest = max((len(_shorten(label, 22)) for _, label in shown), default=0)
        figure.subplots_adjust(left=0.09, right=0.97, bottom=0.23, top=0.9 - 0.017 * longest)
        if points:
            figure.legend(loc="lower center", ncols=2)


def _highest(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
    return {name: max(size, second[name]) for name, size in first.items()}


def plot_confusion(counts: Any, classes: Sequence[str], path: Path) -> None:
    """`counts[true, predicted]`, shaded by each true class's share."""
    side = min(4 + 0.3 * len(classes), 14)
    with _figure(path, side, side, "constrained") as figure:
        axes = figure.add_subplot(xlabel="predicted", ylabel="true")
        shares = counts / counts.sum(1, keepdims=True).clip(1)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        if len(classes) <= 50:
            labels = [_shorten(name, 24) for name in classes]
            slant = {"rotation": 45, "ha": "right"} if max(map(len, labels)) > 3 else {}
            axes.set_xticks(range(len(labels)), labels, **slant)
            axes.set_yticks(range(len(labels)), labels)
            for true, predicted in zip(*counts.nonzero(), strict=True):
                colour = "white" if shares[true, predicted] > 0.5 else "black"
                text = str(counts[true, predicted])
                axes.text(predicted, true, text, color=colour, ha="center", va="center")
