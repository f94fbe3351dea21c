"""Other machines, as far as this one can stand in for them."""

import errno
import json
import os
import sys
from pathlib import Path

import psutil
import torch

from helpers import assert_same_run, load, record, torchrun
from utils import checkpoint
from utils.base import files
from utils.memory_recorder import MemoryRecorder
from utils.records.record import RunRecord

NOISY = "experiment=noisy"


def test_the_doctor_passes_here_and_fails_a_run_that_cannot_repeat(project):
    lines = project.runs("doctor").out.splitlines()
    assert [line[:2] for line in lines] == ["ok"] * 5 and "resumed from step 7" in lines[-1]
    assert not list((project / "outputs").iterdir())
    project.edit("utils/commands/trial.py", ", optimizer=optimizer)", ")")
    assert "did not repeat" in project.runs("doctor", "max_steps=60", status=1).out


NO_LOCKS = """
import errno, os
def refuse(*_):
    raise OSError(errno.ENOLCK, "No locks available")
os.lockf = refuse
"""


def test_without_locks_a_live_run_is_seen_and_left_alone(noisy, straight):
    noisy.edit("utils/base/files.py", "ROOT = Path", NO_LOCKS + "ROOT = Path")
    noisy.edit("utils/records/record.py", "BEAT_SECONDS = 10", "BEAT_SECONDS = 1")
    live = noisy.start_training("run", NOISY, env={"FAULT": "train:13:pause"})
    live.until((noisy / "reached").exists)
    assert "running" in noisy.runs("list", "run").out
    assert "is in use on" in noisy.refuses("train.py", NOISY, "hydra.run.dir=run")
    live.end()
    noisy.train("run", NOISY)
    assert_same_run(straight, noisy / "run")


def test_a_run_on_another_node_goes_by_its_heartbeat(tmp_path):
    run = RunRecord(tmp_path, {"status": "running", "attempts": [{"host": "another"}]})
    (tmp_path / ".lock").touch()
    assert run.status == "running"
    os.utime(tmp_path / ".lock", (0, 0))
    assert run.status == "interrupted"


def test_a_link_that_is_held_open_costs_no_checkpoint(tmp_path, monkeypatch):
    def as_on_windows(source, target):
        if Path(target).name == "best.pt":
            raise PermissionError(errno.EACCES, "in use")
        os.replace(source, target)

    folder, run = tmp_path / "checkpoints", RunRecord(tmp_path, {"best": {"step": 2}})
    checkpoint.save_checkpoint({"step": 1}, folder, is_best=True, keep=1)
    with monkeypatch.context() as patch:
        patch.setattr(files, "_replace", as_on_windows)
        for step in (2, 3):
            checkpoint.save_checkpoint({"step": step}, folder, is_best=step == 2, keep=1)
    assert torch.load(run.checkpoint("best"))["step"] == 2
    checkpoint.save_checkpoint({"step": 4}, folder, is_best=True, keep=1)
    assert sorted(os.listdir(folder)) == ["best.pt", "last.pt", "step_00000004.pt"]


def test_a_system_that_will_not_tell_its_memory(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError("not supported")

    for name in ("children", "memory_info"):
        monkeypatch.setattr(psutil.Process, name, refuse)
    with MemoryRecorder(tmp_path) as recorder:
        recorder.record("mark")
    assert "mark" in recorder.path.read_text()


def test_the_launcher_for_windows(noisy):
    spawn = ["--exec", sys.executable, "utils/launch/spawn.py", "2", "train.py", NOISY]
    noisy.run(*spawn, "hydra.run.dir=run", "stop_at_step=3", status=143)
    assert record(noisy / "run")["attempts"][0]["processes"] == 2


FSDP = """
import json, torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from models.gpt import GPT
from utils.device import autocast
from utils.training.parallel import parallelize, sync_on_last

dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
model, cpu, kept = GPT(16, layers=8, width=32), torch.device("cpu"), []
net = parallelize(model, cpu, "fsdp", precision="bf16")
for tokens in sync_on_last(net, [torch.zeros(1, 1).long()] * 2):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        with autocast(cpu, "bf16"):
            loss = net(tokens).sum()
    weights = sum(t.untyped_storage().nbytes() for t in kept if t.numel() >= 32 * 32)
    loss.backward()
    print(json.dumps([weights, all(p.grad is not None for p in model.parameters())]))
"""


def test_fsdp_keeps_no_whole_weights_or_gradients(project):
    project.write("probe.py", FSDP)
    assert [json.loads(line) for line in project.run("probe.py").out.splitlines()] == [
        [0, True]
    ] * 2


def test_fsdp_in_bf16_resumes_exactly(noisy):
    args = [NOISY, "parallel=fsdp", "precision=bf16", "epochs=2"]
    torchrun(noisy, 2, *args, "hydra.run.dir=a").wait()
    noisy.runs("reproduce", "a", "--quick")
    assert load(noisy / "a")["model"]["head.weight"].dtype == torch.float32


COUNTING = """
import runpy, sys
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

class Counting(TorchDispatchMode):
    count = 0
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        Counting.count += not any(name in str(func) for name in ("detach", "profiler"))
        return func(*args, **kwargs or {})

totals = []
register_optimizer_step_post_hook(lambda *_: totals.append(Counting.count))
sys.argv = ["train.py", "max_steps=20"]
with Counting():
    runpy.run_path("train.py", run_name="__main__")
print(totals[12] - totals[11])
"""


def test_a_plain_step_adds_few_operations_to_a_bare_loops_44(project):
    project.write("counting.py", COUNTING)
    assert 44 < int(project.run("counting.py").out.split()[-1]) <= 44 + 13
