"""Reaching every tensor in a batch or a state, however it is nested."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def map_tensors(function: Callable[[torch.Tensor], Any], sample: Any) -> Any:
    """Apply `function` to every tensor in nested containers, each of which keeps its type."""
    if isinstance(sample, torch.Tensor):
        return function(sample)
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
