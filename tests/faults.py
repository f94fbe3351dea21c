"""Copied into test projects: data and a model with every kind of randomness, and faults on cue.

FAULT="POINT:N:ACTION" acts the Nth time that this process passes POINT: `train` or `eval` (a
forward pass), `item` (reading one), or an audit event with a part of its path, `os.rename@step_`.
ACTION is a signal's name, raise, nan, nan_gradient, pause (until the file `go` exists) or
await_signal. FAULT_RANK limits it to one rank. With FAULT_ONCE, a restarted process is spared.
"""

import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn

POINT, COUNT, ACTION = os.environ.get("FAULT", "none:0:none").split(":")
sys.passed = Counter()  # as a variable of the project's, a resume would put it back


def in_project(name):
    """A sweep's job has a working folder of its own."""
    from utils.records import written

    return Path(getattr(written, "in_the_project", str)(os.path.abspath(name)))


def reach(point):
    passed = sys.passed
    passed[point] += 1
    rank = os.environ.get("RANK", "0")
    if (point, passed[point]) != (POINT, int(COUNT)) or os.environ.get("FAULT_RANK", rank) != rank:
        return None
    if os.environ.get("FAULT_ONCE") and in_project("reached").exists():
        return None
    with suppress(FileExistsError):
        os.mknod(in_project("reached"))  # which a run does not see, and so does not take away
    if ACTION.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, ACTION))
    elif ACTION == "raise":
        raise ZeroDivisionError("a bug in the user's model")
    while ACTION == "pause" and not in_project("go").exists():
        time.sleep(0.01)
    while ACTION == "await_signal" and not sys.modules["utils.base.signals"].received:
        time.sleep(0.01)
    return ACTION


def audit(event, arguments):
    name, _, part = POINT.partition("@")
    if event == name and part in str(arguments[0]):
        reach(POINT)


if "@" in POINT:
    sys.addaudithook(audit)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size):
        generator = torch.Generator().manual_seed(1)
        self.inputs = torch.randn(size, 6, generator=generator)
        self.targets = self.inputs[:, :3].argmax(1)

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        reach("item")
        noise = torch.randn(6) + np.random.randn() + random.random()
        return self.inputs[index] + 0.1 * noise, self.targets[index]


class Net(nn.Module):
    def __init__(self, num_outputs, plain):
        super().__init__()
        extras = [] if plain else [nn.Unflatten(1, (4, 4)), nn.BatchNorm1d(4), nn.Dropout(0.2)]
        first = nn.Sequential(nn.Linear(6, 16), *extras, nn.Flatten(), nn.Tanh())
        self.blocks = nn.ModuleList([first, nn.Sequential(nn.Linear(16, 16), nn.Tanh())])
        self.head = nn.Linear(16, num_outputs)

    def forward(self, x):
        action = reach("train" if self.training else "eval")
        for block in self.blocks:
            x = block(x)
        if action == "nan_gradient":
            x.register_hook(lambda gradient: gradient * float("nan"))
        return self.head(x) * (float("nan") if action == "nan" else 1)
