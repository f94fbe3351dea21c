"""The meters of a run's steps: one operation for each value, and no wait for the device."""

import math
from typing import Any

import torch
from torch import Tensor

from ..meters import MetricLogger, SmoothedValue, total_and_count
from ._later import Backlog, Later, now
from ._later import put_off as put_off

SLOTS = 2048  # values between two reads, at most
_MOST_BACKLOGS = 4  # one for each function and shape of batch


class StepMeters(MetricLogger):
    """Sums each tensor into a slot of one buffer, and reads the buffer when the meters are read.

    Keeping the tensors themselves would fragment the CPU's heap.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(window_size=1)
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self._buffer = torch.zeros(SLOTS, dtype=dtype, device=device)
        self._slots = self._buffer.unbind()
        self._unread: list[tuple[int, str, float | None, float, float]] = []
        self._non_finite: dict[str, int] = {}
        self._backlogs: dict[object, Backlog] = {}
        self._waiting: list[object] = []  # the key of the one that is in use, if any
        self.step = 0  # the one in progress

    def update(self, n: float | None = None, **values: Any) -> None:
        later = {name: value for name, value in values.items() if type(value) is Later}
        waiting = later if later and self._can_wait(later, n) else ()
        for name, value in values.items():
            if value is not None and name not in waiting:
                self._add(name, now(value), n)

    def _can_wait(self, later: dict[str, Later], n: float | None) -> bool:
        """The first of a row never does, which gives its metrics their place in the row."""
        work, *others = {one.work for one in later.values()}
        if others or n not in (None, work.tensors[0].shape[0]):  # as for a filler, which counts 0
            return False
        places = {name: one.place for name, one in later.items()}
        key = work.function, *places.items(), *[(one.shape, one.dtype) for one in work.tensors]
        if key in self._waiting and self._backlogs[key].add(work):
            return True
        self._catch_up()
        if key not in self._backlogs and len(self._backlogs) < _MOST_BACKLOGS:
            self._backlogs[key] = Backlog(work, places)
        self._waiting = [key] if key in self._backlogs else []
        return False

    def _catch_up(self) -> None:
        waiting, self._waiting = self._waiting, []
        for key in waiting:
            self.update(None, **self._backlogs[key].work_out())

    def _add(self, name: str, value: Any, n: float | None) -> None:
        if len(self._unread) == SLOTS:
            self._read()
        if isinstance(value, Tensor) and value.device == self._buffer.device:
            slot, size = self._slots[len(self._unread)], value.numel()
            torch.sum(value.detach(), None, dtype=slot.dtype, out=slot)
            count = size if n is None else n
            self._unread.append((self.step, name, None, count if size == 1 else 1, count))
        else:
            total, count = total_and_count(value, n)
            self._unread.append((self.step, name, float(total), 1, count))

    def _read(self) -> None:
        self._catch_up()
        unread, self._unread = self._unread, []
        sums = self._buffer[: len(unread)].tolist() if unread else []
        for (step, name, number, factor, count), summed in zip(unread, sums, strict=True):
            total = (summed if number is None else number) * factor
            self._meters[name].add(total, count)
            if count and not math.isfinite(total):
                self._non_finite.setdefault(name, step)

    @property
    def meters(self) -> dict[str, SmoothedValue]:
        self._read()
        return self._meters

    @meters.setter
    def meters(self, meters: dict[str, SmoothedValue]) -> None:
        self._meters = meters

    def take_non_finite(self) -> dict[str, int]:
        """The first step at which each name was not finite, since the last call."""
        self._read()
        found, self._non_finite = self._non_finite, {}
        return found
