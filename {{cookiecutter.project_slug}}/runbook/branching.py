"""A new folder that holds a run as it stood at one of its checkpoints."""

import os
import shutil
import uuid
from pathlib import Path

from utils.files import write_json, writing
from utils.records import RUN_FILE, RunRecord
from utils.records.checkpoint_file import read_checkpoint
from utils.records.mending import mend

COPIED = ("config.yaml", "requirements.txt", "command.sh", "metrics.jsonl", "media", ".hydra")


def copy_until(run: RunRecord, step: int, folder: Path) -> RunRecord:
    """It looks like an interrupted run, also to the snapshot of an earlier release."""
    saved = read_checkpoint(run.step_file(step), hash_tensors=False)
    best = saved.get("run.best", saved["best"])["step"]
    attempts = list(reversed([*run.sound_attempts]))
    with writing(folder):
        for name in {*COPIED, *(attempt["source"] for attempt in attempts)}:
            if (run.path / name).is_dir():
                shutil.copytree(run.path / name, folder / name)
            elif (run.path / name).exists():
                shutil.copyfile(run.path / name, folder / name)
        (folder / "checkpoints").mkdir()
        data = run.data | {"attempts": attempts, "id": uuid.uuid4().hex[:12], "metrics": {}}
        data |= {"status": "interrupted", "step": step, "saved_step": step}
        data["best"] = run.data["best"] | {"step": best}
        data.pop("error", None)
        copy = RunRecord(folder, data)
        # A pruned best was beaten later. Until that happens again, any file can hold its place.
        for kept in {step, best or step}:
            source = run.step_file(kept if run.step_file(kept).exists() else step)
            _share(source, copy.step_file(kept))
    write_json(folder / RUN_FILE, data)
    mend(copy)
    return copy


def _share(source: Path, target: Path) -> None:
    """A checkpoint is never written in place, so a hard link is as good as a copy."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
