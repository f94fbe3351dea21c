"""A script with `@experiment` needs one import and no YAML file."""

import sys

import pytest
import yaml

from helpers import assert_same_state, record, torchrun

FIT = """
import torch

from models import mlp  # the project's, and ahead of the machinery
from utils import experiment, get_run


@experiment(lr=0.1, max_steps=8, log_every=2, best={"metric": "err"}, net={"width": 4})
def train(cfg, run):
    assert get_run() is run
    model = torch.nn.Linear(cfg.net.width, 1)
    optimizer = torch.optim.SGD(model.parameters(), cfg.lr, momentum=0.5)
    print("words", *{"one", "two", "three", "four", "five", "six", "seven"})
    for _ in run.steps(cfg.max_steps, model=model, optimizer=optimizer):
        loss = (model(torch.randn(8, cfg.net.width)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log(loss=loss)
        if run.every(2):
            run.report("val", {"err": loss})


if __name__ == "__main__":
    train()
"""


@pytest.fixture
def fit(project):
    project.write("deep/er/fit.py", FIT)
    return project


def test_it_resumes_forks_and_reproduces_with_its_own_defaults(fit):
    fit.run("deep/er/fit.py")
    (straight,) = fit.root.glob("outputs/fit/*")
    assert record(straight)["best"]["mode"] == "min"
    assert (straight / "command.sh").read_text().endswith("deep/er/fit.py'\n")
    fit.run("deep/er/fit.py", "hydra.run.dir=b", "stop_at_step=3", status=143)
    fit.edit("deep/er/fit.py", "lr=0.1,", "lr=0.2, gained=1,")
    again = fit.run("deep/er/fit.py", "hydra.run.dir=b", "stop_at_step=5", status=143)
    assert "b goes on with its own" in again.text
    fit.runs("resume", "b", "--current-code")
    assert_same_state(straight, fit / "b")
    assert "IDENTICAL" in fit.runs("reproduce", "b").out
    fit.runs("fork", straight, "lr=0.01", "max_steps=10", "hydra.run.dir=c")
    assert record(fit / "c")["attempts"][-1]["fork"]["changed"]["lr"] == [0.1, 0.01]


@pytest.mark.parametrize(
    "how",
    [
        "lr=0.1,0.01",
        "lr=0.1,0.01 launch=local",
        "lr=0.1,0.01 launch=halving",
        "lr=interval(0.01,0.1) launch=optuna hydra.sweeper.n_trials=2",
    ],
)
def test_it_sweeps(fit, how):
    assert "Winner" in fit.run("deep/er/fit.py", "-m", "hydra.sweep.dir=s", *how.split()).out
    rates = {yaml.safe_load((fit / f"s/{job}/config.yaml").read_text())["lr"] for job in (0, 1)}
    assert len(rates) == 2


def test_a_real_start_finds_the_project_and_fixes_the_order_of_sets(fit):
    unset = {"PYTHONHASHSEED": ""}
    alone = fit.run("--exec", sys.executable, "deep/er/fit.py", "hydra.run.dir=a", env=unset)
    two = torchrun(fit, 2, "hydra.run.dir=b", script="deep/er/fit.py", env=unset).wait()
    orders = [line for line in (alone.out + two.out).splitlines() if line.startswith("words")]
    assert len(orders) >= 2 and len({line[:38] for line in orders}) == 1
    assert record(fit / "a")["attempts"][0]["environment"]["PYTHONHASHSEED"] == "0"
    assert (fit / "a/train.log").read_text().count(orders[0]) == 1


@pytest.mark.parametrize(
    ("old", "new", "args", "message"),
    [
        ("lr=0.1,", "lr=0.1,", ["+lrr=1"], "needs a default in @experiment"),
        ("lr=0.1,", "lr=torch.float16,", [], "a setting must be a number"),
        ("train(cfg, run)", "train(cfg)", [], "takes two arguments"),
        ("(lr=0.1,", "('fit', lr=0.1,", [], "a name or defaults"),
    ],
)
def test_mistakes_are_named(fit, old, new, args, message):
    fit.edit("deep/er/fit.py", old, new)
    assert message in fit.refuses("deep/er/fit.py", *args)
    assert not (fit / "outputs").exists()


def test_max_steps_is_refused_unless_it_is_the_loops_length_or_declared(fit):
    fit.edit("deep/er/fit.py", "run.steps(cfg.max_steps,", "run.steps(cfg.max_steps // 2,")
    fit.run("deep/er/fit.py", "max_steps=4")
    fit.edit("deep/er/fit.py", "max_steps=8, ", "")
    assert "declare it in its own config" in fit.refuses("deep/er/fit.py", "max_steps=4")


def test_a_config_that_the_command_line_chose_is_in_command_sh(project):
    project.write("go.py", "from utils import experiment\nexperiment('train')(lambda c, r: 0)()")
    project.write("more/other.yaml", "defaults: [base, _self_]")
    project.run("go.py", "-cp", project / "more", "-cn", "other", "hydra.run.dir=a")
    project.run("go.py", "hydra.run.dir=b")
    assert (project / "a/command.sh").read_text().endswith("/more' --config-name=other\n")
    assert "--config" not in (project / "b/command.sh").read_text()


def test_the_bare_and_the_named_form(project):
    script = "from utils import experiment\n@experiment{}\ndef go(cfg, run): pass\ngo()"
    project.write("bare.py", script.format(""))
    assert "name: bare" in project.run("bare.py", "--cfg", "job").out
    project.write("sub/named.py", script.format("('own')"))
    project.write("sub/own.yaml", "defaults: [base, _self_]\nrate: 3")
    assert "rate: 3" in project.run("sub/named.py", "--cfg", "job").out


def test_what_is_printed_beside_the_bar_reaches_the_log_without_its_frames(fit):
    fit.edit(
        "deep/er/fit.py", "        run.log(", "        print('at', run.step)\n        run.log("
    )
    terminal = "import pty, sys; pty.spawn([sys.executable, 'deep/er/fit.py', 'hydra.run.dir=a'])"
    assert "\x1b[" in fit.run("--exec", sys.executable, "-c", terminal, env={"TERM": "xterm"}).out
    lines = [line.partition("] ")[2] for line in (fit / "a/train.log").read_text().splitlines()]
    assert [x for x in lines if x[0] in "|!"][1:] == [f"| at {step}" for step in range(1, 9)]
