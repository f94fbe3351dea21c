"""The table reader against pandas.read_csv, each in a process of its own. Give names for some."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from common import fresh_project, spread

READ = """
import resource, sys, time, pandas
from readers import complete, table
from readers.holdout import Holdout

holdout = Holdout(spreads=True, copies_together=True)
began = time.perf_counter()
if sys.argv[1] == "pandas":
    pandas.read_csv("t.csv")
else:
    complete.as_data(table.read("t.csv", "y", holdout), holdout, None, "class")
print(time.perf_counter() - began, resource.getrusage(0).ru_maxrss / 1024)
"""
random = np.random.default_rng(0)


def numbers(rows: int, columns: int = 10) -> dict[str, Any]:
    return {f"x{number}": random.normal(size=rows).round(4) for number in range(columns)}


def mixed(rows: int) -> dict[str, Any]:
    """Numbers, some with gaps; counts; and categories with up to 100 values."""
    words = {
        f"c{n}": np.char.add("kind", random.integers(n, size=rows).astype(str))
        for n in (3, 20, 100)
    }
    gaps = np.where(random.random(rows) < 0.1, np.nan, random.normal(size=rows).round(2))
    return numbers(rows, 5) | words | {"n": random.integers(999, size=rows), "gaps": gaps}


def dated(rows: int) -> dict[str, Any]:
    """Each row has a time of its own."""
    return numbers(rows, 8) | {
        "when": pd.to_datetime(random.integers(10**9, 17 * 10**8, rows), unit="s")
    }


def pixels(rows: int) -> dict[str, Any]:
    """The most cells that a file can hold."""
    return {f"p{number}": random.integers(10, size=rows) for number in range(100)}


CASES: dict[str, tuple[Callable[[int], dict[str, Any]], int, int]] = {  # with bytes and repeats
    "numbers": (numbers, 10**8, 5),
    "mixed": (mixed, 10**8, 5),
    "dates": (dated, 10**8, 5),
    "wide": (lambda rows: numbers(rows, 2000), 3 * 10**7, 3),
    "limit": (mixed, 511 << 20, 1),
    "limit_pixels": (pixels, 511 << 20, 1),
}


def write(make: Callable[[int], dict[str, Any]], size: int) -> None:
    def text(rows: int, header: bool) -> str:
        columns = make(rows) | {"y": random.choice(["yes", "no"], rows)}
        return pd.DataFrame(columns).to_csv(index=False, header=header)

    rows = 10**6 * 100 // len(text(100, False))
    with Path("t.csv").open("w") as file:
        blocks = [text(rows, True)]
        while file.tell() + len(blocks[-1]) < size:
            file.write(blocks[-1])
            blocks = blocks if file.tell() > 10**8 else [text(rows, False)]  # then it repeats


def measure(reader: str) -> list[float]:
    output = subprocess.check_output([sys.executable, "-c", READ, reader], text=True)
    return [float(word) for word in output.split()[-2:]]


if __name__ == "__main__":
    with fresh_project():
        for name in sys.argv[1:] or CASES:
            make, size, repeats = CASES[name]
            write(make, size)
            pairs = [(measure("pandas"), measure("ours")) for _ in range(repeats)]
            ratios, seconds = [b[0] / a[0] for a, b in pairs], [b[0] for _, b in pairs]
            peak = max(b[1] for _, b in pairs)
            print(
                f"{name}: {spread(seconds)} s, {spread(ratios)} of pandas, {peak:.0f} MiB",
                flush=True,
            )
