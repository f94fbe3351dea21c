"""curves.png and memory.png, drawn from what a run's folder holds."""

from collections import defaultdict
from contextlib import suppress

from ..base.errors import UserError
from ..base.plots import Line, memory_rows, plot_curves, plot_memory
from .curves import curves_of
from .record import RunRecord

POINTS = 2000  # of one line


def draw_pictures(run: RunRecord) -> None:
    with suppress(UserError, OSError):  # pictures are not worth failing for
        plot_memory(memory_rows(run.path / "memory.csv"), run.path / "memory.png")
        curves = curves_of(run)
        curves = [
            c for c in curves if len(c.steps) > 1 or c.split_and_metric[0] != "test"
        ] or curves
        splits = [*dict.fromkeys(["train", "val", *(one.split_and_metric[0] for one in curves)])]
        panels = defaultdict(list)
        for curve in curves:
            split, metric = curve.split_and_metric
            line = Line(split, splits.index(split), [curve.thinned(POINTS)])
            panels[metric, curve.axis].append(line)
        if panels:
            plot_curves(panels, run.path / "curves.png", run.data.get("loops", ()))
