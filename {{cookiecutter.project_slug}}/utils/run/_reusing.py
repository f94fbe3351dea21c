"""`skip_finished=true`: a finished run that is equal to a sweep's job stands for that job."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..base.errors import UserError
from ..base.files import write_json
from ..base.text import short_path
from ..records import REPRODUCTIONS, Attempt, RunRecord, default_outputs, run_folders
from ..records._annotations import annotations
from ..records._pristine import own_among
from ..records.changes import changed_outside_code
from ..records.record import REUSED_FILE
from ..records.signature import Signature, origin_of, signature
from ..records.snapshot import Snapshot

log = logging.getLogger(__name__)


def reuse(job: Path, settings: dict[str, Any], new: Attempt, code: Snapshot) -> RunRecord | None:
    """Equal as a ranking's repeats are, and with the same seed and name too."""
    wanted = signature(settings, new)
    files = own_among(code.hashes)
    for folder in dict.fromkeys([*run_folders(default_outputs()), *run_folders(job.parents[1])]):
        with suppress(UserError, KeyError):  # a damaged one
            run = RunRecord.read(folder)
            if _is_sound(run) and _is_equal(run, wanted, new, files):
                write_json(job / REUSED_FILE, {"run": os.path.relpath(folder, job)})
                log.info(f"this job is equal to {short_path(folder)}, so that run is reused")
                return run
    (job / REUSED_FILE).unlink(missing_ok=True)
    return None


def _is_sound(run: RunRecord) -> bool:
    """It is what its settings alone would give: not forked, extended or resumed inexactly."""
    if run.data["status"] != "finished" or run.path.parent.name == REPRODUCTIONS:
        return False
    is_straight = not any("fork" in a or a["changes"] for a in run.surviving_attempts)
    verdicts = [entry["verdict"] for entry in annotations(run.path)["verdicts"]]
    return is_straight and not run.inexact_joins and verdicts[-1:] != ["different"]


def _is_equal(run: RunRecord, wanted: Signature, new: Attempt, files: dict[str, str]) -> bool:
    is_same_data = all(new["inputs"].get(k, v) == v for k, v in run.attempt["inputs"].items())
    return (
        signature(run.config, run.attempt) == wanted
        and is_same_data
        and origin_of(run).has_code(files)
        and not changed_outside_code(run)
    )
