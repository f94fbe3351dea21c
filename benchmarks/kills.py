"""A seeded fault campaign: runs are killed again and again, and must end as straight ones do."""

import argparse
import os
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from common import REPO, fresh_project

sys.path.append(str(REPO / "tests"))
from helpers import Project, assert_same_state, free_port

NOISY = ["train.py", "experiment=noisy", "data.size=600", "batch_size=16", "accumulate=1"]
OFTEN = ["log_every=7", "checkpoint.every_steps=5"]
# Each with its number of ranks.
VARIANTS = [
    (1, [*NOISY, "epochs=40"]),
    (1, [*NOISY[:-1], "epochs=25", "accumulate=3", "optimizer=sgd", "clip_norm=1"]),
    (1, [*NOISY, "epochs=30", "precision=fp16", "patience=40"]),
    (1, ["train.py", "model.hidden=[1024,1024]", "model.dropout=0.2", "epochs=25"]),  # 13 MB a save
    (1, ["examples/gan.py", "max_steps=500", "sample_every=20", "width=16"]),
    (1, ["examples/ppo.py", "max_steps=250", "rollout=32"]),
    (3, [*NOISY, "epochs=8"]),
    (2, [*NOISY, "epochs=8", "parallel=fsdp"]),
    (2, ["examples/ppo.py", "max_steps=120", "rollout=32"]),
]


def start(project: Any, ranks: int, command: list[str]) -> list[Any]:
    """As torchrun would, but forked from a process that has imported torch, to save time."""
    if ranks == 1:
        return [project.start(*command)]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    return [project.start(*command, env=env | {"RANK": str(rank)}) for rank in range(ranks)]


def kill(
    folder: Path, processes: list[Any], since: int, patience: float, chance: random.Random
) -> str | None:
    """Lets it train for up to `patience` seconds. Says where the kill landed, if it did."""

    def is_new(name: str) -> bool:
        return (folder / name).exists() and (folder / name).stat().st_mtime_ns > since

    def is_saving() -> bool:
        return any(folder.glob("checkpoints/.step_*.tmp"))

    def wait(condition: Callable[[], bool]) -> None:
        while processes[0].running and not condition():
            time.sleep(0.001)

    aim = chance.choice(["start", "any", "any", "any", "save", "save"])
    wait(lambda: is_new("run.json" if aim == "start" else "metrics.jsonl"))
    time.sleep(chance.uniform(0, 0.1 if aim == "start" else patience))
    if aim == "save":
        wait(is_saving)
    if not processes[0].running:
        for process in processes:
            process.wait()
        return None
    for process in chance.sample(processes, len(processes)):
        with suppress(ProcessLookupError):
            process.signal_group(signal.SIGKILL)
    for process in processes:
        process.wait(...).end()
    if not is_new("metrics.jsonl"):
        return "while starting"
    return "inside a save" if is_saving() else "elsewhere"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, landed, runs = random.Random(options.seed), Counter[str](), 0
    os.environ["OMP_NUM_THREADS"] = "1"
    with fresh_project() as root:
        project = Project(root).with_faults()
        while landed.total() < options.kills or runs < len(VARIANTS):
            ranks, command = VARIANTS[runs % len(VARIANTS)]
            command = [*command, *OFTEN, f"seed={runs}"]
            straight, killed = root / f"outputs/straight{runs}", root / f"outputs/killed{runs}"
            began = time.monotonic()
            for process in start(project, ranks, [*command, f"hydra.run.dir={straight}"]):
                process.wait()
            patience = (time.monotonic() - began) / 20  # so that a slow machine gets on too
            before = landed.total()
            while True:
                workers = [f"workers={chance.choice([0, 0, 2])}"] * (command[0] == "train.py")
                since = time.time_ns()
                processes = start(project, ranks, [*command, *workers, f"hydra.run.dir={killed}"])
                if not (where := kill(killed, processes, since, patience, chance)):
                    break
                landed[where] += 1
            assert_same_state(straight, killed)
            runs += 1
            kills = landed.total() - before
            print(f"{command[0]} on {ranks} rank(s): identical after {kills} kills", flush=True)
    print(f"{runs} of {runs} runs identical after {landed.total()} kills: {dict(landed)}")


if __name__ == "__main__":
    main()
