"""All of a run's curves: those that it reported, wrote for TensorBoard, or only printed.

They are worked out when they are asked for, so training pays nothing for them.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from operator import itemgetter

from .curve import Curve
from .event_files import event_curves
from .printed_curves import printed_curves
from .record import Row, RunRecord
from .redact import blank
from .score_names import split_and_metric

ROWS_AT_ONCE = 10_000


def curves_of(run: RunRecord) -> list[Curve]:
    """Where several sources have a score, the first of them is believed."""
    curves = _reported(run)
    if not run.has_data_info:  # a script that records its data reports its scores too
        events = [] if "log_size" in run.data else event_curves(run.path)
        for source in (events, printed_curves(_log_lines(run))):
            known = {split_and_metric(curve.name) for curve in curves}
            curves += [curve for curve in source if split_and_metric(curve.name) not in known]
    for curve in curves:
        curve.source = blank(curve.source)
    return curves


def _reported(run: RunRecord) -> list[Curve]:
    curves: dict[tuple[str, str], Curve] = {}
    rows = run.rows()
    if "log_size" in run.data:  # the run as it was before an extension
        rows = takewhile(lambda row: row["step"] <= run.data["step"], rows)
    while some := list(islice(rows, ROWS_AT_ONCE)):
        by_split = defaultdict(list)
        for row in some:
            by_split[row["split"]].append(row)
        for split, own in by_split.items():
            steps = array("d", map(itemgetter("step"), own))
            for name in dict.fromkeys(chain.from_iterable(own)):
                if name not in ("step", "epoch", "split"):
                    new = Curve(f"{split}_{name}", "metrics.jsonl", reported_as=(split, name))
                    _extend(curves.setdefault((split, name), new), steps, own, name)
    return list(curves.values())


def _extend(curve: Curve, steps: array, rows: list[Row], name: str) -> None:
    try:
        curve.values.extend(array("d", map(itemgetter(name), rows)))
        curve.steps.extend(steps)
    except (KeyError, TypeError):  # some rows lack it, or have null for what was not finite
        for row in (row for row in rows if name in row):
            curve.steps.append(row["step"])
            curve.values.append(math.nan if row[name] is None else row[name])


def _log_lines(run: RunRecord) -> Iterator[str]:
    """Less those of the latest attempts, if they trained no step."""
    size = run.data.get("log_size", math.inf)
    for attempt in reversed(run.data["attempts"][1:]):
        if attempt.get("false_start") is not True or attempt is run.sound_attempt:
            break
        size = attempt.get("log_start", size)
    with suppress(FileNotFoundError), (run.path / "train.log").open("rb") as file:
        for line in file:
            if (size := size - len(line)) < 0:
                return
            yield line.decode(errors="replace").rstrip()


def named(curves: Sequence[Curve], name: str) -> Curve | None:
    """However it is spelt. As in best.metric, a name without a split may mean that of `val`."""
    split, metric = split_and_metric(name)
    by_key = {split_and_metric(curve.name): curve for curve in curves}
    return by_key.get((split, metric)) or by_key.get((split or "val", metric))


@dataclass(frozen=True)
class Choice:
    """The score that runs are ranked by."""

    name: str
    mode: str
    which: str = "last"  # or best

    def score(self, run: RunRecord) -> tuple[str, float | None]:
        """With the name that the run has for it."""
        if curve := named(curves_of(run), self.name):
            return curve.name, curve.last if self.which == "last" else curve.best(self.mode)
        return self.name, None


def own_choice(run: RunRecord) -> Choice | None:
    """What best.metric stands for in a run that reports no validation."""
    best = run.data["best"]
    is_reported = run.has_data_info or "val" in run.data["metrics"]
    return Choice(str(best["metric"]), best["mode"]) if best["metric"] and not is_reported else None


def score_of(run: RunRecord) -> float | None:
    """By best.metric."""
    choice = own_choice(run)
    return choice.score(run)[1] if choice else run.score
