"""All that the report's page knows, as plain values. The page chooses among them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...base.text import format_duration, short_path
from ...records.curve import Curve
from ...records.curves import curves_of
from ...records.ranking import (
    Group,
    best_first,
    contests,
    group_runs,
    rivals,
    t_limit,
    verdict,
    verdicts,
)
from ...records.ranking_rows import MOST_FOUND
from ...records.record import RunRecord
from ...records.redact import blank
from ...records.score_names import is_usual
from ...records.settings import about, repeats
from ...records.summary import Summary, as_summarized, format_setting
from ..listing import fields_of
from ..show import describe_found
from .details import details_of, trouble_of

POINTS = 60_000  # of each metric and split, shared out over the runs


def page_data(summaries: Sequence[Summary]) -> dict[str, Any]:
    """A group is the runs of one setting. A contest is the groups whose scores compare."""
    groups = best_first(group_runs(summaries))
    as_ranked = {run.path: run for group in groups for run in group.runs}
    summaries = [as_ranked.get(run.path, run) for run in summaries]
    ranked = sorted(summaries, key=lambda run: (run.status == "damaged", run.rank))
    records = {r.path: RunRecord.read(Path(r.path)) for r in ranked if r.status != "damaged"}
    names = _names(ranked)
    details = details_of(ranked, records)
    runs = {
        run.path: blank(_facts(run, records.get(run.path), names)) | details[run.path]
        for run in ranked
    }
    titled = {
        f"{title}, by {measure}" if measure else title: members
        for (title, measure), members in contests(groups).items()
    }
    points = max(100, min(2000, POINTS // max(1, len(runs))))
    for title, members in titled.items():
        for group in members:
            counted = [run.path for run in group.counted.values()]
            for run in group.runs:
                curves = curves_of(as_summarized(run))
                found = [curve for curve in curves if not curve.reported_as]
                if lines := describe_found(found):
                    runs[run.path]["blocks"]["Last scores, and where each was read"] = lines
                if run.metric is None:  # so that the table shows what it could be ranked by
                    usual = [curve for curve in found if is_usual(curve.name)][:MOST_FOUND]
                    runs[run.path]["scores"] |= {f"last {one.name}": one.last for one in usual}
                runs[run.path] |= _curves_for_the_page(curves, points) | {
                    "contest": title,
                    "group": group.runs[0].path,
                    "counts": run.path in counted,
                    "missing": group.gaps.get("missing", []),
                }
    most_repeats = max((len(group.counted) for group in groups), default=0)
    keys = {key for run in ranked for key in run.settings}
    return {
        "runs": list(runs.values()),
        "verdicts": {title: _verdict(members) for title, members in titled.items()},
        "tLimits": {n: t_limit(n - 1) for n in range(2, most_repeats + 1)},
        "repeatKeys": repeats(),
        "freeKeys": sorted(key for key in keys if about(key).resume == "free"),
    }


def _names(runs: Sequence[Summary]) -> dict[Path, str]:
    """By folder: the short name, or the path for a damaged run or a copy that shares its name."""
    uses = Counter(run.short_name for run in runs)
    names = {}
    for run in runs:
        own = run.short_name if uses[run.short_name] == 1 else None
        names[Path(run.path).resolve()] = own or short_path(Path(run.path))
    return names


def _facts(run: Summary, record: RunRecord | None, names: dict[Path, str]) -> dict[str, Any]:
    attempts = record.data["attempts"] if record else []
    forks = {a["start_step"]: a["fork"]["parent"] for a in attempts if "fork" in a}
    return {
        "id": names[Path(run.path).resolve()],
        "path": short_path(Path(run.path)),
        "fields": fields_of(run),
        "settings": {key: _as_text(value) for key, value in run.settings.items()},
        "typed": run.typed,
        "status": run.status,
        "markedStatus": run.marked_status,
        "isCutBack": run.is_cut_back,
        "step": run.step,
        "totalSteps": run.total_steps,
        "loss": run.loss,
        "time": run.seconds and format_duration(run.seconds),
        "timeLeft": run.seconds_left and format_duration(run.seconds_left),
        "metric": run.metric,
        "column": run.column,
        "mode": run.mode,
        "scores": run.by_split,
        "origin": run.origin,
        "tags": run.tags,
        "notes": run.notes,
        "verdict": run.verdict,
        "findings": record.data.get("findings", []) if record else [],
        "caveats": record.data.get("caveats", []) if record else [],
        "loops": [step for step in run.loops if step],
        "forks": [
            {"step": step, "path": parent, "parent": names.get(Path(parent).resolve())}
            for step, parent in forks.items()
        ],
        "trouble": trouble_of(run, record),
        # A damaged run is in no group, and keeps these.
        "contest": "damaged",
        "group": run.path,
        "curves": {},
    }


def _as_text(value: Any) -> str:
    """Numbers keep all their digits, so that two settings never look alike."""
    return repr(value) if type(value) is float else format_setting(value)


def _verdict(groups: Sequence[Group]) -> list[str]:
    """A setting wins too if its rivals failed or were dropped."""
    scored = rivals(groups)
    if not scored and any(group.counted for group in groups) and groups[0].metric is None:
        return ["No score is chosen. To rank by one: python runs.py report --by SCORE"]
    if len(scored) == 1 < len(groups):  # grouped anew, for the settings that differ among these
        return verdict(rivals(group_runs([run for group in groups for run in group.runs])))
    return verdicts(scored)


def _curves_for_the_page(curves: Sequence[Curve], points: int) -> dict[str, Any]:
    """By metric and split: the steps, the values, and what the steps count.

    `stretch` is the most values that one point is a mean of.
    """
    page: dict[str, dict[str, Any]] = defaultdict(dict)
    for curve in curves:
        split, metric = curve.split_and_metric
        if split != "test" or len(curve.steps) > 1 or not curve.reported_as:  # the table has it
            steps, values = curve.thinned(points)
            steps = [round(step, 3) if step % 1 else int(step) for step in steps]
            page[metric][split] = steps, [float(f"{value:.5g}") for value in values], curve.axis
    longest = max((len(curve.steps) for curve in curves), default=1)
    return {"curves": page, "stretch": -(-longest // points)}
