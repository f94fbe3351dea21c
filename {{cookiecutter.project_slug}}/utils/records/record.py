"""run.json, config.yaml and notes.json: what they hold, and reading them.

Tags, notes and verdicts have a file of their own, so that they can change while the run is live.
"""

import hashlib
import json
import platform
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict, cast

import yaml

from ..base.errors import UserError, require
from ..base.files import (
    MANIFEST,
    checkpoint_path,
    checkpoint_steps,
    is_locked,
    lacks_locks,
    stale_mark,
    write_json,
)
from ..base.text import key_of
from .migrate import complete_attempt, with_todays_targets
from .settings import flatten

FORMAT = 1
RUN_FILE = "run.json"
SWEEP_FILE = "sweep.json"
LOCK_FILE = ".lock"
SPARE_RUN_FILE = ".run.json.spare"
SPARE_MANIFEST = "_snapshot.json"
PROGRESS_FILE = ".progress"  # a live run's step, loss and time left
WITNESS_FILE = ".witness.json"  # what the step after each save did
REUSED_FILE = "reused.json"  # in a sweep's job: the finished run that stands for it
DELETING = {RUN_FILE: ".run.json.deleting", SWEEP_FILE: ".sweep.json.deleting"}  # while they go
FIRST_WEIGHTS = "checkpoints/first.pt"  # a run's own link to another's weights that it began with
HALVING_FILE = "halving.json"  # in a sweep: the jobs that each round dropped
PAUSE_AT = "PAUSE_AT"  # environment variable: the share of the run after which a job pauses
BEAT_SECONDS = 10  # a live run touches its lock file so often
OUR_FILES = ["config.yaml", "command.sh", "source", "requirements.txt", "metrics.jsonl"]
OUR_FILES += ["checkpoints", "data.json", SWEEP_FILE]
REPRODUCTIONS = "reproductions"  # a folder in outputs/
Row = dict[str, Any]
Scores = dict[str, float]


FILE = "notes.json"


class Attempt(TypedDict, total=False):
    """One start of a run or a sweep. Read `script` and `config` through the functions below."""

    time: str
    seconds: float
    host: str
    cwd: str
    argv: list[str]
    script: str  # the entry point, within the snapshot
    config: str  # its primary config, likewise, without .yaml
    config_yaml: str  # the resolved settings; kept for the run's own attempt only
    folder: str  # where the run was then
    args: list[str]  # what replays it
    pinned: list[str]  # overrides for the settings that came from its surroundings
    defaults: list[str]  # overrides for those that its script declared without a YAML file
    declares_max_steps: bool  # its script's own config has that key, and not only base.yaml
    environment: dict[str, str | None]  # variables that a replay needs as they were
    outside: dict[str, dict[str, str]]  # by module, code from beyond the project and its packages
    used: list[str]  # the files of its snapshot that it imported or read
    late: list[str]  # those that its snapshot lacked until they were imported
    hub: dict[str, str]  # the revision of each Hugging Face repository that it read
    strayed: list[str]  # files that were imported after an edit, and so unlike their snapshot
    parsed: dict[str, Any]  # what a foreign script's parser gave it, defaults included
    takes_overrides: bool  # a foreign script has a Hydra of its own
    in_force: dict[str, int]  # torch's switches as training began, and any seed of the script's
    log_start: int  # the size of train.log before it
    choices: dict[str, Any]  # of config groups
    settings: dict[str, Any]  # those that can differ between attempts and show in the results
    length: dict[str, Any]  # a sweep's epochs and max_steps
    inputs: dict[str, str]  # fingerprints, by the key that names the file
    unread: list[str]  # those of them that are folders, and in which it has opened no file
    source: str
    source_digest: str
    code_digest: str
    skipped: dict[str, str]
    git: dict[str, Any] | None
    processes: int
    nodes: int
    threads: int
    cpu: str
    devices: list[str]
    versions: dict[str, Any]
    start_step: int
    grid: dict[str, list[str]]  # the values that a sweep goes through
    fork: dict[str, Any]  # if it starts at a fork: `parent`, and `changed`: old and new by key
    changes: list[str]  # since the attempt before
    inexact: list[str]  # why it does not go on as a run that was never stopped would have
    is_edited: bool  # it took other code or data than the attempt before, as the user asked
    checked: bool  # its first step was compared with the same step of the attempt before
    false_start: bool  # it has trained no step, so it is not the run's own
    ended: str  # interrupted or failed
    error: str


class RunData(TypedDict, total=False):
    """run.json. Only `utils.run.live_folder.RunFolder` changes it."""

    format: int
    status: str
    id: str
    step: int
    saved_step: int
    total_steps: int
    steps_per_epoch: int
    loops: list[int]  # the step at which each of the script's loops began
    paused: dict[str, int]  # for successive halving: the step at which each share was reached
    works_apart: bool  # in a working folder of its own
    findings: list[str]  # what would stop a resume
    best: dict[str, Any]  # metric, mode and step
    metrics: dict[str, Scores]  # by split
    scored_at: dict[str, int]  # the step of each split's metrics
    baselines: dict[str, Scores]  # by split, what a constant guess scores
    caveats: list[str]  # version 1's readers noted what makes the scores mean less
    earlier_ends: list[dict[str, Any]]  # see `before_each_extension`
    log_size: int  # only in those: how much of train.log it had written by then
    attempts: list[Attempt]
    error: str


