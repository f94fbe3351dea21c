import json
import os
import subprocess
import sys

import pytest

from helpers import Project, record
from utils.base.errors import UserError
from utils.records.snapshot import read_snapshot, tampering

KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\nhunter2"


def git(project, *args):
    return subprocess.check_output(["git", *args], cwd=project.root, text=True).strip()


@pytest.mark.parametrize("with_git", [False, True])
def test_what_a_snapshot_holds(tmp_path, with_git):
    project = Project(tmp_path / "project")
    kept = "a.py configs/data/x.yaml data/loader.py sub/keep.tmp utils/secrets.py notes.md"
    left = """.env .env.local keys/a.PEM id_rsa ignored/a.py sub/x.tmp env/pyvenv.cfg env/lib.py
        outputs/a.py old/run.json old/source/a.py data/x.txt a.csv photos/cat/1.JPG corpus.txt
        __pycache__/a.pyc slurm-1.out model.onnx model.onnx.data"""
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
    assert entered == [tmp_path]


def test_tampering_is_named(tmp_path):
    project = Project(tmp_path / "project")
    for name in ("a.py", "b.py"):
        project.write(name, "a = 1")
    snapshot, stored = read_snapshot(project.root), tmp_path / "source"
    snapshot.write(stored)
    assert tampering(stored, snapshot.digest) == []
    (stored / "a.py").write_text("x")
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
    source.train("again", "experiment=debug")
    assert tampering(source.root, record(first)["attempts"][0]["source_digest"]) == []
    assert record(source / "again")["metrics"] == record(first)["metrics"]


def test_a_failed_snapshot_stops_the_run(project):
    (project / "unreadable.py").symlink_to(
        "/proc/self/mem" if sys.platform == "linux" else pytest.skip()
    )
    assert "snapshot failed" in project.refuses("train.py", "hydra.run.dir=run")
    assert json.loads((project / "run/run.json").read_text())["status"] == "failed"
    assert not (project / "run/metrics.jsonl").exists()


def test_code_that_git_ignores_is_reported(project):
    project.write(".gitignore", "models/\ndata/")
    warnings = project.train("run", "experiment=debug").err
    for name in ("models/mlp.py", "configs/data/digits.yaml"):
        assert f"{name} is in use but not in the snapshot" in warnings


def test_runs_of_the_same_second_get_a_folder_each(project):
    runs = [project.start("train.py", "max_steps=1", "hydra.run.dir=o/${now:%Y}") for _ in range(3)]
    for run in runs:
        run.wait()
    assert [record(folder)["status"] for folder in (project / "o").iterdir()] == ["finished"] * 3
