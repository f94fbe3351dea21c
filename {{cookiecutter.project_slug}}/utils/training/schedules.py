"""Learning-rate schedules, stepped once per optimizer step."""

import copy
import logging
import math
import warnings
from collections.abc import Callable
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ..base.errors import require

log = logging.getLogger(__name__)
USUALLY_BY_EPOCH = ("StepLR", "MultiStepLR", "ExponentialLR", "CosineAnnealingLR")


def warmup_and_decay(
    optimizer: Optimizer,
    total_steps: int,
    shape: Literal["cosine", "linear", "constant"] = "cosine",
    warmup: float = 0.0,
    final: float = 0.0,
    warmup_steps: int | None = None,
    decay: float | None = None,
) -> LambdaLR:
    """Rise over the first `warmup` share of the run, then fall to `final` times the peak.

    With `decay`, the peak is held until that share of the run is left.
    """
    require(0 <= (decay or 0) <= 1, f"scheduler.decay={decay} must be a share of the run, 0 to 1")
    require((warmup_steps or 0) >= 0, f"scheduler.warmup_steps={warmup_steps} must be 0 or more")
    require(0 <= warmup <= 1, f"scheduler.warmup={warmup} must be a share of the run, 0 to 1")
    require(0 <= final <= 1, f"scheduler.final={final} must be a share of the peak, 0 to 1")
    rising = int(warmup * total_steps) if warmup_steps is None else warmup_steps
    held = rising if decay is None else max(rising, total_steps - round(decay * total_steps))

    def factor(step: int) -> float:
        if step < rising:
            return (step + 1) / rising
        done = min(1.0, max(0, step - held) / max(1, total_steps - held))
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return final + (1 - final) * left[shape]

    return LambdaLR(optimizer, factor)


def replayer(scheduler: Any) -> Callable[..., None]:
    """For a run whose length has changed, since a saved schedule remembers the old one.

    Call it on the new scheduler. The result takes that from its start to where the loop stands,
    given the loop's steps and epochs, provided that the scheduler counts one of those.
    """
    if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau):
        return lambda *counts: None
    groups = scheduler.optimizer.param_groups
    rates = [{key: value for key, value in group.items() if key != "params"} for group in groups]
    start, rates = copy.deepcopy((scheduler.state_dict(), rates))

    def replay(*counts: int) -> None:
        steps = getattr(scheduler, "last_epoch", -1) - start.get("last_epoch", 0)
        if steps in counts and len(scheduler.optimizer.param_groups) == len(rates):
            scheduler.load_state_dict(start)
            for group, first in zip(scheduler.optimizer.param_groups, rates, strict=True):
                group.update(first)
            advance(scheduler, steps)

    return replay


def advance(scheduler: LRScheduler, steps: int) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer has not stepped
        for _ in range(steps):
            scheduler.step()


def rates_of(optimizer: Optimizer | None) -> dict[str, float]:
    """`lr` for the first group, then `lr_1` and so on; `lr_NAME` for any that has a name."""
    groups = optimizer.param_groups if optimizer else []
    rates = {"lr": groups[0]["lr"]} if groups else {}
    for number, group in enumerate(groups):
        if label := group.get("name", number):
            rates[f"lr_{label}"] = group["lr"]
    return rates


def warn_if_meant_for_epochs(scheduler: Any, steps_done: int) -> None:
    name = type(scheduler).__name__
    if name in USUALLY_BY_EPOCH and scheduler.last_epoch == steps_done:
        log.warning(
            f"{name} counts optimizer steps here. If its settings are in epochs, move "
            "scheduler.step() into the validation's `if`."
        )
