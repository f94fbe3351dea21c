"""Objects in tracked lists and dicts survive a resume, an extension and a fork."""

import pytest

from helpers import assert_same_state, record, rows, torchrun

SCRIPT = """
from utils import experiment

import torch

from faults import reach
from utils.training.distributed import get_rank


@experiment("habits")
def train(cfg, run):
    parts = {"net": torch.nn.Linear(3, 1), "gain": torch.ones((), requires_grad=True)}
    sgds = [torch.optim.SGD([*parts["net"].parameters(), parts["gain"]], cfg.rate)]
    schedules = (torch.optim.lr_scheduler.LinearLR(sgds[0], 1, 0.1, cfg.max_steps),)

    def answer():
        return parts["gain"] * parts["net"](torch.ones(3))

    for step in run.steps(cfg.max_steps, parts=parts, sgds=sgds, schedules=schedules):
        (parts["gain"] * parts["net"](torch.rand(3)) - 1).square().sum().backward()
        if step % 3 == 0:
            sgds[0].step()
            sgds[0].zero_grad()
        schedules[0].step()
        run.log(lr=sgds[0].param_groups[0]["lr"])
        run.report("val", {"loss": abs(step - 6 - 3 * get_rank()), "answer": answer()})
        if step == cfg.last:
            break
    run.save_text("final", str(answer()))
    run.report("end", {"answer": answer()})
    run.restore_best()
    reach("eval")
    run.report("test", {"answer": answer(), "luck": torch.rand(())})


if __name__ == "__main__":
    train()
"""
CONFIG = """
defaults: [base, _self_]
max_steps: 20
log_every: 1
rate: 0.05
last: null
best: {metric: loss}
"""


@pytest.fixture
def habits(noisy):
    noisy.write("habits.py", SCRIPT)
    noisy.write("configs/habits.yaml", CONFIG)
    return noisy


def train(project, folder, *args, status=0, env=None):
    project.run("habits.py", f"hydra.run.dir={folder}", *args, status=status, env=env)
    return project / folder


def rates(run):
    return [row["lr"] for row in rows(run) if row["split"] == "train"]


def test_pending_gradients_and_nested_objects(habits):
    straight = train(habits, "straight")
    train(habits, "run", "stop_at_step=8", status=143)
    assert_same_state(straight, train(habits, "run"))
    scores = record(straight)["metrics"]
    assert scores["test"]["answer"] == scores["val"]["answer"] != scores["end"]["answer"]

    habits.runs("fork", "run", "--step", "8", "rate=0.005")
    (fork,) = (habits / "outputs").glob("*/*")
    assert rates(fork)[8:] == pytest.approx([rate / 10 for rate in rates(straight)[8:]])


def test_an_extended_run_goes_on_and_is_reproduced(habits):
    run = train(habits, "run")
    habits.runs("resume", "run", "max_steps=30")
    assert record(run)["step"] == 30 and rates(run)[-2] == pytest.approx(0.05 * (1 - 0.9 * 29 / 30))
    assert "IDENTICAL" in habits.runs("reproduce", "run").out


def test_an_extension_after_a_break_changes_no_score_and_is_reproduced(habits):
    run = train(habits, "run", "last=11")
    before = rows(run)
    habits.runs("resume", "run", "max_steps=30")
    assert record(run)["step"] == 11 and rows(run) == before
    assert "IDENTICAL" in habits.runs("reproduce", "run").out


def test_ranks_whose_scores_differ_follow_the_first(habits):
    def on_two(folder, *args, status=0):
        torchrun(habits, 2, f"hydra.run.dir={folder}", *args, script="habits.py").wait(status)

    on_two("straight")
    on_two("run", "stop_at_step=8", status=None)
    on_two("run")
    assert_same_state(habits / "straight", habits / "run")
    assert record(habits / "run")["best"]["step"] == 6
