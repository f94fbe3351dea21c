"""State that differs between ranks. A checkpoint has rank 0's, and beside it what differs."""

import hashlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..checkpoint import State
from ..training import distributed
from ..training.tensors import as_bytes, checksum, is_sharded, map_tensors


def differences(state: State, owners: dict[str, Any]) -> dict[int, State]:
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


def take_own(state: State, by_rank: dict[int, Any]) -> None:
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
        if isinstance(owner, nn.Module):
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
    return hashlib.sha256(
        repr(map_tensors(total if is_large else digest, part)).encode()
    ).hexdigest()
