"""Where a run stands: in which loop, in which epoch, and after how many steps."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Place:
    step: int = 0  # the steps that are done, over all loops
    starts: list[int] = field(default_factory=list)  # the step at which each loop began
    length: float = 0  # this loop's epochs, or its steps if it is in rounds; inf if unknown
    total_steps: int = 0  # the step at which this loop will end; 0 if unknown
    epoch: int = 0  # the epochs of this loop that are done
    epoch_began: int = 0  # the step at which the next epoch begins, or this one began
    batches: int | None = None  # in an epoch; 0 if unknown, and None if an epoch is one step
    was_left: bool = False  # by a `break`, after which a resume must not train on
    kept: list[int] = field(default_factory=list)  # steps whose checkpoints a replay loads
    readers: int | None = None  # the workers of a stream, which decide its order

    @property
    def loop_began(self) -> int:
        return self.starts[-1] if self.starts else 0

    @property
    def is_inside_an_epoch(self) -> bool:
        return self.batches is not None and self.step > self.epoch_began

    def begin_loop(self, length: float) -> None:
        self.starts = [*self.starts, self.step]
        self.epoch, self.epoch_began = 0, self.step
        self.batches, self.readers, self.was_left = None, None, False
        self.set_length(length)

    def set_length(self, length: float) -> None:
        steps = length * (1 if self.batches is None else self.batches or math.inf)
        self.length = length
        self.total_steps = 0 if math.isinf(steps) else self.loop_began + int(steps)

    def end_epoch(self) -> None:
        self.epoch, self.epoch_began, self.was_left = self.epoch + 1, self.step, False

    def load(self, saved: dict[str, Any]) -> None:
        """From a checkpoint's own entries. One from before places were saved had a single loop."""
        step, total = saved["step"], saved["total_steps"]
        began = saved["best"]["latest_step"] if "data" in saved else step  # rounds save `data`
        single = Place(step, [0], total, total, step, began, None, bool(saved.get("left_within")))
        vars(self).update(saved.get("place") or vars(single))
