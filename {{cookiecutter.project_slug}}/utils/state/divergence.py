"""Noticing non-finite losses and weights, without waiting for the device on every step."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..base.errors import UserError
from ..training.distributed import gather

ADVICE = "Earlier checkpoints are whole. Try a lower learning rate, or clip the gradients."


class Diverged(UserError):
    pass


def check_loss(first_bad_step: int | None) -> None:
    """All ranks must call it."""
    if steps := [step for step in gather(first_bad_step) if step is not None]:
        raise Diverged(f"training diverged: the loss is non-finite at step {min(steps)}. {ADVICE}")


def non_finite(state: Any, name: str = "") -> Iterator[str]:
    """The dotted names of the tensors in `state` that hold a NaN or an infinity."""
    if isinstance(state, Mapping | list | tuple):
        for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from non_finite(value, f"{name}.{key}" if name else str(key))
    elif torch.nn.parameter.is_lazy(state):  # it has no values yet
        return
    elif torch.is_tensor(state) and state.layout != torch.strided:
        yield from non_finite(state.to_sparse().coalesce().values(), name)
    elif torch.is_tensor(state) and state.is_floating_point() and state.numel():
        extremes = state.detach().aminmax()  # unlike isfinite, this makes no large tensor
        if not all(map(math.isfinite, extremes)):
            yield name
