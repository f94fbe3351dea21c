"""The same command after an edit goes on with the run's own code, so a requeued job is safe."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ..base import signals
from ..base.text import first_few, short_path
from ..records.changes import CURRENT_CODE, edited_files
from ..records.finding import run_folders
from ..records.logs import say
from ..records.record import RUN_FILE, SWEEP_FILE, RunRecord, config_of, read_record, script_of
from . import replay
from .entry import become, name_in_project, started_script


def keep_the_runs_code(folder: Path, overrides: Sequence[str]) -> None:
    """A run with no checkpoint starts afresh, and a finished one may have nothing to do."""
    if not (folder / RUN_FILE).exists():
        return
    run = RunRecord.read(folder)
    if not run.checkpoint_steps() or not any(run.sound_attempts):
        return
    if run.data["status"] != "finished" or not {*overrides} <= {*run.attempt["args"]}:
        _restart_if_edited(folder, run.attempt)


def keep_the_sweeps_code(folder: Path) -> None:
    if not (folder / SWEEP_FILE).exists():
        return
    attempts = read_record(folder / SWEEP_FILE, attempts=list)["attempts"]
    if attempts and any(any(job.glob("checkpoints/*.pt")) for job in run_folders(folder)):
        _restart_if_edited(folder, attempts[-1])


def _restart_if_edited(folder: Path, attempt: Mapping[str, Any]) -> None:
    is_its_script = script_of(attempt) == name_in_project(started_script())
    may_restart = is_its_script and not os.environ.get(CURRENT_CODE)
    if may_restart and (edited := edited_files(folder, attempt)):
        _restart(folder, attempt, edited)


def _restart(folder: Path, attempt: Mapping[str, Any], edited: list[str]) -> NoReturn:
    """Under torchrun each rank does so for itself, before they have met."""
    source = replay.verified_source(folder, attempt)
    if os.environ.get("RANK", "0") == "0":
        say(
            f"The code has been edited ({first_few(edited, 3)}), so {short_path(folder)} goes on "
            "with its own. To take the edit:\n"
            f"{replay.runs_line('resume', folder, '--current-code')}",
            is_error=True,
        )
    script = source / script_of(attempt)
    typed = [word for word in sys.argv[1:] if not word.startswith("--config-path=")]
    env = os.environ | replay.NO_BYTECODE | replay.import_path(script)
    if sweep := signals.sweeps_process():
        env[signals.SWEEP_PID] = str(sweep)
    become(
        [
            sys.executable,
            str(script),
            f"--config-path={source / config_of(attempt).parent}",
            *typed,
        ],
        env,
    )
