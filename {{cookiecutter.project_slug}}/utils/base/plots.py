"""The pictures: curves, memory and a confusion matrix. matplotlib is imported on first use."""

import csv
import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .files import atomic_open

Row = Mapping[str, Any]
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
}


@contextmanager
def _figure(path: Path, width: float, height: float, layout: Any = None) -> Iterator[Any]:
    """An automatic layout doubles the drawing time, so the pictures of every run go without."""
    for name in ("matplotlib", "PIL"):  # or a script's own log gets pages of their debugging
        logging.getLogger(name).setLevel(logging.WARNING)
    import matplotlib
    from matplotlib.figure import Figure  # not pyplot, which keeps figures and may open windows

    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # as of a letter that the font lacks
        figure = Figure(figsize=(width, height), dpi=110, layout=layout)
        yield figure
        with atomic_open(path) as file:
            figure.savefig(file, format="png", pil_kwargs={"compress_level": 3})


def _shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def plot_curves(runs: Mapping[str, Sequence[Row]], path: Path, loops: Iterable[int] = ()) -> None:
    """A panel for each metric. Several runs get a colour each; training lines are faint.

    `loops` are the steps at which a loop began. Each but the first gets a dotted line.
    """
    joins = sorted(set(loops) - {0})
    rows = [row for history in runs.values() for row in history if row["split"] != "test"]
    rows = rows or [row for history in runs.values() for row in history]
    names = list(
        dict.fromkeys(k for row in rows for k in row if k not in ("step", "epoch", "split"))
    )
    names = names[:12] or ["loss"]
    splits = list(dict.fromkeys(["train", "val", *(row["split"] for row in rows)]))
    scored = {name for row in rows if row["split"] != "train" for name in row}
    columns = min(len(names), 2 if len(names) == 4 else 3)
    lines = -(-len(names) // columns)
    below = 0.65 + 0.2 * (len(runs) + (len(runs) > 1))  # inches, for the legend
    height = 2.6 * lines + below
    with _figure(path, max(7.6, 3.8 * columns), height) as figure:
        figure.subplots_adjust(0.08, below / height, 0.98, 1 - 0.35 / height, 0.27, 0.42)
        legend = {}
        for index, name in enumerate(names):
            axes = figure.add_subplot(lines, columns, index + 1, title=name, xlabel="step")
            axes.locator_params(axis="x", integer=True, nbins=6)
            for number, (label, history) in enumerate(runs.items()):
                for shade, split in enumerate(splits):
                    points = [r for r in history if r["split"] == split and r.get(name) is not None]
                    if not points:
                        continue
                    points = points[:: 1 + len(points) // 2000]
                    (line,) = axes.plot(
                        [row["step"] for row in points],
                        [row[name] for row in points],
                        color=f"C{number if len(runs) > 1 else shade}",
                        alpha=0.35 if split == "train" and name in scored else 1,
                        linestyle="--" if shade > 1 and len(runs) > 1 else "-",
                        marker="." if len(points) < 40 else "",
                    )
                    key = split if len(runs) == 1 else _shorten(label, 110)
                    if key not in legend or shade == 1:
                        legend[key] = line
            for step in joins:
                legend["next loop"] = axes.axvline(step + 0.5, color="0.6", linestyle=":")
        title = "solid: validation, faint: training" if len(runs) > 1 and scored else None
        place = {"loc": "lower center", "ncols": len(splits) + 1 if len(runs) == 1 else 1}
        figure.legend(list(legend.values()), list(legend), title=title, **place)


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
