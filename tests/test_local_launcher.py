"""Each job of a sweep is a process, with cards of its own."""

import json
import os
import signal
import sys

import psutil
import pytest

from helpers import record

JOB = """
import json, os, pathlib, sys, time
import torch
name = sys.argv[2]
facts = {key: os.environ.get(key) for key in ("CUDA_VISIBLE_DEVICES", "LEFT", "OMP_NUM_THREADS")}
facts |= {"dtype": str(torch.get_default_dtype()), "pid": os.getpid()}
lab = pathlib.Path(__file__).parents[2]  # the job itself works in a folder of its own
(lab / "cache").mkdir(exist_ok=True)  # which a run leaves alone
(lab / "cache" / f"{name}.tmp").write_text(json.dumps(facts))
(lab / "cache" / f"{name}.tmp").rename(lab / "cache" / f"{name}.began")
os.environ["LEFT"] = "behind"
torch.set_default_dtype(torch.float64)
while os.environ.get("WAITS") and not (lab / f"{name}.go").exists():
    time.sleep(0.01)
"""


@pytest.fixture
def lab(project):
    project.write("job.py", JOB)
    return project


def sweep(lab, folder, names, *settings, env=None, before=()):
    words = ["runs.py", "start", "-m", f"hydra.sweep.dir={folder}", *settings]
    return lab.start(*before, *words, "job.py", "--name", names, env=env)


def facts(lab, name):
    file = lab / f"cache/{name}.began"
    return json.loads(file.read_text()) if file.exists() else None


@pytest.mark.every_python
def test_a_job_leaves_nothing_to_the_next(lab):
    sweep(lab, "s", "a,b", before=["--exec", sys.executable]).wait()
    assert (facts(lab, "b")["LEFT"], facts(lab, "b")["dtype"]) == (None, "torch.float32")
    assert facts(lab, "a")["pid"] != facts(lab, "b")["pid"]


@pytest.mark.every_python
def test_a_killed_job_takes_no_other_along_and_a_resume_runs_only_it(lab):
    run = sweep(lab, "s", "a,b,c", "launch=local", env={"WAITS": "1"})
    run.until(lambda: facts(lab, "a") and facts(lab, "b"))
    assert not facts(lab, "c")
    os.kill(facts(lab, "a")["pid"], signal.SIGKILL)
    for name in "bc":
        lab.write(f"{name}.go", "")
    assert "Job 0 was killed by SIGKILL" in run.wait(1).err and "Traceback" not in run.text
    assert [record(lab / f"s/{job}")["status"] for job in (1, 2)] == ["finished"] * 2
    assert lab.runs("resume", "s").out.count("Starting job") == 1
    assert record(lab / "s/0")["status"] == "finished"


def test_jobs_wait_for_cards_that_another_sweep_or_user_has(lab, stub_driver, tmp_path):
    """Of four cards, the third is busy."""
    env = {"WAITS": "1", "STUB_FREE": "9999", "STUB_BUSY": "3", "STUB_PID": "1"}
    env |= {"HOME": str(tmp_path), "LD_LIBRARY_PATH": str(stub_driver.parent)}
    options = {"env": env, "before": ["--exec", sys.executable]}
    first = sweep(lab, "s", "a,b", "launch=local", **options)
    first.until(lambda: facts(lab, "a") and facts(lab, "b"))
    pair = ["hydra.launcher.gpus_per_job=2", "hydra.launcher.processes_per_job=1"]
    second = sweep(lab, "t", "c", *pair, **options)
    second.until(lambda: "Job 0 waits for 2 free GPU(s)" in second.out)
    assert not facts(lab, "c")
    lab.write("b.go", "")
    second.until(lambda: facts(lab, "c"))
    assert [facts(lab, name)["CUDA_VISIBLE_DEVICES"] for name in "abc"] == ["0", "1", "1,3"]
    for name, process in (("a", first), ("c", second)):
        lab.write(f"{name}.go", "")
        process.wait()


@pytest.mark.parametrize(
    ("allowed", "names"), [("3, 1", ["3", "1"]), ("GPU-card2,9,0", ["GPU-card2"]), ("", [])]
)
def test_only_the_allowed_cards_count(project, stub_driver, allowed, names):
    code = "from utils.base.cards import *; print([card.name for card in visible_cards()])"
    env = {"STUB_FREE": "9999", "LD_LIBRARY_PATH": str(stub_driver.parent)}
    env["CUDA_VISIBLE_DEVICES"] = allowed
    assert project.run("--exec", sys.executable, "-c", code, env=env).out == f"{names}\n"


def test_jobs_side_by_side_share_out_the_cores(lab, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    sweep(lab, "s", "a", "launch=local").wait()
    cores = len(psutil.Process().cpu_affinity())
    assert facts(lab, "a")["OMP_NUM_THREADS"] == str(max(1, cores // 2))


def test_a_job_of_two_processes_is_stopped_and_goes_on(noisy):
    args = ["train.py", "-m", "hydra.sweep.dir=s", "experiment=noisy"]
    env = {"FAULT": "train:9:await_signal"}
    run = noisy.start(*args, "hydra.launcher.processes_per_job=2", env=env)
    run.until((noisy / "reached").exists).signal_group(signal.SIGINT).wait(130)
    assert (record(noisy / "s/0")["status"], record(noisy / "s/0")["step"]) == ("interrupted", 5)
    noisy.runs("resume", "s")
    job = record(noisy / "s/0")
    assert job["status"] == "finished" and [a["processes"] for a in job["attempts"]] == [2, 2]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("hydra.launcher.gpus_per_job=99", "GPU(s) are visible"),
        ("hydra.launcher.n_jobs=0", "n_jobs=0 must be 1 or more"),
        ("n_jobs=2", "hydra.launcher.n_jobs"),
    ],
)
def test_a_wrong_setting_is_named(lab, setting, words):
    assert words in lab.refuses("runs.py", "start", "-m", "launch=local", setting, "job.py")
