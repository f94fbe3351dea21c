"""Generated loops, stopped at random: none may differ in silence, and no whole one be stopped."""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

from common import REPO, fresh_project

sys.path.append(str(REPO / "tests"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loops", type=int, nargs="?", default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    torch.set_num_threads(1)
    counts, kept = Counter[str](), None
    with fresh_project():
        from loop_generator import KINDS, judge  # which imports the project

        for seed in range(options.first, options.first + options.loops):
            with tempfile.TemporaryDirectory() as scratch:
                verdict = judge(seed, Path(scratch))
            counts[verdict.kind] += 1
            if verdict.kind in KINDS[2:]:
                kept = kept or Path(tempfile.mkdtemp(prefix="resumes-"))
                (kept / f"seed_{seed}.py").write_text(verdict.script.text)
                print(f"seed {seed} {verdict}", flush=True)
    print(f"{counts.total()} loops: " + ", ".join(f"{counts[kind]} {kind}" for kind in KINDS))
    if kept:
        sys.exit(f"the silent and the falsely stopped scripts are in {kept}")


if __name__ == "__main__":
    main()
