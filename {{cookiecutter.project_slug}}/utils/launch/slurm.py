"""Getting a preempted Slurm job back into the queue."""

import os
import re
import subprocess
from contextlib import suppress


def requeue_if_preempted() -> None:
    """Before Slurm 24.05, a job that exits within its grace time counts as failed."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):  # one task's own number is also the array's
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    with suppress(OSError, subprocess.SubprocessError):
        facts = subprocess.check_output(["scontrol", "show", "job", job], text=True, timeout=20)
        is_preempted = re.search(r"\bPreemptTime=\d", facts)  # a scancel sends SIGTERM too
        if is_preempted and "JobState=RUNNING" in facts and "Requeue=1" in facts:
            subprocess.run(["scontrol", "requeue", job], timeout=20)
