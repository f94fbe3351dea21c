"""A torch.profiler trace of a few steps."""

import logging
from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

import torch

from ..base.text import short_path

log = logging.getLogger(__name__)
T = TypeVar("T")
SKIPPED = 2
TRACED = 5  # the first steps allocate and compile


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
