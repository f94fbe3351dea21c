"""Leaving frozen parameters out of a checkpoint, and checking those that take their place."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import require
from .tensors import as_bytes, is_sharded

ENTRY = "run.frozen"  # in a checkpoint: by module, the hash of each tensor that is left out
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class FrozenParameters:
    """Those of a module that need no gradient. All ranks must make the same calls."""

    def __init__(self, module: nn.Module) -> None:
        named = module.named_parameters(remove_duplicate=False)
        self._tensors = {name: tensor for name, tensor in named if not tensor.requires_grad}
        self._sums = {name: _quick_sum(tensor) for name, tensor in self._tensors.items()}
        self._hashes = {name: _hash(tensor) for name, tensor in self._tensors.items()}

    def unchanged(self) -> dict[str, str]:
        """With their hashes. One that changes without a gradient, as an EMA does, must be saved."""
        return {
            name: self._hashes[name]
            for name, tensor in self._tensors.items()
            if _quick_sum(tensor) == self._sums[name]
        }


def left_out(checkpoint: Mapping[str, Any], name: str = "model") -> dict[str, str]:
    return checkpoint.get(ENTRY, {}).get(name, {})


def stand_ins(module: nn.Module, hashes: Mapping[str, str]) -> dict[str, Tensor]:
    """The module's own tensors for those that were left out, provided that they are the same."""
    own = module.state_dict() if hashes else {}
    wrong = [name for name in hashes if name not in own or _hash(own[name]) != hashes[name]]
    require(
        not wrong,
        f"the checkpoint leaves out its frozen weights, and {len(wrong)} of those that were built "
        f"now are not the same, such as {', '.join(wrong[:2])}. Put back the pretrained weights "
        "or those that the run began with; `runs.py show` gives a hub model's revision.",
    )
    return {name: own[name] for name in hashes}


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def _hash(tensor: Tensor) -> str:
    return hashlib.sha256(as_bytes(_whole(tensor)).data).hexdigest()[:16]


def _quick_sum(tensor: Tensor) -> int:
    """Of its bits, where it lies. Hashing at every save would hold up training."""
    kind = INTEGERS.get(tensor.element_size(), torch.int64)
    return int(_whole(tensor.detach()).view(kind).sum(dtype=kind))
