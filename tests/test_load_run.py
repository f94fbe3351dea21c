"""`load_run` gives a run's model, built by the run's own code."""

import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

from helpers import load, rows
from runs import load_run
from utils.base.errors import UserError


def test_load_run_takes_each_runs_own_code_and_leaves_the_caller_alone(project):
    project.train("relu", "max_steps=2")
    project.edit("models/mlp.py", "nn.ReLU()", "nn.Tanh()")
    project.train("tanh", "max_steps=2", "seed=1")

    def surroundings():
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3]
        return repr(generators), sys.path[:], sys.modules["utils"], "train" in sys.modules

    before = surroundings()
    relu, tanh = load_run(project / "relu"), load_run(project / "tanh")
    assert surroundings() == before and not list(project.root.glob("*/source/**/*.pyc"))
    assert [type(run.model.body[1]) for run in (relu, tanh)] == [nn.ReLU, nn.Tanh]
    assert not tanh.model.training and tanh.config.seed == 1 and tanh.history == rows(tanh.path)
    torch.testing.assert_close(tanh.model.state_dict(), load(project / "tanh")["model"])
    project.edit("relu/source/models/mlp.py", "nn.ReLU()", "nn.GELU()")
    with pytest.raises(UserError, match="tampered"):
        load_run(project / "relu")