def script_of(attempt: Mapping[str, Any]) -> str:
    return attempt["script"]


def config_of(attempt: Mapping[str, Any]) -> Path:
    return Path(attempt["config"])


def describe_fork(attempt: Attempt) -> str:
    changed = attempt["fork"].get("changed", {})
    changes = "".join(f"; {key}: {old} -> {new}" for key, (old, new) in changed.items())
    return f"forked from {attempt['fork']['parent']} at step {attempt['start_step']}{changes}"


class Damaged(UserError):
    pass


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Damaged(f"{path} is damaged or missing ({error})") from error


def read_manifest(source: Path) -> Any:
    """A snapshot's list of files. It is there twice, since some ways to copy drop dotfiles."""
    has_spare = not (source / MANIFEST).exists() and (source / SPARE_MANIFEST).exists()
    return read_json(source / (SPARE_MANIFEST if has_spare else MANIFEST))


def read_record(path: Path, **shape: type) -> dict[str, Any]:
    """A run.json or sweep.json that has the keys and types in `shape`."""
    record = read_json(path)
    ours = isinstance(record, dict) and type(record.get("format")) is int
    if not ours:
        raise Damaged(f"{path} was not written by this template")
    require(
        record["format"] <= FORMAT,
        f"{path} has format {record['format']}, newer than this code's {FORMAT}; "
        "use the run's own snapshot, or update the template",
    )
    for key, kind in shape.items():
        if not isinstance(record.get(key), kind):
            raise Damaged(f"{path} is damaged (no valid {key!r})")
    try:
        for attempt in record.get("attempts", ()):
            complete_attempt(attempt)
    except (LookupError, TypeError) as error:
        raise Damaged(f"{path} is damaged (no valid 'attempts')") from error
    return record


