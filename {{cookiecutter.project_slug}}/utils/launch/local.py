"""The launcher of a sweep on this machine. Each job is a process, as its command.sh would start."""

import os
import re
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import psutil
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig, OmegaConf, open_dict

from ..base import cards, signals
from ..base.errors import JobEnded, UserError, require
from ..base.text import shell_line
from ..records.curves import score_of
from ..records.finding import run_of
from ..records.logs import say
from ..records.pictures import draw_pictures
from ..records.record import RunRecord
from .entry import started_script
from .flags import SCRIPT, as_typed, setting_in
from .overrides import literal
from .replay import overridden, train_command
from .sweep import is_a_search


@dataclass
class LocalConf:
    _target_: str = "hydra_plugins.local.Local"
    n_jobs: int = 1
    gpus_per_job: int | None = 0
    processes_per_job: int | None = None


def register() -> None:
    """It takes the place of Hydra's default launcher, whose jobs would share one process."""
    Plugins.instance().class_name_to_class[LocalConf._target_] = Local
    ConfigStore.instance().store(group="hydra/launcher", name="basic", node=LocalConf)


@dataclass
class Job:
    name: str
    folder: Path
    overrides: list[str]  # as the sweeper gave them
    arguments: list[str]
    gpus: int
    claims: dict[str, BinaryIO] = field(default_factory=dict)  # by the card's name
    process: "subprocess.Popen[bytes] | None" = None
    has_waited: bool = False
    earlier_attempts: int = 0

    @property
    def settings(self) -> list[str]:
        return [word for word in self.overrides if not re.match(r"\+*(hydra|launch)\b", word)]

    def record(self) -> RunRecord | None:
        with suppress(UserError):
            return RunRecord.read(run_of(self.folder))
        return None

    def count_attempts(self) -> int:
        """Those in its own folder, and so none if it reuses another run."""
        run = self.record()
        return len(run.data["attempts"]) if run and run.path == self.folder else 0

    def is_done_already(self) -> bool:
        """Then it needs no process to find that out."""
        run = self.record()
        if run is None or run.status != "finished":
            return False
        return {*self.settings} == {
            word for word in run.attempt["args"] if not word.startswith("-")
        }

    def result(self) -> JobReturn:
        run = self.record()
        has_failed = self.process is not None and self.process.returncode != 0
        if has_failed or run is None:
            return _NoResult(overrides=self.overrides, status=JobStatus.FAILED)
        result = JobReturn(overrides=self.overrides, status=JobStatus.COMPLETED)
        result.return_value = score_of(run)
        return result

    def describe(self) -> str:
        """As a person would type it."""
        words = self.settings
        return shell_line(as_typed(words)[1:] if setting_in(words, SCRIPT) else words)


class _NoResult(JobReturn):
    """Hydra's own would print the job's overrides, after the job has said what went wrong."""

    @property  # type: ignore[misc]
    def return_value(self) -> NoReturn:
        raise JobEnded("the job gave no result")


