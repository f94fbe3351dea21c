"""`runs.py check` passes a script that resumes exactly, and says what is wrong with any other."""

import shutil

import pytest

from helpers import TEMPLATE

FOREIGN = """
import os, sys, time
import torch
from utils import get_run

run, model = get_run(), torch.nn.Linear(2, 1)
sgd = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
for step in run.steps(int(sys.argv[1]), model=model, sgd=sgd):
    os.system(f"echo {step} >> $STEPS")
    print(step, file=open("steps.txt", "a"))
    model(torch.randn(4, 2)).square().mean().backward()
    sgd.step()
    sgd.zero_grad()
    torch.save(sgd.state_dict(), run.path / "own.pt")
    (run.path / "note.txt").write_text(str(run.path))
"""


@pytest.fixture
def minimal(project):
    shutil.copy(TEMPLATE / "starters/minimal.py", project / "train.py")
    shutil.copy(TEMPLATE / "starters/minimal.yaml", project / "configs/train.yaml")
    return project


def test_train_py_passes_and_leaves_nothing(project):
    before = set(project.root.iterdir())
    assert "IDENTICAL: killed at step 26, resumed from step 25" in project.runs("check").out
    assert set(project.root.iterdir()) == before


def test_it_catches_lost_state_that_changes_once_an_epoch(minimal):
    minimal.edit("train.py", ", scheduler=scheduler)", ")")
    assert "IDENTICAL" in minimal.runs("check", "batch_size=200").out
    minimal.edit("train.py", "    # What is listed", "    run.ignore('scheduler')\n    #")
    assert "what differs" in minimal.refuses("runs.py", "check", "batch_size=200")


def test_the_kill_loses_one_step_even_of_a_short_loop(project, monkeypatch):
    project.write("main.py", FOREIGN)
    monkeypatch.setenv("STEPS", str(project / "taken"))
    assert "4 tensor(s), 0 score(s) and 3 file(s) agree" in project.runs("check", "main.py", 3).out
    first, straight, killed, resumed = "12", "123", "123", "3"
    assert (project / "taken").read_text().split() == [*first, *straight, *killed, *resumed]
    assert not (project / "steps.txt").exists()


def test_a_file_that_differs_is_named(project, monkeypatch):
    project.write("main.py", FOREIGN.replace("str(run.path))", "str(os.getpid()))"))
    monkeypatch.setenv("STEPS", "/dev/null")
    verdict = project.refuses("runs.py", "check", "main.py", 99)
    assert "the file <run>/note.txt differs" in verdict and "own.pt" not in verdict


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("print('done')", "reaches no loop"),
        ("for _ in get_run().steps(9): pass", "nothing to compare"),
        ("for _ in get_run().steps(1): pass", "only one step"),
        ("raise SystemExit('no data here')", "no data here"),
    ],
)
def test_what_cannot_be_checked_does_not_pass(project, script, message):
    project.write("main.py", f"from utils import get_run\n{script}")
    verdict = project.refuses("runs.py", "check", "main.py")
    assert verdict.startswith("NOT CHECKED") and message in verdict
