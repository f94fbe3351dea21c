"""Ranking settings by their mean validation score. Seeds and folds are repeats of a setting.

Intervals are Student's, at 95% unless a function says otherwise.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import fmean, stdev, variance
from typing import Any

from ..base.errors import UserError
from ..base.text import format_estimate, format_value, short_path
from .finding import run_folders
from .record import SWEEP_FILE, read_record
from .score_names import words_of
from .settings import key_with_role, repeats
from .signature import is_in_signature, signature
from .summary import (
    Summary,
    differing_settings,
    format_settings,
    mixed_data,
    summarize,
)

Repeat = tuple[str, ...]  # a value for each of `repeats()`
CLEARLY = 0.99  # with few, discrete scores, a 95% interval misleads more than one time in twenty
UNANIMOUS = 8  # from so many repeats on, the same lead in each is no luck
CHOSEN_BY_TEST = (
    "It was chosen by a test score, so that score flatters it. Choose by a validation score."
)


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


@dataclass
class Group:
    """The runs of one setting, on the same code and data."""

    runs: list[Summary]
    settings: dict[str, Any] = field(default_factory=dict)  # those that tell it from the others
    missing: list[Repeat] = field(default_factory=list)  # its sweep has no run for these

    @property
    def counted(self) -> dict[Repeat, Summary]:
        """The finished ones. A repeat that was run twice is no new sample."""
        return {_repeat_of(run): run for run in self.runs if run.status == "finished"}

    @property
    def metric(self) -> str | None:
        return self.runs[0].metric

    @property
    def sign(self) -> int:
        return 1 if self.runs[0].mode == "max" else -1

    @property
    def measure(self) -> str | None:
        return self.metric and self.runs[0].measure

    def scores(self, split: str | None = None) -> list[float]:
        """By default, those that it is ranked by."""
        values = (run.by_split.get(split or run.column) for run in self.counted.values())
        return [value for value in values if isinstance(value, int | float)]

    def mean(self) -> float | None:
        return fmean(values) if (values := self.scores()) else None

    @property
    def gaps(self) -> dict[str, list[str]]:
        """By status, the repeats that do not count."""
        counted = self.counted
        gaps = defaultdict(list)
        statuses = [
            (_repeat_of(run), "run again" if run.status == "finished" else run.status)
            for run in self.runs
            if counted.get(_repeat_of(run)) is not run
        ]
        for repeat, status in [*statuses, *((one, "missing") for one in self.missing)]:
            pairs = zip(repeats(), repeat, strict=True)
            gaps[status].append(" ".join(f"{k}={v}" for k, v in pairs if v != "None"))
        return dict(gaps)

    @property
    def inexact(self) -> list[Summary]:
        """Those that count, although a resume made them differ from a straight run."""
        return [run for run in self.counted.values() if run.inexact]

    @property
    def notes(self) -> str:
        return "; ".join(
            f"{status}: {', '.join(names)}" if self.counted else f"{len(names)} {status}"
            for status, names in self.gaps.items()
        )


def _repeat_of(run: Summary) -> Repeat:
    return tuple(str(run.settings.get(key)) for key in repeats())


def _setting_of(run: Summary) -> str:
    """The same for a setting's repeats. Files count by name here; their contents are the origin."""
    keys = sorted(run.settings.keys() - set(repeats()))
    return repr(signature({key: run.settings[key] for key in keys}))


def _origins(runs: Sequence[Summary]) -> list[str | None]:
    """Only a file that one of these runs has used can set them apart."""
    finished = (run for run in runs if run.status == "finished")
    used = {name for run in finished if run._origin for name in run._origin.used}
    return [run._origin.digest(used) if run._origin else run.origin for run in runs]


