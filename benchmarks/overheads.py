"""What the template costs outside the step. Give names to run only some."""

import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest import mock

import torch

from common import fresh_project, median_interval, seconds_to_run, spread

BARE = """
import numpy as np, torch
from models.mlp import MLP
rows = torch.tensor(np.loadtxt("readers/digits.csv.gz", delimiter=","), dtype=torch.float32)
images, labels, model = rows[:, :64] / 16, rows[:, 64].long(), MLP([64], 10)
optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
print("parameters are trainable")
for _ in range(20):
    for batch in torch.randperm(1437).split(64):
        torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
print("epoch 20 \\nresults in")
"""
STAGES = {  # each ends with the line that holds this text
    "before the first step": "parameters are trainable",
    "training, with validation and saves": "epoch 20 ",
    "the test and the pictures": "results in",
}


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def stage_seconds(arguments: list[str]) -> dict[str, float]:
    began = time.perf_counter()
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = [(time.perf_counter(), line) for line in process.stdout or ()]
    ends = [next(moment for moment, line in lines if text in line) for text in STAGES.values()]
    moments = [began, *ends, time.perf_counter()]
    seconds = [end - start for start, end in pairwise(moments)]
    return dict(zip([*STAGES, "exit", "in all"], [*seconds, sum(seconds)], strict=True))


def startup(root: Path) -> None:
    """Side by side on a thread each, to meet the same machine. The first pair compiles bytecode."""
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"), ThreadPoolExecutor(2) as pool:
        for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONHASHSEED"):
            os.environ.pop(name, None)
        _, *pairs = ([*pool.map(stage_seconds, (["-c", BARE], ["train.py"]))] for _ in range(16))
    print(f"bare script: {spread([bare['in all'] for bare, _ in pairs])} s; train.py takes longer")
    for stage in pairs[0][0]:
        print(f"  {stage}: {median_interval([b[stage] - a[stage] for a, b in pairs], 2)} s")


TINY = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(3):
    model(torch.rand(2)).backward()
    optimizer.step()
"""


def cpu_seconds(*arguments: str) -> float:
    """Of the command and all that it starts and waits for."""
    command = [sys.executable, *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime


def sweep_job(root: Path) -> None:
    """What three more jobs add to a sweep, the launcher's share included, against three scripts."""
    (root / "plain.py").write_text(TINY)
    loop = "get_run().epochs(range(3), model=model, optimizer=optimizer)"
    (root / "ours.py").write_text("from utils import get_run" + TINY.replace("range(3)", loop))
    start = ["runs.py", "start", "-m"]
    plains = []
    extras = []
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        cpu_seconds("plain.py")  # which compiles bytecode
        for _ in range(5):
            plain = sum(cpu_seconds("plain.py") for _ in range(3)) / 3
            one, four = (cpu_seconds(*start, f"seed=range({n})", "ours.py") for n in (1, 4))
            plains.append(plain)
            extras.append((four - one) / 3 - plain)
    print(f"a plain script takes {spread(plains)} s of CPU")
    print(f"as a sweep's job, it takes more by {spread(extras)} s")


def saving(root: Path) -> None:
    from utils.checkpoint import save_checkpoint
    from utils.state.saver import BackgroundSaver

    state = {"step": 1, "model": {str(i): torch.randn(2**21) for i in range(64)}}  # 512 MiB
    write = partial(save_checkpoint, directory=root / "outputs/saved")

    def save(saver: BackgroundSaver) -> None:
        saver.submit(saver.copy(state), write)

    plain, first, later = (list[float]() for _ in range(3))
    for _ in range(5):
        plain.append(timed(lambda: torch.save(state, root / "plain.pt")))
        saver = BackgroundSaver()
        saver.reserve(state)  # as a run does, in the background, after its first step
        saver.wait()
        for times in (first, later):
            times.append(timed(partial(save, saver)))
            saver.wait()
    print(f"torch.save of 512 MiB blocks for {spread(plain)} s")
    for name, times in (("a run's first save", first), ("later saves", later)):
        print(f"{name}: {spread([a / b for a, b in zip(times, plain, strict=True)])} of that")


def snapshot(root: Path) -> None:
    from utils.records.snapshot import read_snapshot

    project = root / "outputs/big"
    for folder, count, text in (("code", 500, "x = 1\n" * 700), ("ignored", 100_000, "")):
        for number in range(count):
            file = project / folder / str(number % 25) / f"{number}.py"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
    (project / ".gitignore").write_text("ignored/\n")
    commit = "git init -q && git add -A && git -c user.name=b -c user.email=b commit -qm start"
    subprocess.run(commit, shell=True, cwd=project, check=True)
    copies = [root / f"outputs/copy{number}" for number in range(5)]
    times = [timed(partial(lambda to: read_snapshot(project).store(to, []), to)) for to in copies]
    print(f"500 files under git, beside 100,000 ignored: {spread(times)} s")


