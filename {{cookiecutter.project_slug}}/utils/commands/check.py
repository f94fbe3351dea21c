"""`runs.py check`: whether a script that is killed and resumed ends as if it had never stopped."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from ..base.errors import UserError, require
from ..base.files import ROOT
from ..base.signals import KILL_AT
from ..base.text import key_of, printable, short_path
from ..launch.entry import STARTER, STARTS_ITS_OWN_JOB, THREE_LINES
from ..launch.replay import import_path, overridden
from ..launch.scripts import file_of
from ..records.checkpoint_file import Opaque, read_checkpoint
from ..records.own_files import WORKS_APART
from ..records.record import RUN_FILE, RunRecord
from .file_verdict import compared_files
from .start import split_at_script
from .verdict import first_difference, stored_step

USAGE = "runs.py check [key=value ...] [SCRIPT] [ARGS ...]"
NO_LOOP = "it reaches no loop of ours, so it has no checkpoint to resume from"
FEWEST_STEPS = 5  # these stand for an epoch where the script has none, or a shorter one
LONG_EPOCH = 50  # a script that can validate more often is not taken through a longer epoch


class Different(UserError):
    """The resumed run is not the straight one, or a longer one would not be."""


class Script(NamedTuple):
    """A command line for Python, in three parts, since more settings go into its middle."""

    before: list[str]
    settings: list[str]
    after: list[str]


def check(words: list[str]) -> None:
    """Run a script briefly twice, once with a kill, and compare the weights, scores and files.

    Exits 0 only if they agree. SCRIPT is train.py unless named, and takes its usual arguments.
    Nothing is left in outputs/.
    """
    ours, typed, theirs = split_at_script(words)
    path = typed or short_path(ROOT / "train.py")
    require(file_of(path).is_file(), f"there is no script {path}; name one: {USAGE}")
    print(printable(f"running {path} briefly twice, once with a kill"), flush=True)
    os.environ.update(import_path(file_of(path)))
    with tempfile.TemporaryDirectory(prefix="check", ignore_cleanup_errors=True) as scratch:
        try:
            script, first = _find_its_start(path, ours, theirs, Path(scratch))
            print(f"IDENTICAL: {kill_and_compare(script, first, Path(scratch))}")
        except UserError as error:
            verdict = "DIFFERENT" if isinstance(error, Different) else "NOT CHECKED"
            sys.exit(printable(f"{verdict}: {error}"))


def _find_its_start(
    path: str, ours: list[str], theirs: list[str], scratch: Path
) -> tuple[Script, RunRecord]:
    """`runs.py start` takes any script but one that starts its own job, and says so."""
    script = Script([str(ROOT / STARTER), "start"], ours, [path, *theirs])
    try:
        return script, first_step(script, scratch / "started")
    except UserError as error:
        if STARTS_ITS_OWN_JOB not in str(error):
            raise
    script = Script([path], [*ours, *theirs], [])
    return script, first_step(script, scratch / "direct")


def first_step(script: Script, folder: Path) -> RunRecord:
    """A run of one step, whose record tells the script's settings and the length of its epochs."""
    require(not {"-m", "--multirun"} & {*script.settings}, "a sweep is many runs; leave out -m")
    run = _train(script, {"stop_at_step": 1}, folder)
    require(run.has_loop, f"{NO_LOOP}. These three lines make one:\n{THREE_LINES}")
    return run


def kill_and_compare(script: Script, first: RunRecord, scratch: Path) -> str:
    """Returns what agreed. Raises Different, or UserError if there is no verdict.

    The kill comes in the second epoch, and the runs go on into the third, so that whatever changes
    only once an epoch has changed both before the kill and after it.
    """
    epoch = _epoch_length(first)
    settings = _shortening(script, first, epoch)
    folder = scratch / "run"  # for both runs, since a script may write its folder's name down
    _train(script, settings, folder)
    straight = RunRecord.read(folder.rename(scratch / "straight"))
    last = straight.data["step"]
    require(last > 1, "its loop has only one step, which leaves no room for a kill")

    saved_at = min(epoch + 2, last - 1)
    killed_at = saved_at + 1
    _train(script, settings | {"checkpoint.every_steps": saved_at}, folder, killed_at)
    try:
        resumed = _train(script, settings, folder)
    except UserError as error:
        raise Different(f"killed at step {killed_at}, and on its resume {error}") from error
    start = resumed.attempt["start_step"]
    require(0 < start < last, "it could not be saved before its end; give it more epochs")

    story = f"killed at step {killed_at}, resumed from step {start}, and compared at step {last}"
    if problems := _problems(straight, resumed):
        raise Different("\n  ".join([story, *problems]))
    return f"{story}; {_what_agrees(straight)}"


