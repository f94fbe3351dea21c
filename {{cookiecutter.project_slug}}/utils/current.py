"""`get_run()`: the live run, or a stand-in for a script that was started plainly."""

import itertools
import math
import multiprocessing
import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from .run import Run

_live: "list[Run]" = []
_was_asked_for = False


def get_run() -> "Run":
    """The run of the job in progress. Outside a job, loops pass through and nothing is stored."""
    global _was_asked_for
    _was_asked_for = True
    return _live[-1] if _live else cast("Run", _stand_in())


def is_live() -> bool:
    return bool(_live)


def was_asked_for() -> bool:
    return _was_asked_for


@contextmanager
def as_current(run: "Run") -> Iterator[None]:
    _live.append(run)
    try:
        yield
    finally:
        _live.pop()


@cache
def _stand_in() -> "_StandIn":
    if multiprocessing.current_process().name == "MainProcess":  # a loader's workers keep quiet
        line = f"python runs.py start {sys.argv[0]} ..."
        print(f"note: nothing is stored. For a run that can be resumed: {line}", file=sys.stderr)
    return _StandIn()


class _StandIn:
    """It cannot see a loader's batches, so here an epoch counts as one step."""

    resumed = is_logging = False

    def __init__(self) -> None:
        self.step = 0
        self.path = Path.cwd()
        self._last_step = math.inf

    @cached_property
    def device(self) -> Any:
        from .device import get_device

        return get_device("auto")

    def steps(self, total: Any, /, **state: Any) -> Iterator[Any]:
        if not isinstance(total, Iterable):
            total = itertools.count(1) if total == math.inf else range(1, total + 1)
        self._last_step = self.step + len(total) if isinstance(total, Sized) else math.inf
        for item in total:
            self.step += 1
            yield item

    epochs = steps

    def loader(self, loader: Any) -> Any:
        return loader

    def every(self, n: int | None) -> bool:
        return self.step == self._last_step or bool(n and self.step % n == 0)

    def get_step(self) -> int:
        return self.step

    def _do_nothing(self, /, *args: Any, **kwargs: Any) -> None:
        pass

    log = report = save_image = save_text = mark = ignore = end_step = restore_best = _do_nothing
