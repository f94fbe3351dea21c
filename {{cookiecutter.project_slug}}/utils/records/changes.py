"""What has changed around a run since it was trained, for every command that replays it."""

import hashlib
import re
import sys
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ..base.errors import UserError, require
from ..base.files import PACKAGE, ROOT
from .file_notes import read_notes
from .inputs import NAMED_PATH, fingerprint, input_paths, visible_files, what_changed
from .migrate import earlier_fingerprints
from .provenance import changed_packages
from .record import RunRecord, read_manifest
from .settings import key_with_role
from .snapshot import stored_form

CURRENT_CODE = "CURRENT_CODE"  # environment variables, which `runs.py resume` sets for its flags
INEXACT = "INEXACT_RESUME"


def edited_files(folder: Path, attempt: Mapping[str, Any]) -> list[str]:
    """Those in which this process's code differs from what an attempt of a run or a sweep used."""
    source = folder / attempt["source"]
    try:
        stored = read_manifest(source)["files"] if source.resolve() != ROOT else {}
    except UserError:  # its snapshot is gone, so today's code is all there is
        return []
    code = [name for name in stored if name.endswith((".py", ".yaml"))]
    ours = [name for name in code if name.startswith(f"{PACKAGE}/")]
    names = {*attempt.get("used", code), attempt["script"], *ours} & {*stored}
    return sorted(name for name in names if _todays_digest(name) not in (stored[name], None))


def _todays_digest(name: str) -> str | None:
    """None for a config that was given from outside the project."""
    if (ROOT / name).is_file():
        return hashlib.sha256(stored_form(ROOT / name)).hexdigest()
    return None if name.endswith(".yaml") else "gone"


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


def changed_data(run: RunRecord, inputs: Mapping[str, str], spared: Collection[str]) -> str:
    """In words, or else no text. What the run has written to, or never read, is no data."""
    attempt = run.sound_attempt
    start = Path(attempt["cwd"])
    named = {key: start / key.removeprefix(NAMED_PATH) for key in attempt["inputs"]}
    paths = named | input_paths(run.config, start)
    notes = read_notes(run.path).items()
    written = [start / name for name, note in notes if note.get("left") != "data"]
    keys = [
        key
        for key in changed_inputs(run, inputs)
        if key not in spared and key not in attempt.get("unread", ())
        if not any(_is_among(file, paths[key]) for file in written)
    ]
    return f"the data has changed ({'; '.join(_with_files(run, keys))})" if keys else ""


def _is_among(file: Path, place: Path) -> bool:
    """`place` is a file, a folder or a glob."""
    return file.is_relative_to(place) or fnmatch(str(file), str(place).replace("[", "[[]"))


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
