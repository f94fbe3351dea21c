"""From the live state to a file: it is gathered from all ranks, copied, and written by a thread.

Training waits only for the copy. A checkpoint holds rank 0's state, and beside it what differs.
"""

import copy
import hashlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..checkpoint import State
from ..records.checkpoint_file import VARIABLES
from ..training import distributed
from ..training.tensors import as_bytes, checksum, is_sharded, map_tensors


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


def rank_differences(state: State, owners: dict[str, Any]) -> dict[int, State]:
    """On rank 0, each other rank's entries that are not like its own. All ranks must call it."""
    if distributed.get_world_size() == 1:
        return {}
    parts = _comparable_parts(state, owners)
    marks = {place: _mark(part, owners.get(place[0])) for place, part in parts.items()}
    first = distributed.gather(marks)[0]
    own = {place: part for place, part in parts.items() if marks[place] != first.get(place)}
    gathered: Any = [None] * distributed.get_world_size() if distributed.is_main_process() else None
    dist.gather_object(map_tensors(lambda tensor: tensor.detach().cpu(), own), gathered)
    return {rank: entries for rank, entries in enumerate(gathered or []) if entries}


def take_own_rank(state: State, by_rank: dict[int, Any]) -> None:
    """Put this rank's entries in the place of rank 0's."""
    for (name, *key), part in by_rank.get(distributed.get_rank(), {}).items():
        if key:
            state[name][key[0]] = part
        else:
            state[name] = part


def _comparable_parts(state: State, owners: dict[str, Any]) -> dict[Any, Any]:
    """A module goes tensor by tensor: its BatchNorm statistics differ where its weights agree."""
    parts: dict[Any, Any] = {}
    for name, value in state.items():
        owner = owners.get(name)
        if isinstance(owner, nn.Module) or name == VARIABLES:
            parts |= {(name, key): part for key, part in value.items() if part is not None}
        elif not any(
            is_sharded(p) for g in getattr(owner, "param_groups", ()) for p in g["params"]
        ):
            parts[name,] = value
    return parts


def _mark(part: Any, owner: Any) -> str:
    """Weights get a checksum where they lie, since hashing them would hold up training."""

    def total(tensor: Tensor) -> Any:
        return tensor.dtype, checksum(tensor).item()

    def digest(tensor: Tensor) -> str:
        return hashlib.sha256(as_bytes(tensor).data).hexdigest()

    is_large = isinstance(owner, nn.Module | torch.optim.Optimizer)
    if isinstance(part, Tensor) and part.is_floating_point():
        is_large = is_large or part.numel() > 1 << 20
    return hashlib.sha256(
        repr(map_tensors(total if is_large else digest, part)).encode()
    ).hexdigest()
