"""Plain Python, a run, and a run that is stopped and resumed all end on the same bits."""

import os
import re
import signal
import sys

import psutil
import pytest

from helpers import record, torchrun
from script_generator import LOADERS, LOOPS, generate, problems

pytestmark = pytest.mark.every_python
SEEDS = range(30)  # benchmarks/plain_bits.py takes more
SCRIPT = """
import multiprocessing, os, random, sys, time
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from utils import get_run

class Noisy(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.rand(3) + index / 9 + np.random.rand() + random.random()

def wait_at(place):
    if os.environ.get("WAIT_AT") == place:
        open("../waiting", "w").close()
        while not os.path.exists("../go"):
            time.sleep(0.01)

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1], force=True)
    torch.manual_seed(5)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    adam = torch.optim.Adam(model.parameters(), 0.1)
    train = DataLoader(Noisy(), 2, shuffle=True, num_workers=2, persistent_workers=True)
    train = get_run().loader(train)
    val = DataLoader(Noisy(), 1, num_workers=1)
    for epoch in get_run().epochs(range(2), model=model, adam=adam):
        for number, x in enumerate(train):
            wait_at(f"step {epoch} {number}")
            model(x).square().mean().backward()
            adam.step()
            adam.zero_grad()
        score = 0
        for x in val:
            wait_at(f"validation {epoch}")
            score += model(x).item()
    print("result", score, [weight.tolist() for weight in model.parameters()])
"""


def result_in(process):
    (line,) = re.findall(r"^result .*", process.out, re.MULTILINE)
    return line


@pytest.mark.filterwarnings("ignore")  # of more workers than cores, and of a fork beside threads
@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_script(seed, tmp_path):
    assert problems(seed, tmp_path / "runs") == [], generate(seed).choices


def test_the_generated_scripts_use_every_loader_and_loop():
    texts = " ".join(str(generate(seed).choices.values()) for seed in SEEDS)
    assert [name for name in [*LOADERS, *LOOPS] if name not in texts] == []


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_real_processes_that_are_signalled_as_a_group_and_killed(project, method):
    project.write("main.py", SCRIPT)
    python = ["--exec", sys.executable]
    start = [*python, "runs.py", "start", "hydra.run.dir=run", "checkpoint.every_steps=2"]
    start += ["main.py", method]
    plain = project.start(*python, "main.py", method)

    stopped = project.start(*start, env={"WAIT_AT": "validation 0"})
    stopped.until((project / "../waiting").exists).signal_group(signal.SIGTERM)
    (project / "../go").touch()
    assert "Traceback" not in stopped.wait(143).text
    assert (record(project / "run")["status"], record(project / "run")["saved_step"]) == (
        "interrupted",
        5,
    )

    for name in ("../waiting", "../go"):
        (project / name).unlink()
    killed = project.start(*start, env={"WAIT_AT": "step 1 4"})
    killed.until((project / "../waiting").exists)
    killed.until((project / "run/checkpoints/step_00000008.pt").exists)
    workers = killed.descendants()
    os.kill(killed.pid, signal.SIGKILL)
    killed.wait(-9)
    assert len(workers) >= 2 and not psutil.wait_procs(workers, timeout=30)[1]

    resumed = project.run(*start)
    assert "continuing from step 8" in resumed.out and "warning" not in resumed.err
    assert result_in(resumed) == result_in(plain.wait())


POOL = """
import multiprocessing, os, signal, sys, time
from utils import get_run
if __name__ == "__main__":
    for step in get_run().steps(3):
        with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
            pool.apply(int)
            if step == 2 and sys.argv[1] == "fork":
                os.killpg(0, signal.SIGTERM)
                print("it answers", pool.apply(int))
            pool.apply_async(time.sleep, [500])
            time.sleep(0.3)
"""


@pytest.mark.parametrize(("method", "status"), [("fork", 143), ("forkserver", 0)])
def test_a_pool_can_terminate_its_workers_and_forked_ones_outlast_a_stop(project, method, status):
    project.write("pool.py", POOL)
    job = project.start("--exec", sys.executable, "runs.py", "start", "pool.py", method)
    assert ("it answers 0" in job.wait(status, timeout=100).out) == (method == "fork")


DDP = """
import torch
from torch.nn.parallel import DistributedDataParallel
from utils import get_run

torch.distributed.init_process_group("gloo")
torch.manual_seed(torch.distributed.get_rank())
layers = [torch.nn.Linear(9, 9) for _ in range(3)]
model = DistributedDataParallel(torch.nn.Sequential(*layers))
adam = torch.optim.Adam(model.parameters())
for _ in get_run().steps(6, model=model, adam=adam):
    model(torch.rand(4, 9)).square().mean().backward()
    adam.step()
    adam.zero_grad()
if not torch.distributed.get_rank():
    print("result", [weight.tolist() for weight in model.parameters()])
"""


def test_ddp_on_three_ranks_is_exact_once_the_named_line_is_changed(project):
    project.write("ddp.py", DDP)
    first = torchrun(project, 3, "start", "stop_at_step=1", "ddp.py", script="runs.py").wait(None)
    assert re.search(r"ddp.py:9 makes .* find_unused_parameters=True", first.err)
    project.edit("ddp.py", "(*layers))", "(*layers), find_unused_parameters=True)")
    plain = torchrun(project, 3, script="ddp.py").wait()
    start = ["start", "hydra.run.dir=run", "stop_at_step=3", "ddp.py"]
    torchrun(project, 3, *start, script="runs.py").wait(None)
    resumed = project.runs("resume", "run")
    assert result_in(resumed) == result_in(plain) and "not exact" not in resumed.err