class Local(Launcher):
    def __init__(self, n_jobs: int, gpus_per_job: int | None, processes_per_job: int | None):
        self.n_jobs = n_jobs
        self.cards = cards.visible_cards() if gpus_per_job != 0 else []
        self.gpus = min(1, len(self.cards)) if gpus_per_job is None else gpus_per_job
        self.processes = max(1, self.gpus) if processes_per_job is None else processes_per_job

    def setup(self, *, hydra_context: Any, task_function: Any, config: DictConfig) -> None:
        self.config = config
        self.config_loader = hydra_context.config_loader
        for key, value in (("n_jobs", self.n_jobs), ("processes_per_job", self.processes)):
            require(value >= 1, f"hydra.launcher.{key}={value} must be 1 or more")
        require(
            0 <= self.gpus <= len(self.cards),
            f"hydra.launcher.gpus_per_job={self.gpus}, but {len(self.cards)} GPU(s) are visible. "
            "For jobs of several processes on the CPU, give hydra.launcher.processes_per_job.",
        )

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        numbered = enumerate(job_overrides, initial_job_idx)
        jobs = [self._job(number, list(overrides)) for number, overrides in numbered]
        self._run(deque(job for job in jobs if not job.is_done_already()))
        runs = (job.record() for job in jobs)
        # A search is resumed by replaying its trials, so it cannot go on past an unfinished one.
        is_owed = is_a_search(self.config) and any(r and r.status == "interrupted" for r in runs)
        if signals.received or is_owed:
            raise JobEnded("interrupted")
        return [job.result() for job in jobs]

    def _job(self, number: int, overrides: list[str]) -> Job:
        config = self.config_loader.load_sweep_config(self.config, overrides)
        with open_dict(config):
            config.hydra.job.num = config.hydra.job.id = number
        name = str(config.hydra.sweep.subdir)
        folder = Path(config.hydra.sweep.dir, name)
        number = int(name) if name.isdigit() else number  # a sweeper may number each round anew
        flags = [w for w in sys.argv[1:] if w.startswith("-") and w not in ("-m", "--multirun")]
        own = ["hydra.mode=RUN", f"hydra.job.num={number}", f"hydra.job.id={number}"]
        own += [f"hydra.sweep.subdir={literal(name)}", f"hydra.run.dir={literal(folder)}"]
        unresolved: Any = OmegaConf.to_container(self.config.hydra.overrides.hydra)
        arguments = overridden([*unresolved, *overrides], own)
        gpus = 0 if config.get("device") == "cpu" else self.gpus
        return Job(name, folder, overrides, [*flags, *arguments], gpus)

    def _run(self, waiting: deque[Job]) -> None:
        running: list[Job] = []
        has_passed_it_on = False
        while running or (waiting and not signals.received):
            running = [job for job in running if not self._has_ended(job)]
            if signals.received and not has_passed_it_on:
                has_passed_it_on = True
                for job in running:
                    _ask_to_stop(job)
            has_room = waiting and len(running) < self.n_jobs and not signals.received
            if has_room and self._claim_cards(waiting[0], is_alone=not running):
                running.append(waiting.popleft())
                self._start(running[-1])
            else:
                time.sleep(1 if has_room else 0.05)

    def _claim_cards(self, job: Job, is_alone: bool) -> bool:
        """It takes all that it needs or none, so two sweeps cannot wait for each other."""
        for card in self.cards:
            is_wanted = len(job.claims) < job.gpus and not cards.is_busy(card)
            if is_wanted and (lock := cards.claim(card.uuid)):
                job.claims[card.name] = lock
        if len(job.claims) == job.gpus:
            return True
        _release_cards(job)
        if is_alone and not job.has_waited:
            job.has_waited = True
            say(
                f"Job {job.name} waits for {job.gpus} free GPU(s). To share busy ones instead, "
                "give hydra.launcher.gpus_per_job=0."
            )
        return False

    def _start(self, job: Job) -> None:
        env = {**os.environ, signals.SWEEP_PID: str(os.getpid())}
        if job.claims:
            if "CUDA_VISIBLE_DEVICES" not in env:  # then the indices are the driver's own
                env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
            env["CUDA_VISIBLE_DEVICES"] = ",".join(job.claims)
        if (sharers := self.n_jobs * self.processes) > 1:
            env.setdefault("OMP_NUM_THREADS", str(max(1, _count_cores() // sharers)))
        say(f"Starting job {job.name}: {job.describe()}")
        job.earlier_attempts = job.count_attempts()
        job.process = subprocess.Popen(
            train_command(started_script(), job.arguments, self.processes),
            cwd=self.config.hydra.runtime.cwd,
            env=env,
            start_new_session=self.processes > 1,  # torchrun gives up at a second signal
        )

    def _has_ended(self, job: Job) -> bool:
        assert job.process
        if (status := job.process.poll()) is None:
            return False
        _release_cards(job)
        run = job.record()
        if run and not run.never_trained and job.count_attempts() > job.earlier_attempts:
            draw_pictures(run)
        if status < 0 and not signals.received:
            cause = " (out of memory?)" if status == -signal.SIGKILL else ""
            name = signal.Signals(-status).name
            say(f"Job {job.name} was killed by {name}{cause}. The others go on.", is_error=True)
        return True


def _release_cards(job: Job) -> None:
    while job.claims:
        job.claims.popitem()[1].close()


def _ask_to_stop(job: Job) -> None:
    """With SIGTERM, since a SIGINT could count as a second Ctrl-C."""
    if job.process and sys.platform != "win32":  # there it would kill; Ctrl-C reaches jobs anyway
        job.process.terminate()


def _count_cores() -> int:
    """Those that this process may use."""
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
