"""Under `runs.py start`, a script keeps its seeds, its kernels and its logging."""

import os
import pty
import re
import select
import sys

import pytest
import torch

from helpers import record
from utils.training.seed import generator_states, set_generator_states

CHOOSY = """
import argparse, torch
parser = argparse.ArgumentParser()
parser.add_argument("--manualSeed", type=int, default=1337)
torch.manual_seed(parser.parse_args().manualSeed)
torch.backends.cuda.matmul.allow_tf32 = True
pooled, places = torch.nn.functional.max_pool2d(torch.rand(1, 1, 4, 4), 2, return_indices=True)
print("drew", torch.nn.functional.max_unpool2d(pooled, places, 2).sum().item())
print("cudnn", torch.backends.cudnn.allow_tf32)
"""


def test_its_seed_and_its_kernels_stand_and_are_recorded(project):
    project.write("main.py", CHOOSY)
    drawn = re.search("drew .*", project.run("main.py").out)[0]
    output = project.runs("start", "main.py").out
    assert drawn in output and "cudnn True" in output
    shown = project.runs("show", "latest").out.partition("\nsettings")[2].split()
    assert {"seed=1337", "tf32=true", "deterministic=false"} <= {*shown}
    sweep = project.runs("start", "-m", "main.py", "--manualSeed", "1337,2").out
    assert len({drawn, *re.findall("drew .*", sweep)}) == 2
    assert (
        "deterministic=false allows"
        in project.runs("start", "deterministic=true", "main.py", status=1).err
    )
    assert "seed=3 has no effect" in project.refuses("runs.py", "start", "seed=3", "main.py")


def test_every_cards_generator_is_saved_and_follows_the_run_to_another_card(monkeypatch):
    cards = [torch.tensor(card) for card in range(3)]
    for name in ("is_initialized", "is_available"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_rng_state", cards.__getitem__)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, n: cards.__setitem__(n, state))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    saved = generator_states()
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    set_generator_states(saved)
    assert [state.item() for state in cards] == [1, 2, 0]


def test_the_run_asks_nothing_of_cuda_before_the_script_has_chosen_its_cards(project):
    """A first question fixes which cards the process sees."""
    watcher = """
        import runpy, sys, torch
        sys.asked = []
        for name in ("device_count", "set_device"):
            setattr(torch.cuda, name, lambda *_, name=name: sys.asked.append(name) or 0)
        torch.cuda.is_available = lambda: sys.asked.append("is_available")
        sys.argv = ["runs.py", "start", "main.py"]
        runpy.run_path("runs.py", run_name="__main__")
        """
    project.write("watcher.py", watcher)
    project.write("main.py", "import sys\nprint('asked', sys.asked)")
    assert "asked []" in project.run("--exec", sys.executable, "watcher.py").out


LOUD = """
import ctypes, logging, os, subprocess, sys
logging.basicConfig(filename="own.log", level=logging.DEBUG, format="own: %(message)s")
logging.debug("to its file")
print("\\rfrom Python")
ctypes.CDLL(None).puts(b"from C")
subprocess.run(["sh", "-c", "echo from a child; echo with $MY_TOKEN >&2"])
sys.stdout.buffer.write(b"as bytes\\n")
sys.stdout = open("printed.txt", "w")
if sys.argv[1:]:
    os.write(2, b"last words\\n")
    os.abort()
"""


@pytest.mark.every_python
def test_its_logging_stands_and_the_log_has_all_that_it_wrote(project):
    project.write("main.py", LOUD)
    start = ["--exec", sys.executable, "runs.py", "start"]
    job = project.run(*start, "hydra.run.dir=a", "main.py", env={"MY_TOKEN": "hunter2-hunter2"})
    assert (project / "own.log").read_text() == "own: to its file\n"
    assert "results in" in job.out and not (project / "printed.txt").read_text()
    log = (project / "a/train.log").read_text()
    for line in ("from Python", "from C", "from a child", "as bytes"):
        assert (log.count(f"| {line}\n"), job.out.count(f"{line}\n")) == (1, 1)
    assert "! with " in log and "hunter2" not in log and "with hunter2" in job.err

    crashed = project.run(*start, "hydra.run.dir=b", "main.py", "crash", status=-6)
    crashed.eventually(lambda: "last words" in crashed.err)
    assert "! last words" in (project / "b/train.log").read_text()


AT_A_TERMINAL = """
import os, subprocess, sys, time
from tqdm import tqdm
print("sizes", os.get_terminal_size(1).columns, sys.stdout.isatty())
subprocess.run(["sh", "-c", "test -t 1 && test -t 2 && echo the child has a terminal"])
for _ in tqdm(range(3), mininterval=0):
    time.sleep(0.01)
answer = 6 * 7
breakpoint()
print("went on")
"""


@pytest.mark.every_python
def test_bars_and_breakpoints_work_in_a_terminal(project):
    project.write("main.py", AT_A_TERMINAL)
    ours, theirs = pty.openpty()
    line = 'stty cols 97 rows 30 <"$0"; exec "$1" runs.py start hydra.run.dir=a main.py '
    line += '<"$0" >"$0" 2>&1'
    job = project.start("--exec", "sh", "-c", line, os.ttyname(theirs), sys.executable)
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return text.encode() in screen

    job.until(lambda: shows("(Pdb)"))
    os.write(ours, b"p answer + 100\nc\n")
    job.until(lambda: shows("results in")).wait()
    for text in ("sizes 97 True", "the child has a terminal", "1/3", "142", "went on"):
        assert shows(text), screen
    log = (project / "a/train.log").read_text()
    assert "| the child has a terminal" in log and "1/3" not in log
    assert record(project / "a")["status"] == "finished"
