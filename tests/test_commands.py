import csv
import io
import json
import os
import re
import shutil
import signal
import statistics
import sys

import pytest
import torch
from PIL import Image

from helpers import Project, assert_same_run, contents, load, record, rows

NOISY = "experiment=noisy"
NAME = "=<img src=x onerror=alert(1)> [b]$x^$ \"'"


@pytest.fixture(scope="module")
def book(new_project):
    project = new_project()
    for folder, seed, rate in (("a", 0, 0.01), ("b", 1, 0.01), ("c", 0, 0.0001)):
        project.train(f"outputs/{folder}", "max_steps=9", f"seed={seed}", f"optimizer.lr={rate}")
    project.edit("models/mlp.py", "nn.ReLU()", "nn.GELU()")
    project.train("outputs/<i>&$", "max_steps=9", f"name={NAME}", "stop_at_step=4", status=143)
    project.write("outputs/torn/run.json", '{"format": 1, "sta')
    project.write("outputs/foreign/run.json", "[]")
    project.write("outputs/hydra/train.log", "")
    return project


def listed(book, *args):
    return json.loads(book.runs("list", "--json", *args).out)


def names(runs):
    return [os.path.basename(run["path"]) for run in runs]


def test_list(book):
    runs = dict(zip(names(listed(book)), listed(book), strict=True))
    assert [name for name in runs if runs[name]["status"] == "damaged"] == [
        "foreign",
        "hydra",
        "torn",
    ]
    assert runs["a"]["score"] == record(book / "outputs/a")["metrics"]["val"]["acc1"]
    assert runs["a"]["settings"].keys() == {"name", "seed", "optimizer.lr", "stop_at_step"}
    assert names(listed(book, "--filter", "optimizer.lr=1e-2", "--sort", "seed", "--reverse")) == [
        "b",
        "a",
    ]
    assert names(listed(book, "--filter", "status=finished", "--sort", "score"))[-1] == "c"
    assert names(listed(book, "--filter", "acc1>0", "--sort", "test"))[-1] == "c"
    assert "did you mean seed" in book.refuses("runs.py", "list", "--filter", "sed=1")
    assert "with a number" in book.refuses("runs.py", "list", "--filter", "score>high")
    assert NAME in book.runs("list").out
    table = list(csv.DictReader(io.StringIO(book.runs("list", "--csv").out)))
    assert "'" + NAME in [row["name"] for row in table]
    assert "did you mean seed" in book.refuses("runs.py", "list", "--sort", "sed")


def test_other_targets_are_told_apart_and_stray_files_hide_nothing(project):
    targets = "optimizer._target_=torch.optim.AdamW,torch.optim.Adam"
    project.run("train.py", "-m", "hydra.sweep.dir=outputs/s", "max_steps=1", targets)
    for stray in ("train.log", "s/train.log", "s/0/requirements.txt"):
        (project / "outputs" / stray).write_bytes(b"\xff")
    assert [group["settings"] for group in listed(project, "--group")] == [
        {"optimizer._target_": f"torch.optim.{name}"} for name in ("AdamW", "Adam")
    ]
    project.runs("diff", "latest", "outputs/s/0")
    assert "it is a folder" in project.refuses("runs.py", "report", "-o", ".")


def test_a_reproduction_stops_with_its_command_and_is_never_the_latest(noisy):
    noisy.train("outputs/run", NOISY)
    run = noisy.start("runs.py", "reproduce", "latest", env={"FAULT": "train:5:await_signal"})
    run.until((noisy / "reached").exists)
    os.kill(run.pid, signal.SIGTERM)
    assert "no verdict" in run.wait(1).err
    assert noisy.runs("show", "latest").out.split()[:2] == ["run", "outputs/run"]


def test_grouping_over_seeds(book):
    pair, single = listed(book, "--group", "--sort", "score")
    scores = [record(book / f"outputs/{name}")["metrics"]["val"]["acc1"] for name in "ab"]
    assert (pair["n"], pair["mean"], pair["std"]) == (
        2,
        statistics.fmean(scores),
        statistics.stdev(scores),
    )
    assert (single["n"], single["std"], single["settings"]) == (1, None, {"optimizer.lr": 0.0001})


def test_it_imports_no_torch(book):
    result = book.run("--exec", sys.executable, "-X", "importtime", "runs.py", "show", "latest")
    assert "interrupted" in result.out and not re.search(r"\| +torch\n", result.err)
    assert "--filter" in book.runs("list", "--help").out


