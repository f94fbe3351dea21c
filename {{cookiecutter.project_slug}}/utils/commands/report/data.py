"""All that the report's page knows, as plain values. The page chooses among them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from ...base.text import format_duration, short_path
from ...records.metrics_file import thinned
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
from ...records.record import RunRecord
from ...records.redact import blank
from ...records.settings import about, repeats
from ...records.summary import Summary, format_setting
from ..listing import fields_of
from .details import details_of, trouble_of

POINTS = 60_000  # of each metric and split, shared out over the runs


def page_data(summaries: Sequence[Summary]) -> dict[str, Any]:
    """A group is the runs of one setting. A contest is the groups whose scores compare."""
    ranked = sorted(summaries, key=lambda run: (run.status == "damaged", run.rank))
    records = {r.path: RunRecord.read(Path(r.path)) for r in ranked if r.status != "damaged"}
    names = _names(ranked)
    details = details_of(ranked, records)
    runs = {
        run.path: blank(_facts(run, records.get(run.path), names)) | details[run.path]
        for run in ranked
    }
    groups = best_first(group_runs(summaries))
    titled = {
        f"{title}, by val {metric}" if metric else title: members
        for (title, metric), members in contests(groups).items()
    }
    points = max(100, min(2000, POINTS // max(1, len(runs))))
    for title, members in titled.items():
        for group in members:
            last_step = max(run.step or 0 for run in group.runs)
            counted = [run.path for run in group.counted.values()]
            for run in group.runs:
                runs[run.path] |= curves_of_run(records[run.path], last_step, points) | {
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
        "step": run.step,
        "totalSteps": run.total_steps,
        "loss": run.loss,
        "time": run.seconds and format_duration(run.seconds),
        "timeLeft": run.seconds_left and format_duration(run.seconds_left),
        "metric": run.metric,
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
    return verdict(scored) if len(scored) == 1 < len(groups) else verdicts(scored)


def curves_of_run(run: RunRecord, last_step: int, points: int) -> dict[str, Any]:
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
            values.append(float(f"{row[metric]:.5g}"))
    is_averaged = len(rows) < next(counter)
    return {"curves": curves, "stretch": -(-last_step // points) if is_averaged else 1}
