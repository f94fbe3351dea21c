"""Starting an attempt in a folder: whether it may, and what is recorded of it."""

import logging
import platform
import sys
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from omegaconf import OmegaConf

from utils import checkpoint
from utils.errors import UserError, require
from utils.files import ROOT, try_lock, write_json, write_text, writing
from utils.launch.replay import train_command, write_command
from utils.records import (
    FORMAT,
    HARMLESS,
    LOCK_FILE,
    OUR_FILES,
    RUN_FILE,
    RunRecord,
    flatten,
    provenance,
)
from utils.records.inputs import fingerprints, input_paths
from utils.records.redact import scrub
from utils.records.snapshot import Snapshot, changed_files, read_snapshot
from utils.run.live_folder import RunFolder

log = logging.getLogger(__name__)
CHANGE_THE_BITS = ("accumulate", "compile", "parallel", "deterministic")


class Launch(NamedTuple):
    facts: dict[str, Any]  # for the attempt's record: args, choices, processes and nodes
    hydra_files: dict[str, Any]
    configs: Path


def open_run(path: Path, settings: dict[str, Any], launch: Launch) -> RunFolder:
    """Start a run in `path`, or continue the one there. A refusal changes nothing.

    A finished run is returned as it is.
    """
    taken = [name for name in OUR_FILES if (path / name).exists()]
    require(
        (path / RUN_FILE).exists() or not taken,
        f"{path} is not a run folder, but holds {', '.join(taken)}; choose another folder",
    )
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        lock = try_lock(path / LOCK_FILE)
    if lock is None:
        raise UserError(f"{path} is in use by a running process; stop it or choose another folder")
    try:
        settings, inputs = scrub(settings), fingerprints(settings)
        earlier = RunRecord.read(path) if (path / RUN_FILE).exists() else None
        if earlier is None or earlier.never_trained:
            run = RunFolder(path, _new_record(settings), lock, launch.configs)
            write_json(path / RUN_FILE, run.data)  # first, as it marks the folder as a run's
            changes = []
        else:
            run = RunFolder(path, earlier.data, lock, launch.configs)
            changes = _check_same_experiment(earlier, settings, inputs)
            if run.data["status"] == "finished" and not changes:
                _warn_of_changes_since_finishing(run, inputs, _todays_code(settings, launch))
                return run
            _check_checkpoints(run)
        _record_attempt(run, settings, launch, inputs, changes)
    except BaseException:
        lock.close()
        raise
    return run


def _todays_code(settings: dict[str, Any], launch: Launch) -> Snapshot:
    """Only once run.json is there: it keeps the snapshot out of the folder, and off its lock."""
    return read_snapshot(ROOT, input_paths(settings).values(), launch.configs)


def _new_record(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "status": "failed",  # until an attempt is on record
        "id": uuid.uuid4().hex[:12],
        "step": 0,
        "best": settings["best"],
        "metrics": {},
        "attempts": [],
    }


def _check_same_experiment(
    run: RunRecord, settings: dict[str, Any], inputs: dict[str, str]
) -> list[str]:
    """Refuse a different experiment. Returns a note if its length changes."""
    changed = provenance.differences(flatten(run.config), flatten(settings))
    moved = [key for key in inputs if inputs[key] == run.sound_attempt["inputs"].get(key)]
    length = [changed.pop(key) for key in ("epochs", "max_steps") if key in changed]
    refused = [
        text
        for key, text in changed.items()
        if key.partition(".")[0] not in HARMLESS and key not in moved
    ]
    per_epoch = run.data.get("steps_per_epoch", 1)
    plans = (run.data["attempts"][0]["settings"], run.config, settings)
    first, old, new = (plan["max_steps"] or plan["epochs"] * per_epoch for plan in plans)
    # An extension can be taken back, as far as it has not been trained.
    if new < max(first, run.data.get("saved_step", 0)) or (run.status == "finished" and new < old):
        refused += length
    require(
        not refused,
        f"{run.path} holds a different experiment ({'; '.join(refused)}). Nothing was changed. "
        "Give the run's own settings, or choose another folder.",
    )
    return [f"the run's length changes ({'; '.join(length)})"] if new != old else []


