"""Noticing non-finite losses and weights, without waiting for the device on every step."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from utils.distributed import gather
from utils.errors import UserError

ADVICE = "Earlier checkpoints are whole. Try a lower optimizer.lr, or clip_norm=1."


class LossWatch:
    """Copies the loss meter's running total after each step, and reads the copies only later.

    They go into one buffer: a small tensor kept from every step would fragment the CPU's heap.
    """

    def __init__(self, steps_between_checks: int, device: torch.device) -> None:
        self._totals = torch.zeros(steps_between_checks, device=device)
        self._steps: list[int] = []

    def note(self, step: int, running_total: Any) -> None:
        self._totals[len(self._steps)] = running_total
        self._steps.append(step)

    def check(self) -> None:
        """All ranks must call it."""
        noted = zip(self._steps, self._totals[: len(self._steps)].tolist(), strict=True)
        first = next((step for step, total in noted if not math.isfinite(total)), None)
        self._steps = []
        if steps := [step for step in gather(first) if step is not None]:
            raise UserError(
                f"training diverged: the loss is non-finite at step {min(steps)}. {ADVICE}"
            )


def non_finite(state: Any, name: str = "") -> Iterator[str]:
    """The dotted names of the tensors in `state` that hold a NaN or an infinity."""
    if isinstance(state, Mapping | list | tuple):
        for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from non_finite(value, f"{name}.{key}" if name else str(key))
    elif torch.is_tensor(state) and state.layout != torch.strided:
        yield from non_finite(state.to_sparse().coalesce().values(), name)
    elif torch.is_tensor(state) and state.is_floating_point() and state.numel():
        extremes = state.aminmax()  # unlike isfinite, this makes nothing of the tensor's size
        if not all(map(math.isfinite, extremes)):
            yield name
