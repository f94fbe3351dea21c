"""Metrics that are worked out for many steps at once, which spares each step their operations."""

from collections.abc import Callable

from torch import Tensor

MOST_STEPS, MOST_ELEMENTS = 64, 1 << 20  # that wait at a time


class Later:
    """A value for `run.meters.update`, such as `Later(accuracy, logits.detach(), labels)`.

    `function` gets the tensors of several steps joined. It returns metrics by name, each with an
    entry for each example.
    """

    def __init__(self, function: Callable[..., dict[str, Tensor]], *tensors: Tensor) -> None:
        self.function, self.tensors = function, tensors


class Backlog:
    """Copies of the tensors of several steps. Keeping the tensors would fragment the CPU's heap."""

    def __init__(self, first: Later) -> None:
        steps = min(MOST_STEPS, MOST_ELEMENTS // max(1, *(one.numel() for one in first.tensors)))
        self._function, self._count = first.function, 0
        self._buffers = [one.new_empty((steps, *one.shape)) for one in first.tensors]
        self._slots = list(zip(*(buffer.unbind() for buffer in self._buffers), strict=True))

    def add(self, later: Later) -> bool:
        """False if there is no room."""
        if self._count == len(self._slots):
            return False
        for slot, tensor in zip(self._slots[self._count], later.tensors, strict=True):
            slot.copy_(tensor)
        self._count += 1
        return True

    def work_out(self) -> dict[str, Tensor]:
        count, self._count = self._count, 0
        joined = (buffer[:count].flatten(0, 1) for buffer in self._buffers)
        return self._function(*joined) if count else {}