def _check_checkpoints(run: RunFolder) -> None:
    newest = checkpoint.load_newest(run.path / "checkpoints")
    require(
        newest is not None or not run.data.get("saved_step"),
        f"the checkpoints of {run.path} are gone, so it cannot continue. Nothing was changed. "
        "Restore them, or choose another folder.",
    )
    run.data["step"] = newest["step"] if newest else 0


def _warn_of_changes_since_finishing(
    run: RunRecord, inputs: dict[str, str], snapshot: Snapshot
) -> None:
    changes = _describe_inputs(run, inputs)
    if snapshot.digest != run.sound_attempt["source_digest"]:
        changes.append("the code has changed; the scores are those of its snapshot")
    try:
        checkpoint.load_checkpoint(run.path / "checkpoints" / "best.pt")
    except UserError as error:
        changes.append(f"{error}; `runs.py reproduce` makes it again")
    for change in changes:
        log.warning(f"since this run finished, {change}")


def _describe_inputs(run: RunRecord, inputs: dict[str, str]) -> list[str]:
    changed = provenance.differences(run.sound_attempt["inputs"], inputs)
    keys = changed.keys() - {"init_from", "items"}  # the items are compared once they are loaded
    return [f"the data has changed ({', '.join(sorted(keys))}, from {Path.cwd()})"] if keys else []


def _describe_changes(run: RunRecord, new: dict[str, Any]) -> list[str]:
    """What makes this attempt differ from a run that was never stopped."""
    old, changes = run.sound_attempt, _describe_inputs(run, new["inputs"])
    if new["source_digest"] != old["source_digest"]:
        files = ", ".join(changed_files(run.path / old["source"], run.path / new["source"])[:5])
        changes.append(f"the code has changed ({files}; this attempt's is in {new['source']}/)")
    keys = (*CHANGE_THE_BITS, "processes", "threads", "cpu")
    before, after = ({key: (a | a["settings"])[key] for key in keys} for a in (old, new))
    changes += provenance.differences(before, after).values()
    packages = provenance.recorded_packages(run.path), provenance.installed_packages()
    if differing := provenance.differences(*packages):
        changes.append(f"packages differ ({'; '.join(differing.values())})")
    return changes


def _record_attempt(
    run: RunFolder,
    settings: dict[str, Any],
    launch: Launch,
    inputs: dict[str, str],
    changes: list[str],
) -> None:
    attempts = run.data["attempts"]
    attempt = {
        **provenance.describe_start(),
        **scrub(launch.facts),
        "settings": {
            k: settings[k] for k in ("epochs", "max_steps", "log_every", *CHANGE_THE_BITS)
        },
        "inputs": inputs,
        **_todays_code(settings, launch).store(run.path, attempts),
        "start_step": run.data["step"],
        "devices": [],
        "threads": torch.get_num_threads(),
        "cpu": provenance.processor_name(),
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "system": sys.platform,
        },
    }
    if attempts:
        changes += _describe_changes(run, attempt)
    else:
        write_command(
            run.path, train_command(ROOT / "train.py", attempt["args"], attempt["processes"])
        )
        packages = provenance.installed_packages().items()
        write_text(run.path / "requirements.txt", "".join(f"{n}=={v}\n" for n, v in packages))
    attempts.append(attempt | {"changes": changes})
    run.data.pop("error", None)
    run.data["metrics"].pop("test", None)
    if len(attempts) > 1:  # an extension must be on record before config.yaml says so
        run.update(status="running")
    write_text(
        run.path / "config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    )
    for name, content in launch.hydra_files.items():
        write_text(run.path / ".hydra" / name, OmegaConf.to_yaml(scrub(content)))
    run.update(status="running")
