"""A job that Slurm kills, as for its memory, must cost a sweep only that job."""

import sys
from typing import Any

from hydra.core.utils import JobReturn, JobStatus

from ..base.errors import JobEnded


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
