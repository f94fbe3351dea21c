"""Guards your edits. Set TRAIN_ARGS to try settings other than the defaults."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from utils.launch.overrides import literal

ROOT = Path(__file__).resolve().parent.parent
SHORT = ["max_steps=12", "eval_every=4", "log_every=1", "patience=null"]


def train(folder, *overrides, status=0):
    own = shlex.split(os.environ.get("TRAIN_ARGS", ""))
    command = [sys.executable, "train.py", *own, *SHORT, f"hydra.run.dir={literal(folder)}"]
    result = subprocess.run([*command, *overrides], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    train(folder)
    return folder


def test_training_finishes_with_a_score(straight):
    record = json.loads((straight / "run.json").read_text())
    assert record["status"] == "finished"
    assert record["best"]["metric"] in record["metrics"]["val"]


def test_stopping_and_resuming_equals_a_straight_run(straight, tmp_path):
    train(tmp_path, "stop_at_step=6", status=143)
    train(tmp_path)
    hint = "Is everything that carries over between steps passed to run.track() in train.py?"
    runs = (straight, tmp_path)
    assert len({(run / "metrics.jsonl").read_text() for run in runs}) == 1, hint
    for name in ("last.pt", "best.pt"):
        models = [torch.load(run / "checkpoints" / name, "cpu")["model"] for run in runs]
        torch.testing.assert_close(*models, rtol=0, atol=0, msg=lambda text: f"{text}\n{hint}")
