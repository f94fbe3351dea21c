"""Successive halving drops the worst jobs, and a survivor has a straight run's bits."""

import json
import re

import pytest

from helpers import assert_same_state, record

NOISY, ALL = "experiment=noisy", "checkpoint.keep=null"


GRID = ["-m", "hydra.sweep.dir=s", NOISY, "optimizer.lr=1e-5,0.03,1e30", "seed=0,1"]
GRID += ["best.metric=loss", "hydra.sweeper.rounds=[0.2,0.5]", "hydra.sweeper.keep_one_in=2"]


@pytest.mark.parametrize("launch", ["halving", "[halving,joblib]"])
def test_halving(noisy, launch):
    if launch == "halving":
        noisy.run("train.py", *GRID, "launch=halving", env={"FAULT": "train:55:SIGKILL"}, status=-9)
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
