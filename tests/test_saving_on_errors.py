"""Whatever ends a run while its state is whole, that state is saved first."""

import json
import signal
import sys

import pytest

from helpers import assert_same_run, load, need, record, torchrun

NOISY = "experiment=noisy"


def test_an_attempt_without_a_step_is_not_the_runs_own(noisy, straight):
    noisy.train("run", NOISY, "stop_at_step=7", status=143)
    noisy.edit("faults.py", "nn.Flatten(), nn.Tanh()", "nn.Flatten(), nn.Sigmoid()")
    for action in ("SIGINT", "SIGKILL"):
        noisy.train("run", NOISY, env={"FAULT": f"item:3:{action}"}, status=None)
    assert json.loads(noisy.run("eval.py", "run", "--split", "val", "--json").out)["matches_record"]
    noisy.runs("resume", "run")
    assert_same_run(straight, noisy / "run")
    config = (noisy / "run/config.yaml").read_text()
    noisy.runs("resume", "run", "epochs=9", "device=cuda:7", status=1)
    assert_same_run(straight, noisy / "run")
    assert (noisy / "run/config.yaml").read_text() == config


@pytest.mark.parametrize(("where", "step"), [("eval:8:raise", 20), ("item:260:raise", None)])
def test_an_error_while_the_state_is_whole_saves_first(noisy, straight, where, step):
    args = [NOISY, "checkpoint.every_steps=null"]
    noisy.train("run", *args, env={"FAULT": where}, status=1)
    assert load(noisy / "run")["step"] == record(noisy / "run")["step"] == (step or 12)
    noisy.train("run", *args)
    assert_same_run(straight, noisy / "run")


def test_a_killed_loader_worker_saves_first(noisy, straight):
    args = [NOISY, "checkpoint.every_steps=null"]
    run = noisy.start_training("run", *args, "workers=1", env={"FAULT": "train:3:pause"})
    for worker in run.until((noisy / "reached").exists).descendants():
        worker.kill()
    (noisy / "go").touch()
    run.wait(1)
    assert load(noisy / "run")["step"] == record(noisy / "run")["step"] >= 2
    noisy.train("run", *args)
    assert_same_run(straight, noisy / "run")


def test_one_ranks_bad_item_saves_for_all(noisy):
    env = {"FAULT": "item:65:raise", "FAULT_RANK": "1"}
    torchrun(noisy, 2, NOISY, "checkpoint.every_steps=null", "hydra.run.dir=run", env=env).wait(
        None
    )
    assert load(noisy / "run")["step"] == record(noisy / "run")["step"] > 0


def test_a_hang_up_saves_unless_it_is_ignored(noisy, straight):
    need("nohup")
    env = {"FAULT": "train:13:SIGHUP"}
    noisy.train("run", NOISY, env=env, status=128 + signal.SIGHUP)
    assert load(noisy / "run")["step"] == 7
    noisy.run("--exec", "nohup", sys.executable, "train.py", NOISY, "hydra.run.dir=run", env=env)
    assert_same_run(straight, noisy / "run")
