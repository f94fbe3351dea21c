"""What has changed around a run since it was trained, for every command that replays it."""

import hashlib
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..base.errors import require
from .inputs import fingerprint, input_paths, visible_files, what_changed
from .migrate import earlier_fingerprints
from .provenance import changed_packages
from .record import RunRecord
from .settings import key_with_role


def file_digest(file: str | Path) -> str | None:
    try:
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    except OSError:
        return None


def outside_code(run: RunRecord) -> dict[str, dict[str, str]]:
    """By module, the file and digest that the run used last."""
    attempts = reversed([*run.sound_attempts])
    return {name: entry for a in attempts for name, entry in a.get("outside", {}).items()}


def changed_outside_code(run: RunRecord) -> list[str]:
    """A module that this process has imported is judged as imported, and any other where it was."""
    changes = []
    for name, entry in outside_code(run).items():
        file = getattr(sys.modules.get(name), "__file__", None) or entry["file"]
        if (digest := file_digest(file)) != entry["digest"]:
            changes.append(f"{file}, outside the project, {'has changed' if digest else 'is gone'}")
    return changes


def changed_inputs(run: RunRecord, inputs: Mapping[str, str]) -> list[str]:
    """The keys whose files differ. One that was not there at the start is not an input."""
    recorded = run.sound_attempt["inputs"]
    own = {key_with_role("first weights"), "items"}  # read only at step 0, and only once loaded
    keys = [key for key in recorded if key not in own and recorded[key] != inputs.get(key)]
    paths = input_paths(run.config, Path(run.sound_attempt["cwd"])) if keys else {}
    for key, path in paths.items():
        is_that_folder = key in keys and path.is_dir() and fingerprint(path) == inputs.get(key)
        if is_that_folder and recorded[key] in earlier_fingerprints(path, visible_files(path)):
            keys.remove(key)
    return keys


def _with_files(run: RunRecord, keys: list[str]) -> list[str]:
    paths = input_paths(run.config, Path(run.sound_attempt["cwd"])) if keys else {}
    return [what_changed(run.path, key, paths.get(key)) for key in keys]


def changes_around(run: RunRecord, inputs: Mapping[str, str]) -> list[str]:
    """`inputs` are today's fingerprints."""
    changes = changed_outside_code(run)
    if keys := changed_inputs(run, inputs):
        changes.insert(0, f"the data has changed ({'; '.join(_with_files(run, keys))})")
    if packages := changed_packages(run.path):
        changes.append(f"packages differ ({'; '.join(packages)})")
    return changes


def changed_training_data(run: RunRecord, inputs: Mapping[str, str]) -> list[str]:
    keys = changed_inputs(run, inputs)
    return [key for key in keys if re.match(r"data\.(?!(val|valid|validation|test)(\b|_))", key)]


def check_holdout(
    run: RunRecord,
    inputs: Mapping[str, str],
    before: Mapping[str, Any],
    now: Mapping[str, Any],
    is_same_code: bool,
) -> None:
    """Refuse held-out splits that were cut anew from other data. The last two are `data.info`s.

    There `cut` stands for the labels that a split was cut from, and `fingerprint` for some items.
    """
    changed = _with_files(run, changed_training_data(run, inputs))
    if before.get("cut", now.get("cut")) != now.get("cut"):
        changed.append("its size or labels")
    elif is_same_code and before.get("fingerprint") != now.get("fingerprint"):
        changed.append("its items")
    require(not (now.get("cut") and changed), recut_message(changed))


def recut_message(changed: list[str]) -> str:
    return (
        f"the data has changed ({', '.join(changed)}), and this run's held-out splits are cut from "
        "it, so examples that it trained on could be scored. Put the data back, or name a copy of "
        "it as it was, or start a new run. Data that is meant to grow needs validation and test "
        "splits of its own."
    )
