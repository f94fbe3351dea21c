"""The meters of a run's steps: one operation for each value, and no wait for the device."""

import math
from typing import Any

import torch
from torch import Tensor

from ..meters import MetricLogger, SmoothedValue, total_and_count

SLOTS = 2048  # values between two reads, at most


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
        self.step = 0  # the one in progress

    def update(self, n: float | None = None, **values: Any) -> None:
        for name, value in values.items():
            if value is not None:
                self._add(name, value, n)

    def _add(self, name: str, value: Any, n: float | None) -> None:
        if len(self._unread) == SLOTS:
            self._read()
        if isinstance(value, Tensor) and value.device == self._buffer.device:
            slot = self._slots[len(self._unread)]
            size = value.numel()
            torch.sum(value.detach(), None, dtype=slot.dtype, out=slot)
            count = size if n is None else n
            self._unread.append((self.step, name, None, count if size == 1 else 1, count))
        else:
            total, count = total_and_count(value, n)
            self._unread.append((self.step, name, float(total), 1, count))

    def _read(self) -> None:
        unread = self._unread
        self._unread = []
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
        found = self._non_finite
        self._non_finite = {}
        return found
