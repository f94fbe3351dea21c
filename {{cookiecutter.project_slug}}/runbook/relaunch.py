"""`runs.py resume` and `reproduce`: training again from a folder alone."""

import os
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

from runbook.inspection import circumstances, readable_run
from runbook.verdict import first_difference, stored_step
from utils.errors import require
from utils.files import ROOT, claim_folder
from utils.launch import replay
from utils.records import (
    REPRODUCTIONS,
    SWEEP_FILE,
    RunRecord,
    default_outputs,
    find_run,
    may_be_path,
    read_record,
)
from utils.text import printable, short_path

Attempt = dict[str, Any]


def _arguments(attempt: Attempt, overrides: list[str]) -> list[str]:
    """The attempt's own, with `overrides` in place of any for the same key."""
    from utils.launch.overrides import quote_override  # late: `list` need not wait for Hydra

    changed = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        require(equals, f"cannot read {override!r}; give settings as key=value")
        if may_be_path(key, value) and os.path.exists(value):  # we are about to change directory
            value = os.path.abspath(value)
        changed[key] = quote_override(f"{key}={value}")
    args = [changed.pop(arg.partition("=")[0], arg) for arg in attempt["args"]]
    return replay.with_overrides(args, *changed.values())


def _folder_override(key: str, folder: Path) -> str:
    from utils.launch.overrides import literal

    return f"hydra.{key}.dir={literal(folder)}"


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
    where = _folder_override("sweep" if is_sweep else "run", folder)
    args = replay.with_overrides(_arguments(attempt, overrides), where)
    if current_code:  # but still the run's own settings
        script = ROOT / "train.py"
        args = [f"--config-path={folder / attempt['source'] / 'configs'}", *args]
    else:
        script = replay.verified_source(folder, attempt) / "train.py"
    env = replay.environment(attempt if processes is None else {})
    if processes is None and attempt.get("nodes", 1) > 1:
        sys.exit(replay.multi_node_advice(script, args, attempt) + "\nOr add --processes N here.")
    os.chdir(replay.working_directory(attempt))
    replay.become(replay.train_command(script, args, processes or attempt.get("processes", 1)), env)


def _stretches(run: RunRecord, last_step: int) -> list[tuple[Attempt, int]]:
    """The attempts whose steps survive, each with the step it got to. Plain resumes are merged."""
    stretches: list[tuple[Attempt, int]] = []
    until = last_step
    for attempt in reversed(run.data["attempts"]):
        did_the_test = attempt is run.attempt and run.status == "finished"
        if attempt["start_step"] < until or did_the_test:
            keys = ("source_digest", "settings", "processes", "threads")
            if stretches and all(attempt[key] == stretches[0][0][key] for key in keys):
                stretches[0] = (attempt, stretches[0][1])
            else:
                stretches.insert(0, (attempt, until))
            until = attempt["start_step"]
    return stretches


def reproduce(name: str, overrides: list[str]) -> None:
    """Train again from the snapshot, and say whether the bits are the same.

    Exits 0 only if they are. A run that was extended or edited on the way is replayed that way.
    """
    run = readable_run(name)
    require(run.status != "running", f"{run.path} is still running; reproduce it afterwards")
    stretches = _stretches(run, stored_step(run))
    scripts = [replay.verified_source(run.path, attempt) / "train.py" for attempt, _ in stretches]
    stamp = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    folder = claim_folder(default_outputs() / REPRODUCTIONS / stamp)
    for script, (attempt, until) in zip(scripts, stretches, strict=True):
        is_end = run.status == "finished" and attempt is stretches[-1][0]
        args = _arguments(attempt, [*overrides, f"stop_at_step={'null' if is_end else until}"])
        args = [arg for arg in args if not arg.startswith("tracker")]
        args = replay.with_overrides(args, _folder_override("run", folder))
        if attempt["nodes"] > 1:
            folder.rmdir()
            advice = replay.multi_node_advice(script, args, attempt)
            sys.exit(f"{advice}\nThen compare the two with `runs.py diff`.")
        command = replay.train_command(script, args, attempt["processes"])
        _train(command, attempt)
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


def _train(command: list[str], attempt: Attempt) -> None:
    directory, env = replay.working_directory(attempt), replay.environment(attempt)
    with subprocess.Popen(command, cwd=directory, env=env) as process:
        previous = {
            signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),  # it reaches the run too
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: process.terminate()),
        }
        process.wait()
        for signum, handler in previous.items():
            signal.signal(signum, handler)
