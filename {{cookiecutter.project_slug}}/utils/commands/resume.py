"""`runs.py resume`: go on with a run or a sweep, from its folder alone."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from ..base.errors import require
from ..base.files import ROOT
from ..base.text import Override, key_of
from ..launch import replay
from ..launch.entry import STARTER, STARTS_AGAIN, become
from ..records.changes import CURRENT_CODE, INEXACT, changed_training_data, recut_message
from ..records.finding import find_folder
from ..records.inputs import fingerprints, may_be_path
from ..records.mending import mend
from ..records.migrate import is_of_first_release
from ..records.record import (
    SWEEP_FILE,
    Attempt,
    RunRecord,
    config_of,
    read_record,
    script_of,
)
from ..records.settings import CORE, STARTED, table
from .show import readable_run


def quoted(overrides: list[str]) -> list[str]:
    from ..launch.overrides import prepare_arguments  # late: `list` need not wait for Hydra

    given = []
    for override in overrides:
        _, key, value = typed = Override.of(override)
        require(value is not None, f"cannot read {override!r}; give settings as key=value")
        if value and may_be_path(key, value) and os.path.exists(value):
            value = os.path.abspath(value)  # we are about to change directory
        given.append(typed.with_value(value))
    return prepare_arguments(given, sweep=False)


def as_overrides_for(
    attempt: Attempt, settings: list[str], flags: Sequence[str], is_sweep: bool = False
) -> list[str]:
    """What was typed after a run's name. Flags are a foreign script's, and settings may be."""
    from ..launch.flags import FORM, as_overrides, setting_in
    from ..launch.overrides import prepare_arguments

    if script_of(attempt) != STARTER:
        problem = f"unrecognized arguments: {' '.join(flags)}"
        require(not flags, f"{problem}; this run takes settings as key=value")
        return quoted(settings)
    form = setting_in(attempt["args"], FORM)
    its_keys = {key_of(word) for word in form.split() if not word.startswith("-") and "=" in word}
    our_keys = {key.partition(".")[0] for key in [*CORE, *STARTED, "hydra", "launch"]}
    has_hydra = attempt.get("takes_overrides") or its_keys
    theirs = [
        text
        for text in settings
        if key_of(text) in its_keys or (has_hydra and key_of(text).split(".")[0] not in our_keys)
    ]
    ours = quoted([text for text in settings if text not in theirs])
    if not (words := [*theirs, *flags]):
        return ours
    return [*ours, *prepare_arguments(as_overrides(words, is_sweep, form), is_sweep)]


def replayable(run: RunRecord, attempt: Attempt) -> Attempt:
    """An attempt from before settings were pinned has them worked out from the folder."""
    from ..launch.overrides import pinned

    file = run.path / ".hydra" / "config.yaml"
    if "pinned" in attempt or not file.exists():
        return attempt
    raw = yaml.safe_load(file.read_bytes())
    return attempt | {"pinned": pinned(raw, run.config, str(run.path))}


def _check_old_snapshot(run: RunRecord, overrides: list[str]) -> None:
    """One from before held-out splits were guarded would cut them anew without a word."""
    if is_of_first_release(run.path / run.attempt["source"]) and run.checkpoint_steps():
        inputs = fingerprints(run.config, replay.working_directory(run.attempt))
        for _, key, value in map(Override.of, overrides):
            inputs |= fingerprints({key: value})
        changed = changed_training_data(run, inputs)
        require(not changed, f"{recut_message(changed)} If it has those, add --current-code.")


def folder_override(key: str, folder: Path) -> str:
    from ..launch.overrides import literal

    return f"hydra.{key}.dir={literal(folder)}"


def _gained_settings(folder: Path, attempt: Attempt) -> list[str]:
    """Today's code may read keys that the stored config does not have."""
    from ..launch.config import declared_in, gained_since
    from ..launch.overrides import as_override

    stored = declared_in(folder / attempt["source"] / config_of(attempt))
    gained = gained_since(stored, ROOT / config_of(attempt))
    typed = set(map(key_of, attempt["args"]))
    return [f"++{k}={as_override(v)}" for k, v in gained.items() if k not in typed | {*table()}]


def resume(
    name: str,
    overrides: list[str],
    current_code: bool,
    processes: int | None,
    flags: Sequence[str] = (),
    inexact: bool = False,
) -> None:
    """Continue a run or a sweep, with its own snapshot and config. A sweep takes more values."""
    folder = find_folder(name)
    if name == "latest" and (folder.parent / SWEEP_FILE).exists():
        folder = folder.parent  # or the jobs that never started would be forgotten
    if is_sweep := (folder / SWEEP_FILE).exists():
        attempts = read_record(folder / SWEEP_FILE, attempts=list)["attempts"]
        require(attempts, f"{folder} never started; give its command again")
        attempt = attempts[-1]
    else:
        run = readable_run(name)
        folder = run.path
        attempt = replayable(run, run.sound_attempt)
        mend(run)
        if not current_code:
            _check_old_snapshot(run, overrides)
        if (
            script_of(attempt) == STARTER
            and not run.has_loop
            and (flags or run.status != "finished")
        ):
            print(STARTS_AGAIN, file=sys.stderr)
    overrides = as_overrides_for(attempt, overrides, flags, is_sweep)
    if is_sweep and overrides:
        from ..launch.sweep import with_earlier_values

        overrides = with_earlier_values(folder, attempt.get("grid", {}), overrides)
    overrides.append(folder_override("sweep" if is_sweep else "run", folder))
    overrides += _gained_settings(folder, attempt) if current_code else []
    if processes is not None:  # and so another share of the threads
        attempt = {key: value for key, value in attempt.items() if key != "threads"}
        attempt |= {"processes": processes, "nodes": 1}
    command = replay.attempt_command(folder, attempt, overrides, current_code)
    if attempt.get("nodes", 1) > 1:
        advice = replay.multi_node_advice(command.script, command.args, attempt)
        sys.exit(f"{advice}\nOr add --processes N here.")
    os.chdir(command.cwd)
    asked = {CURRENT_CODE: current_code, INEXACT: inexact}
    become(command.words, command.env | {name: "1" for name in asked if asked[name]})
