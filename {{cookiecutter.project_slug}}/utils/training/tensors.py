"""Reaching every tensor in a batch or a state, however it is nested."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and FSDP will have
    return module is not None and isinstance(tensor, module.DTensor)


def as_bytes(tensor: torch.Tensor) -> np.ndarray:
    """For hashing, whatever its type, layout and device."""
    flat = tensor.detach().to_dense().flatten().contiguous()
    flat = flat.as_strided(flat.shape, (1,))  # a single number counts as contiguous with any stride
    return flat.view(torch.uint8).cpu().numpy()


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Of its bits and their order, worked out where it lies. Of a sharded one, this rank's part."""
    tensor = tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]
    flat = tensor.detach().to_dense().flatten().contiguous()
    bits = flat.view({1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    if flat.is_floating_point() and (rows := len(bits) // 1024) > 16:  # much quicker, and enough
        sums = bits[: 1024 * rows].view(rows, 1024).sum(1, dtype=bits.dtype)
        bits = torch.cat([sums, bits[1024 * rows :]])
    return (bits * torch.arange(1, len(bits) + 1, device=bits.device)).sum()


def map_tensors(function: Callable[[torch.Tensor], Any], sample: Any) -> Any:
    """Apply `function` to every tensor in nested containers, each of which keeps its type."""
    if isinstance(sample, torch.Tensor):
        return function(sample)
    if type(sample) is list and len(sample) > 100 and set(map(type, sample)) <= {int, float, str}:
        return list(sample)  # a long history is quick to copy
    if isinstance(sample, list | tuple):
        items = [map_tensors(function, item) for item in sample]
        if isinstance(sample, torch.nn.utils.rnn.PackedSequence):
            items[1] = sample.batch_sizes  # must stay on the CPU
        return type(sample)(*items) if hasattr(sample, "_fields") else type(sample)(items)
    if isinstance(sample, Mapping):
        values = {key: map_tensors(function, value) for key, value in sample.items()}
        if not isinstance(sample, MutableMapping):
            return type(sample)(values)  # type: ignore[call-arg]
        # A plain copy of a hand-written mapping would share its storage with the original.
        result = copy.copy(sample) if hasattr(sample, "copy") else copy.deepcopy(sample)
        for key, value in values.items():
            result[key] = value
        return result
    if dataclasses.is_dataclass(sample) and not isinstance(sample, type):
        sample = copy.copy(sample)
        for field in dataclasses.fields(sample):
            value = map_tensors(function, getattr(sample, field.name))
            object.__setattr__(sample, field.name, value)  # also for frozen ones
    return sample


def note_as_data(values: object) -> None:
    """Saves need not read this tensor again, until one of torch's operations writes to it."""
    if isinstance(values, torch.Tensor) and not values.is_inference():
        vars(values)["version_as_data"] = values._version


def is_untouched_data(values: object) -> bool:
    noted = vars(values).get("version_as_data") if isinstance(values, torch.Tensor) else None
    return isinstance(values, torch.Tensor) and noted is not None and noted == values._version
