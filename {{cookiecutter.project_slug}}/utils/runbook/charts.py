"""A run's curves as plain values, for the report."""

from collections import defaultdict
from itertools import count
from typing import Any

from ..records import RunRecord
from ..records.metrics_file import thinned


def curves_of_run(run: RunRecord, last_step: int, points: int) -> dict[str, Any]:
    """`curves` has steps and values by metric and split. `stretch` is the steps in one point."""
    counter = count()
    rows = thinned((row for row, _ in zip(run.rows(), counter, strict=False)), last_step, points)
    curves: dict[str, dict[str, Any]] = defaultdict(dict)
    for row in rows:
        if row["split"] == "test":  # one point, and the table has it
            continue
        for metric in (name for name in row if name not in ("step", "epoch", "split")):
            steps, values = curves[metric].setdefault(row["split"], ([], []))
            steps.append(round(row["step"]))
            values.append(float(f"{row[metric]:.5g}"))
    is_averaged = len(rows) < next(counter)
    return {"curves": curves, "stretch": -(-last_step // points) if is_averaged else 1}
