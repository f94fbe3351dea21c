"""For a real card: pytest -m gpu"""

import shutil
from pathlib import Path

import pytest
import torch

from helpers import Process, Project, assert_same_run, record
from utils.device import GPUMemoryMonitor, get_device
from utils.memory_recorder import MemoryRecorder

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(autouse=True)
def real_starts(monkeypatch):
    """A forked process cannot use CUDA once its parent has asked the driver anything."""

    def start(project, *argv, env=None):
        return Process(["--exec", "python", *argv], project.root, env)

    monkeypatch.setattr(Project, "start", start)


def test_nvml_and_the_recorder_see_an_allocation(tmp_path):
    device = get_device()
    torch.ones(1, device=device)
    with GPUMemoryMonitor() as monitor, MemoryRecorder(tmp_path) as recorder:
        before = monitor.get_device_mem_info(device.index)["used"]
        block = torch.empty(2**30, dtype=torch.uint8, device=device)
        assert monitor.get_device_mem_info(device.index)["used"] - before > 0.9
        del block
        recorder.record("freed")
    assert recorder.peak["torch_gpu_mib"] >= 1024


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_exact_resume(project, precision):
    args = ["model=cnn", "epochs=2", f"precision={precision}", "device=cuda"]
    project.train("a", *args)
    project.train("b", *args, "stop_at_step=30", status=143)
    project.train("b", *args)
    assert_same_run(project / "a", project / "b")
    assert record(project / "a")["attempts"][0]["devices"][0].startswith("cuda")


@pytest.mark.parametrize("fault", ["train:15:SIGKILL", "eval:4:SIGTERM"])
def test_a_kill_or_a_stop_in_a_validation_resumes_exactly(noisy, fault):
    args = ["experiment=noisy", "device=cuda", "precision=fp16", "workers=1"]
    noisy.train("a", *args)
    noisy.train("b", *args, env={"FAULT": fault}, status=None)
    noisy.train("b", *args)
    assert record(noisy / "b")["attempts"][-1]["start_step"] > 0
    assert_same_run(noisy / "a", noisy / "b")


def test_a_transformer_with_dropout_resumes_exactly(project):
    args = ["data=text", "data.path=docs/data.md", "task=language", "model=gpt", "device=cuda"]
    args += ["model.dropout=0.1", "precision=bf16", "max_steps=12", "batch_size=8"]
    project.train("a", *args)
    project.train("b", *args, "stop_at_step=5", status=143)
    project.train("b", *args)
    assert_same_run(project / "a", project / "b")


def test_a_plain_step_never_waits_for_the_card(project):
    mode = "torch.cuda.set_sync_debug_mode('error' if 3 <= run.step < 9 else 'default')"
    project.patch("scheduler.step()\n", f"scheduler.step()\n        {mode}\n")
    project.train("run", "max_steps=15", "log_every=10", "device=cuda", "clip_norm=1")


START = ["runs.py", "start", "hydra.run.dir=a", "checkpoint.every_steps=5", "main.py", "--habit"]


@pytest.fixture
def brought(project):
    shutil.copy(Path(__file__).with_name("gpu_script.py"), project / "main.py")
    return project


def plain_result(project, habit):
    return project.run("main.py", "--habit", habit).out.splitlines()[-1]


@pytest.mark.parametrize("habit", ["workers", "data_on_card", "amp", "fused"])
def test_a_killed_script_ends_on_plain_pythons_bits(brought, habit):
    killed = brought.run(*START, habit, env={"KILL_AT_STEP": "12"}, status=-9)
    assert "would stop" not in killed.text
    resumed = brought.run(*START, habit)
    assert "the resume is checked" in resumed.text
    assert plain_result(brought, habit) in resumed.out


def test_saves_leave_the_dropout_of_a_recurrent_layer_as_it_is(brought):
    assert plain_result(brought, "rnn_dropout") in brought.run(*START, "rnn_dropout").out


def test_a_resume_that_would_draw_other_masks_there_stops(brought):
    brought.run(*START, "rnn_dropout", env={"KILL_AT_STEP": "12"}, status=-9)
    assert "cannot go on exactly" in brought.refuses(*START, "rnn_dropout")
