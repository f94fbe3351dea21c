"""`runs.py compare`: several runs in a table, and their curves in a figure for a paper."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..base.errors import UserError, did_you_mean, require
from ..base.plots import Line, plot_curves
from ..base.text import printable, short_path
from ..records.curve import Curve
from ..records.curves import curves_of, named
from ..records.finding import default_outputs
from ..records.ranking import Group, best_first, group_runs
from ..records.settings import repeats
from ..records.summary import Summary, as_summarized, format_settings
from .listing import format_runs, select, telling_settings

FORMATS = (".pdf", ".svg", ".png")
POINTS = 1000  # of one line


def compare(places: list[str], filters: list[str], scores: list[str], output: Path | None) -> None:
    """A table of several runs, and their curves in one figure. Repeats share a line and a band."""
    output = output or default_outputs() / "compare.png"
    require(output.suffix.lower() in FORMATS, f"give -o a name that ends in {', '.join(FORMATS)}")
    runs = select(places, filters)
    require(runs, f"there are no such runs in {', '.join(places) or 'outputs/'}")
    panels: dict[tuple[str, str], list[Line]] = defaultdict(list)
    known: dict[str, None] = {}
    for colour, (label, members) in enumerate(_lines(best_first(group_runs(runs)))):
        alike = defaultdict(list)
        for run in members:
            curves = curves_of(as_summarized(run))
            known |= dict.fromkeys(curve.name for curve in curves)
            for curve in _chosen(curves, scores):
                title = " ".join(curve.split_and_metric).strip()
                alike[title, curve.axis].append(curve.thinned(POINTS))
        for key, points in alike.items():
            panels[key].append(Line(printable(label), colour, points))
    for name in scores:
        if not named([Curve(one, "") for one in known], name):
            hint = did_you_mean(name, known) or f"; they have {', '.join(known) or 'none'}"
            raise UserError(f"none of these runs has a score {name!r}{hint}")
    print(format_runs(runs))
    plot_curves(panels, output, [step for run in runs for step in run.loops], for_a_paper=True)
    print(f"curves: {short_path(output)}" + ("" if panels else " (no run has a curve yet)"))


def _chosen(curves: list[Curve], scores: Sequence[str]) -> list[Curve]:
    """Unless it is asked for, a score with one point is left to the table."""
    if scores:
        return [curve for name in scores if (curve := named(curves, name))]
    return [curve for curve in curves if len(curve.steps) > 1] or curves


def _lines(groups: Sequence[Group]) -> list[tuple[str, list[Summary]]]:
    """A setting's finished repeats make one line, and each of its other runs one of its own."""
    lines = []
    for group, telling in zip(groups, telling_settings([g.runs[0] for g in groups]), strict=True):
        shown = {key: group.settings[key] for key in [*telling, "origin"] if key in group.settings}
        shown = {key.removeprefix("args."): value for key, value in shown.items()}
        label = format_settings(shown) or str(group.runs[0].settings["name"])
        counted = list(group.counted.values())
        if counted:
            remarks = [f"mean of {len(counted)}"] * (len(counted) > 1)
            remarks += ["inexact"] * bool(group.inexact)
            lines.append((f"{label} ({', '.join(remarks)})" if remarks else label, counted))
        for run in (run for run in group.runs if run not in counted):
            repeat = {key: run.settings[key] for key in repeats() if run.settings.get(key)}
            status = "run again" if run.status == "finished" else run.marked_status
            lines.append(
                (" ".join([label, *format_settings(repeat).split(), f"({status})"]), [run])
            )
    return lines
