"""Muon (Jordan et al., 2024) for matrices and kernels, and AdamW for the other parameters.

It needs fewer steps than AdamW alone. torch's own Muon takes neither kernels nor vectors.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.errors import require


def orthogonalize(matrix: Tensor) -> Tensor:
    """Brings every singular value near 1, by Newton-Schulz steps with Muon's coefficients."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T  # the products below are then the smaller ones
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(4):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


class Muon(torch.optim.Optimizer):
    def __init__(
        self, params: Iterable[Tensor], lr: float, betas: Sequence[float], weight_decay: float
    ) -> None:
        valid = min(lr, weight_decay) >= 0 and [0 <= beta < 1 for beta in betas] == [True, True]
        require(valid, "Muon needs lr and weight_decay of 0 or more, and two betas in [0, 1)")
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    direction = _direction(parameter.grad, self.state[parameter], *group["betas"])
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(direction, alpha=group["lr"])


def _direction(gradient: Tensor, state: dict[str, Any], beta1: float, beta2: float) -> Tensor:
    if not state:
        state |= {"count": 0, "mean": torch.zeros_like(gradient)}
        state |= {"square": torch.zeros_like(gradient)} if gradient.ndim < 2 else {}
    state["count"] += 1
    mean = state["mean"].lerp_(gradient, 1 - beta1)
    if gradient.ndim >= 2:
        matrix = orthogonalize(gradient.lerp(mean, beta1).flatten(1))
        # About the size of an AdamW update, so that one learning rate suits both kinds.
        return matrix.reshape(gradient.shape) * (0.2 * max(matrix.shape) ** 0.5)
    square = state["square"].lerp_(gradient.square(), 1 - beta2) / (1 - beta2 ** state["count"])
    return mean / (1 - beta1 ** state["count"]) / (square.sqrt() + 1e-8)
