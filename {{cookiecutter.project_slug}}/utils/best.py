"""Which validation was the best so far, and how long ago."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Best:
    metric: str
    mode: str
    step: int | None = None
    scores: dict[str, float] = field(default_factory=dict)
    stale: int = 0  # validations since
    latest_step: int = 0
    latest_scores: dict[str, float] = field(default_factory=dict)

    def update(self, step: int, scores: dict[str, float]) -> None:
        """A tie goes to the earlier step."""
        self.latest_step, self.latest_scores = step, scores
        self.stale += 1
        sign = 1 if self.mode == "max" else -1
        if self.step is None or sign * scores[self.metric] > sign * self.scores[self.metric]:
            self.step, self.scores, self.stale = step, scores, 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
