"""`runs.py resume` and `reproduce`: training again from a folder alone."""

import os
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path

from runbook.inspection import circumstances, readable_run
from runbook.verdict import first_difference, stored_step
from utils.errors import require
from utils.files import ROOT, claim_folder
from utils.launch import replay
from utils.records import (
    REPRODUCTIONS,
    SWEEP_FILE,
    Attempt,
    RunRecord,
    default_outputs,
    find_run,
    may_be_path,
    read_record,
)
from utils.records.record import config_of
from utils.records.settings import table
from utils.text import printable, short_path


def _quoted(overrides: list[str]) -> list[str]:
    from utils.launch.overrides import quote_override  # late: `list` need not wait for Hydra

    quoted = []
    for override in overrides:
        key, equals, value = override.partition("=")
        require(equals, f"cannot read {override!r}; give settings as key=value")
        if may_be_path(key, value) and os.path.exists(value):  # we are about to change directory
            value = os.path.abspath(value)
        quoted.append(quote_override(f"{key}={value}"))
    return quoted


def _folder_override(key: str, folder: Path) -> str:
    from utils.launch.overrides import literal

    return f"hydra.{key}.dir={literal(folder)}"


def _gained_settings(folder: Path, attempt: Attempt) -> list[str]:
    """Today's code may read keys that the stored config does not have."""
    from utils.launch.config import declared_in, gained_since
    from utils.launch.overrides import as_override

    stored = declared_in(folder / attempt["source"] / config_of(attempt))
    gained = gained_since(stored, ROOT / config_of(attempt))
    typed = {arg.lstrip("+").partition("=")[0] for arg in attempt["args"]}
    return [f"++{k}={as_override(v)}" for k, v in gained.items() if k not in typed | {*table()}]


def resume(name: str, overrides: list[str], current_code: bool, processes: int | None) -> None:
    """Continue a run or a sweep, with its own snapshot and config."""
    folder = find_run(name).path if name == "latest" else Path(name).expanduser().absolute()
    if name == "latest" and (folder.parent / SWEEP_FILE).exists():
        folder = folder.parent  # or the jobs that never started would be forgotten
    if is_sweep := (folder / SWEEP_FILE).exists():
        attempts = read_record(folder / SWEEP_FILE, attempts=list)["attempts"]
        require(attempts, f"{folder} never started; give its command again")
        attempt = attempts[-1]
    else:
        run = readable_run(name)
        folder, attempt = run.path, run.sound_attempt
    overrides = [*_quoted(overrides), _folder_override("sweep" if is_sweep else "run", folder)]
    overrides += _gained_settings(folder, attempt) if current_code else []
    if processes is not None:  # and so another share of the threads
        attempt = {key: value for key, value in attempt.items() if key != "threads"}
        attempt |= {"processes": processes, "nodes": 1}
    command = replay.attempt_command(folder, attempt, overrides, current_code)
    if attempt.get("nodes", 1) > 1:
        advice = replay.multi_node_advice(command.script, command.args, attempt)
        sys.exit(f"{advice}\nOr add --processes N here.")
    os.chdir(command.cwd)
    replay.become(command.words, command.env)


def _stretches(run: RunRecord, last_step: int) -> list[tuple[Attempt, int]]:
    """The attempts whose steps survive, each with the step it got to. Plain resumes are merged."""
    stretches: list[tuple[Attempt, int]] = []
    until = last_step
    for attempt in run.sound_attempts:
        did_the_test = attempt is run.attempt and run.status == "finished"
        if attempt["start_step"] < until or did_the_test:
            if stretches and _manner(attempt) == _manner(stretches[0][0]):
                stretches[0] = (attempt, stretches[0][1])
            else:
                stretches.insert(0, (attempt, until))
            until = attempt["start_step"]
    return stretches


def _manner(attempt: Attempt) -> tuple[object, ...]:
    return attempt["source_digest"], attempt["settings"], attempt["processes"], attempt["threads"]


def reproduce(name: str, overrides: list[str]) -> None:
    """Train again from the snapshot, and say whether the bits are the same.

    Exits 0 only if they are. A run that was extended or edited on the way is replayed that way.
    """
    run = readable_run(name)
    require(run.status != "running", f"{run.path} is still running; reproduce it afterwards")
    stretches = _stretches(run, stored_step(run))
    for attempt, _ in stretches:
        replay.verified_source(run.path, attempt)
    stamp = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    folder = claim_folder(default_outputs() / REPRODUCTIONS / stamp)
    for attempt, until in stretches:
        is_end = run.status == "finished" and attempt is stretches[-1][0]
        own = [f"stop_at_step={'null' if is_end else until}", _folder_override("run", folder)]
        untracked = attempt | {"args": [a for a in attempt["args"] if not a.startswith("tracker")]}
        command = replay.attempt_command(run.path, untracked, [*_quoted(overrides), *own])
        if attempt["nodes"] > 1:
            folder.rmdir()
            advice = replay.multi_node_advice(command.script, command.args, attempt)
            sys.exit(f"{advice}\nThen compare the two with `runs.py diff`.")
        _train(command)
        require((folder / "run.json").exists(), "NOT REPRODUCED: the snapshot did not start")
        again = RunRecord.read(folder)
        stopped_short = again.status == "interrupted" and (is_end or again.data["step"] < until)
        require(not stopped_short, "no verdict: the new run was interrupted")
        if again.status != "interrupted":
            break
    difference = first_difference(run, again)
    if difference is None:
        print(f"\nIDENTICAL: {short_path(folder)} has the same bits as {short_path(run.path)}")
        return
    lines = [f"\nDIFFERENT: {difference}"]
    for title, changes in circumstances(run, again).items():
        lines.append(f"  {title}: {'; '.join(changes) or 'the same'}")
    lines += [f"  on the way: {text}" for a in run.data["attempts"] for text in a["changes"]]
    print(printable("\n".join([*lines, f"  the new run is in {short_path(folder)}"])))
    sys.exit(1)


def _train(command: replay.Command) -> None:
    with subprocess.Popen(command.words, cwd=command.cwd, env=command.env) as process:
        previous = {
            signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),  # it reaches the run too
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: process.terminate()),
        }
        process.wait()
        for signum, handler in previous.items():
            signal.signal(signum, handler)
