"""Reading run folders. Imports no torch."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from utils.errors import UserError, require
from utils.files import ROOT, is_locked

FORMAT = 1
RUN_FILE, SWEEP_FILE, LOCK_FILE = "run.json", "sweep.json", ".lock"
OUR_FILES = ["config.yaml", "command.sh", "source", "requirements.txt", "metrics.jsonl"]
OUR_FILES += ["checkpoints", "data.json", SWEEP_FILE]
REPRODUCTIONS = "reproductions"  # a folder in outputs/
# These change how a run is carried out, not which experiment it is.
HARMLESS = {"name", "workers", "device", "compile", "parallel", "accumulate", "deterministic"}
HARMLESS |= {"log_every", "checkpoint", "tracker", "profile", "stop_at_step"}
Row = dict[str, Any]


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def is_path_key(key: str) -> bool:
    return bool(re.search(r"(^|[._])(path|dir|root|file|folder)$|^init_from$", key))


def may_be_path(key: str, value: object) -> bool:
    """Named like a path or, under `data`, written like one. Callers check that it exists."""
    if not isinstance(value, str):
        return False
    is_likely = re.search(r"(path|dir|root|file|folder)s?$", key) or re.search(r"/|\w\.\w+$", value)
    return is_path_key(key) or bool(key.startswith("data.") and is_likely)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged or missing ({error})") from error


def read_record(path: Path, **shape: type) -> dict[str, Any]:
    """A run.json or sweep.json that has the keys and types in `shape`."""
    record = read_json(path)
    ours = isinstance(record, dict) and type(record.get("format")) is int
    require(ours, f"{path} was not written by this template")
    require(
        record["format"] <= FORMAT,
        f"{path} has format {record['format']}, newer than this code's {FORMAT}; "
        "use the run's own snapshot, or update the template",
    )
    for key, kind in shape.items():
        require(isinstance(record.get(key), kind), f"{path} is damaged (no valid {key!r})")
    return record


@dataclass
class RunRecord:
    path: Path
    data: dict[str, Any]  # run.json

    @classmethod
    def read(cls, path: Path) -> "RunRecord":
        shape = {"status": str, "step": int, "metrics": dict, "attempts": list, "best": dict}
        return cls(path, read_record(path / RUN_FILE, **shape))

    @cached_property
    def config(self) -> dict[str, Any]:
        file = self.path / "config.yaml"
        try:
            config = yaml.load(file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        except (OSError, yaml.YAMLError) as error:
            raise UserError(f"{file} is damaged or missing") from error
        require(isinstance(config, dict), f"{file} is damaged")
        return config

    @property
    def status(self) -> str:
        """A killed process cannot correct its record, but its lock goes with it."""
        if self.data["status"] == "running" and not is_locked(self.path / LOCK_FILE):
            return "interrupted"
        return self.data["status"]

    @property
    def attempt(self) -> dict[str, Any]:
        require(self.data["attempts"], f"{self.path} never started; give its command again")
        return self.data["attempts"][-1]

    @property
    def sound_attempts(self) -> Iterator[dict[str, Any]]:
        """Those that did not fail before their first step, the latest first."""
        return (a for a in reversed(self.data["attempts"]) if not a.get("false_start"))

    @property
    def sound_attempt(self) -> dict[str, Any]:
        """The one whose code is the run's own."""
        return next(self.sound_attempts, self.attempt)

    @property
    def never_trained(self) -> bool:
        """Failed while setting up, so there is nothing in it to protect."""
        failed_early = self.data["status"] == "failed" and not self.data["step"]
        return not self.data["attempts"] or (failed_early and not self.data.get("saved_step"))

    @property
    def score(self) -> float | None:
        return self.data["metrics"].get("val", {}).get(self.data["best"]["metric"])

    def history(self) -> list[Row]:
        """The rows of metrics.jsonl, less any torn line."""
        rows, file = [], self.path / "metrics.jsonl"
        for line in file.read_bytes().splitlines() if file.exists() else ():
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict) and "step" in row and "split" in row:
                rows.append(row)
        return rows


def default_outputs() -> Path:
    return Path("outputs").absolute() if Path("outputs").is_dir() else ROOT / "outputs"


def run_folders(top: Path) -> Iterator[Path]:
    """Every folder at or under `top` that looks like a run, even a broken one."""
    for folder, subfolders, files in os.walk(top):
        is_run = {RUN_FILE, "metrics.jsonl", "train.log"} & {*files} or ".hydra" in subfolders
        if is_run and SWEEP_FILE not in files:
            yield Path(folder)
        if RUN_FILE in files:  # a stray train.log, on the other hand, must hide nothing below it
            subfolders.clear()
        elif is_run or SWEEP_FILE in files:
            subfolders[:] = [s for s in subfolders if not re.fullmatch(r"source(_\d+)?|\..*", s)]
        subfolders.sort(key=lambda name: (len(name), name) if name.isdigit() else (99, name))


def find_run(name: str | Path) -> RunRecord:
    """A run by its folder, or `latest`: the one that was started or continued last."""
    if name != "latest":
        path = Path(name).expanduser().absolute()
        require(not (path / SWEEP_FILE).exists(), f"{name} is a sweep; name one of its jobs")
        hint = "name its folder, and use --checkpoint" if path.is_file() else "see `runs.py list`"
        require((path / RUN_FILE).exists(), f"{name} is not a run folder; {hint}")
        return RunRecord.read(path)
    started = []
    for folder in run_folders(default_outputs()):
        try:
            run = RunRecord.read(folder)
            if not run.never_trained and folder.parent != default_outputs() / REPRODUCTIONS:
                started.append((datetime.fromisoformat(run.attempt["time"]), run))
        except (UserError, KeyError, TypeError, ValueError):
            continue
    require(started, f"there is no run in {default_outputs()} yet; start one with train.py")
    return max(started, key=lambda pair: pair[0])[1]


def weights_file(name: str | Path) -> Path:
    """What `init_from` means: the file itself, or a run's best checkpoint, else its last."""
    if Path(name).is_file():
        return Path(name)
    checkpoints = find_run(name).path / "checkpoints"
    return checkpoints / ("best.pt" if (checkpoints / "best.pt").exists() else "last.pt")
