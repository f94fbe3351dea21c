"""Both promises of compatibility, against each release in releases/. `make pin` adds one."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from helpers import (
    Project,
    generate,
    load,
    record,
    rows,
)

ARCHIVES = sorted(Path(__file__).with_name("releases").glob("*.tar.gz"))
TABLE = "x,town,y\n" + "".join(f"{i % 17}.5,{'abc'[i % 3]},{i % 17 > 7}\n" for i in range(120))
ARGS = ["data=table", "data.path=t.csv", "data.target=y", "model.dropout=0.2", "model.hidden=[8]"]
ARGS += ["epochs=3", "batch_size=16", "log_every=4", "checkpoint.every_steps=5"]


@pytest.fixture(scope="session", params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def release(request, tmp_path_factory):
    """The template as it was released."""
    folder = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(request.param, folder)
    return folder


@pytest.fixture(scope="session")
def old(release, tmp_path_factory):
    """A project of that release, with a finished run, an interrupted one and half a sweep."""
    project = Project(generate(release, tmp_path_factory.mktemp("old")))
    project.write("t.csv", TABLE)
    project.train("outputs/finished", *ARGS)
    project.train("outputs/interrupted", *ARGS, "stop_at_step=8", status=143)
    sweep = ["-m", "hydra.sweep.dir=outputs/sweep", *ARGS, "seed=0,1", "stop_at_step=8"]
    project.run("train.py", *sweep, status=143)
    return project


@pytest.fixture
def updated(old, project):
    """Today's project, with that release's outputs."""
    project.write("t.csv", TABLE)
    shutil.copytree(old / "outputs", project / "outputs", symlinks=True)
    return project


def assert_same_bits(released, today):
    """Today's rows may have further columns."""
    for theirs, ours in zip(rows(released), rows(today), strict=True):
        assert theirs.items() <= ours.items()
    for key in ("status", "step", "best"):
        assert record(released)[key] == record(today)[key]
    for name in ("best", "last"):
        a, b = (load(folder, name) for folder in (released, today))
        assert a.keys() <= b.keys() and a["data"].items() <= b["data"].items()
        tensors = ([state["model"], state["optimizer"]["state"]] for state in (a, b))
        torch.testing.assert_close(*tensors, rtol=0, atol=0)


def test_the_run_book_opens_its_folders(old, updated):
    then, now = (json.loads(p.runs("list", "--json").out) for p in (old, updated))
    for theirs, ours in zip(then, now, strict=True):
        assert all(
            ours[key] == value for key, value in theirs.items() if key not in ("path", "origin")
        )
    assert "intact" in updated.runs("show", "outputs/finished").out
    diff = updated.runs("diff", "outputs/finished", "outputs/interrupted").out
    assert "stop_at_step: None -> 8" in diff
    for command in ("list --group", "compare outputs/sweep outputs/finished", "report"):
        assert "damaged" not in updated.runs(*command.split()).out
    for name in ("finished", "interrupted"):
        assert "IDENTICAL" in updated.runs("reproduce", f"outputs/{name}").out


@pytest.mark.parametrize("code", [[], ["--current-code"]], ids=["snapshot", "current"])
def test_its_folders_are_scored_and_continued(old, updated, code):
    finished = old / "outputs/finished"
    scores = json.loads(updated.run("eval.py", "outputs/finished", "--json", *code).out)
    assert record(finished)["metrics"]["test"].items() <= scores.items()
    answers = old.run("predict.py", finished, "t.csv").out
    assert updated.run("predict.py", "outputs/finished", "t.csv", *code).out == answers
    assert "finished already" in updated.runs("resume", "outputs/finished", *code).out
    updated.runs("resume", "outputs/interrupted", *code)
    updated.runs("resume", "outputs/sweep", "stop_at_step=null", *code)
    for name in ("interrupted", "sweep/0"):
        assert_same_bits(finished, updated / "outputs" / name)
        assert "IDENTICAL" in updated.runs("reproduce", f"outputs/{name}").out
    assert record(updated / "outputs/sweep/1")["status"] == "finished"


def test_its_interrupted_run_continues_under_the_same_command(old, updated):
    updated.train("outputs/interrupted", *ARGS)
    assert_same_bits(old / "outputs/finished", updated / "outputs/interrupted")
