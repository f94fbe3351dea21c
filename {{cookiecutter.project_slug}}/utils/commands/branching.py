"""A new folder that holds a run as it stood at one of its checkpoints."""

import shutil
import uuid
from pathlib import Path

from ..base.files import link_or_copy, write_json, writing
from ..records.checkpoint_file import read_checkpoint
from ..records.mending import mend
from ..records.own_files import inherit
from ..records.provenance import describe_start
from ..records.record import FIRST_WEIGHTS, RUN_FILE, WITNESS_FILE, Attempt, RunRecord

COPIED = ["config.yaml", "requirements.txt", "command.sh", "metrics.jsonl", "inputs.json"]
COPIED += ["media", ".hydra", WITNESS_FILE]


def attempts_until(run: RunRecord, step: int) -> list[Attempt]:
    """Oldest first. The last is the one that the run went on with from that step."""
    return [attempt for attempt in run.sound_attempts if attempt["start_step"] <= step][::-1]


def copy_until(run: RunRecord, step: int, folder: Path) -> RunRecord:
    """It looks like an interrupted run, also to the snapshot of an earlier release."""
    saved = read_checkpoint(run.step_file(step), hash_tensors=False)
    best = saved.get("run.best", saved["best"])["step"]
    attempts = attempts_until(run, step)
    if "config_yaml" in run.sound_attempt:
        attempts[-1] = attempts[-1] | {"config_yaml": run.sound_attempt["config_yaml"]}
    with writing(folder):
        for name in {*COPIED, *(attempt["source"] for attempt in attempts)}:
            if (run.path / name).is_dir():
                shutil.copytree(run.path / name, folder / name)
            elif (run.path / name).exists():
                shutil.copyfile(run.path / name, folder / name)
        _drop_what_came_later(folder, step, saved.get("run.history", saved["history"])["size"])
        inherit(run.path, folder, [step, *saved.get("run.place", {}).get("kept", ())])
        (folder / "checkpoints").mkdir()
        if (run.path / FIRST_WEIGHTS).exists():
            link_or_copy(run.path / FIRST_WEIGHTS, folder / FIRST_WEIGHTS)
        data = run.data | {"attempts": attempts, "id": uuid.uuid4().hex[:12], "metrics": {}}
        data |= {"status": "interrupted", "step": step, "saved_step": step, "works_apart": True}
        data["best"] = run.data["best"] | {"step": best}
        data.pop("error", None)
        data.pop("earlier_ends", None)
        copy = RunRecord(folder, data)
        # A pruned best was beaten later. Until that happens again, any file can hold its place.
        for kept in {step, best or step, *saved.get("run.place", {}).get("kept", ())}:
            scored = run.step_file(kept, "scored")
            if scored.exists():
                link_or_copy(scored, copy.step_file(kept, "scored"))
            if run.step_file(kept).exists():
                link_or_copy(run.step_file(kept), copy.step_file(kept))
            elif not scored.exists():
                link_or_copy(run.step_file(step), copy.step_file(kept))
    write_json(folder / RUN_FILE, data)
    mend(copy)
    return copy


def _drop_what_came_later(folder: Path, step: int, metrics_size: int) -> None:
    with (folder / "metrics.jsonl").open("ab") as file:
        file.truncate(min(metrics_size, file.tell()))
    for path in folder.glob("media/*"):
        number = path.stem.rpartition("_")[2]
        if number.isdigit() and int(number) > step:
            path.unlink()


def announce_fork(run: RunRecord, parent: str, args: list[str], pinned: list[str]) -> None:
    """An attempt that is yet to start, so that even a kill just now leaves a fork to resume."""
    attempt = run.sound_attempt | {"args": args, "pinned": pinned, "start_step": run.data["step"]}
    attempt |= {"time": describe_start()["time"], "seconds": 0, "changes": []}
    attempt["fork"] = {"parent": parent, "is_pending": True}
    write_json(run.path / RUN_FILE, run.data | {"attempts": [*run.data["attempts"], attempt]})
