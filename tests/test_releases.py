"""Both promises of compatibility, against each release in releases/. `make pin` adds one."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from helpers import (
    REPO,
    TEMPLATE,
    Project,
    assert_same_run,
    commit_all,
    generate,
    load,
    record,
    rows,
)
from utils.records import flatten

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


def accepts_the_same_calls(then, now):
    by_name = {name: (kind, default) for name, kind, default in now}
    positional = [[p[0] for p in side if p[1].startswith("POSITIONAL")] for side in (then, now)]
    kept = all(
        name in by_name and default in (None, by_name[name][1]) or kind.startswith("VAR")
        for name, kind, default in then
    )
    added = [p for p in now if p[0] not in {name for name, _, _ in then}]
    optional = all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    return kept and optional and positional[0] == positional[1][: len(positional[0])]


def test_public_names_and_signatures(old, project):
    for side in (old, project):
        shutil.copy(Path(__file__).with_name("public_names.py"), side.root)
    names = project.write("released.json", old.run("public_names.py").out)
    then, now = json.loads(names.read_text()), json.loads(project.run("public_names.py", names).out)
    assert len(then) > 300 and "utils.meters:AverageMeter.update" in then
    assert [name for name in then if now[name] is None] == []
    assert [name for name in then if not accepts_the_same_calls(then[name], now[name])] == []


def test_prompts_config_keys_and_flags(release, old, project):
    prompts = [json.loads((folder / "cookiecutter.json").read_text()) for folder in (release, REPO)]
    assert all(prompts[1][key] == prompts[0][key] for key in prompts[0] if key[0] != "_")
    for file in (old / "configs").rglob("*.yaml"):
        assert (project / file.relative_to(old.root)).exists()
    for choice in ("data=table", "data=text", "data=folder", "data=idx", "model=cnn", "model=gpt"):
        then, now = (p.run("train.py", choice, "--cfg", "job").out for p in (old, project))
        then, now = (flatten(yaml.safe_load(text)) for text in (then, now))
        assert {key: now.get(key, "gone") for key in then} == then
    commands = re.findall(r"^    (\w+) ", old.runs("--help").out, re.MULTILINE)
    for command in [["eval.py"], ["predict.py"], *(["runs.py", name] for name in commands)]:
        then, now = (p.run(*command, "--help").out for p in (old, project))
        assert set(re.findall(r" --?[\w-]+", then)) <= set(re.findall(r" --?[\w-]+", now))


@pytest.mark.parametrize("today", ["utils", "utils readers tasks models runbook"])
def test_its_scripts_and_configs_on_todays_packages(old, new_project, today):
    mixed = new_project()
    for path in old.root.iterdir():
        if path.name not in [*today.split(), "outputs"]:
            shutil.rmtree(mixed / path.name, ignore_errors=True)
            (shutil.copytree if path.is_dir() else shutil.copy)(path, mixed / path.name)
    mixed.train("outputs/run", *ARGS, "stop_at_step=8", status=143)
    mixed.runs("resume", "latest", "stop_at_step=null")
    assert_same_bits(old / "outputs/finished", mixed / "outputs/run")
    scores = json.loads(mixed.run("eval.py", "latest", "--json").out)
    assert record(old / "outputs/finished")["metrics"]["test"].items() <= scores.items()
    answers = old.run("predict.py", "outputs/finished", "t.csv").out
    assert mixed.run("predict.py", "latest", "t.csv").out == answers
    assert "IDENTICAL" in mixed.runs("reproduce", "latest").out
    for command in ("list", "list --group", "show latest", "diff latest latest", "report"):
        mixed.runs(*command.split())
    assert "Winner" in mixed.run("train.py", "-m", "max_steps=1", "seed=0,1").out


def test_todays_project_gives_its_bits(old, updated):
    updated.train("today", *ARGS)
    assert_same_bits(old / "outputs/finished", updated / "today")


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


def test_update_brings_an_edited_project_up_to_date(old, project, tmp_path):
    mine = Project(shutil.copytree(old.root, tmp_path / "mine", symlinks=True))
    (mine / "public_names.py").unlink(missing_ok=True)
    mine.edit("utils/errors.py", "names the cause and the fix", "names my cause")  # it has moved
    mine.edit("runbook/listing.py", "import json\n", "import json  # mine\n")
    said = project.runs("update", "--project", mine.root).out
    assert "names my cause" in (mine / "utils/base/errors.py").read_text(), said
    assert any("# mine" in file.read_text() for file in mine.root.glob("utils/runbook/listing.py*"))
    assert not (mine / "runbook").exists() and not (mine / "utils/errors.py").exists()
    mine.train("outputs/interrupted", *ARGS)
    assert_same_bits(old / "outputs/finished", mine / "outputs/interrupted")
    scores = json.loads(mine.run("eval.py", "latest", "--json").out)
    assert record(old / "outputs/finished")["metrics"]["test"].items() <= scores.items()
    assert (
        mine.run("predict.py", "latest", "t.csv").out
        == old.run("predict.py", "outputs/finished", "t.csv").out
    )
    assert "is up to date" in mine.runs("update").out


def test_cruft_brings_an_edited_project_up_to_date(release, template, tool, tmp_path):
    repository = shutil.copytree(release, tmp_path / "repository")
    commit_all(repository)
    assert tool("cruft", "create", repository, "--no-input").returncode == 0
    project = Project(tmp_path / "my_experiment")
    step = "            for batch, targets, weight in sync"  # no line near it has changed since
    project.edit("train.py", step, EDIT + step)
    project.edit("configs/train.yaml", "drop_last: false", "shrink: 0.999\ndrop_last: false")
    project.write("models/mine.py", MODEL)
    project.write("configs/model/mine.yaml", "_target_: models.mine.mine")
    (saver,) = project.root.glob("utils/**/saver.py")
    project.edit(saver, 'prefix="saver"', 'prefix="my saver"')
    commit_all(project.root)
    project.train("outputs/before", "model=mine", "epochs=2")
    project.train("outputs/across", "model=mine", "epochs=2", "stop_at_step=9", status=143)

    shutil.rmtree(repository / TEMPLATE.name)
    shutil.copytree(template, repository, dirs_exist_ok=True)
    commit_all(repository)
    result = tool("cruft", "update", "--skip-apply-ask", cwd=project.root)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not list(project.root.rglob("*.rej")), result.stdout + result.stderr
    ours, theirs = (
        {file.relative_to(root) for file in root.glob("utils/**/*.py")}
        for root in (TEMPLATE, project.root)
    )
    assert ours == theirs
    (saver,) = project.root.glob("utils/**/saver.py")
    assert "my saver" in saver.read_text() and EDIT in (project / "train.py").read_text()
    for name in ("after", "across"):
        project.train(f"outputs/{name}", "model=mine", "epochs=2")
        assert_same_bits(project / "outputs/before", project / "outputs" / name)
    project.runs("reproduce", "outputs/after")
    assert_same_run(project / "outputs/after", next(project.root.glob("outputs/repro*/*")))


EDIT = "            model[1].weight.data *= cfg.shrink\n"
MODEL = """
from torch import nn

def mine(num_outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, num_outputs))
"""
