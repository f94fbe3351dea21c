"""What the benchmarks share: a freshly generated project, and a way to state a result."""

import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from cookiecutter.main import cookiecutter
from torch.optim.optimizer import register_optimizer_step_post_hook

REPO = Path(__file__).resolve().parent.parent


@contextmanager
def fresh_project() -> Iterator[Path]:
    """Generates a project, makes it importable and works inside it."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(cookiecutter(str(REPO), no_input=True, output_dir=scratch))
        sys.path.insert(0, str(root))
        os.chdir(root)
        try:
            yield root
        finally:
            os.chdir(REPO)


def seconds_to_run(*arguments: str, status: int = 0) -> float:
    started = time.perf_counter()
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if result.returncode != status:
        sys.exit(result.stdout + result.stderr)
    return time.perf_counter() - started


def median_interval(values: Sequence[float], digits: int = 3) -> str:
    """The median, and the two values that enclose the true one with 95% confidence."""
    ordered, size = sorted(values), len(values)
    chances = itertools.accumulate(math.comb(size, n) / 2**size for n in range(size))
    skipped = max(0, sum(chance <= 0.025 for chance in chances) - 1)
    return spread(ordered[skipped : size - skipped], digits)


class Turns:
    """Lets a baseline take a few steps after every few of another loop, whatever that loop is.

    Both then meet the same state of the machine. The baseline is charged its own thread's CPU time,
    and the other loop all the rest of the process's. On a GPU, both go by the clock.
    """

    STEPS = 10

    def __init__(self, baseline_step: Callable[[], object], on_gpu: bool = False) -> None:
        self._baseline_step, self._on_gpu = baseline_step, on_gpu
        self._began = self._baseline_seconds = 0.0
        self._steps, self._is_baselines_turn = -1, False
        self.ratio = self.step_seconds = math.nan  # as of the latest turn

    def __enter__(self) -> "Turns":
        self._hook = register_optimizer_step_post_hook(self._after_a_step)
        return self

    def __exit__(self, *_: object) -> None:
        self._hook.remove()

    def _now(self, cpu_clock: Callable[[], float]) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() if self._on_gpu else cpu_clock()

    def _after_a_step(self, *_: object) -> None:
        if self._is_baselines_turn:
            return
        self._steps += 1
        if not self._steps:
            self._began = self._now(time.process_time)
        elif self._steps % self.STEPS == 0:
            is_deterministic = torch.are_deterministic_algorithms_enabled()
            torch._C._set_deterministic_algorithms(
                False
            )  # the public call would cost the loop time
            self._is_baselines_turn, began = True, self._now(time.thread_time)
            with torch.enable_grad():
                for _step in range(self.STEPS):
                    self._baseline_step()
            self._baseline_seconds += self._now(time.thread_time) - began
            self._is_baselines_turn = False
            torch._C._set_deterministic_algorithms(is_deterministic)
            self.step_seconds = self._baseline_seconds / self._steps
            self.ratio = self.ratio_so_far()

    def ratio_so_far(self) -> float:
        """With whatever the loop has done since its last step."""
        spent = self._now(time.process_time) - self._began - self._baseline_seconds
        return spent / (self._steps * self.step_seconds)


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, then the lowest and the highest."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
