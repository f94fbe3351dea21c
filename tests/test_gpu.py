"""For a real card: pytest -m gpu"""

import pytest
import torch

from helpers import assert_same_run, record
from utils.device import GPUMemoryMonitor, get_device
from utils.memory_recorder import MemoryRecorder

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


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


OWN_SCRIPT = """
import torch
from utils import get_run

torch.manual_seed(1)
own = torch.Generator("cuda").manual_seed(2)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1))
adam = torch.optim.Adam(model.cuda().parameters())
data = torch.utils.data.DataLoader(torch.rand(64, 8), 8, True, num_workers=2, pin_memory=True)
loader = get_run().loader(data)
for _ in get_run().epochs(3, model=model, adam=adam):
    for x in loader:
        model(x.cuda() + torch.rand(8, device="cuda", generator=own)).square().mean().backward()
        adam.step()
        adam.zero_grad()
print("result", model[2].weight.tolist())
"""


def test_a_killed_script_ends_on_plain_pythons_bits(project):
    project.write("main.py", OWN_SCRIPT)
    start = ["runs.py", "start", "hydra.run.dir=a", "checkpoint.every_steps=5", "main.py"]
    killed = project.run(*start, env={"KILL_AT_STEP": "12"}, status=-9)
    assert killed.out.count("kernels that do not repeat") == 1
    assert project.run("main.py").out.strip() in project.run(*start).out
