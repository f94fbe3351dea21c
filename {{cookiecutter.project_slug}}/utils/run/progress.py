"""Watching a run: a bar on a terminal, plain lines anywhere else, and a profiler's trace."""

import logging
import sys
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..base.text import format_duration, format_scores, short_path
from ..meters import AverageMeter
from ..records.logs import FILE_ONLY
from ..records.record import Row

log = logging.getLogger(__name__)


SKIPPED = 2
TRACED = 5  # the first steps allocate and compile
T = TypeVar("T")


class Progress:
    """`total` is the step at which the loop ends, or 0 while that is unknown."""

    def __init__(self, start: int, total: int, show_bar: bool) -> None:
        self.total = total
        self.step_time = AverageMeter("time")
        self.data_time = AverageMeter("data")
        self._began = time.perf_counter()
        self._drawn = 0.0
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
            self._bar.update(0, completed=step, description=self._position(step))
            self._drawn = now

    def _position(self, step: int) -> str:
        return f"step {step}/{self.total or '?'}"

    def show(self, row: Row) -> None:
        """As in: epoch 3  step 50/460  train  loss 0.31  eta 0:00:04"""
        scores = dict(row)
        step = scores.pop("step")
        split = scores.pop("split")
        words = [self._position(step), split]
        if type(scores.get("epoch")) is int:  # one that the script logs itself is a float
            words.insert(0, f"epoch {scores.pop('epoch')}")
        if scores:
            words.append(format_scores(scores))
        if split == "train" and self.total:
            words.append(f"eta {format_duration((self.total - step) * self.step_time.avg)}")
        if split == "train" and self._bar:
            self._bar.update(0, scores=format_scores(scores))
            log.info("  ".join(words), extra=FILE_ONLY)
        else:
            log.info("  ".join(words))

    def log_speed(self, examples_per_step: float) -> None:
        if not self.step_time.count:
            return
        if not examples_per_step:
            log.info(f"{1 / self.step_time.avg:,.1f} steps/s")
            return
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


def profiled(steps: Iterator[T], count: int, path: Path) -> Generator[T, None, None]:
    """Pass on `count` steps, tracing a few near the start."""
    yield from islice(steps, min(SKIPPED, max(0, count - 1)))
    profiler = torch.profiler.profile(record_shapes=True)
    try:
        with profiler:
            yield from islice(steps, TRACED)
    finally:  # also when the run ends first
        profiler.export_chrome_trace(str(path))
        log.info(f"profile: open {short_path(path)} in ui.perfetto.dev")
    yield from steps
