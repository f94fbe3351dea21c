"""Guards your edits: each entry script, stopped and continued, must end as if it never stopped.

TRAIN_ARGS="model=cnn" tries other settings, and TRAIN_ARGS="gan.py lr=0.1" another script alone.
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from utils.files import ROOT
from utils.launch.config import declared_in
from utils.launch.entry import config_named_in
from utils.launch.overrides import literal
from utils.launch.replay import import_path
from utils.records.checkpoint_file import differing_entries, read_checkpoint
from utils.records.code_files import code_files

# The stop falls between two training rows, in the middle of a round.
SHORT = {"max_steps": 12, "log_every": 4, "eval_every": 5, "patience": "null"}
STOP = 7
HINT = "Is everything that carries over between steps passed to run.track() or run.steps()?"


def commands():
    if own := shlex.split(os.environ.get("TRAIN_ARGS", "")):
        return [own if own[0].endswith(".py") else ["train.py", *own]]
    files = (name for name in code_files(ROOT, [], {}) if name.endswith(".py"))
    own = (name for name in files if not name.startswith(("utils/", "runbook/")))
    return [[name] for name in own if config_named_in(ROOT / name)]


def train(command, folder, *overrides, status=0):
    script = ROOT / command[0]
    declared = declared_in(config_named_in(script)) if config_named_in(script) else ["max_steps"]
    short = [f"{key}={value}" for key, value in SHORT.items() if key in declared]
    words = [sys.executable, *command, *short, f"hydra.run.dir={literal(folder)}", *overrides]
    env = os.environ | import_path(script)
    result = subprocess.run(words, cwd=ROOT, env=env, capture_output=True, text=True)
    if result.returncode == 1 and "pip install" in result.stderr:
        pytest.skip(result.stderr)
    assert result.returncode == status, result.stdout + result.stderr


def written(run: Path):
    files = [*run.glob("metrics.jsonl"), *run.glob("media/*")]
    return {file.name: file.read_bytes() for file in files}


@pytest.mark.parametrize("command", commands(), ids=" ".join)
def test_stopping_and_resuming_equals_a_straight_run(command, tmp_path):
    straight, stopped = tmp_path / "straight", tmp_path / "stopped"
    train(command, straight)
    train(command, stopped, f"stop_at_step={STOP}", status=143)
    train(command, stopped)
    assert json.loads((stopped / "run.json").read_text())["status"] == "finished"
    assert written(straight) == written(stopped), HINT
    for link in straight.glob("checkpoints/*st.pt"):  # best and last
        states = (read_checkpoint(run / "checkpoints" / link.name) for run in (straight, stopped))
        assert not list(differing_entries(*states)), HINT
