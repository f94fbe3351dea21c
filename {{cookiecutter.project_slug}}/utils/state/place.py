"""Where a run stands: in which loop, in which epoch, and after how many steps."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Place:
    step: int = 0  # the steps that are done, over all loops
    starts: list[int] = field(default_factory=list)  # the step at which each loop began
    length: float = 0  # this loop's epochs; inf if unknown. In `run.steps`, each step is an epoch
    total_steps: int = 0  # the step at which this loop will end; 0 if unknown
    epoch: int = 0  # the epochs of this loop that are done
    epoch_began: int = 0  # the step at which the next epoch begins, or this one began
    batches: int | None = None  # in an epoch; 0 if unknown, and None if an epoch is one step
    was_left: bool = False  # by a `break`, after which a resume must not train on
    way_out: int | None = None  # which `return`, or `break` past an `else`, if one has left it
    kept: list[int] = field(default_factory=list)  # steps whose checkpoints a replay loads

    @property
    def loop_began(self) -> int:
        return self.starts[-1] if self.starts else 0

    @property
    def is_inside_an_epoch(self) -> bool:
        """In `run.steps`, that is between `run.end_step` and the end of the loop's body."""
        return self.step > self.epoch_began

    @property
    def epochs_begun(self) -> int:
        return self.epoch + 1 if self.is_inside_an_epoch else self.epoch

    def begin_loop(self, length: float) -> None:
        self.starts = [*self.starts, self.step]
        self.epoch = 0
        self.epoch_began = self.step
        self.batches = None
        self.was_left = False
        self.way_out = None
        self.set_length(length)

    def set_length(self, length: float) -> None:
        steps = length * (1 if self.batches is None else self.batches or math.inf)
        self.length = length
        self.total_steps = 0 if math.isinf(steps) else self.loop_began + int(steps)

    def end_epoch(self) -> None:
        self.epoch += 1
        self.epoch_began = self.step
        self.was_left = False

    def load(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
