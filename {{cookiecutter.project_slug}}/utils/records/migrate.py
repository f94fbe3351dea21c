"""All that today's code knows about what earlier releases stored.

Records and configs are brought up to date as they are read. Their files stay as they are, since a
run's own snapshot reads them too.
"""

import hashlib
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from ..base.files import PACKAGE, digest_of_files
from ..base.text import Override

# The template's record left these files out in version 1. These are their marks in that version.
UNLISTED_IN_VERSION_1 = {
    "eval.py": [["5ab803412b0a", "11122fd6bd10ddb940300927f1e90f7d795c5525"]],
    "predict.py": [["23b8bf76caad", "a0d4bd5ed1596619c5f3dff88ac52baeb4bf1357"]],
    "tests/test_resume.py": [["473e32d401bd", "820e6fe1ba9c32c714f541729299f7275f74e6e6"]],
}

# Configs once named these targets without the `training.` in front.
MOVED_TARGETS = re.compile(
    rf"\b{PACKAGE}\.(schedules\.warmup_and_decay|muon\.Muon|trackers\.(TensorBoard|WandB))\b"
)


def with_todays_targets(config_text: str) -> str:
    return MOVED_TARGETS.sub(rf"{PACKAGE}.training.\1", config_text)


def complete_attempt(attempt: dict[str, Any]) -> None:
    """The first release recorded its script and its config only as part of the command line."""
    if "script" in attempt or "argv" not in attempt:
        return
    typed = Path(attempt["argv"][0]).name
    attempt["script"] = "train.py" if typed.startswith("_") else typed  # Slurm starts _submit.py
    flags = {key: value for _, key, value in map(Override.of, attempt["args"])}
    attempt["config"] = f"configs/{flags.get('--config-name', 'train')}"


def is_of_first_release(snapshot: Path) -> bool:
    """That code cannot give a fork other settings, and does not guard its held-out splits.

    Its attempts also lack `pinned`, the settings that came from the surroundings.
    """
    return (snapshot / PACKAGE / "rundir.py").exists()


def import_model_tools() -> ModuleType:
    """training/model.py of the snapshot that is being imported from, which may have it on top."""
    home = f"{PACKAGE}.training" if find_spec(f"{PACKAGE}.training") else PACKAGE
    return import_module(f"{home}.model")


def earlier_fingerprints(folder: Path, files: list[Path]) -> set[str]:
    """What earlier releases may have recorded for an input folder that holds these files."""
    as_empty = hashlib.sha256().hexdigest()[:16]  # for another run's folder
    with_locks = digest_of_files(folder, files)  # a database's lock file counted as data
    return {as_empty, with_locks}


def lacks_generators(saved: dict[str, Any]) -> bool:
    """Version 1 gave them a new seed at each step, as only train.py's batches do today."""
    return "random" not in saved.get("run.variables", {})


def has_older_variables(saved: dict[str, Any]) -> bool:
    """Version 1 listed the changes to the script's variables by their paths."""
    entry = saved.get("run.variables", {})
    return "set_up" not in entry and any(path[0] != "run" for path, *_ in entry.get("changes", ()))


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
    place.pop("readers", None)  # a stream's workers, which are now saved with the generators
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