def _at_their_rivals_length(runs: list[Summary]) -> list[Summary]:
    """An extended run counts as it was before, beside its repeats or its sweep's other jobs."""

    def is_a_rival(other: Summary, run: Summary, shorter: Summary) -> bool:
        raised = [key for key, value in shorter.settings.items() if run.settings.get(key) != value]
        raised = [key for key in raised if is_in_signature(key)]
        is_as_long = all(other.settings.get(key) == shorter.settings[key] for key in raised)
        sweep = Path(run.path).parent
        is_beside = Path(other.path).parent == sweep and (sweep / SWEEP_FILE).exists()
        is_a_repeat = _repeat_of(other) != _repeat_of(run)
        return is_as_long and (
            is_beside or (is_a_repeat and _setting_of(other) == _setting_of(shorter))
        )

    def as_counted(run: Summary) -> Summary:
        others = [other for other in runs if other is not run] if run._shorter else []
        earlier = (one for one in run._shorter if any(is_a_rival(o, run, one) for o in others))
        return next(earlier, run)

    return list(map(as_counted, runs))


def group_runs(runs: Sequence[Summary]) -> list[Group]:
    """In the order of their first runs. Damaged ones are left out."""
    by_setting = defaultdict(list)
    readable = _at_their_rivals_length([run for run in runs if run.status != "damaged"])
    for run in sorted(readable, key=lambda run: run.status != "finished"):
        by_setting[_setting_of(run)].append(run)
    groups: list[Group] = []
    for members in by_setting.values():
        origins: dict[str | None, Group] = {}
        for run, origin in zip(members, _origins(members), strict=True):
            if run.status != "finished" and origin not in origins:
                origin = next(iter(origins), None)  # it may not have recorded all of its own
            origins.setdefault(origin, Group([])).runs.append(run)
        groups += origins.values()
    for group, own in zip(groups, differing_settings([g.runs[0] for g in groups]), strict=True):
        group.settings = {k: v for k, v in own.items() if is_in_signature(k) and k not in repeats()}
    _name_the_origins(groups)
    _find_what_is_missing(groups)
    return groups


def _name_the_origins(groups: Sequence[Group]) -> None:
    """Where the code or the data differs within an experiment, and no setting shows it."""
    experiments = defaultdict(list)
    for group in (group for group in groups if group.counted):
        experiments[str(group.runs[0].settings["name"])].append(group)
    for members in experiments.values():
        firsts = [group.runs[0] for group in members]
        roundings = {repr(signature(run.settings).rounding) for run in firsts}
        origins = _origins(firsts)
        is_doubled = len({*map(_setting_of, firsts)}) < len(firsts)
        differs = is_doubled or len({*origins}) > len(roundings)
        for group, origin in zip(members, origins, strict=True):
            made_from = group.runs[0]._origin
            if made_from and len(made_from.versions(made_from.used)) > 1:
                group.settings["origin"] = f"{origin} (changed on the way)"
            elif differs:
                group.settings["origin"] = origin


def _find_what_is_missing(groups: Sequence[Group]) -> None:
    """The repeats that a sweep has planned and has no run for, even among those not selected."""
    grids = cache(grid_of)

    @cache
    def jobs_of(sweep: Path) -> set[tuple[str, Repeat]]:
        jobs = (run for run in map(summarize, run_folders(sweep)) if run.status != "damaged")
        return {(_setting_of(one), _repeat_of(one)) for run in jobs for one in (run, *run._shorter)}

    for group in groups:
        first = group.runs[0]
        present = {_repeat_of(run) for run in group.runs}
        sweep = Path(first.path).parent
        usual = zip(repeats(), _repeat_of(first), strict=True)
        planned = itertools.product(*(grids(sweep).get(key, [value]) for key, value in usual))
        absent = (one for one in planned if one not in present)
        group.missing = [one for one in absent if (_setting_of(first), one) not in jobs_of(sweep)]


def grid_of(folder: Path) -> dict[str, list[str]]:
    """The values that a sweep goes through, if this is one and they are known beforehand."""
    with suppress(UserError, IndexError):
        return read_record(folder / SWEEP_FILE, attempts=list)["attempts"][-1].get("grid", {})
    return {}


def best_first(groups: Sequence[Group]) -> list[Group]:
    """Test scores play no part. Other metrics do not compare, so each keeps to itself."""
    return sorted(
        groups, key=lambda g: (g.mean() is None, str(g.measure), -g.sign * (g.mean() or 0))
    )