def listing(root: Path) -> None:
    seconds_to_run("train.py", "experiment=debug", "hydra.run.dir=outputs/one")
    for number in range(1000):
        copy = root / f"outputs/many/{number}"
        shutil.copytree(root / "outputs/one", copy, ignore=shutil.ignore_patterns("source", "*.pt"))
        config = copy / "config.yaml"
        config.write_text(config.read_text().replace("\nseed: 0", f"\nseed: {number}"))
    times = [seconds_to_run("runs.py", "list", "outputs/many") for _ in range(5)]
    print(f"runs.py list of 1,000 runs: {spread(times)} s")
    for config in root.glob("outputs/many/*/config.yaml"):
        config.write_text(config.read_text().replace("lr: 0.003", f"lr: {config.parent.name}.0"))
    times = [seconds_to_run("runs.py", "list", "outputs/many", "--latex") for _ in range(5)]
    print(f"runs.py list --latex of 1,000 settings: {spread(times)} s")


def pruning(root: Path) -> None:
    """1,000 runs that read a data file, each with a checkpoint to spare. The two take turns."""
    (root / "t.csv").write_text("x,y\n" + "".join(f"{n},{n % 2}\n" for n in range(200)))
    args = ["data=table", "data.path=t.csv", "data.target=y", "checkpoint.every_steps=1"]
    seconds_to_run("train.py", *args, "max_steps=3", "hydra.run.dir=pruning/one")
    for number in range(1000):
        copy = root / f"pruning/outputs/{number}"
        ignore = shutil.ignore_patterns("source")
        shutil.copytree(root / "pruning/one", copy, symlinks=True, ignore=ignore)
    commands = {"list": ["list"], "prune --dry-run": ["prune", "--dry-run"]}
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(5):
        for name, words in commands.items():
            times[name].append(seconds_to_run("runs.py", *words, "pruning/outputs"))
    for name, seconds in times.items():
        print(f"runs.py {name} of 1,000 runs: {spread(seconds)} s")


