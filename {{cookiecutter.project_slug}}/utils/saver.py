"""Saving in the background: training waits only while its state is copied."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from utils.device import map_tensors


class BackgroundSaver:
    """One write at a time, from one spare copy of the state that is reused."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="saver")
        self._pending: Future[Any] | None = None
        self._buffers: list[Tensor] = []

    def save(self, state: Any, write: Callable[[Any], object]) -> None:
        self.wait()
        self._pending = self._thread.submit(write, self._copy(state))

    def wait(self) -> None:
        """Return once nothing is being written. A failed write is raised here."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def check(self) -> None:
        """Raise a failed write without waiting for a running one."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def reserve(self, state: Any) -> None:
        """Get the spare copy's memory ahead of time: touching new pages costs more than copying."""
        kinds = [(group[0].shape, group[0].dtype) for group in _distinct_tensors(state)]

        def allocate() -> None:
            self._buffers = [torch.zeros(shape, dtype=dtype) for shape, dtype in kinds]

        self.wait()
        self._pending = self._thread.submit(allocate)

    def _copy(self, state: Any) -> Any:
        spare, self._buffers = self._buffers[::-1], []
        copies: dict[int, Any] = {}
        for group in _distinct_tensors(state):
            tensor, buffer = group[0], spare.pop() if spare else None
            if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                buffer = torch.empty(tensor.shape, dtype=tensor.dtype)
            self._buffers.append(buffer.copy_(tensor.detach()))
            copies |= dict.fromkeys(map(id, group), buffer)
        return copy.deepcopy(state, copies)


def _distinct_tensors(state: Any) -> list[list[Tensor]]:
    """Grouped by the memory that they show, so that tied weights stay one tensor."""
    groups: dict[object, list[Tensor]] = {}

    def note(tensor: Tensor) -> None:
        place = tensor.data_ptr() or id(tensor)  # a sharded tensor has no address
        key = (tensor.device, place, tensor.dtype, tensor.shape, tensor.stride())
        groups.setdefault(key, []).append(tensor)

    map_tensors(note, state)
    return list(groups.values())