def test_compare_and_diff(book):
    assert "outputs/b" in book.runs("compare", "outputs/a", "outputs/b", "latest").out
    assert Image.open(book / "outputs/compare.png").width > 600
    assert ".pdf, .svg, .png" in book.refuses("runs.py", "compare", "latest", "-o", "curves.doc")
    diff = book.runs("diff", "outputs/a", "latest").out
    assert "optimizer.lr: 0.01 -> 0.003" in diff and re.search(r"\+.*nn.GELU", diff)
    assert "packages\n  the same\ndata\n  the same" in diff


def test_resume_from_the_folder_alone(noisy, straight, tmp_path):
    noisy.train("run", NOISY, "stop_at_step=7", status=143)
    moved = shutil.move(noisy / "run", tmp_path / "moved (1)")
    shutil.rmtree(noisy.root)
    Project(tmp_path).run(moved / "source/runs.py", "resume", "moved (1)")
    assert_same_run(straight, moved)


def test_resume_with_a_bug_fix_keeps_the_runs_config(noisy, straight):
    noisy.edit(
        "faults.py",
        "        for block in",
        "        assert sys.passed['train'] < 15\n        for block in",
    )
    noisy.train("run", NOISY, status=1)
    noisy.edit("faults.py", "        assert sys.passed['train'] < 15\n", "")
    noisy.edit("configs/experiment/noisy.yaml", "lr: 0.03", "lr: 0.5")
    noisy.runs("resume", "run", "--current-code", "stop_at_step=12", status=143)
    noisy.runs("resume", "run")
    assert_same_run(straight, noisy / "run")
    assert "IDENTICAL" in noisy.runs("reproduce", "run").out


def test_reproduce_a_resumed_extended_and_copied_run(noisy):
    noisy.train("run", NOISY, env={"FAULT": "train:15:SIGKILL"}, status=-9)
    assert "IDENTICAL" in noisy.runs("reproduce", "run").out
    noisy.train("run", NOISY, "log_every=2")
    noisy.train("run", NOISY, "epochs=5")
    copy = shutil.copytree(noisy / "run", noisy / "a copy")
    for name in ("run", "models", "tasks", "readers", "configs"):
        shutil.rmtree(noisy / name)
    before = contents(copy)
    assert "IDENTICAL" in noisy.runs("reproduce", "a copy").out
    assert {name for name, _ in contents(copy).items() ^ before.items()} == {"notes.json"}


def test_reproduce_after_a_cut_validation_a_new_cadence_and_more_patience(noisy):
    noisy.train("run", NOISY, "patience=2", env={"FAULT": "eval:4:SIGTERM"}, status=143)
    assert "IDENTICAL" in noisy.runs("reproduce", "run").out
    noisy.train("run", NOISY, "patience=2", "log_every=1")
    noisy.train("run", NOISY, "patience=9", "log_every=1")
    assert [attempt["start_step"] for attempt in record(noisy / "run")["attempts"]] == [0, 10, 15]
    assert "IDENTICAL" in noisy.runs("reproduce", "run").out


def test_reproduce_notices_lies(noisy, straight):
    folders = {name: shutil.copytree(straight, noisy / name, symlinks=True) for name in "abcd"}
    Project(folders["a"]).edit("source/faults.py", "0.1 * noise", "0.2 * noise")
    assert "faults.py was edited" in noisy.refuses("runs.py", "reproduce", "a")
    loss = next(row["loss"] for row in rows(straight) if row["step"] == 9)
    Project(folders["b"]).edit("metrics.jsonl", str(loss), "0.001")
    assert "first at step 9" in noisy.runs("reproduce", "b", status=1).out
    state = load(straight)
    state["model"]["head.bias"][0] += 1e-6
    torch.save(state, folders["c"] / "checkpoints/step_00000020.pt")
    assert "step_00000020.pt differs" in noisy.runs("reproduce", "c", status=1).out
    run = record(straight)
    run["metrics"]["test"]["acc1"] = 101
    (folders["d"] / "run.json").write_text(json.dumps(run))
    assert "metrics.test.acc1: 101" in noisy.runs("reproduce", "d", status=1).out


def test_reproduce_names_changed_data_and_packages(project):
    project.write("t.csv", "x,y\n" + "".join(f"{i},{i > 30}\n" for i in range(60)))
    project.train("run", "data=table", "data.path=t.csv", "data.target=y", "epochs=2")
    project.write("t.csv", "x,y\n" + "".join(f"{i},{i > 20}\n" for i in range(60)))
    project.edit("run/requirements.txt", "hydra-core==1.3", "hydra-core==0.3")
    verdict = project.runs("reproduce", "run", status=1).out.partition("DIFFERENT")[2]
    assert "first at step 1" in verdict and "data: data.path" in verdict
    assert "hydra-core: 0.3" in verdict and "hardware: the same" in verdict