def parse_config(text: str) -> Any:
    return yaml.load(with_todays_targets(text), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


@dataclass
class RunRecord:
    path: Path
    data: RunData

    @classmethod
    def read(cls, path: Path) -> "RunRecord":
        shape = {"status": str, "step": int, "metrics": dict, "attempts": list, "best": dict}
        try:
            return cls(path, cast(RunData, read_record(path / RUN_FILE, **shape)))
        except Damaged as error:
            if (path / DELETING[RUN_FILE]).exists():
                data = read_record(path / DELETING[RUN_FILE], **shape) | {"status": "half deleted"}
                return cls(path, cast(RunData, data))
            if (path / SPARE_RUN_FILE).exists():
                return cls(path, cast(RunData, read_record(path / SPARE_RUN_FILE, **shape)))
            if steps := sorted(path.glob("checkpoints/step_*.pt")):
                fix = f"Restore it from a copy, or start a new run from the weights in {steps[-1]}"
                raise Damaged(f"{error}. {fix}") from error
            raise

    @cached_property
    def config(self) -> dict[str, Any]:
        file = self.path / "config.yaml"
        try:
            config = parse_config(file.read_text("utf-8"))
        except (OSError, UnicodeError, yaml.YAMLError) as error:
            raise UserError(f"{file} is damaged or missing") from error
        require(isinstance(config, dict), f"{file} is damaged")
        return config

    @property
    def status(self) -> str:
        """A killed process cannot correct its record, but its lock goes with it."""
        if self._claims_to_run and (is_locked(self.path / LOCK_FILE) or self.may_be_live_elsewhere):
            return "running"
        return "interrupted" if self.data["status"] == "running" else self.data["status"]

    @property
    def _claims_to_run(self) -> bool:
        last = self.data["attempts"][-1] if self.data["attempts"] else {}
        is_starting = last.get("false_start") and "ended" not in last
        return self.data["status"] == "running" or bool(is_starting)

    @property
    def may_be_live_elsewhere(self) -> bool:
        """Whether it has given a sign of life lately, from where its lock might not be seen."""
        lock = self.path / LOCK_FILE
        if not self._claims_to_run or not lock.exists():
            return False
        is_recent = abs(time.time() - lock.stat().st_mtime) < 4 * BEAT_SECONDS
        is_far = self.data["attempts"][-1]["host"] != platform.node()
        return is_recent and (is_far or lacks_locks(lock))

    @property
    def was_dropped(self) -> bool:
        """By successive halving, and not continued since."""
        file = self.path.parent / HALVING_FILE
        if self.status != "interrupted" or not file.exists():
            return False
        return any(self.path.name in jobs for jobs in read_json(file)["dropped"])

    @property
    def short_name(self) -> str:
        """Such as "bakomur". It stays if the folder is moved, and changes if it is renamed."""
        digest = hashlib.sha256(ascii((self.data.get("id"), self.path.name)).encode()).digest()
        letters = ["bdfghjklmnprstvz", "aeiou"] * 4
        return "".join(letters[i][digest[i] % len(letters[i])] for i in range(7))

    @property
    def attempt(self) -> Attempt:
        return self.sound_attempt

    @property
    def sound_attempts(self) -> Iterator[Attempt]:
        """Those that got past their first step, the latest first."""
        return (a for a in reversed(self.data["attempts"]) if not a.get("false_start"))

    @property
    def sound_attempt(self) -> Attempt:
        """The one whose code is the run's own."""
        require(self.data["attempts"], f"{self.path} never started; give its command again")
        return next(self.sound_attempts, self.data["attempts"][-1])

    @property
    def never_trained(self) -> bool:
        """Failed while setting up, so there is nothing in it to protect."""
        failed_early = self.data["status"] == "failed" and not self.data["step"]
        return not self.data["attempts"] or (failed_early and not self.data.get("saved_step"))

    @property
    def has_data_info(self) -> bool:
        """Whether its script called `run.record_data`, as train.py does."""
        return "baselines" in self.data or "steps_per_epoch" in self.data

    @property
    def has_loop(self) -> bool:
        """Whether its script has come to a loop of ours. Without one there is no checkpoint."""
        return "total_steps" in self.data or self.data["step"] > 0

    @property
    def settings(self) -> dict[str, Any]:
        """Flat, as tables show them. A foreign script's are those that it parsed or chose."""
        flat = flatten(self.config)
        if "start.script" not in flat:
            return flat
        own = {k: v for k, v in flat.items() if k != "args" and not k.startswith("start.")}
        if "parsed" in self.attempt:
            own = {key: value for key, value in own.items() if not key.startswith("args.")}
            own |= flatten(self.attempt["parsed"], "args.")
        in_force = self.attempt.get("in_force", {})
        typed = {key_of(argument) for argument in self.attempt["args"]} & {"seed"}
        own |= {key: value for key, value in in_force.items() if key in own and key not in typed}
        return {"script": flat["start.script"]} | own

    @property
    def surviving_attempts(self) -> list[Attempt]:
        """Oldest first, those whose steps were not all trained again by a later one."""
        found: list[Attempt] = []
        for attempt in self.sound_attempts:
            if not found or attempt["start_step"] < found[0]["start_step"]:
                found.insert(0, attempt)
        return found

    @property
    def inexact_joins(self) -> list[tuple[int, str]]:
        """The step and the reason of each resume that was unlike a straight run."""
        attempts = self.surviving_attempts
        return [(a["start_step"], reason) for a in attempts for reason in a.get("inexact", ())]

    @property
    def score(self) -> float | None:
        return self.data["metrics"].get("val", {}).get(self.data["best"]["metric"])

    def step_file(self, step: int, kind: str = "step") -> Path:
        return checkpoint_path(self.path / "checkpoints", step, kind)

    def checkpoint(self, which: str) -> Path | None:
        """best.pt or last.pt, or the file that it stood for if a copy has lost the link."""
        step = (
            self.data["best"].get("step") if which == "best" else max([0, *self.checkpoint_steps()])
        )
        files = [self.path / "checkpoints" / f"{which}.pt", self.step_file(step or 0)]
        if which == "best":
            files.insert(1, self.step_file(step or 0, "scored"))
        is_stale = stale_mark(files[0]).exists()
        return next((file for file in files[is_stale:] if file.exists()), None)

    def checkpoint_steps(self) -> list[int]:
        """Those that have a file, in order."""
        return checkpoint_steps(self.path / "checkpoints")

    def history(self) -> list[Row]:
        return list(self.rows())

    def rows(self) -> Iterator[Row]:
        """Those of metrics.jsonl, less any torn line."""
        with suppress(FileNotFoundError), (self.path / "metrics.jsonl").open("rb") as file:
            while lines := file.readlines(1 << 20):
                rows = _parse_rows(lines)
                yield from [r for r in rows if isinstance(r, dict) and "step" in r and "split" in r]

    def before_each_extension(self) -> Iterator["RunRecord"]:
        """The run as it was each time that it had finished and went on, the latest first."""
        for end in reversed(self.data.get("earlier_ends", ())):
            attempts = self.data["attempts"][: end["attempts"]]
            data = self.data | end["data"] | {"status": "finished", "attempts": attempts}
            earlier = RunRecord(self.path, cast(RunData, data))
            earlier.config = parse_config(end["config_yaml"])
            yield earlier


def _parse_rows(lines: list[bytes]) -> list[Any]:
    """One call for many lines is several times faster than one for each."""
    try:
        return json.loads(b"[%b]" % b",".join(lines))
    except ValueError:
        return [row for line in lines for row in _parse_rows([line])] if len(lines) > 1 else []


def annotations(run: Path) -> dict[str, Any]:
    """`tags`, `notes`, `verdicts`, and for a run that `reproduce` made, what it `reproduces`."""
    found = read_json(run / FILE) if (run / FILE).exists() else {}
    require(isinstance(found, dict), f"{run / FILE} is damaged; delete it")
    return {"tags": [], "notes": [], "verdicts": []} | found


@contextmanager
def annotating(run: Path) -> Iterator[dict[str, Any]]:
    yield (found := annotations(run))
    write_json(run / FILE, found)
