"""The test that a generated project ships can fail."""

import os
import shutil

FOREIGN = """
import torch
from utils import get_run

weight, count = torch.zeros(1), iter(range(999))
for step in get_run().steps(500, weight=weight):
    weight += next(count)
"""


def failure_of(project, script=""):
    env = {"TRAIN_ARGS": script}
    return project.run("-m", "pytest", "-v", env=env, status=1).out


def test_it_fails_without_a_script_and_finds_one_that_uses_get_run(project):
    shutil.rmtree(project / "examples")
    (project / "train.py").unlink()
    assert "no script has @experiment" in failure_of(project)
    project.write("mine/main.py", FOREIGN)
    output = failure_of(project)
    assert "[mine/main.py] FAILED" in output and "passed to run.track()" in output


def test_it_catches_a_forgotten_scheduler_that_steps_once_an_epoch(project):
    project.patch("        scheduler.step()\n", "")
    project.patch("run.end_step()", "scheduler.step()")
    project.patch("scheduler=scheduler, ", "")
    assert "passed to run.track()" in failure_of(project, "train.py")


def test_the_projects_own_test_catches_a_metric_with_state(project):
    old = "        return means\n"
    project.edit(
        "tasks/classify.py", old, "        return means | {'seen': vars(self).pop('seen')}\n"
    )
    counter = "vars(self).setdefault('counter', iter(range(999)))"  # a plain number is restored
    old = '        return {"loss": '
    project.edit("tasks/classify.py", old, f"        self.seen = next({counter})\n{old}")
    env = {"TRAIN_ARGS": "train.py", "PATH": os.environ["PATH"]}
    result = project.run("-m", "pytest", env=env, status=1)
    assert "passed to run.track()" in result.out
