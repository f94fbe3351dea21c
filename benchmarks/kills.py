"""A seeded fault campaign: runs are killed again and again, and must end as straight ones do."""

import argparse
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from common import REPO, fresh_project, seconds_to_run

COMMON = ["data._target_=faults.Noisy", "+data.size=600", "log_every=7", "checkpoint.every_steps=5"]
NET = ["model=net", "batch_size=16"]
VARIANTS = [
    [*NET, "epochs=60"],
    [*NET, "epochs=40", "accumulate=3", "optimizer=sgd", "clip_norm=1"],
    [*NET, "epochs=50", "precision=fp16", "patience=40"],
    ["model.hidden=[1024,1024]", "model.dropout=0.2", "epochs=40"],  # 13 MB a checkpoint
]


def wait(process: "subprocess.Popen[bytes]", condition: Callable[[], object]) -> None:
    while process.poll() is None and not condition():
        time.sleep(0.0005)


def attempt(folder: Path, args: list[str], aim: str, chance: random.Random) -> str | None:
    """Start the run and kill it. Returns where the kill landed, or None if the run finished."""

    def stamp(name: str) -> int:
        return (folder / name).stat().st_mtime_ns if (folder / name).exists() else 0

    def saving() -> bool:
        return any(folder.glob("checkpoints/.step_*.tmp"))

    started = time.time_ns()
    command = [sys.executable, "train.py", *args, f"workers={chance.choice([0, 0, 2])}"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
    wait(process, lambda: stamp("train.log" if stamp("run.json") else ".lock") > started)
    if aim != "start":
        wait(process, lambda: stamp("metrics.jsonl") > started)
    time.sleep(chance.uniform(0, 1.0))
    if aim == "save":
        wait(process, saving)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    if process.wait() == 0:
        return None
    assert process.returncode == -signal.SIGKILL, f"{folder} failed by itself"
    if stamp("metrics.jsonl") < started:
        return "while starting"
    return "inside a save" if saving() else "while training"


def assert_identical(first: Path, second: Path) -> None:
    assert (first / "metrics.jsonl").read_bytes() == (second / "metrics.jsonl").read_bytes()
    for name in ("best.pt", "last.pt"):
        a, b = (torch.load(folder / "checkpoints" / name) for folder in (first, second))
        assert all(a[key] == b[key] for key in ("step", "scheduler", "scaler", "best"))
        tensors = ([state["model"], state["optimizer"]["state"]] for state in (a, b))
        torch.testing.assert_close(*tensors, rtol=0, atol=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, landed, runs = random.Random(options.seed), Counter[str](), 0
    os.environ["OMP_NUM_THREADS"] = "1"
    with fresh_project() as root:
        (root / "faults.py").write_bytes((REPO / "tests/faults.py").read_bytes())
        (root / "configs/model/net.yaml").write_text("_target_: faults.Net\nplain: false\n")
        while landed.total() < options.kills or runs < len(VARIANTS):
            args = [*COMMON, *VARIANTS[runs % len(VARIANTS)], f"seed={runs}"]
            straight, killed = root / f"outputs/straight{runs}", root / f"outputs/killed{runs}"
            seconds_to_run("train.py", *args, f"hydra.run.dir={straight}")
            args.append(f"hydra.run.dir={killed}")
            before = landed.total()
            while where := attempt(
                killed, args, chance.choice(["start", "any", "any", "save"]), chance
            ):
                landed[where] += 1
            assert_identical(straight, killed)
            runs += 1
            print(f"run {runs}: identical after {landed.total() - before} kills", flush=True)
    print(f"{runs} of {runs} runs identical after {landed.total()} kills: {dict(landed)}")


if __name__ == "__main__":
    main()
