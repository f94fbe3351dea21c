"""Successive halving drops the worst jobs, and a survivor has a straight run's bits."""

import json
import os
import re
import signal
import time

import pytest

from helpers import assert_same_state, record
from utils.launch.halving import Halving
from utils.records.record import BEAT_SECONDS, LOCK_FILE

NOISY, ALL = "experiment=noisy", "checkpoint.keep=null"


GRID = ["-m", "hydra.sweep.dir=s", NOISY, "optimizer.lr=1e-5,0.03,1e30", "seed=0,1"]
GRID += ["best.metric=loss", "hydra.sweeper.rounds=[0.2,0.5]", "hydra.sweeper.keep_one_in=2"]


@pytest.mark.parametrize("launch", ["halving", "[halving,local]"])
def test_halving(noisy, launch):
    if launch == "halving":
        sweep = noisy.start("train.py", *GRID, "launch=halving")
        sweep.until((noisy / "s/halving.json").exists).signal_group(signal.SIGKILL).wait(-9)
        output = noisy.runs("resume", "s", status=1).out
    else:
        output = noisy.run("train.py", *GRID, f"launch={launch}", status=1).out
    assert re.search(r"\n1 +2,3 +n=2 ", output) and re.search(r"dropped at step 10, on \d", output)
    listed = json.loads(noisy.runs("list", "s", "--json").out)
    assert [run["status"] for run in listed[::2]] == ["dropped", "finished", "failed"]
    noisy.train("survivor", NOISY, "best.metric=loss")
    assert_same_state(noisy / "survivor", noisy / "s/2")
    if launch == "halving":
        noisy.runs("resume", "s/0")
        noisy.train("loser", NOISY, "best.metric=loss", "optimizer.lr=1e-5")
        assert_same_state(noisy / "loser", noisy / "s/0")


def test_a_survivor_keeps_its_number(noisy):
    args = [NOISY, "optimizer.lr=0,0.03", "seed=${hydra:job.num}", "hydra.sweeper.rounds=[0.5]"]
    noisy.run("train.py", "-m", "hydra.sweep.dir=s", "launch=halving", *args)
    assert record(noisy / "s/1")["status"] == "finished"


def test_under_submitit_it_outlives_a_job_that_is_killed(noisy):
    """On its local executor, since the tests' Slurm has no accounting to report a death."""
    fatal = "if cfg.optimizer.lr > 1 and run.step > 1: __import__('os').abort()"
    noisy.patch("scaler.update()\n", f"scaler.update()\n        {fatal}\n")
    noisy.at_import("import submitit\nsubmitit.Job._results_timeout_s = 1")
    args = [NOISY, "optimizer.lr=2,0.03,0", "launch=halving", "hydra.sweeper.rounds=[0.5]"]
    args += ["hydra/launcher=submitit_local", "hydra.sweep.dir=s"]
    result = noisy.run("train.py", "-m", *args, status=...)
    assert "dropped at step 10" in result.out and "Traceback" not in result.text
    assert "Jobs 0 left no result" in result.out
    noisy.train("straight", NOISY)
    assert_same_state(noisy / "straight", noisy / "s/1")


def test_a_job_counts_as_killed_wherever_it_died(noisy):
    noisy.train("s/0", NOISY, "stop_at_step=2", status=143)
    sweeper, stopped = Halving([0.5], 2), record(noisy / "s/0")
    sweeper.folder, attempt = noisy / "s", stopped["attempts"][-1]
    assert not sweeper._was_killed("0") and sweeper._was_killed("1")  # which never began
    del attempt["ended"]
    in_its_set_up = {"attempts": [attempt | {"false_start": True}]}
    on_another_node = {"status": "running", "attempts": [attempt | {"host": "far"}]}
    for change in (in_its_set_up, on_another_node):
        noisy.write("s/0/run.json", json.dumps(stopped | change))
        (lock := noisy / "s/0" / LOCK_FILE).touch()
        os.utime(lock, (time.time(), time.time() - 4 * BEAT_SECONDS + 1))
        assert sweeper._was_killed("0")
