"""Applies each recipe in docs/recipes.md to a fresh project."""

import csv
import re
import shlex
import sys

import pytest

from helpers import REPO, assert_same_run, record

SECTIONS = (REPO / "docs/recipes.md").read_text().split("\n## ")[1:]
RECIPES = dict(section.split("\n", 1) for section in SECTIONS)


def apply(project, title):
    """Returns the arguments of the recipe's command."""
    for kind, text in re.findall(r"```(\w+)\n(.*?)```", RECIPES[title], re.DOTALL):
        if kind == "diff":
            for hunk in text.split("@@\n"):
                lines = hunk.splitlines()
                old, new = ("\n".join(x[1:] for x in lines if x[0] != drop) for drop in "+-")
                project.edit("train.py", old, new)
        elif kind == "sh":
            return shlex.split(text)[2:]
        else:
            project.write(text.splitlines()[0].removeprefix("# "), text)


@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_learns_and_resumes_exactly(project, title):
    args = [*apply(project, title), "epochs=6"]
    project.train("a", *args)
    project.train("b", *args, "stop_at_step=19", status=143)
    project.train("b", *args)
    assert_same_run(project / "a", project / "b")
    test = record(project / "a")["metrics"]["test"]
    assert test["acc1"] > 85
    assert f"loss {test['loss']:.5g}" in project.run("eval.py", "a").out
    if "f1" in test:
        with (project / "a/eval/test_best/per_class.csv").open() as file:
            scores = [float(row["f1"]) for row in csv.DictReader(file)]
        assert test["f1"] == pytest.approx(sum(scores) / 10, abs=1e-3)


def test_the_projects_own_test_catches_an_untracked_ema(project):
    apply(project, "An EMA of the weights")
    project.edit("train.py", "model=ema.module, ema=ema, trained=model", "model=model")
    result = project.run("--exec", sys.executable, "-m", "pytest", status=1)
    assert "passed to run.track()" in result.out