def _epoch_length(first: RunRecord) -> int:
    facts: Any = first.data
    planned = facts.get("steps_per_epoch") or 0
    if planned > LONG_EPOCH and "eval_every" in first.config:
        return FEWEST_STEPS
    return max(FEWEST_STEPS, planned, facts.get("epoch_steps", 0), facts["step"])


def _shortening(script: Script, first: RunRecord, epoch: int) -> dict[str, int]:
    """A script that takes max_steps runs to its end, and any other is stopped on its way."""
    length = 2 * epoch + 3
    total = first.data["total_steps"]
    settings = {"log_every": 4}
    if "eval_every" in first.config:
        settings["eval_every"] = epoch
    is_planned = "steps_per_epoch" in first.data and first.attempt["declares_max_steps"]
    if is_planned or first.config["max_steps"] == total:
        settings["max_steps"] = min(length, total)
    typed = set(map(key_of, script.settings))
    untyped = {key: value for key, value in settings.items() if key not in typed}
    return untyped | {"stop_at_step": length + 1}


def _train(script: Script, settings: dict[str, int], folder: Path, kill_at: int = 0) -> RunRecord:
    from ..launch.overrides import literal  # late: `list` need not wait for Hydra

    ours = [f"{key}={value}" for key, value in settings.items()]
    ours.append(f"hydra.run.dir={literal(folder)}")
    command = [sys.executable, *script.before, *overridden(script.settings, ours), *script.after]
    env = os.environ | {KILL_AT: str(kill_at), "WANDB_MODE": "disabled", WORKS_APART: str(folder)}
    with tempfile.TemporaryFile() as output:  # a pipe would wait for a killed run's workers
        status = subprocess.call(command, env=env, stdout=output, stderr=output)
        output.seek(0)
        ending = "\n".join(output.read().decode(errors="replace").splitlines()[-20:])
    failure = f"it failed with status {status}:\n{ending}"
    require((folder / RUN_FILE).exists(), failure)
    run = RunRecord.read(folder)
    if kill_at:  # a killed process leaves its record as it was
        require(run.data["status"] == "running", f"it ended before step {kill_at}:\n{ending}")
    else:
        require(status in (0, 143), failure)  # 143 is a stop
    return run


def _problems(straight: RunRecord, resumed: RunRecord) -> list[str]:
    """What differs, and then what the runs themselves say that a resume would lose."""
    problems = []
    if difference := first_difference(straight, resumed, has_same_end=True):
        problems.append(f"what differs: {difference}")
    findings = [*straight.data.get("findings", ()), *resumed.data.get("findings", ())]
    findings += [reason for _, reason in resumed.inexact_joins]
    if problems and not findings:
        findings = [
            "Look for a random generator without a seed, the time of day, state that a library "
            "keeps to itself, or a kernel that is not deterministic."
        ]
    return [*problems, *dict.fromkeys(findings)]


def _what_agrees(run: RunRecord) -> str:
    tensors = _count_tensors(read_checkpoint(run.step_file(stored_step(run)), hash_tensors=False))
    scores = sum(len(row.keys() - {"step", "split", "epoch"}) for row in run.rows())
    files = len([*compared_files(run), *run.path.glob("media/*")])
    require(
        tensors or scores or files,
        "it saves no tensor and logs no score, so there is nothing to compare. Pass the model to "
        "its loop, as in run.steps(..., model=model).",
    )
    return f"{tensors} tensor(s), {scores} score(s) and {files} file(s) agree"


def _count_tensors(value: object) -> int:
    """Without those among the script's variables, which are not compared."""
    if isinstance(value, dict):
        return sum(_count_tensors(item) for key, item in value.items() if key != "run.variables")
    if isinstance(value, list):
        return sum(map(_count_tensors, value))
    return int(isinstance(value, Opaque))
