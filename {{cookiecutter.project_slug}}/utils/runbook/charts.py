"""The numbers behind the report's charts, as plain values for report.js."""

from collections import defaultdict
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
        for row in thinned(RunRecord.read(Path(run.path)).rows(), last_step, points):
            for metric in (name for name in row if name not in ("step", "epoch", "split")):
                line = curves[metric][row["split"]]["runs"].setdefault(run.short_name, ([], []))
                line[0].append(round(row["step"]))
                line[1].append(_rounded(row[metric]))
    for splits in curves.values():
        splits.pop("test", None)  # one point, and the table has it
        for curve in splits.values():
            lines = [curve["runs"][r.short_name] for r in counted if r.short_name in curve["runs"]]
            curve["band"] = _band(lines) if len(lines) > 1 else None
    return {"curves": curves, "joins": sorted({s for run in group.runs for s in run.loops} - {0})}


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
