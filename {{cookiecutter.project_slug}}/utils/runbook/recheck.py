"""Holding a fresh score against the one that the run recorded."""

import logging
import math
from typing import Any

from ..records import RunRecord, provenance
from ..records.changes import changes_around
from ..records.record import Scores

log = logging.getLogger(__name__)


def compare_with_record(
    run: RunRecord, result: dict[str, Any], scores: Scores, inputs: dict[str, str], notes: list[str]
) -> bool | None:
    """None if the run has no such score. `notes` are differences that the caller knows of."""
    rows = (row for row in run.rows() if row["split"] == result["split"] != "train")
    if not (found := [row for row in rows if row["step"] == result["step"]]):
        return None
    row = found[-1]
    # Other kernels round otherwise, which may also flip an example or two.
    hardware = other_hardware(run)
    share = max(0.01, 2 / result["examples"]) if hardware else 1e-5
    differing = [
        f"{name} {value:.5g}, recorded {row[name]:.5g}"
        for name, value in scores.items()
        if row.get(name) is not None
        if not math.isclose(value, row[name], rel_tol=share, abs_tol=share / 100)
    ]
    if differing:
        changes = [*notes, *changes_around(run, inputs), *hardware]
        changes += [text for attempt in run.sound_attempts for text in attempt["changes"]]
        unknown = "nothing that is recorded; look for a file or a variable that the code reads"
        log.warning(
            f"THIS IS NOT THE RECORDED SCORE: {'; '.join(differing)}.\n"
            f"What has changed: {'; '.join(dict.fromkeys(changes)) or unknown}."
        )
    return not differing


def other_hardware(run: RunRecord) -> list[str]:
    import torch

    attempt = run.sound_attempt
    then = {"cpu": attempt["cpu"], "threads": attempt["threads"], "processes": attempt["processes"]}
    now = {"cpu": provenance.processor_name(), "threads": torch.get_num_threads(), "processes": 1}
    changes = list(provenance.differences(then, now).values())
    return changes + [f"it ran on {name}" for name in attempt["devices"][:1] if name != "cpu"]
