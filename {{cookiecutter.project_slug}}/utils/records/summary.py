"""Runs side by side: one flat summary each, and the settings in which they differ."""

import json
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from utils.errors import UserError
from utils.records.record import RunRecord, script_of
from utils.records.redact import is_secret, scrub
from utils.records.settings import absent, flatten
from utils.text import format_scores, format_table, format_value, printable, short_path


@dataclass
class Summary:
    path: str
    status: str  # also "damaged", for a folder that cannot be read as a run
    problem: str | None = None
    started: str | None = None
    seconds: float | None = None
    step: int | None = None
    metric: str | None = None
    mode: str | None = None
    score: float | None = None
    test: float | None = None
    origin: str | None = None  # the same for runs with the same code and data
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)  # fingerprints
    others: dict[str, float] = field(default_factory=dict)  # the metric on further splits

    @property
    def rank(self) -> tuple[bool, bool, str, float]:
        """Sorts finished runs first, and the best of them first."""
        score = float("inf") if self.score is None else self.score * (1, -1)[self.mode == "max"]
        return self.status != "finished", self.score is None, self.metric or "", score


def summarize(folder: Path) -> Summary:
    try:
        run = RunRecord.read(folder)
        attempts, best = run.data["attempts"], run.data["best"]
        settings = run.attempt["choices"] | flatten(run.config) | absent(run.config)
        settings.setdefault("script", script_of(run.attempt))
        splits = {split: row.get(best["metric"]) for split, row in run.data["metrics"].items()}
        test, _ = splits.pop("test", None), splits.pop("val", None)
        outside = sorted(entry["digest"] for entry in run.attempt.get("outside", {}).values())
        outside += sorted(run.attempt.get("hub", {}).values())
        made_from = repr((run.attempt["code_digest"], run.attempt["inputs"], *outside))
        return Summary(
            path=str(folder),
            status=run.status,
            problem=run.data.get("error"),
            started=str(attempts[0]["time"]),
            seconds=round(sum(attempt["seconds"] for attempt in attempts), 3),
            step=run.data["step"],
            metric=best["metric"] and str(best["metric"]),
            mode=best["mode"],
            score=None if run.score is None else float(run.score),
            test=None if test is None else float(test),
            origin=f"{zlib.crc32(made_from.encode()):08x}",
            settings=scrub(settings)
            if any(map(is_secret, settings, settings.values()))
            else settings,
            inputs=run.attempt["inputs"],
            others={split: score for split, score in splits.items() if score is not None},
        )
    except UserError as error:
        return Summary(str(folder), "damaged", str(error).replace(f"{folder}/", ""))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        return Summary(str(folder), "damaged", f"run.json is damaged ({error!r})")


def describe_scores(run: RunRecord) -> dict[str, str]:
    """By split. Scores that are not those of the kept checkpoint say which step they are from."""
    kept, steps = run.data["best"].get("step") or run.data["step"], run.data.get("scored_at", {})
    return {
        split: format_scores(scores)
        + f"  (step {steps.get(split)})" * (steps.get(split, kept) != kept)
        for split, scores in run.data["metrics"].items()
    }


def differing_settings(runs: Sequence[Summary]) -> list[dict[str, Any]]:
    """Each run's share of the settings that vary. What only follows from a group is left out."""
    values: dict[tuple[str, str], set[str]] = defaultdict(set)
    members: dict[tuple[str, str], int] = defaultdict(int)  # runs that chose (group, option)
    holders: dict[tuple[str, str], int] = defaultdict(int)  # those of them that have a key
    for run in runs:
        for key, value in run.settings.items():
            option = repr(run.settings.get(key.partition(".")[0]))
            # model=cnn implies its _target_, so that counts only among runs with one option.
            values[key, option if key.endswith("_") else ""].add(repr(value))
            members[key, repr(value)] += 1
            holders[key, option] += 1
    varying = {key for (key, _), seen in values.items() if len(seen) > 1}
    for (key, option), count in holders.items():  # a key that was added with +
        if count < members.get((key.partition(".")[0], option), 0):
            varying.add(key)
    return [{key: value for key, value in run.settings.items() if key in varying} for run in runs]


def format_settings(settings: dict[str, Any]) -> str:
    def show(value: Any) -> str:
        if isinstance(value, str | float):
            return format_value(value)
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)

    return " ".join(f"{key}={show(value)}" for key, value in settings.items())


def mixed_data(runs: Sequence[Summary]) -> list[str]:
    """The inputs that were named alike, but whose contents differed from one run to the next."""
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for run in runs:
        named = repr({k: v for k, v in run.settings.items() if k.startswith(("data", "holdout"))})
        for key, fingerprint in run.inputs.items():
            seen[key, repr(run.settings.get(key, named))].add(fingerprint)
    return sorted({key for (key, _), fingerprints in seen.items() if len(fingerprints) > 1})


def rank_runs(folders: Sequence[Path]) -> tuple[str, bool]:
    """A ranked table that names the winner, and whether every run finished."""
    runs = sorted(map(summarize, folders), key=lambda run: run.rank)
    settings = [format_settings(differing) for differing in differing_settings(runs)]
    finished = [run for run in runs if run.status == "finished"]
    scored = [run for run in finished if run.score is not None]
    metric = scored[0].metric if scored else ""
    ranked = [run for run in scored if run.metric == metric]  # other scores do not compare
    table: list[Sequence[object]] = [("rank", "job", "status", f"val {metric}", "test", "settings")]
    for place, (run, text) in enumerate(zip(runs, settings, strict=True), start=1):
        result = (place, run.score, run.test) if run in ranked else (None, None, None)
        table.append((result[0], Path(run.path).name, run.status, *result[1:], text))
    verdict = "No job has a score to rank it by." if finished else "No job finished."
    if mixed := mixed_data(ranked):
        verdict = f"No winner: the data changed between these jobs ({', '.join(mixed)})."
    elif ranked:
        winner = short_path(Path(runs[0].path))
        verdict = f"Winner: {winner}  val {metric} {format_value(runs[0].score)}  {settings[0]}"
    return f"{format_table(table)}\n{printable(verdict)}", 0 < len(finished) == len(runs)
