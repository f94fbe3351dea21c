"""Student's intervals, 95% unless said, for a mean and for the difference of two."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, stdev, variance

from ..base.text import format_estimate


@dataclass(frozen=True)
class Estimate:
    """What some scores say of their mean. It takes one for a mean, and two for the rest."""

    mean: float | None = None
    std: float | None = None
    margin: float | None = None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        if len(values) < 2:
            return cls(fmean(values) if values else None)
        return cls(fmean(values), stdev(values), half_width(values))

    def __str__(self) -> str:
        return format_estimate(self.mean, self.margin)


def half_width(values: Sequence[float], level: float = 0.95) -> float | None:
    """Of the interval around their mean. One value has none."""
    if len(values) < 2:
        return None
    return t_limit(len(values) - 1, level) * math.sqrt(variance(values) / len(values))


def unpaired_half_width(
    first: Sequence[float], second: Sequence[float], level: float = 0.95
) -> float | None:
    """Around the difference of their means, by Welch's method."""
    if min(len(first), len(second)) < 2:
        return None
    a, b = (variance(values) / len(values) for values in (first, second))
    if not a + b:
        return 0.0
    freedom = (a + b) ** 2 / (a**2 / (len(first) - 1) + b**2 / (len(second) - 1))
    return t_limit(freedom, level) * math.sqrt(a + b)


@cache
def t_limit(freedom: float, level: float = 0.95) -> float:
    """The t that is not exceeded, either way, in that share of cases."""
    low = 1.9
    high = 64.0
    while high - low > 1e-9:
        middle = (low + high) / 2
        if _chance_within(middle, freedom) < level:
            low = middle
        else:
            high = middle
    return low


def _chance_within(t: float, freedom: float) -> float:
    """With t = sqrt(freedom) * tan(angle), the density is a power of the angle's cosine."""
    end = math.atan(t / math.sqrt(freedom))
    slices = 1000
    height = fmean(math.cos(end * (i + 0.5) / slices) ** (freedom - 1) for i in range(slices))
    ratio = math.exp(math.lgamma(freedom / 2) - math.lgamma((freedom + 1) / 2))
    return end * height / (ratio * math.sqrt(math.pi) / 2)
