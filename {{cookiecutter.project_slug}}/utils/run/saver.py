"""Saving in the background: training waits only while its state is copied."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ..training.tensors import map_tensors


class BackgroundSaver:
    """One write at a time, from one spare copy of the state that is reused."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="saver")
        self._pending: Future[Any] | None = None
        self._buffers: list[Tensor] = []

    def submit(self, copied: Any, write: Callable[[Any], object]) -> None:
        """Write the latest result of `copy`."""
        self.wait()
        self._pending = self._thread.submit(write, copied)

    def afterwards(self, action: Callable[[], object]) -> None:
        """Do something small once the write under way has ended, without waiting for either."""
        self._thread.submit(action)

    def wait(self) -> None:
        """Return once nothing is being written. A failed write is raised here."""
        pending = self._pending
        self._pending = None
        if pending is not None:
            pending.result()

    def check(self) -> None:
        """Raise a failed write without waiting for a running one."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def reserve(self, state: Any) -> None:
        """Get the spare copy's memory ahead of time: touching new pages costs more than copying."""
        tensors = [group[0] for group in _distinct_tensors(state) if _is_dense(group[0])]
        forms = [_form(tensor) for tensor in tensors]

        def allocate() -> None:
            self._buffers = [
                torch.zeros_like(torch.empty_strided(shape, strides, dtype=dtype))
                for shape, strides, dtype in forms
            ]

        self.wait()
        self._pending = self._thread.submit(allocate)

    def release(self) -> None:
        """Give the spare copy's memory back."""
        self.wait()
        self._buffers = []

    def copy(self, state: Any) -> Any:
        """Into the spare memory, and so over the copy before it."""
        self.wait()
        spare = self._buffers[::-1]
        self._buffers = []
        copies: dict[int, Any] = {}
        for group in _distinct_tensors(state):
            tensor = group[0].detach()
            if _is_dense(tensor):
                buffer = spare.pop() if spare else None
                if buffer is None or _form(buffer) != _form(tensor):
                    buffer = torch.empty_like(tensor, device="cpu")
                self._buffers.append(buffer.copy_(tensor))
            else:
                buffer = tensor.to("cpu", copy=True)
            copies |= dict.fromkeys(map(id, group), buffer)
        return copy.deepcopy(state, copies)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided


def _form(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], torch.dtype]:
    """With the strides: they decide which kernels run after a resume, and so the bits."""
    return tensor.shape, tensor.stride(), tensor.dtype


def _distinct_tensors(state: Any) -> list[list[Tensor]]:
    """Grouped by the memory that they show, so that tied weights stay one tensor."""
    groups: dict[object, list[Tensor]] = {}

    def note(tensor: Tensor) -> None:
        place = _is_dense(tensor) and tensor.data_ptr()  # a sharded tensor has none either
        key = (tensor.device, place, _form(tensor)) if place else id(tensor)
        groups.setdefault(key, []).append(tensor)

    map_tensors(note, state)
    return list(groups.values())
