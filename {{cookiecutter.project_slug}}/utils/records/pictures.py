"""curves.png and memory.png, drawn from what a run's folder holds."""

from contextlib import suppress

from ..base.errors import UserError
from ..base.plots import memory_rows, plot_curves, plot_memory
from .metrics_file import thinned
from .record import RunRecord


def draw_pictures(run: RunRecord) -> None:
    with suppress(UserError, OSError):  # pictures are not worth failing for
        plot_memory(memory_rows(run.path / "memory.csv"), run.path / "memory.png")
        if rows := thinned(run.rows(), run.data["step"]):
            plot_curves({"": rows}, run.path / "curves.png", run.data.get("loops", ()))
