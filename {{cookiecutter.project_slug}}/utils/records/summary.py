"""Runs side by side: one flat summary each, and the settings in which they differ."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, cast

from ..base.errors import UserError
from ..base.text import format_scores, format_value, key_of
from .curves import Choice, own_choice
from .record import PROGRESS_FILE, Attempt, RunRecord, annotations, script_of
from .redact import scrub
from .settings import about, absent
from .signature import Origin, origin_of

DAY = 24 * 3600
# A date, a time of day, seconds since 1970, or a random name.
STAMP = re.compile(r"\d{4}-?\d\d-?\d\d|\d\d[-:_h]\d\d[-:_m]\d\d|\d{4}[-_]\d{4}|\d{6}|[0-9a-f]{8}")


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
    column: str = "val"  # the score is the best validation's, or else a curve's "last" or "best"
    test: float | None = None
    origin: str | None = None  # the same for runs with the same code and data
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)  # fingerprints
    others: dict[str, float] = field(default_factory=dict)  # the metric on further splits
    short_name: str | None = None
    typed: list[str] = field(default_factory=list)  # the keys on its command line
    forked_from: str | None = None
    inexact: list[str] = field(default_factory=list)  # why a resume was unlike a straight run
    loops: list[int] = field(default_factory=list)  # the step at which each began
    tags: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    verdict: str | None = None  # of the latest `reproduce`: such as identical or different
    reproduces: str | None = None  # the run that `reproduce` made this one from
    total_steps: int | None = None
    loss: float | None = None  # the latest, of a live run
    seconds_left: float | None = None
    is_cut_back: bool = False  # it stands for the run as it was before an extension
    _origin: Origin | None = None
    _shorter: list["Summary"] = field(default_factory=list)  # those, the latest first

    def public(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name[0] != "_"}

    @property
    def by_split(self) -> dict[str, float | None]:
        return {self.column: self.score, "test": self.test, **self.others}

    @property
    def measure(self) -> str:
        """Such as "val acc1" or "last test_accuracy"."""
        return f"{self.column} {self.metric}"

    @property
    def marked_status(self) -> str:
        marks = {"inexact": self.inexact, "not reproduced": self.verdict == "different"}
        return ", ".join([self.status, *(mark for mark, holds in marks.items() if holds)])

    @property
    def rank(self) -> tuple[bool, bool, str, float]:
        """Sorts finished runs first, and the best of them first."""
        sign = -1 if self.mode == "max" else 1
        score = float("inf") if self.score is None else sign * self.score
        return self.status != "finished", self.score is None, self.metric or "", score


def summarize(folder: Path, choice: Choice | None = None) -> Summary:
    """With a `choice`, that is its score."""
    try:
        run = RunRecord.read(folder)
        summary = _summary_of(run, choice)
        for earlier in run.before_each_extension():
            summary._shorter.append(replace(_summary_of(earlier, choice), is_cut_back=True))
        return summary
    except UserError as error:
        return Summary(str(folder), "damaged", str(error).replace(f"{folder}/", ""))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        return Summary(str(folder), "damaged", f"run.json is damaged ({error!r})")


def _summary_of(run: RunRecord, choice: Choice | None) -> Summary:
    attempts = run.data["attempts"]
    best = run.data["best"]
    settings = run.attempt["choices"] | run.settings | absent(run.config)
    settings = {key: value for key, value in settings.items() if not _is_a_stamp(run, key, value)}
    settings.setdefault("script", script_of(run.attempt))
    forks = [attempt for attempt in attempts if "fork" in attempt]
    settings |= _fork_settings(forks)
    splits = {split: row.get(best["metric"]) for split, row in run.data["metrics"].items()}
    test = splits.pop("test", None)
    splits.pop("val", None)
    origin = origin_of(run)
    said = annotations(run.path)
    status = "dropped" if run.was_dropped else run.status
    live = progress_of(run.path) if status == "running" else {}
    seconds = [attempt["seconds"] for attempt in attempts]
    was_killed = status == "interrupted" and run.data["status"] == "running"
    summary = Summary(
        path=str(run.path),
        status=status,
        problem=run.data.get("error"),
        started=str(attempts[0]["time"]),
        seconds=round(sum(seconds[:-1]) + live.get("seconds", seconds[-1]), 3),
        step=_furthest_step(run) if was_killed else live.get("step", run.data["step"]),
        metric=best["metric"] and str(best["metric"]),
        mode=best["mode"],
        score=None if run.score is None else float(run.score),
        test=None if test is None else float(test),
        origin=origin.digest(origin.used),
        settings=scrub(settings),  # an earlier release knew fewer secrets
        inputs=run.attempt["inputs"],
        others={split: score for split, score in splits.items() if score is not None},
        short_name=run.short_name,
        typed=[*map(key_of, run.attempt["args"])],
        forked_from=forks[-1]["fork"]["parent"] if forks else None,
        inexact=describe_inexact(run),
        loops=run.data.get("loops", []),
        tags=said["tags"],
        notes=said["notes"],
        verdict=said["verdicts"][-1]["verdict"] if said["verdicts"] else None,
        reproduces=said.get("reproduces"),
        total_steps=run.data.get("total_steps") or None,
        loss=live.get("loss"),
        seconds_left=live.get("seconds_left"),
        _origin=origin,
    )
    if choice := choice or own_choice(run):
        name, score = choice.score(run)
        summary = replace(summary, metric=name, mode=choice.mode, score=score, column=choice.which)
        summary = replace(summary, test=None, others={})
    return summary


def as_summarized(summary: Summary) -> RunRecord:
    run = RunRecord.read(Path(summary.path))
    earlier = (one for one in run.before_each_extension() if one.data["step"] == summary.step)
    return next(earlier) if summary.is_cut_back else run


def _is_a_stamp(run: RunRecord, key: str, value: object) -> bool:
    """A default that a script makes up at each start, such as the time, is no setting."""
    if not key.startswith("args.") or key.startswith("args.file."):
        return False
    if type(value) in (int, float):
        began = datetime.fromisoformat(run.attempt["time"]).timestamp()
        return any(abs(cast(float, value) / unit - began) < DAY for unit in (1, 1e3, 1e6, 1e9))
    is_typed = any(str(value) in argument for argument in run.attempt["args"])
    return isinstance(value, str) and not is_typed and bool(STAMP.search(value))


def _furthest_step(run: RunRecord) -> int:
    """A process that is killed has no time to record it."""
    steps = [run.data["step"], progress_of(run.path).get("step", 0)]
    with suppress(OSError), (run.path / "metrics.jsonl").open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 10_000))
        steps += map(int, re.findall(rb'{"step": (\d+),', file.read()))
    return max(steps)


def progress_of(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):  # it is being written just now
        return json.loads((folder / PROGRESS_FILE).read_bytes())
    return {}


def _fork_settings(forks: Sequence[Attempt]) -> dict[str, str | None]:
    """What came before a fork is part of the experiment."""
    earlier = {
        attempt["start_step"]: {
            k: old for k, (old, _) in attempt["fork"].get("changed", {}).items()
        }
        for attempt in forks
    }
    parts = [
        f"at step {step} from ({format_settings(old)})" for step, old in earlier.items() if old
    ]
    return {"fork": "; ".join(parts) or None}


def describe_inexact(run: RunRecord) -> list[str]:
    return [f"resumed at step {step}: {reason}" for step, reason in run.inexact_joins]


def describe_scores(run: RunRecord) -> dict[str, str]:
    """By split. Scores that are not those of the kept checkpoint say which step they are from."""
    kept = run.data["best"].get("step") or run.data["step"]
    steps = run.data.get("scored_at", {})
    lines = {}
    for split, scores in run.data["metrics"].items():
        lines[split] = format_scores(scores)
        if steps.get(split, kept) != kept:
            lines[split] += f"  (step {steps[split]})"
        guess = run.data.get("baselines", {}).get(split, {})
        if shared := {name: value for name, value in guess.items() if name in scores}:
            lines[split] += f"  (a constant guess: {format_scores(shared)})"
    return lines


def differing_settings(runs: Sequence[Summary]) -> list[dict[str, Any]]:
    """Each run's share of the settings that vary. What only follows from a group is left out."""
    values: dict[tuple[str, str], set[str]] = defaultdict(set)
    members: dict[tuple[str, str], int] = defaultdict(int)  # runs that chose (group, option)
    holders: dict[tuple[str, str], int] = defaultdict(int)  # those of them that have a key
    for run in runs:
        options = {key: repr(value) for key, value in run.settings.items()}
        for key, text in options.items():
            option = options.get(key.partition(".")[0], "None")
            # model=cnn implies its _target_, so that counts only among runs with one option.
            values[key, option if key.endswith("_") else ""].add(text)
            members[key, text] += 1
            holders[key, option] += 1
    varying = {key for (key, _), seen in values.items() if len(seen) > 1}
    for (key, option), count in holders.items():  # a key that was added with +
        if count < members.get((key.partition(".")[0], option), 0):
            varying.add(key)
    return [{key: value for key, value in run.settings.items() if key in varying} for run in runs]


def format_setting(value: Any) -> str:
    if isinstance(value, str | float):
        return format_value(value)
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def format_settings(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={format_setting(value)}" for key, value in settings.items())


def mixed_data(runs: Sequence[Summary]) -> list[str]:
    """The inputs that were named alike, but whose contents differed from one run to the next."""
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for run in runs:
        named = repr(
            {k: v for k, v in run.settings.items() if k[:4] == "data" or about(k).is_fitted}
        )
        for key, fingerprint in run.inputs.items():
            seen[key, repr(run.settings.get(key, named))].add(fingerprint)
    return sorted({key for (key, _), fingerprints in seen.items() if len(fingerprints) > 1})
