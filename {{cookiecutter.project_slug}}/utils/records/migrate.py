"""All that today's code knows about what earlier releases stored."""

import hashlib
from pathlib import Path
from typing import Any

from .inputs import fingerprint

# The template's record left these files out in version 1. These are their marks in that version.
UNLISTED_IN_VERSION_1 = {
    "eval.py": [["5ab803412b0a", "11122fd6bd10ddb940300927f1e90f7d795c5525"]],
    "predict.py": [["23b8bf76caad", "a0d4bd5ed1596619c5f3dff88ac52baeb4bf1357"]],
    "tests/test_resume.py": [["473e32d401bd", "820e6fe1ba9c32c714f541729299f7275f74e6e6"]],
}


def is_earlier_fingerprint(recorded: str, today: str | None, path: Path | None) -> bool:
    """Whether an input's two fingerprints differ only because the first was taken another way."""
    if recorded == hashlib.sha256().hexdigest()[:16]:  # another run's folder counted as empty
        return True
    if path is None or not path.is_dir():
        return False
    # A database's lock file counted as data.
    return fingerprint(path, with_locks=True) == recorded and fingerprint(path) == today


def update_checkpoint(saved: dict[str, Any], is_train_py: bool, patience: int | None) -> None:
    """Give a checkpoint of an earlier release the entries that today's loop reads.

    train.py's loop used to go in rounds, each of which was the steps up to a validation.
    """
    if "run.place" not in saved:  # from before places were saved, when a run had a single loop
        step = saved["step"]
        saved["run.place"] = {
            "step": step,
            "starts": [0],
            "length": saved["total_steps"],
            "total_steps": saved["total_steps"],
            "epoch": step,
            "epoch_began": saved["best"]["latest_step"] if is_train_py else step,
            "batches": 1 if is_train_py else None,
            "was_left": bool(saved.get("left_within")),
        }
    place = saved["run.place"]
    if not is_train_py or place["batches"] != 1:
        return
    # Inside a round the validation may be owed, so the resume goes through that step again.
    is_inside_a_round = place["step"] > place["epoch_began"]
    place["epoch_began"] = place["step"] - 1 if is_inside_a_round else place["step"]
    place["epoch"] = place["epoch_began"] - place["starts"][-1]
    place["batches"] = None
    if patience and saved["best"]["stale"] >= patience:  # the loop itself used to stop early
        place["was_left"] = True
        saved["left_within"] = [place["total_steps"], patience]
    if "stream" in saved:
        saved["stream"] = {"places": {place["step"] - place["starts"][-1]: saved["stream"]}}
