"""Successive halving against the full grid: 27 settings of an MLP on Fashion-MNIST."""

import json
import os
import subprocess
import sys

from common import fresh_project, seconds_to_run

GRID = [
    "optimizer.lr=3e-4,3e-3,3e-2",
    "model.dropout=0,0.2,0.5",
    "model.hidden=[32],[128],[128,64]",
]
FIXED = ["data=idx", "data.path=/usr/share/datasets/fashion-mnist", "epochs=10", "batch_size=256"]


def sweep(folder: str, *more: str) -> list[dict]:
    seconds = seconds_to_run("train.py", "-m", f"hydra.sweep.dir={folder}", *FIXED, *GRID, *more)
    listing = [sys.executable, "runs.py", "list", folder, "--json", "--sort", "score"]
    runs = json.loads(subprocess.check_output(listing))
    print(f"{folder}: {sum(run['step'] for run in runs):,} steps in {seconds:.0f} s", flush=True)
    return runs


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    with fresh_project():
        survivor, full = sweep("halving", "launch=halving")[0], sweep("full")
    rank = [run["settings"] for run in full].index(survivor["settings"]) + 1
    print(f"the survivor scores {survivor['score']:.2f}, and ranks {rank} of {len(full)}")
    print(f"there it scores {full[rank - 1]['score']:.2f}, and the best {full[0]['score']:.2f}")
