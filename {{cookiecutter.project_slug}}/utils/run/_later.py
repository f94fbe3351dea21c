"""Metrics that are worked out for many steps at once, which spares each step their operations."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from ..training.tensors import map_tensors

MOST_STEPS, MOST_ELEMENTS = 64, 1 << 20  # that wait at a time
_EMPTY = Tensor()
Function = Callable[..., Sequence[Tensor]]


class Work:
    def __init__(self, function: Function, tensors: list[Tensor]) -> None:
        self.function, self.tensors = function, tensors

    @cached_property
    def results(self) -> Sequence[Tensor]:
        return self.function(*self.tensors)


class Later(Tensor):
    """One result of some work. Whatever is done with it, the work is done first."""

    work: Work
    place: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(now, (args, kwargs or {}))
        return func(*args, **kwargs)


def now(tensor: Tensor) -> Tensor:
    return tensor.work.results[tensor.place] if type(tensor) is Later else tensor


def put_off(function: Function, *tensors: Tensor, results: int) -> Sequence[Tensor]:
    """`function(*tensors)`, without gradients. Each result has an entry for each example.

    The results can be used like any tensors. But if they only go to `run.meters`, then `function`
    is called just once for many steps, with their examples joined.
    """
    work = Work(function, [one.detach() if one.requires_grad else one for one in tensors])
    later = [Tensor._make_subclass(Later, _EMPTY) for _ in range(results)]
    for place, one in enumerate(later):
        one.work, one.place = work, place
    return later


class Backlog:
    """Copies of the tensors of several steps. Keeping the tensors would fragment the CPU's heap."""

    def __init__(self, first: Work, places: dict[str, int]) -> None:
        steps = min(MOST_STEPS, MOST_ELEMENTS // max(1, *(one.numel() for one in first.tensors)))
        self._function, self._places, self._count = first.function, places, 0
        self._buffers = [one.new_empty((steps, *one.shape)) for one in first.tensors]
        self._slots = list(zip(*(buffer.unbind() for buffer in self._buffers), strict=True))

    def add(self, work: Work) -> bool:
        """False if there is no room."""
        if self._count == len(self._slots):
            return False
        for slot, tensor in zip(self._slots[self._count], work.tensors, strict=True):
            slot.copy_(tensor)
        self._count += 1
        return True

    def work_out(self) -> dict[str, Tensor]:
        count, self._count = self._count, 0
        if not count:
            return {}
        results = self._function(*(buffer[:count].flatten(0, 1) for buffer in self._buffers))
        return {name: results[place] for name, place in self._places.items()}
