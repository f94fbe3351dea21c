"""Slurm: requeueing a preempted job, and letting a sweep outlive a job that is killed."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from typing import Any

from hydra.core.utils import JobReturn, JobStatus

from ..base.errors import JobEnded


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


def left_no_result(error: BaseException) -> bool:
    """submitit's error for a job that was killed or stopped. Its subclass is for a bug."""
    return type(error) is getattr(
        sys.modules.get("submitit.core.utils"), "UncompletedJobError", None
    )


def wait_for_every_job() -> None:
    """Hydra's launcher would give up at the first such job, with later ones still running."""
    import submitit

    job_class: Any = submitit.Job
    results = job_class.results

    def results_or_failure(job: Any) -> list[Any]:
        try:
            return results(job)
        except RuntimeError as error:
            if not left_no_result(error):
                raise
        failure = JobReturn(overrides=[], status=JobStatus.FAILED)
        failure.return_value = JobEnded("it was killed or stopped")
        return [failure]

    job_class.results = results_or_failure
