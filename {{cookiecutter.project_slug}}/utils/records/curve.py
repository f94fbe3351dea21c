"""One score of a run over its steps."""

import math
from array import array
from dataclasses import dataclass, field

from .score_names import split_and_metric

Points = tuple[list[float], list[float]]


@dataclass
class Curve:
    name: str
    source: str  # the file or the line that it was read from
    axis: str = "step"  # what its steps count
    steps: array = field(default_factory=lambda: array("d"))
    values: array = field(default_factory=lambda: array("d"))
    reported_as: tuple[str, str] | None = None  # its split and metric in metrics.jsonl

    @property
    def split_and_metric(self) -> tuple[str, str]:
        return self.reported_as or split_and_metric(self.name)

    @property
    def last(self) -> float | None:
        return self.values[-1] if math.isfinite(self.values[-1]) else None

    def best(self, mode: str) -> float | None:
        return (max if mode == "max" else min)(filter(math.isfinite, self.values), default=None)

    def thinned(self, most: int) -> Points:
        """For drawing. Where there are more points than `most`, each is a mean over several."""
        width = -(-len(self.steps) // most)
        steps = []
        values = []
        for start in range(0, len(self.steps), width):
            own = self.steps[start : start + width]
            if finite := [*filter(math.isfinite, self.values[start : start + width])]:
                steps.append((own[0] + own[-1]) / 2)
                values.append(sum(finite) / len(finite))
        return steps, values
