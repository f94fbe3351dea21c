"""A run that was resumed inexactly is marked wherever it is shown."""

import json

import pytest

from helpers import record
from utils.records.checkpoint_file import differing_entries

REASON = "scheduler was not saved"


@pytest.fixture(scope="module")
def marked(new_project):
    """Its second attempt, from step 6, really differs: the script has lost its count."""
    project = new_project()
    project.write("drift.py", DRIFT)
    project.run("drift.py", "hydra.run.dir=outputs/a", "stop_at_step=6", status=143)
    project.runs("resume", "outputs/a", "--inexact")
    project.run("drift.py", "hydra.run.dir=outputs/b", "seed=1")
    edit(project / "outputs/a", {"inexact": [REASON], "checked": True}, findings=["count"])
    return project


DRIFT = """
import torch
from utils import experiment

@experiment(max_steps=12, log_every=1, best={"metric": "err"}, checkpoint={"every_steps": 2})
def train(cfg, run):
    weight, count = torch.zeros(1), iter(range(99))
    run.ignore("count")
    for _ in run.steps(cfg.max_steps, weight=weight):
        weight += next(count) * torch.rand(1)
        run.report("val", {"err": -weight})

train()
"""


def edit(folder, attempt, **fields):
    data = record(folder) | fields | {"loops": [0, 9]}
    data["attempts"][-1] |= attempt
    (folder / "run.json").write_text(json.dumps(data))


def test_show_list_rankings_and_the_report(marked):
    shown = marked.runs("show", "outputs/a").out
    assert f"resumed at step 6: {REASON}" in shown and "this resume was checked" in shown
    assert ["finding", "count"] in [line.split() for line in shown.splitlines()]
    assert marked.runs("list", "outputs/a", "outputs/b").out.count("finished, inexact") == 1
    assert "2 (1 inexact)" in marked.runs("list", "--group", "outputs/a", "outputs/b").out
    marked.runs("compare", "outputs/a", "outputs/b")
    marked.runs("report", "outputs/a", "outputs/b")
    page = (marked / "outputs/report.html").read_text()
    assert all(text in page for text in (REASON, "finished, inexact", '"loops":[9]'))


def test_a_quick_reproduction_covers_an_inexact_join(marked):
    verdict = marked.runs("reproduce", "--quick", "outputs/a", status=1).out
    assert "the likely cause" in verdict and REASON in verdict


def test_a_quick_reproduction_says_which_join_it_leaves_out(project):
    project.write("drift.py", DRIFT.replace("next(count) * ", ""))
    project.run("drift.py", "hydra.run.dir=a", "stop_at_step=6", status=143)
    project.run("drift.py", "hydra.run.dir=a")
    assert "does not cover the resume at step 6" in project.runs("reproduce", "--quick", "a").out
    data = record(project / "a")  # steps that were trained again mark nothing
    data["attempts"].insert(1, data["attempts"][1] | {"inexact": [REASON]})
    (project / "a/run.json").write_text(json.dumps(data))
    assert "inexact" not in project.runs("list", "a").out


def test_the_scripts_variables_are_no_part_of_a_verdict():
    first, second = ({"run.variables": n, "x": {"run.variables": n}} for n in (1, 2))
    assert list(differing_entries(first, second)) == ["x.run.variables"]
