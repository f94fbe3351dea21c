"""What the benchmarks share: a freshly generated project, and a way to state a result."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from cookiecutter.main import cookiecutter

REPO = Path(__file__).resolve().parent.parent


@contextmanager
def fresh_project() -> Iterator[Path]:
    """Generates a project, makes it importable and works inside it."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(cookiecutter(str(REPO), no_input=True, output_dir=scratch))
        sys.path.insert(0, str(root))
        os.chdir(root)
        try:
            yield root
        finally:
            os.chdir(REPO)


def seconds_to_run(*arguments: str, status: int = 0) -> float:
    started = time.perf_counter()
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if result.returncode != status:
        sys.exit(result.stdout + result.stderr)
    return time.perf_counter() - started


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, then the lowest and the highest."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
