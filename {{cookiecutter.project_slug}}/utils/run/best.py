"""Which validation was the best so far, and which scores a run shows for each split."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

from ..base.errors import did_you_mean, require


def check_metric(metric: str | None, names: Collection[str]) -> None:
    if metric:
        hint = did_you_mean(metric, names)
        require(metric in names, f"best.metric={metric} is not one of {', '.join(names)}{hint}")


@dataclass
class Best:
    metric: str | None  # without one, no validation is the best
    mode: str | None
    step: int | None = None
    scores: dict[str, float] = field(default_factory=dict)
    stale: int = 0  # validations since the metric last improved
    latest_step: int = 0
    latest_scores: dict[str, float] = field(default_factory=dict)

    def update(self, step: int, scores: dict[str, float]) -> None:
        """A tie goes to the lower loss, since a small split soon scores 100%, then to the first."""
        self.latest_step = step
        self.latest_scores = scores
        if self.metric is None:
            return
        new = self._merit(scores)
        old = None if self.step is None else self._merit(self.scores)
        self.stale = 0 if old is None or new[0] > old[0] else self.stale + 1
        if old is None or new > old:
            self.step = step
            self.scores = scores

    def _merit(self, scores: dict[str, float]) -> tuple[float, float]:
        return scores[str(self.metric)] * (1 if self.mode == "max" else -1), -scores.get("loss", 0)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


@dataclass
class Reports:
    """Each split's (step, scores): those reported at the best step, or else the latest."""

    latest: dict[str, tuple[int, dict[str, float]]] = field(default_factory=dict)
    at_best: dict[str, tuple[int, dict[str, float]]] = field(default_factory=dict)

    def shown(self, best: Best) -> dict[str, tuple[int, dict[str, float]]]:
        if best.step is None:
            return self.latest
        return {"val": (0, {})} | self.latest | self.at_best | {"val": (best.step, best.scores)}

    def keep(self, best: Best) -> None:
        """Call before a later report can replace those of the best step."""
        candidates = [*self.at_best.items(), *self.latest.items()]
        self.at_best = {split: entry for split, entry in candidates if entry[0] == best.step}
