"""`runs.py install`: a repository with its own utils, models and configs gets every command."""

import re

import pytest
import tomli

from helpers import REPO, Project, assert_same_state, commit_all, contents, generate, record
from utils.commands.install import NEEDS

MAIN = """
import argparse
import torch
from models import make
from runkit import get_run
from utils import loss_of

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
args = parser.parse_args()
model = make()
optimizer = torch.optim.SGD(model.parameters(), args.lr)
loader = get_run().loader(torch.utils.data.DataLoader(torch.rand(20, 2), 4, shuffle=True))
for epoch in get_run().epochs(4, model=model, optimizer=optimizer):
    for x in loader:
        loss_of(model, x).backward()
        optimizer.step()
        optimizer.zero_grad()
    get_run().report("val", {"loss": loss_of(model, torch.ones(2))})
"""


@pytest.fixture
def host(tmp_path):
    host = Project(tmp_path / "their repo")
    host.write("main.py", MAIN)
    host.write("utils/__init__.py", "def loss_of(model, x): return model(x).square().mean()")
    host.write("models.py", "import torch\ndef make(): return torch.nn.Linear(2, 1)")
    host.write("configs/base.yaml", "theirs: [not, ours]")
    host.write(".gitignore", "run/\n*.json\nbase/\n")
    commit_all(host.root)
    return host


def test_a_foreign_repository_gets_every_command(project, host):
    before = contents(host.root)
    printed = project.runs("install", host.root).out
    assert "from runkit import get_run" in printed and "pip install ./runkit" in printed
    assert before.items() <= contents(host.root).items()
    assert "already" in project.refuses("runs.py", "install", host.root)

    host.write("sub/fit.py", "from runkit import get_run")
    host.run("sub/fit.py")
    best = "best.metric=loss"
    straight = host.runs("start", best, "hydra.run.dir=straight", "main.py")
    assert "warning" not in straight.text
    host.runs("start", best, "hydra.run.dir=outputs/run", "stop_at_step=7", "main.py", status=143)
    host.runs("resume", "latest")
    assert_same_state(host / "straight", host / "outputs/run")
    assert "IDENTICAL" in host.runs("reproduce", "latest").out
    host.runs("fork", "outputs/run", "--step", "7", "hydra.run.dir=outputs/fork", "--lr", "0.01")
    assert record(host / "outputs/fork")["metrics"] != record(host / "straight")["metrics"]
    sweep = host.runs("start", best, "-m", "launch=halving", "main.py", "--lr", "0.01,0.2").out
    assert re.search(r"Winner: .* args.lr=(0.01|0.2)", sweep)
    assert "args.lr=0.01" in host.runs("list").out
    host.runs("report")
    assert "is up to date" in host.runs("update").out
    assert (host / "runkit/.gitignore").exists() and "from runkit." in (
        host / "runs.py"
    ).read_text()


def test_the_printed_dependencies_are_the_minimal_starters(tmp_path):
    text = (generate(REPO, tmp_path, starter="minimal") / "pyproject.toml").read_text()
    assert NEEDS.split() == tomli.loads(text)["project"]["dependencies"]
