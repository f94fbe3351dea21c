"""Successive halving, for `-m launch=halving`."""

import itertools
import math
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from omegaconf import MISSING, DictConfig

from ..base import signals
from ..base.errors import JobEnded, require
from ..base.files import write_json
from ..base.text import key_of
from ..records.curves import own_choice
from ..records.finding import run_of
from ..records.logs import say
from ..records.record import HALVING_FILE, PAUSE_AT, RUN_FILE, RunRecord, read_json
from ..records.settings import repeats
from .overrides import grid_of


def register() -> None:
    """Hydra takes a sweeper only by a name under hydra_plugins, so this one is listed there."""
    Plugins.instance().class_name_to_class[HalvingConf._target_] = Halving
    ConfigStore.instance().store(group="hydra/sweeper", name="halving", node=HalvingConf)


@dataclass
class HalvingConf:
    _target_: str = "hydra_plugins.halving.Halving"
    rounds: list[float] = MISSING
    keep_one_in: float = MISSING
    params: dict[str, str] | None = None


class Halving(Sweeper):
    """A job is paused and continued like any run, so it cannot tell that it was ever at risk."""

    def __init__(self, rounds: list[float], keep_one_in: float, params: Any = None) -> None:
        self.rounds = list(rounds)
        self.keep_one_in = keep_one_in
        self.params = params or {}
        self.jobs: dict[str, tuple[str, ...]] = {}  # the overrides of each folder
        self.folder = Path()
        self.launcher: Any = None

    def setup(self, *, hydra_context: Any, task_function: Any, config: DictConfig) -> None:
        self.hydra_context = hydra_context
        self.config = config
        self.folder = Path(config.hydra.sweep.dir)
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context, task_function, config
        )

    def sweep(self, arguments: list[str]) -> None:
        rises = all(a < b for a, b in itertools.pairwise([0, *self.rounds, 1]))
        require(rises, "hydra.sweeper.rounds must be rising shares of the run, such as [0.1,0.3]")
        require(self.keep_one_in > 1, "hydra.sweeper.keep_one_in must be above 1")
        grid = grid_of([*(f"{key}={value}" for key, value in self.params.items()), *arguments])
        require(grid, "halving needs a grid, such as optimizer.lr=1e-3,3e-3,1e-2")
        choices = ([f"{key}={value}" for value in values] for key, values in grid.items())
        self.jobs = {str(number): job for number, job in enumerate(itertools.product(*choices))}
        self.validate_batch_is_legal(list(self.jobs.values()))
        file = self.folder / HALVING_FILE
        dropped = read_json(file)["dropped"] if file.exists() else []
        for share in self.rounds[len(dropped) :]:
            alive = self._alive(dropped)
            self._launch(alive, share)
            if killed := [job for job in alive if self._was_killed(job)]:
                say(f"Jobs {', '.join(killed)} left no result. Each gets one more try.")
                self._launch(killed, share)
            dropped.append(self._losers(alive, share))
            write_json(file, {"dropped": dropped})
            say(f"After {share:.0%} of the run, jobs {', '.join(self._alive(dropped))} go on.")
        self._launch(self._alive(dropped), math.inf)

    def _alive(self, dropped: list[list[str]]) -> list[str]:
        return [job for job in self.jobs if not any(job in losers for losers in dropped)]

    def _launch(self, jobs: list[str], share: float) -> None:
        """A job that has paused already only finds that out again."""
        pause = f"++hydra.job.env_set.{PAUSE_AT}='{share}'"
        self.launcher.launch([[*self.jobs[j], f"hydra.sweep.subdir={j}", pause] for j in jobs], 0)
        if signals.received:
            raise JobEnded("interrupted")

    def _was_killed(self, job: str) -> bool:
        """Unlike a job that was asked to stop, it had no time to record its end, or its start."""
        if not ((folder := run_of(self.folder / job)) / RUN_FILE).exists():
            return True
        while (run := RunRecord.read(folder)).may_be_live_elsewhere and not signals.received:
            time.sleep(1)  # on another node, only the end of its heartbeat shows that it is dead
        return run._claims_to_run and run.status != "running"

    def _losers(self, jobs: list[str], share: float) -> list[str]:
        """The repeats of a setting stand or fall together, by their mean."""
        settings = defaultdict(list)
        for job in jobs:
            own = [text for text in self.jobs[job] if key_of(text) not in repeats()]
            settings[tuple(own)].append(job)
        merits = {key: fmean(self._merit(j, share) for j in own) for key, own in settings.items()}
        sound = [key for key in merits if merits[key] > -math.inf]
        if not sound:
            raise JobEnded("every setting failed")
        sound.sort(key=merits.__getitem__, reverse=True)
        kept = sound[: math.ceil(len(settings) / self.keep_one_in)]
        return [job for key, own in settings.items() if key not in kept for job in own]

    def _merit(self, job: str, share: float) -> float:
        """Its best validation up to this round's pause, however far it has gone since."""
        if self._was_killed(job):
            return -math.inf
        run = RunRecord.read(run_of(self.folder / job))
        metric = run.data["best"]["metric"]
        sign = 1 if run.data["best"]["mode"] == "max" else -1
        require(metric, "halving needs a score; set best.metric")
        if run.status == "failed":
            return -math.inf
        require(
            run.status != "finished" or not own_choice(run),
            'halving needs scores while a job runs; give them to run.report("val", ...)',
        )
        merit = -math.inf
        due = round(share * run.data.get("total_steps", math.inf), 6)
        due = run.data.get("paused", {}).get(str(float(share)), due)  # with several loops
        for row in (row for row in run.rows() if row["split"] == "val"):
            merit = max(merit, sign * row[metric])
            if row["step"] >= due:
                return merit
        if run.status != "finished":  # it was stopped, and must not lose for that
            raise JobEnded("interrupted")
        return merit
