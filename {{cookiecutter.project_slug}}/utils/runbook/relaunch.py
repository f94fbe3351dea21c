"""`runs.py resume` and `reproduce`: training again from a folder alone."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import yaml

from ..base._override import Override, key_of
from ..base.errors import UserError, require
from ..base.files import ROOT, claim_folder
from ..base.text import printable, short_path
from ..launch import replay
from ..launch._become import become
from ..launch._foreign import STARTS_AGAIN
from ..launch.entry import STARTER
from ..records import (
    REPRODUCTIONS,
    SWEEP_FILE,
    Attempt,
    RunRecord,
    default_outputs,
    may_be_path,
    read_record,
)
from ..records._annotations import annotating
from ..records.changes import changed_outside_code, changed_training_data, recut_message
from ..records.finding import find_folder
from ..records.inputs import fingerprints, held_weights
from ..records.mending import mend
from ..records.migrate import is_of_first_release
from ..records.provenance import changed_packages, differences
from ..records.record import config_of, script_of
from ..records.settings import about, flatten, table
from ..records.summary import describe_inexact
from . import _loopless
from .branching import announce_fork, copy_until
from .inspection import circumstances, readable_run
from .verdict import first_difference, stored_step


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


def _flag_overrides(attempt: Attempt, flags: Sequence[str], is_sweep: bool = False) -> list[str]:
    """For flags of a foreign script, given after the run that is to take them."""
    from ..launch import _flags
    from ..launch.overrides import prepare_arguments

    if not flags:
        return []
    problem = f"unrecognized arguments: {' '.join(flags)}"
    require(script_of(attempt) == STARTER, f"{problem}; this run takes settings as key=value")
    form = _flags.setting_in(attempt["args"], _flags.FORM)
    return prepare_arguments(_flags.as_overrides(flags, is_sweep, form), is_sweep)


def _replayable(run: RunRecord, attempt: Attempt) -> Attempt:
    """An attempt from before settings were pinned has them worked out from the folder."""
    from ..launch.surroundings import pinned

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


def _folder_override(key: str, folder: Path) -> str:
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
        attempt = _replayable(run, run.sound_attempt)
        mend(run)
        if not current_code:
            _check_old_snapshot(run, overrides)
        if (
            script_of(attempt) == STARTER
            and not run.has_loop
            and (flags or run.status != "finished")
        ):
            print(STARTS_AGAIN, file=sys.stderr)
    overrides = [*quoted(overrides), *_flag_overrides(attempt, flags, is_sweep)]
    if is_sweep and overrides:
        from ..launch._growing import with_earlier_values

        overrides = with_earlier_values(folder, attempt.get("grid", {}), overrides)
    overrides.append(_folder_override("sweep" if is_sweep else "run", folder))
    overrides += _gained_settings(folder, attempt) if current_code else []
    if processes is not None:  # and so another share of the threads
        attempt = {key: value for key, value in attempt.items() if key != "threads"}
        attempt |= {"processes": processes, "nodes": 1}
    command = replay.attempt_command(folder, attempt, overrides, current_code)
    if attempt.get("nodes", 1) > 1:
        advice = replay.multi_node_advice(command.script, command.args, attempt)
        sys.exit(f"{advice}\nOr add --processes N here.")
    os.chdir(command.cwd)
    become(command.words, command.env)


def _stretches(run: RunRecord, last_step: int) -> list[tuple[Attempt, int]]:
    """The attempts whose steps survive, each with the step it got to. Plain resumes are merged."""
    stretches: list[tuple[Attempt, int]] = []
    until = last_step
    for attempt in run.sound_attempts:
        did_the_test = attempt is run.attempt and run.status == "finished"
        if attempt["start_step"] < until or did_the_test:
            later = stretches[0][0] if stretches else None
            if later and "fork" not in later and _manner(attempt) == _manner(later):
                stretches[0] = (attempt, stretches[0][1])
            else:
                stretches.insert(0, (attempt, until))
            until = attempt["start_step"]
    return stretches


def _manner(attempt: Attempt) -> tuple[object, ...]:
    return attempt["source_digest"], attempt["settings"], attempt["processes"], attempt["threads"]


def _recent_checkpoint(run: RunRecord, after: int) -> int:
    """The newest before the last, or 0. One that the run was itself resumed from proves less.

    After an inexact resume there is none: a start from any would lose the same state again.
    """
    earlier = [step for step in run.checkpoint_steps()[:-1] if step >= after]
    earlier = [] if run.inexact_joins else earlier
    resumed_at = {attempt["start_step"] for attempt in run.sound_attempts}
    return max(earlier, key=lambda step: (step not in resumed_at, step), default=0)


def reproduce(name: str, overrides: list[str], quick: bool = False) -> None:
    """Train again from the snapshot, and say whether the bits are the same.

    Exits 0 only if they are. A run that was extended or edited on the way is replayed that way.
    """
    run = readable_run(name)
    require(run.status != "running", f"{run.path} is still running; reproduce it afterwards")
    if not run.has_loop and run.status == "finished":
        again = _train_again(run, [(run.attempt, 0)], overrides, _new_folder())
        with _keeping_the_verdict(run, again, overrides, "same output"):
            return _loopless.judge(run, again, _known_differences(run, again))
    require(
        run.has_loop,
        f"{run.path} has no checkpoint and did not finish, so there is nothing to compare with",
    )
    mend(run)
    last = stored_step(run)
    stretches = _stretches(run, last)
    for attempt, _ in stretches:
        replay.verified_source(run.path, attempt)
    start = _recent_checkpoint(run, [0, *(until for _, until in stretches)][-2]) if quick else 0
    if quick and not start:
        why = "there is no earlier checkpoint to start from"
        why = "this run was resumed inexactly" if run.inexact_joins else why
        print(f"{why}, so this trains from the start")
    if run.status != "finished":
        print(f"this run is unfinished, so the new one will stop at step {last:,}, as on SIGTERM")
    sys.stdout.flush()  # ahead of the new run's lines
    folder = _new_folder()
    if start:
        copy_until(run, start, folder)
    again = _train_again(run, stretches[-1:] if start else stretches, overrides, folder)
    covered = f"steps {start + 1:,} to {last:,}, {(last - start) / last:.0%} of the run"
    if run.status != "finished":
        covered += " so far; it is unfinished"
    if joins := sorted(
        {a["start_step"] for a in run.sound_attempts if 0 < a["start_step"] <= start}
    ):
        covered += f"; this does not cover the resume at step {', '.join(map(str, joins))}"
    if not run.checkpoint_steps():
        covered += "; its checkpoints are gone, so only the scores were compared"
    with _keeping_the_verdict(run, again, overrides, "identical", covered):
        _judge(run, again, covered)


@contextmanager
def _keeping_the_verdict(
    run: RunRecord, again: RunRecord, overrides: list[str], verdict: str, covered: str = ""
) -> Iterator[None]:
    """A difference ends the command. It says nothing of the run if settings were changed for it."""
    try:
        yield
    except SystemExit:
        verdict = "different" if not overrides and again.status != "failed" else ""
        _keep_verdict(run, again, verdict, covered)
        raise
    _keep_verdict(run, again, verdict, covered)


def _keep_verdict(run: RunRecord, again: RunRecord, verdict: str, covered: str) -> None:
    with annotating(again.path) as said:
        said["reproduces"] = short_path(run.path)
    entry = {"verdict": verdict, "covered": covered, "run": short_path(again.path)}
    with suppress(UserError), annotating(run.path) as said:  # someone else's folder is read-only
        said["verdicts"] += (
            [entry | {"time": f"{datetime.now():%Y-%m-%d %H:%M}"}] if verdict else []
        )


def _judge(run: RunRecord, again: RunRecord, covered: str) -> None:
    folder = again.path
    difference = first_difference(run, again)
    outside = changed_outside_code(run)
    if difference is None:
        lines = [f"\nIDENTICAL: {short_path(folder)} has the same bits as {short_path(run.path)}"]
        print(printable("\n  ".join([*lines, f"trained again: {covered}", *outside])))
        return
    lines = [f"\nDIFFERENT: {difference}", f"  trained again: {covered}"]
    lines += [
        f"  the likely cause is that it is inexact: {reason}" for reason in describe_inexact(run)
    ]
    for title, changes in _known_differences(run, again).items():
        lines.append(f"  {title}: {'; '.join(changes) or 'the same'}")
    lines += [f"  on the way: {text}" for a in run.sound_attempts for text in a["changes"]]
    print(printable("\n".join([*lines, f"  the new run is in {short_path(folder)}"])))
    sys.exit(1)


def _new_folder() -> Path:
    return claim_folder(default_outputs() / REPRODUCTIONS / f"{datetime.now():%Y-%m-%d_%H-%M-%S}")


def _train_again(
    run: RunRecord, stretches: list[tuple[Attempt, int]], overrides: list[str], folder: Path
) -> RunRecord:
    from ..launch.overrides import literal

    is_copy = _attempts_in(folder) > 0
    has_finished = False
    for attempt, until in stretches:
        is_end = run.status == "finished" and attempt is stretches[-1][0]
        own = [f"stop_at_step={'null' if is_end else until}", _folder_override("run", folder)]
        own += [f"{key}={literal(file)}" for key, file in held_weights(run).items()]
        attempt = _replayable(run, attempt)
        untracked = attempt | {"args": [a for a in attempt["args"] if not a.startswith("tracker")]}
        command = replay.attempt_command(run.path, untracked, [*quoted(overrides), *own])
        if attempt["nodes"] > 1:
            advice = replay.multi_node_advice(command.script, command.args, attempt)
            with suppress(OSError):
                folder.rmdir()  # if it is still empty
            sys.exit(f"{advice}\nThen compare the two with `runs.py diff`.")
        if "fork" in attempt and not is_copy:
            announce_fork(RunRecord.read(folder), attempt["fork"]["parent"], attempt["args"], [])
        before = _attempts_in(folder)
        _train(command)
        has_started = has_finished or _attempts_in(folder) != before
        require(has_started, "NOT REPRODUCED: the snapshot did not start")
        again = RunRecord.read(folder)
        if has_finished := again.status == "finished" and again.data["step"] == until:
            continue  # it may have been extended after a `break`
        if again.status != "interrupted" or "error" in again.data["attempts"][-1]:
            break
        is_short = is_end or again.data["step"] < until
        require(not is_short, "no verdict: the new run was interrupted")
    return again


def _attempts_in(folder: Path) -> int:
    return len(RunRecord.read(folder).data["attempts"]) if (folder / "run.json").exists() else 0


def _known_differences(run: RunRecord, again: RunRecord) -> dict[str, list[str]]:
    settings = differences(flatten(run.config), flatten(again.config))
    config = [text for key, text in settings.items() if about(key).resume != "free"]
    config = [text for text in config if str(again.path) not in text]
    last = again.data["attempts"][-1]  # even if it trained no step
    known = circumstances(run, RunRecord(again.path, again.data | {"attempts": [last]}))
    known["packages"] = changed_packages(run.path)
    known["outside code"] = known["outside code"] or changed_outside_code(run)
    return {"config": config, **known}


def _train(command: replay.Command) -> None:
    with subprocess.Popen(command.words, cwd=command.cwd, env=command.env) as process:
        previous = {
            signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),  # it reaches the run too
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: process.terminate()),
        }
        process.wait()
        for signum, handler in previous.items():
            signal.signal(signum, handler)
