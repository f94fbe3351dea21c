"""A plain DataLoader script, with and without its three lines; and what the checks of a run cost.

Give names to run only some: speed, skipping, checks.
"""

import os
import runpy
import statistics
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from common import Turns, fresh_project, median_interval, spread

PLAIN = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

data = TensorDataset(torch.randn(ITEMS, 64), torch.randint(10, (ITEMS,)))
loader = DataLoader(data, 32, shuffle=True)
model = nn.Sequential(nn.Linear(64, 768), nn.ReLU(), nn.Linear(768, 10))
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(2):
    for x, y in loader:
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""
THREE_LINES = "from utils import get_run" + PLAIN.replace(
    "DataLoader(data, 32, shuffle=True)", "get_run().loader(DataLoader(data, 32, shuffle=True))"
).replace("range(2)", "get_run().epochs(range(2), model=model, optimizer=optimizer)")


def _stamps(argv: list[str]) -> list[float]:
    """The CPU time of all threads at each optimizer step."""
    stamps: list[float] = []
    sys.argv = argv
    hook = register_optimizer_step_post_hook(lambda *_: stamps.append(time.process_time()))
    with hook, open(os.devnull, "w") as null, redirect_stdout(null):
        runpy.run_path(argv[0], run_name="__main__")
    torch.use_deterministic_algorithms(False)
    return stamps


def speed() -> None:
    """The plain script takes turns with the other, a few steps at a time."""
    Path("ours.py").write_text(THREE_LINES.replace("ITEMS", "16000"))
    os.utime("ours.py", (0, 0))  # or it would seem to be edited as the job starts
    names: dict[str, Any] = {}
    body = textwrap.indent(PLAIN.replace("ITEMS", "16000") + "        yield", "    ")
    exec(f"def steps():{body}", names)
    rounds = []
    for _ in range(16):
        steps = names["steps"]()
        next(steps)
        with Turns(partial(next, steps)) as turns:
            _stamps(["runs.py", "start", "ours.py"])
        rounds.append((1000 * turns.step_seconds, turns.ratio))
    paces, ratios = zip(*rounds[1:], strict=True)
    print(f"a plain DataLoader script: {spread(paces)} ms a step")
    print(f"with its three lines: {median_interval(ratios)} of that, with its 95% interval")


def skipping() -> None:
    """From a process's start to its exit, with one step after the resume."""
    Path("big.py").write_text(THREE_LINES.replace("ITEMS", "10**6").replace("32", "1024"))

    def until(step: int, folder: str) -> float:
        settings = [f"stop_at_step={step}", f"hydra.run.dir=outputs/{folder}"]
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, "runs.py", "start", *settings, "big.py"], capture_output=True
        )
        return time.perf_counter() - began

    until(1, "early")
    until(970, "late")  # of 977
    extra = [until(970 + n, "late") - until(1 + n, "early") for n in (1, 2, 3)]
    print(f"a resume at the end of a million items takes longer by {spread(extra)} s")


def checks() -> None:
    """The time in a run's saves and checks, in train.py's epoch and beside large variables."""
    from utils.run.store import Store
    from utils.state.audit import Audit

    spent: list[float] = []
    depth = 0

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            nonlocal depth
            began, depth = time.thread_time(), depth + 1
            result = method(*args, **options)
            depth -= 1
            spent.append(0 if depth else time.thread_time() - began)
            return result

        return call

    methods = [(Audit, name) for name in ("begin_loop", "_look", "is_obstructed")]
    for owner, name in [*methods, (Store, "hold"), (Store, "note_the_witness")]:
        setattr(owner, name, timed(getattr(owner, name)))
    epoch = [
        "data=idx",
        "data.path=/usr/share/datasets/fashion-mnist",
        "epochs=1",
        "batch_size=128",
    ]
    shares = []
    for _ in range(5):
        spent.clear()
        stamps = _stamps(["train.py", *epoch, "checkpoint.every_steps=200"])
        shares.append(100 * sum(spent) / (stamps[-1] - stamps[0]))
    print(f"saves and checks take {statistics.median(shares):.2f}% of train.py's epoch")
    large = {
        "a list of a million numbers that grows": ("big = [0.5] * 10**6", "big.append(0.5)"),
        "a list of a million of NumPy's numbers that grows": (
            "import numpy; big = list(numpy.arange(10**6))",
            "big.append(big[0])",
        ),
        "a corpus of 300,000 items": (
            "big = [{'text': f'w{i}', 'ids': [i, i + 1]} for i in range(300_000)]",
            "big[0]",
        ),
        "a cache that holds 20,000 arrays": (
            "import numpy; cache = {}",
            "cache or cache.update({i: numpy.zeros(1000) for i in range(20_000)})",
        ),
        "20,000 arrays under another name": (
            "import numpy; big = {}",
            "big or big.update({i: numpy.zeros(1000) for i in range(20_000)})",
        ),
        "a frozen 1 GB model": ("big = nn.Linear(16384, 16384)", "big.eval()"),
        "a tracked 1 GB model": ("model[1].big = nn.Embedding(16384, 16384)", "pass"),
    }
    for title, (before, inside) in large.items():
        text = THREE_LINES.replace("ITEMS", "128").replace("for epoch", f"{before}\nfor epoch")
        Path("large.py").write_text(f"{text}        {inside}\n")
        os.utime("large.py", (0, 0))  # or it would seem to be edited as the job starts
        spent.clear()
        _stamps(["runs.py", "start", "checkpoint.every_steps=4", "large.py"])
        long = sum(seconds > 0.2 for seconds in spent)
        print(f"beside {title}: at most {max(spent):.2f} s at a time; {long} took over 0.2 s")


if __name__ == "__main__":
    known = {action.__name__: action for action in (speed, skipping, checks)}
    if unknown := set(sys.argv[1:]) - known.keys():
        sys.exit(f"no benchmark {', '.join(unknown)}; choose from {', '.join(known)}")
    torch.set_num_threads(1)
    with fresh_project():
        for chosen in sys.argv[1:] or known:
            known[chosen]()