def lead(best: Group, second: Group, level: float = 0.95) -> tuple[float, float | None, str]:
    """How far the best is ahead, the half width of its interval, and the method."""
    ours = best.counted
    theirs = second.counted
    pairs: list[Any] = [(ours[one].score, theirs[one].score) for one in ours if one in theirs]
    differences = [best.sign * (a - b) for a, b in pairs if None not in (a, b)]
    if len(differences) > 1:
        return fmean(differences), half_width(differences, level), f"{len(differences)} pairs"
    ahead = best.sign * (fmean(best.scores()) - fmean(second.scores()))
    return ahead, unpaired_half_width(best.scores(), second.scores(), level), "unpaired"


def verdict(ranked: Sequence[Group]) -> list[str]:
    """What can be said of the first of these against the next. They must have one metric."""
    if mixed := mixed_data([run for group in ranked for run in group.counted.values()]):
        return [f"No winner: the data changed between these jobs ({', '.join(mixed)})."]
    best = ranked[0]
    one = short_path(Path(best.runs[0].path))
    who = one if len(best.runs) == 1 else f"the mean of {len(best.counted)} runs"
    score = f"{best.measure} {Estimate.of(best.scores())}"
    lines = [f"Winner: {who}  {score}  {format_settings(best.settings)}".rstrip()]
    if "test" in words_of(str(best.metric)):
        lines.append(CHOSEN_BY_TEST)
    if cut := [short_path(Path(r.path)) for group in ranked for r in group.runs if r.is_cut_back]:
        lines.append(f"Extended since, and counted at the length of the others: {', '.join(cut)}")
    if best.gaps:
        lines.append(f"Its mean leaves out some repeats ({best.notes}).")
    if inexact := [short_path(Path(run.path)) for group in ranked for run in group.inexact]:
        lines.append(f"Resumed inexactly, so a new run would score otherwise: {', '.join(inexact)}")
    if len(ranked) > 1:
        ahead, margin, method = lead(best, ranked[1], CLEARLY)
        if not ahead:
            lines.append("It is level with the next, and first only by its place in the list.")
        elif margin is None and len(best.counted) < len(ranked[1].counted):
            others = len(ranked[1].counted)
            lines.append(f"It is one run against a mean of {others}, so its lead may be luck.")
        elif margin is not None and margin < 1e-6 * ahead and len(best.counted) < UNANIMOUS:
            by = f"by {format_value(ahead)} each time ({method})"
            lines.append(f"It is not clearly ahead of the next: {by}, as a few scores can by luck.")
        elif margin is None:
            lines.append("Its lead may be luck; repeats, such as seed=0,1,2, would tell.")
        else:
            claim = "clearly" if ahead > margin else "not clearly"
            by = f"{format_estimate(ahead, margin)} ({CLEARLY:.0%} interval, {method})"
            lines.append(f"It is {claim} ahead of the next: by {by}.")
    return lines


def rivals(groups: Sequence[Group]) -> list[Group]:
    """The best, and those that have a score of the same metric."""
    scored = [group for group in best_first(groups) if group.mean() is not None]
    return [group for group in scored if group.measure == scored[0].measure]


def contests(groups: Sequence[Group]) -> dict[tuple[str, str | None], list[Group]]:
    """The groups whose scores compare: by their experiment with its data set, and their metric."""
    found = defaultdict(list)
    for group in groups:
        first = group.runs[0]
        inputs = [key for key in first.inputs if key.startswith("data")]
        keys = ["data", *inputs, key_with_role("names the data")]
        data = {key: first.settings[key] for key in keys if key in first.settings}
        title = f"{first.settings['name']} {format_settings(data)}".rstrip()
        found[title, group.measure].append(group)
    return found


def verdicts(groups: Sequence[Group]) -> list[str]:
    """For each contest that has several settings with a score."""
    scored = contests([group for group in best_first(groups) if group.mean() is not None])
    lines = []
    for (title, _), ranked in scored.items():
        if len(ranked) > 1:  # grouped anew, for the settings that differ among these alone
            first, *more = verdict(best_first(group_runs([run for g in ranked for run in g.runs])))
            lines += [f"{title}: {first}" if len(scored) > 1 else first, *more]
    return lines
