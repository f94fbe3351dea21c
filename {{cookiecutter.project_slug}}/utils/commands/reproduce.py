"""`runs.py reproduce`: train a run again from its folder alone, and compare the two."""

import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from ..base.errors import UserError, require
from ..base.files import claim_folder
from ..base.text import printable, short_path
from ..launch import replay
from ..records.changes import CURRENT_CODE, INEXACT, changed_outside_code
from ..records.finding import default_outputs
from ..records.inputs import held_weights
from ..records.mending import mend
from ..records.own_files import WORKS_APART
from ..records.provenance import changed_packages, differences
from ..records.record import (
    REPRODUCTIONS,
    Attempt,
    RunRecord,
    annotating,
)
from ..records.settings import about, flatten
from ..records.summary import describe_inexact
from . import output_verdict
from .branching import announce_fork, copy_until
from .file_verdict import describe_files
from .resume import folder_override, quoted, replayable
from .show import circumstances, readable_run
from .verdict import first_difference, stored_step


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
        with _keeping_the_verdict(run, again, overrides, output_verdict.best_case(run, again)):
            return output_verdict.judge(run, again, _known_differences(run, again))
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
        lines += [f"trained again: {covered}", *describe_files(run, again), *outside]
        print(printable("\n  ".join(lines)))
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
        own = [f"stop_at_step={'null' if is_end else until}", folder_override("run", folder)]
        own += [f"{key}={literal(file)}" for key, file in held_weights(run).items()]
        attempt = replayable(run, attempt)
        untracked = attempt | {"args": [a for a in attempt["args"] if not a.startswith("tracker")]}
        command = replay.attempt_command(run.path, untracked, [*quoted(overrides), *own])
        command.env.update({WORKS_APART: str(run.path), CURRENT_CODE: "1"})
        if run.inexact_joins:  # which is replayed as it happened
            command.env[INEXACT] = "1"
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
