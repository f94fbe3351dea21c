"""Putting a fork's settings in force: a loaded optimizer would bring back its parent's."""

import copy
import logging
from collections.abc import Collection
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..checkpoint import State
from ..training import schedules
from ..training.parallel import load_full_state
from .plain import Place, dotted, saved_at

log = logging.getLogger(__name__)
UNTRACKED = "the script's"  # starts the place of one that variables.py saves


def rates_in(objects: dict[Place, Any]) -> dict[str, list[float]]:
    """Each optimizer's learning rates, for a fork to tell whether its settings change them."""
    optimizers = {dotted(n): o for n, o in objects.items() if isinstance(o, Optimizer)}
    return {n: [float(g.get("lr") or 0) for g in o.param_groups] for n, o in optimizers.items()}


class NewSettings:
    """Make it before anything is restored, while the objects are as the config built them."""

    def __init__(self, owners: dict[Place, Any], changed: Collection[str]) -> None:
        self._optimizers = {n: o for n, o in owners.items() if isinstance(o, Optimizer)}
        self._groups = {n: o.state_dict()["param_groups"] for n, o in self._optimizers.items()}
        self._groups = copy.deepcopy(self._groups)
        schedulers = {n: o for n, o in owners.items() if isinstance(o, LRScheduler)}
        # A rate that followed the scores cannot be worked out again, so it stays unless asked.
        is_asked = any(word in key for key in changed for word in ("lr", "rate", "sched"))
        watching = {n: s for n, s in schedulers.items() if isinstance(s, ReduceLROnPlateau)}
        self._keep_their_rates = [] if is_asked else [s.optimizer for s in watching.values()]
        self._schedulers = {n: s for n, s in schedulers.items() if is_asked or n not in watching}
        self._starts = {n: copy.deepcopy(s.state_dict()) for n, s in self._schedulers.items()}
        self._steps: dict[Place, int] = {}
        self._rates = rates_in(owners)

    def put_into(self, saved: State) -> None:
        """Before the checkpoint is loaded."""
        for place in self._optimizers:
            if entry := saved_at(saved, place):
                self._keep_a_rate_set_by_hand(place, saved.get("run.rates", {}))
                self._reset_optimizer(place, entry)
        for place in self._schedulers:
            if entry := saved_at(saved, place):
                self._steps[place] = entry.get("last_epoch", 0) - self._starts[place].get(
                    "last_epoch", 0
                )
                entry.clear()
                entry.update(copy.deepcopy(self._starts[place]))

    def _keep_a_rate_set_by_hand(self, place: Place, first_rates: dict[str, Any]) -> None:
        optimizer = self._optimizers[place]
        name = dotted(place)
        is_scheduled = any(one.optimizer is optimizer for one in self._schedulers.values())
        if not is_scheduled and first_rates.get(name) == self._rates[name]:
            self._keep_their_rates.append(optimizer)

    def _reset_optimizer(self, place: Place, entry: State) -> None:
        groups = copy.deepcopy(self._groups[place])
        old = entry["param_groups"]
        if list(map(_form, groups)) == list(map(_form, old[: len(groups)])):
            groups += old[len(groups) :]  # those that the loop has added
        if list(map(_form, groups)) != list(map(_form, old)):
            name = dotted(place)
            log.warning(f"{name} is of another kind, or has other groups, so it starts afresh")
            entry["state"] = {}
        elif self._optimizers[place] in self._keep_their_rates:
            groups = [new | {"lr": was["lr"]} for new, was in zip(groups, old, strict=True)]
        entry["param_groups"] = groups

    def catch_up(self, first_rates: dict[str, Any]) -> None:
        """Afterwards: take each schedule as far along its new curve as it was along the old."""
        owners: dict[Place, Any] = self._optimizers | self._schedulers
        untracked = {place[1]: one for place, one in owners.items() if place[0] == UNTRACKED}
        states = {label: one.state_dict() for label, one in untracked.items()}
        self.put_into({UNTRACKED: states, "run.rates": first_rates})
        for label, one in untracked.items():
            load_full_state(one, states[label])
        for name, steps in self._steps.items():
            if not isinstance(self._schedulers[name], ReduceLROnPlateau):
                schedules.advance(self._schedulers[name], steps)


def _form(group: dict[str, Any]) -> tuple[list[int], set[str]]:
    """Its parameters, and the names of its settings less those that schedulers add."""
    return group["params"], {key for key in group if not key.endswith(("_lr", "_momentum"))}
