"""What a person sees of a run: a bar on a terminal, plain lines anywhere else."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from ..base.text import format_duration, format_scores
from ..meters import AverageMeter, ProgressMeter
from ..records import Row
from ..records.logs import FILE_ONLY

log = logging.getLogger(__name__)
T = TypeVar("T")


class Progress:
    """`per_epoch` is 0 for a loop that is not in rounds, and `total` is 0 while it is unknown."""

    def __init__(self, start: int, total: int, per_epoch: int, show_bar: bool) -> None:
        self.total, self.per_epoch = total, per_epoch
        self.step_time, self.data_time = AverageMeter("time", ":.4f"), AverageMeter("data", ":.4f")
        self._meters: dict[str, AverageMeter] = {}
        self._began, self._drawn = time.perf_counter(), 0.0
        self._bar = _start_bar(start, total) if show_bar and sys.stdout.isatty() else None
        if self._bar:
            sys.addaudithook(self._make_way_for_a_prompt)

    def _make_way_for_a_prompt(self, event: str, _arguments: object) -> None:
        if event in ("builtins.breakpoint", "pdb.Pdb", "builtins.input"):
            self.close()

    def timed(self, steps: Iterable[T]) -> Iterator[T]:
        """Measures the wait for each step's data; `step_done` measures the whole step."""
        self._began = time.perf_counter()
        for step in steps:
            self.data_time.update(time.perf_counter() - self._began)
            yield step
            self._began = time.perf_counter()

    def step_done(self, step: int) -> None:
        now = time.perf_counter()
        self.step_time.update(now - self._began)
        if self._bar and now - self._drawn > 0.05:
            unit, size = ("epoch", self.per_epoch) if self.per_epoch else ("step", 1)
            position = f"{unit} {-(-step // size)}/{-(-self.total // size) or '?'}"
            self._bar.update(0, completed=step, description=position)
            self._drawn = now

    def status(self, text: str) -> None:
        if self._bar:
            self._bar.update(0, description=text)

    def show(self, row: Row) -> None:
        step, split = row["step"], row["split"]
        has_epoch = type(row.get("epoch")) is int  # one that the script logs itself is a float
        place = ("step", "split", "epoch") if has_epoch else ("step", "split")
        epoch = f"epoch {row['epoch']}  " if has_epoch else ""
        scores = {key: value for key, value in row.items() if key not in place}
        if split != "train":
            log.info(f"{epoch}step {step}  {split}  {format_scores(scores)}")
            return
        eta = f"eta {format_duration((self.total - step) * self.step_time.avg)}"
        eta = eta if self.total else ""
        if self.per_epoch:
            for name, value in scores.items():
                self._meters.setdefault(name, AverageMeter(name, ":.4g")).update(value)
            meters = [*self._meters.values(), self.step_time, self.data_time, eta]
            position = ProgressMeter(self.per_epoch, meters, f"Epoch: [{row['epoch']}]")
            line = position.line((step - 1) % self.per_epoch + 1)
            if step % self.per_epoch == 0:
                self._meters.clear()  # the averages in brackets are the epoch's
        else:
            position_text = f"{epoch}step {step}/{self.total or '?'}"
            line = "  ".join(filter(None, [position_text, format_scores(scores), eta]))
        log.info(line, extra=FILE_ONLY if self._bar else None)
        if self._bar:
            self._bar.update(0, scores=format_scores(scores))

    def log_speed(self, examples_per_step: float) -> None:
        if self.step_time.count and not examples_per_step:
            log.info(f"{1 / self.step_time.avg:,.1f} steps/s")
        elif self.step_time.count:
            share = self.data_time.sum / self.step_time.sum
            speed = examples_per_step / self.step_time.avg
            log.info(f"{speed:,.0f} examples/s, {share:.0%} of training time waiting for data")
            if share > 0.3:
                log.info("hint: loading is slow; more workers (workers=4) prepare batches ahead")

    def close(self) -> None:
        if self._bar:
            with suppress(OSError):  # the terminal has hung up
                self._bar.stop()
            self._bar = None


def _start_bar(start: int, total: int) -> Any:
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=12),
        progress.TaskProgressColumn(),
        "eta",
        progress.TimeRemainingColumn(),
        progress.TextColumn(
            "{task.fields[scores]}", markup=False, table_column=Column(no_wrap=True, ratio=1)
        ),
        console=Console(soft_wrap=True),  # so that a printed command can be pasted
        refresh_per_second=5,
        transient=True,
        expand=True,
    )
    bar.add_task("starting", total=total or None, completed=start, scores="")
    bar.start()
    return bar