def report(root: Path) -> None:
    """300 runs of 400 rows, and one of them with a million."""
    seconds_to_run("train.py", "experiment=debug", "hydra.run.dir=outputs/seed")
    for number in range(300):
        copy, rows = root / f"outputs/report/{number}", 10**6 if number == 0 else 400
        shutil.copytree(root / "outputs/seed", copy, ignore=shutil.ignore_patterns("*.pt"))
        text = (copy / "config.yaml").read_text().replace("\nseed: 0", f"\nseed: {number % 3}")
        (copy / "config.yaml").write_text(text.replace("lr: 0.003", f"lr: {1 + number // 3}.0e-4"))
        record = json.loads((copy / "run.json").read_text())
        (copy / "run.json").write_text(json.dumps(record | {"step": rows}))
        with (copy / "metrics.jsonl").open("w") as file:
            for step in range(1, rows + 1):
                scores = {"loss": (1 + number) / step**0.5, "acc1": 99 - 50 / step, "lr": 1 / step}
                row = {"step": step, "split": "train" if step % 10 else "val"}
                file.write(json.dumps(row | scores) + "\n")
    page = Path(tempfile.gettempdir(), "report.html")
    one = "outputs/report/0"
    for words in (["report", one], ["compare", one], ["report", "outputs/report", "-o", str(page)]):
        began = time.perf_counter()
        process = subprocess.Popen([sys.executable, "runs.py", *words], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert not status, words
        seconds = time.perf_counter() - began
        print(f"{words[:2]}: {seconds:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB of memory")
    print(f"the page of 300 runs has {page.stat().st_size / 2**20:.1f} MiB")


def memory_marks(folder: Path) -> list[dict[str, str]]:
    return list(csv.DictReader((folder / "memory.csv").read_text().splitlines()))


def scaling(root: Path) -> None:
    for steps in (3000, 30_000):
        folder = root / f"outputs/steps{steps}"
        args = ["train.py", f"max_steps={steps}", f"hydra.run.dir={folder}", "scheduler=constant"]
        seconds_to_run(*args, f"stop_at_step={steps - 10}", status=143)
        marks = memory_marks(folder)
        began, ended = (next(m for m in marks if m["label"] == name) for name in ("model", "end"))
        pace = 1000 * (float(ended["seconds"]) - float(began["seconds"])) / steps
        peak = max(float(mark["process_mib"]) for mark in marks)
        seconds_to_run(*args)
        marks = memory_marks(folder)
        again = {mark["label"]: float(mark["seconds"]) for mark in marks}
        ready = again["model"] - again["resume"]
        print(f"{steps} steps: {pace:.2f} ms each, peak {peak:.0f} MiB, resumed in {ready:.2f} s")
    for count in (30_000, 300_000):
        lines = (
            ",".join(f"{v:.4f}" for v in row) + f",{row[0] > 0}"
            for row in torch.randn(count, 8).tolist()
        )
        (root / "t.csv").write_text("\n".join(["a,b,c,d,e,f,g,h,y", *lines]))
        folder = root / f"outputs/rows{count}"
        args = ["data=table", "data.path=t.csv", "data.target=y", "epochs=1"]
        seconds_to_run("train.py", *args, f"hydra.run.dir={folder}")
        seconds = json.loads((folder / "run.json").read_text())["attempts"][0]["seconds"]
        marks = memory_marks(folder)
        read = next(float(mark["seconds"]) for mark in marks if mark["label"] == "data")
        print(f"a table of {count} rows: read in {read:.1f} s, {seconds:.1f} s with one epoch")


OWN_LOOP = """
from utils import experiment
import time, torch

@experiment
def train(cfg, run):
    loss, steps = torch.ones(()), run.steps(20_000, model=torch.nn.Linear(1, 1))
    began = time.perf_counter()
    for _ in steps:
        run.log(loss=loss)
    open("seconds", "w").write(str(time.perf_counter() - began))

train()
"""


def own_loop(root: Path) -> None:
    (root / "empty.py").write_text(OWN_LOOP)
    times = []
    for _ in range(5):
        seconds_to_run("empty.py")
        times.append(float((root / "seconds").read_text()) / 20)
    print(f"run.steps and one run.log: {spread(times, 3)} ms a step")


CNN_STEPS = """
import resource, sys, time, torch
from models.cnn import CNN
from utils.launch import heap
torch.set_num_threads(1)
if sys.argv[1] == "tuned":
    heap.prepare_for_job()
model, images = CNN([1, 28, 28], 10, [16, 32, 64], 2), torch.randn(128, 1, 28, 28)
for step in range(43):
    if step == 3:
        began, faults = time.process_time(), resource.getrusage(0).ru_minflt
    model(images).sum().backward()
print(time.process_time() - began, (resource.getrusage(0).ru_minflt - faults) / 40)
"""


def allocator(root: Path) -> None:
    """Pairs of processes, with and without the settings in utils/launch/heap.py."""

    def measure(how: str) -> list[float]:
        return [
            *map(float, subprocess.check_output([sys.executable, "-c", CNN_STEPS, how]).split())
        ]

    pairs = [(measure("tuned"), measure("plain")) for _ in range(7)]
    print(
        f"a CNN's CPU time with the allocator's settings: {spread([a[0] / b[0] for a, b in pairs])}"
    )
    faults = [spread([run[1] for run in side], 0) for side in zip(*pairs, strict=True)]
    print(f"page faults a step: {faults[0]} with them, and {faults[1]} without")


def tokens(root: Path) -> None:
    """Sparse files, so they take no room."""
    args = ["train.py", "data=tokens", "data.vocab_size=256", "model=gpt", "task=language"]
    for count in (10**5, 10**10):
        with (root / f"{count}.bin").open("wb") as file:
            file.truncate(2 * count)
        own = [*args, f"data.path={count}.bin", "max_steps=1000"]
        firsts = [seconds_to_run(*own, "stop_at_step=1", status=143) for _ in range(5)]
        seconds_to_run(*own, "stop_at_step=200", f"hydra.run.dir=outputs/{count}", status=143)
        peak = max(float(mark["process_mib"]) for mark in memory_marks(root / f"outputs/{count}"))
        print(
            f"{count:,} tokens: one step and exit in {spread(firsts)} s; 200 peak at {peak:.0f} MiB"
        )


if __name__ == "__main__":
    actions = [startup, sweep_job, saving, snapshot, listing, pruning, report, scaling, own_loop]
    actions += [allocator, tokens]
    known = {action.__name__: action for action in actions}
    if unknown := set(sys.argv[1:]) - known.keys():
        sys.exit(f"no benchmark {', '.join(unknown)}; choose from {', '.join(known)}")
    with fresh_project() as project_root:
        for chosen in sys.argv[1:] or known:
            known[chosen](project_root)
