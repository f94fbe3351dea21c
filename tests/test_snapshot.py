import json
import os
import subprocess
import sys

import pytest

from helpers import Project, record
from utils.base.errors import UserError
from utils.records.snapshot import add_late, read_snapshot, tampering

KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\nhunter2"


def git(project, *args):
    return subprocess.check_output(["git", *args], cwd=project.root, text=True).strip()


@pytest.mark.parametrize("with_git", [False, True])
def test_what_a_snapshot_holds(tmp_path, with_git):
    project = Project(tmp_path / "project")
    kept = "a.py configs/data/x.yaml data/loader.py sub/keep.tmp utils/secrets.py notes.md"
    left = """.env .env.local keys/a.PEM id_rsa ignored/a.py sub/x.tmp env/pyvenv.cfg env/lib.py
        outputs/a.py old/run.json old/source/a.py data/x.txt a.csv photos/cat/1.JPG corpus.txt
        __pycache__/a.pyc slurm-1.out model.onnx model.onnx.data docs/manual.md
        results/scores.json results_0.1.txt"""
    for name in [*kept.split(), *left.split()]:
        project.write(name, "text")
    project.write("deploy", KEY)
    project.write("big.txt", "x" * (2**20 + 1))
    (project / ".gitignore").write_bytes(b"\xef\xbb\xbfignored/\r\n*.tmp\r\n")
    project.write("sub/.gitignore", "!keep.tmp")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/shared.py").touch()
    for link, target in {
        "dangling": "gone",
        "self": "self",
        "sub/up": "..",
        "lib": "../lib",
    }.items():
        (project / link).symlink_to(target)
    os.mkfifo(project / "pipe")
    if with_git:
        git(project, "init")
    snapshot = read_snapshot(project.root, [project / "corpus.txt"])
    assert set(snapshot.files) == {*kept.split(), ".gitignore", "sub/.gitignore", "lib/shared.py"}
    assert snapshot.skipped["big.txt"] == "over 1 MiB" and snapshot.git is None


def test_an_enclosing_repositorys_gitignore(tmp_path):
    outer = Project(tmp_path)
    git(outer, "init")
    outer.write(".gitignore", "private.yaml\n/build/")
    for name in ("sub/train.py", "sub/private.yaml", "build/demo/train.py"):
        outer.write(name, "")
    for folder in ("sub", "build/demo"):
        assert list(read_snapshot(tmp_path / folder).files) == ["train.py"]


def test_an_ignored_folder_is_not_entered(tmp_path, monkeypatch):
    project, entered, scandir = Project(tmp_path), [], os.scandir
    project.write(".gitignore", "big/")
    project.write("big/deep/a.py", "")
    monkeypatch.setattr(os, "scandir", lambda path: entered.append(path) or scandir(path))
    read_snapshot(tmp_path)
    assert tmp_path in entered and tmp_path / "big" not in entered


def test_tampering_is_named(tmp_path):
    project = Project(tmp_path / "project")
    for name in ("a.py", "b.py"):
        project.write(name, "a = 1")
    snapshot, stored = read_snapshot(project.root), tmp_path / "source"
    snapshot.write(stored)
    assert tampering(stored, snapshot.digest) == []
    Project(stored).edit("a.py", "1", "2")
    (stored / "b.py").rename(stored / "c.py")
    assert tampering(stored, snapshot.digest) == [
        "a.py was edited",
        "b.py was deleted",
        "c.py was added",
    ]


def test_too_much_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("utils.records.snapshot.MAX_TOTAL_BYTES", 10)
    (tmp_path / "a.txt").write_text("x" * 11)
    with pytest.raises(UserError, match="a.txt; add what is not code to .gitignore"):
        read_snapshot(tmp_path)


def test_git_state_and_no_secret_in_the_run_folder(project):
    project.write("server.key", "old")
    project.write(".env", "A=old")
    project.edit(
        "configs/train.yaml", "seed: 0\nepochs", "token: ${oc.env:MY_TOKEN}\nseed: 0\nepochs"
    )
    git(project, "init", "-b", "trunk")
    git(project, "add", "-Af")
    git(project, "commit", "-m", "Start")
    git(project, "remote", "add", "origin", "https://me:hunter2@example.invalid/a.git?t=hunter2")
    project.write("server.key", "hunter2")
    project.write(".env", "A=hunter2")
    project.write("untracked.py", "NEW = 1")
    project.edit("models/mlp.py", "nn.ReLU()", "nn.GELU()")
    secret = {"MY_TOKEN": "hunter2-token"}
    project.train("run", "experiment=debug", env=secret)
    project.train("other", "experiment=debug", "token=hunter2-token", env=secret)
    state = record(project / "run")["attempts"][0]["git"]
    assert (state["commit"], state["branch"]) == (git(project, "rev-parse", "HEAD"), "trunk")
    assert state["remote"] == "https://example.invalid/a.git"
    assert state["dirty"] and "nn.GELU()" in state["diff"]
    assert (project / "run/source/untracked.py").exists()
    for file in [*(project / "run").rglob("*"), *(project / "other").rglob("*")]:
        assert not file.is_file() or b"hunter2" not in file.read_bytes(), file


