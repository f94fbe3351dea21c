"""Guards your edits: each script, stopped and continued, must end as if it never stopped.

TRAIN_ARGS="model=cnn" tries other settings, and TRAIN_ARGS="main.py --lr 0.1" another script alone.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from utils.base.files import ROOT
from utils.launch._foreign import imported_by, texts_in, uses_get_run
from utils.launch.config import declared_in
from utils.launch.entry import PACKAGE, config_named_in, is_entry
from utils.launch.overrides import literal
from utils.launch.replay import import_path
from utils.records import RunRecord
from utils.records.checkpoint_file import differing_entries, read_checkpoint
from utils.records.code_files import code_files

ROUND = 5  # the steps between validations, where a script lets us choose
HINT = "Is everything that carries over between steps passed to run.track(), steps() or epochs()?"


def commands():
    if own := shlex.split(os.environ.get("TRAIN_ARGS", "")):
        return [own if own[0].endswith(".py") else ["train.py", *own]]
    names = (name for name in code_files(ROOT, [], {}) if name.endswith(".py"))
    files = [ROOT / n for n in names if not n.startswith((f"{PACKAGE}/", "tests/"))]
    imported = {module for file in files for module in imported_by(file)}
    programs = [file for file in files if file not in imported or "__main__" in texts_in(file)]
    scripts = [
        file for file in files if is_entry(file) or (file in programs and uses_get_run(file))
    ]
    return [[script.relative_to(ROOT).as_posix()] for script in scripts]


def shortening(script):
    """Only settings that the script reads. A stop keeps any other script short."""
    declared = declared_in(config) if (config := config_named_in(script)) else {}
    short = {"eval_every": ROUND, "patience": "null"}
    settings = ["log_every=4", *(f"{k}={value}" for k, value in short.items() if k in declared)]
    has_length = re.search(rb"cfg\.max_steps|run\.plan\(", script.read_bytes())
    return settings + ([f"max_steps={2 * ROUND + 2}"] if has_length and is_entry(script) else [])


def train(command, folder, stop):
    script = ROOT / command[0]
    settings = [*shortening(script), f"hydra.run.dir={literal(folder)}", f"stop_at_step={stop}"]
    words = [*command, *settings] if is_entry(script) else ["runs.py", "start", *settings, *command]
    env = os.environ | import_path(script)
    result = subprocess.run(
        [sys.executable, *words], cwd=ROOT, env=env, capture_output=True, text=True
    )
    if result.returncode == 1 and "pip install" in result.stderr:
        pytest.skip(result.stderr)
    assert result.returncode in (0, 143), result.stdout + result.stderr  # 143 is a stop
    run = RunRecord.read(folder)
    assert not run.data.get("findings"), "\n".join([*run.data["findings"], HINT])
    return run


def written(run: Path):
    files = [*run.glob("metrics.jsonl"), *run.glob("media/*")]
    return {file.name: file.read_bytes() for file in files}


def test_there_is_a_script_to_guard():
    assert commands(), "no script has @experiment or hydra.main, or uses get_run"


@pytest.mark.parametrize("command", commands(), ids=" ".join)
def test_stopping_and_resuming_equals_a_straight_run(command, tmp_path):
    straight, stopped = tmp_path / "straight", tmp_path / "stopped"
    run = train(command, stopped, stop=2)  # inside the first epoch
    if not run.has_loop:
        pytest.skip(f"{command[0]} has no loop of ours")
    assert run.status == "interrupted", "the run ended before it could be stopped"
    epoch = max(run.data.get("epoch_steps", 0), ROUND)
    run = train(command, stopped, stop=max(epoch, run.data["step"]) + 2)  # past that epoch's end
    last = run.data["step"] + epoch + 1  # and past another end, where a lost scheduler shows
    ends = [train(command, folder, stop=last) for folder in (straight, stopped)]
    assert len({(run.status, run.data["step"]) for run in ends}) == 1, HINT
    assert written(straight) == written(stopped), HINT
    for link in straight.glob("checkpoints/*st.pt"):  # best and last
        states = (read_checkpoint(run / "checkpoints" / link.name) for run in (straight, stopped))
        assert not list(differing_entries(*states)), HINT
