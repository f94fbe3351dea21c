"""Curves and scores as plain values, for the report or for a chart of your own."""

from collections import defaultdict
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

from ..records import RunRecord
from ..records.intervals import half_width
from ..records.metrics_file import thinned
from ..records.ranking import Group
from ..records.summary import format_settings


def point_of(group: Group) -> dict[str, Any]:
    """For score against setting. Whatever is not a number is placed as a category."""
    settings = {
        key: value if type(value) in (int, float) else format_settings({"": value})[1:]
        for key, value in group.settings.items()
    }
    return {
        "label": format_settings(group.settings) or group.runs[0].short_name,
        "settings": settings,
        "metric": group.metric,
        "scores": group.scores(),
        "mean": group.mean(),
        "margin": half_width(group.scores()),
    }


def curves_of(group: Group, points: int) -> dict[str, Any]:
    """By metric and split: each repeat's curve, and with several, their mean and range.

    `joins` are the steps at which a further loop began.
    Unfinished repeats are drawn, but count towards the mean only if none has finished.
    """
    last_step = max(run.step or 0 for run in group.runs)
    counted = list(group.counted.values()) or group.runs
    curves: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(lambda: {"runs": {}}))
    for run in group.runs:
        own = _curves_of_run(RunRecord.read(Path(run.path)), last_step, points)["curves"]
        for metric, splits in own.items():
            for split, line in splits.items():
                curves[metric][split]["runs"][run.short_name] = line
    for splits in curves.values():
        for curve in splits.values():
            lines = [curve["runs"][r.short_name] for r in counted if r.short_name in curve["runs"]]
            curve["band"] = _band(lines) if len(lines) > 1 else None
    return {"curves": curves, "joins": sorted({s for run in group.runs for s in run.loops} - {0})}


def _curves_of_run(run: RunRecord, last_step: int, points: int) -> dict[str, Any]:
    """`curves` has steps and values by metric and split. `stretch` is the steps in one point."""
    counter = count()
    rows = thinned((row for row, _ in zip(run.rows(), counter, strict=False)), last_step, points)
    curves: dict[str, dict[str, Any]] = defaultdict(dict)
    for row in rows:
        if row["split"] == "test":  # one point, and the table has it
            continue
        for metric in (name for name in row if name not in ("step", "epoch", "split")):
            steps, values = curves[metric].setdefault(row["split"], ([], []))
            steps.append(round(row["step"]))
            values.append(_rounded(row[metric]))
    is_averaged = len(rows) < next(counter)
    return {"curves": curves, "stretch": -(-last_step // points) if is_averaged else 1}


def _band(lines: list[tuple[list[int], list[float]]]) -> list[list[float]]:
    """Steps, then the lowest, mean and highest at each."""
    values = defaultdict(list)
    for steps, line in lines:
        for step, value in zip(steps, line, strict=True):
            values[step].append(value)
    steps = sorted(values)
    return [[*steps], *([_rounded(pick(values[s])) for s in steps] for pick in (min, fmean, max))]


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")