def test_the_snapshot_and_the_command_run_as_they_stand(project):
    project.run("train.py", "experiment=debug", "name=it's $HOME; é")
    (first,) = (project / "outputs/it's $HOME; é").iterdir()
    project.run("--exec", "sh", first / "command.sh")
    assert len(list(first.parent.iterdir())) == 2
    for folder in ("models", "utils", "configs", "readers"):
        (project / folder).rename(project / f"{folder}_gone")
    source = Project(first / "source")
    source.train("../../again", "experiment=debug")
    assert tampering(source.root, record(first)["attempts"][0]["source_digest"]) == []
    assert record(first.with_name("again"))["metrics"] == record(first)["metrics"]


def test_a_failed_snapshot_stops_the_run(project):
    (project / "unreadable.py").symlink_to(
        "/proc/self/mem" if sys.platform == "linux" else pytest.skip()
    )
    assert "snapshot failed" in project.refuses("train.py", "hydra.run.dir=run")
    assert json.loads((project / "run/run.json").read_text())["status"] == "failed"
    assert not (project / "run/metrics.jsonl").exists()


def test_modules_that_are_named_are_held_whatever_git_ignores(tmp_path):
    project = Project(tmp_path)
    project.write(".gitignore", "data/\nlocal*")
    project.write(
        "a.py", "def late():\n    from data.deep import (\n        x as y,  # one\n        z)"
    )
    project.write("data/deep/x.py", "from .. import up\nimport os, local_paths")
    project.write("configs/data/own.yaml", "_target_: data.sets.Mine")
    held = ["data/__init__.py", "data/deep/z.py", "data/up.py", "data/sets.py", "local_paths.py"]
    for name in [*held, "data/draft.py", "local_draft.py"]:
        project.write(name, "")
    held += [".gitignore", "a.py", "data/deep/x.py", "configs/data/own.yaml"]
    assert set(read_snapshot(tmp_path).files) == set(held)


LATE = """
    import importlib, sys, torch
    from utils import get_run

    model = torch.nn.Linear(1, 1)
    for step in get_run().steps(4, model=model):
        if step >= 1:
            print(importlib.import_module(".".join(["data", "late"])).WORD)
"""


def test_a_module_that_no_text_names_joins_the_snapshot_when_it_is_imported(project):
    project.write(".gitignore", "/data/\nrun/")  # which matches a part of the machinery too
    project.write("job.py", LATE)
    project.write("data/late.py", "WORD = 'found'")
    start = ["start", "hydra.run.dir=outputs/a"]
    project.runs(*start, "stop_at_step=2", "job.py", status=143)
    assert "has changed" not in project.runs(*start, "stop_at_step=3", "job.py", status=143).text
    (project / "data/late.py").unlink()
    resumed = project.runs("resume", "outputs/a", "stop_at_step=null")
    assert "found" in resumed.out and "has changed" not in resumed.text


def test_a_snapshot_that_grew_is_intact_by_either_digest(tmp_path):
    project = Project(tmp_path / "project")
    project.write("a.py", "")
    snapshot = read_snapshot(project.root)
    snapshot.write(tmp_path / "source")
    grown = add_late(tmp_path / "source", "b.py", project.write("b.py", "b = 1"))
    assert grown["source_digest"] == read_snapshot(project.root).digest
    for digest in (snapshot.digest, grown["source_digest"]):
        assert tampering(tmp_path / "source", digest) == []


def test_many_or_large_files_are_left_out_and_named_once(tmp_path, caplog):
    project = Project(tmp_path / "project")
    for number in range(101):
        for name in (f"{number}.txt", f"texts/{number}/a.txt", f"lib/m{number}.py"):
            project.write(name, "")
    project.write("prompts/system.txt", "")
    project.write("big.json", "x" * (2**20 + 1))
    snapshot = read_snapshot(project.root)
    assert [name for name in snapshot.files if name[:4] != "lib/"] == ["prompts/system.txt"]
    assert len(snapshot.files) == 102
    with caplog.at_level("INFO"):
        first = snapshot.store(tmp_path / "run", [])
        snapshot.store(tmp_path / "run", [first])
    assert caplog.messages == [
        "the code snapshot leaves out *.txt (over 100 such files), big.json (over 1 MiB), "
        "texts/**.txt (over 100 such files)"
    ]


def test_runs_share_only_unchanged_files_that_are_read_only(tmp_path):
    project = Project(tmp_path / "project")
    for name in ("utils/same.py", "utils/edited.py", "mine.py"):
        project.write(name, "a = 1")
    first, second = (tmp_path / f"outputs/{run}/source" for run in "ab")
    read_snapshot(project.root).write(first)
    project.edit("utils/edited.py", "1", "2")
    read_snapshot(project.root).write(second)
    assert (first / "utils/same.py").samefile(second / "utils/same.py")
    assert (second / "utils/same.py").stat().st_nlink == 2  # so not the working tree's
    assert (second / "utils/same.py").stat().st_mode & 0o222 == 0
    assert [(run / "utils/edited.py").read_text() for run in (first, second)] == ["a = 1", "a = 2"]
    assert (first / "mine.py").samefile(second / "mine.py") == (os.getuid() != 0)


def test_runs_of_the_same_second_get_a_folder_each(project):
    runs = [project.start("train.py", "max_steps=1", "hydra.run.dir=o/${now:%Y}") for _ in range(3)]
    for run in runs:
        run.wait()
    assert [record(folder)["status"] for folder in (project / "o").iterdir()] == ["finished"] * 3
