"""The test that a generated project ships guards the right scripts, and can fail."""

import re
import shutil

LOOP = """
import torch
from utils import get_run

def fit():
    weight, count = torch.zeros(1), (n for n in range(999))
    for step in get_run().steps(500, weight=weight):
        weight += next(count)
"""
UNRELATED = """
# from utils import get_run
from guarded import experiment
open("it ran", "w")
"""


def test_it_fails_without_a_script_and_finds_those_that_use_a_run(project):
    found = project.run("-m", "pytest", "--collect-only", "-q").out
    examples = {f"examples/{name}.py" for name in ("classifier", "gan", "ppo")}
    assert set(re.findall(r"one\[(.*)\]", found)) == {"train.py", *examples}
    shutil.rmtree(project / "examples")
    (project / "train.py").unlink()
    assert "no script has @experiment" in project.run("-m", "pytest", status=1).out

    project.write("mine/loop.py", LOOP)
    project.write("mine/main.py", "from loop import fit\nfit()")
    project.write("guarded.py", "from utils import get_run\nif __name__ == '__main__': get_run()")
    project.write("deploy.py", UNRELATED)
    output = project.run("-m", "pytest", "-v", status=1).out
    verdicts = dict(re.findall(r"one\[(.*)\] ([A-Z]+)", output))
    assert verdicts == {"mine/main.py": "FAILED", "guarded.py": "SKIPPED"}
    assert "count is an iterator" in output and not (project / "it ran").exists()


def test_it_catches_a_metric_with_state(project):
    old = "        return means\n"
    project.edit(
        "tasks/classify.py", old, "        return means | {'seen': vars(self).pop('seen')}\n"
    )
    counter = "vars(np).setdefault('counter', iter(range(999)))"  # where a run does not look
    old = '        return {"loss": '
    project.edit("tasks/classify.py", old, f"        self.seen = next({counter})\n{old}")
    result = project.run("-m", "pytest", env={"TRAIN_ARGS": "model=mlp"}, status=1)
    assert re.search(r"what differs: first at step \d+ \(train: seen", result.out), result.out
