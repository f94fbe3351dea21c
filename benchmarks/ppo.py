"""examples/ppo.py on three seeds: the mean return of each one's last 100 training episodes."""

import json
import os
import statistics

from common import fresh_project, seconds_to_run

if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    returns = []
    with fresh_project() as root:
        for seed in (1, 2, 3):
            seconds = seconds_to_run("examples/ppo.py", f"seed={seed}", f"hydra.run.dir={seed}")
            lines = (root / str(seed) / "metrics.jsonl").read_text().splitlines()
            returns.append([row for row in map(json.loads, lines) if "return" in row][-1]["return"])
            print(f"seed {seed}: {returns[-1]:.1f} in {seconds:.0f} s", flush=True)
    print(f"mean {statistics.fmean(returns):.1f}, deviation {statistics.stdev(returns):.1f}")
