"""Each kind of command, once through a real interpreter. Most tests use quick_start.py."""

import signal
import sys

from helpers import assert_same_run, record

AS_IN_A_SHELL = {"PYTHONHASHSEED": ""}


def really(project, *argv, status=0, **env):
    return project.run("--exec", sys.executable, *argv, status=status, env=AS_IN_A_SHELL | env)


def test_a_run_is_killed_resumed_and_scored(noisy, straight):
    command = ["train.py", "experiment=noisy", "hydra.run.dir=a"]
    really(noisy, *command, status=-signal.SIGKILL, FAULT="train:25:SIGKILL")
    really(noisy, "runs.py", "resume", "a")
    assert record(noisy / "a")["attempts"][-1]["start_step"] > 0
    assert_same_run(straight, noisy / "a")
    assert f"{record(straight)['metrics']['test']['loss']:.5g}" in really(noisy, "eval.py", "a").out


def test_a_sweep_is_frozen_and_stopped_by_ctrl_c(noisy, straight):
    command = ["train.py", "-m", "experiment=noisy", "seed=0,1", "hydra.sweep.dir=s"]
    ctrl_c = "if (cfg.seed, run.step) == (1, 9): __import__('os').killpg(0, 2)"
    noisy.patch("scaler.update()\n", f"scaler.update()\n        {ctrl_c}\n")
    really(noisy, *command, status=128 + signal.SIGINT)
    assert_same_run(straight, noisy / "s/0")
    stopped = record(noisy / "s/1")
    assert stopped["status"] == "interrupted" and stopped["saved_step"] > 0
    assert stopped["attempts"][0]["environment"]["PYTHONHASHSEED"] == "0"
    assert "s/source/train.py" in (noisy / "s/1/command.sh").read_text()
