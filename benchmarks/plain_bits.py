"""Generated scripts with every kind of loader: a run, stopped or not, must equal plain Python."""

import argparse
import io
import sys
import tempfile
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import torch

from common import REPO, fresh_project

sys.path.append(str(REPO / "tests"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", type=int, nargs="?", default=300)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # torch warns of more workers than cores
    failures = 0
    with fresh_project():
        from script_generator import generate, problems  # which imports the project

        for seed in range(options.first, options.first + options.scripts):
            with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
                found = problems(seed, Path(scratch, "runs"))
            if found:
                failures += 1
                print(f"seed {seed}: {found} with {generate(seed).choices}", flush=True)
    print(f"{options.scripts - failures} of {options.scripts} scripts gave plain Python's bits")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
