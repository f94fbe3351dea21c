"""A run's cadence: when to log, validate, save and stop. The modules it calls say how."""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import islice
from typing import Any

from omegaconf import DictConfig

from utils import distributed, schedules, signals
from utils.batches import Batches, MicroBatch
from utils.build import build
from utils.device import describe_device, get_device
from utils.errors import UserError, did_you_mean, require
from utils.files import write_json
from utils.memory_recorder import MemoryRecorder
from utils.meters import MetricLogger
from utils.plots import plot_curves
from utils.records import read_json
from utils.records.metrics_file import History, finite
from utils.run.best import Best
from utils.run.divergence import ADVICE, LossWatch
from utils.run.live_folder import RunFolder
from utils.run.profiling import profiled
from utils.run.progress import Progress
from utils.run.tracked import TrackedState
from utils.text import short_path
from utils.trackers import Guarded

log = logging.getLogger(__name__)
Scores = dict[str, float]
Steps = Iterator[list[MicroBatch]]


class Run:
    """Used in this order: `plan`, `track`, `rounds` with a `report` after each, `restore_best`."""

    def __init__(self, cfg: DictConfig, folder: RunFolder, show_bar: bool = True) -> None:
        self.cfg, self.folder = cfg, folder
        self.device = get_device(cfg.device)
        self.step = folder.data["step"]  # optimizer steps done: the one clock
        self._start_step, self.resumed = self.step, self.step > 0
        # What was fitted to the data at the first start holds for the whole run.
        self.data_info = read_json(folder.path / "data.json") if self.resumed else None
        self.meters = MetricLogger(window_size=1)  # a longer window would fragment the heap
        self.best = Best(cfg.best.metric, cfg.best.mode)
        self._is_main = distributed.is_main_process()
        self._show_bar = show_bar and self._is_main
        self._history = History(folder.path / "metrics.jsonl" if self._is_main else None)
        self._tracker, self._cleanup = Guarded(), ExitStack()
        self._memory: MemoryRecorder | None = None
        self._state: TrackedState | None = None
        self._unsaved = False
        # Read once: a lookup in cfg is slow enough to show in a step.
        self._cadence = cfg.checkpoint.every_steps, cfg.checkpoint.every_minutes, cfg.stop_at_step

    def __enter__(self) -> "Run":
        self.folder.note_devices(distributed.gather(describe_device(self.device)))
        if self._is_main:
            self._memory = self._cleanup.enter_context(MemoryRecorder(self.folder.path))
        self.mark("resume" if self.resumed else "start")
        log.info(
            f"run {short_path(self.folder.path)} on {', '.join(self.folder.attempt['devices'])}"
        )
        signals.workers_needed().value = True
        return self

    def mark(self, label: str) -> None:
        """Label this moment in the memory record."""
        if self._memory:
            self._memory.record(label)

    def plan(self, batches: Batches, data_info: dict[str, Any]) -> int:
        """Returns the length of the run in steps."""
        signals.stop_at_once(False)
        self._batches, self._data_info = batches, data_info
        self.total_steps = self.cfg.max_steps or self.cfg.epochs * batches.per_epoch
        require(
            self.step <= self.total_steps,
            f"the data has shrunk, and {self.cfg.epochs} epochs of it end before step {self.step}; "
            "restore it, or raise epochs",
        )
        self._losses = LossWatch(min(self.cfg.log_every, self.total_steps), self.device)
        self.folder.note_items(data_info.get("fingerprint"))
        self.folder.update(steps_per_epoch=batches.per_epoch, total_steps=self.total_steps)
        if self._is_main and not self.resumed:
            write_json(self.folder.path / "data.json", data_info)
        self.mark("data")
        return self.total_steps

    def check_metric(self, scores: Scores) -> None:
        name, hint = self.best.metric, did_you_mean(self.best.metric, scores)
        require(name in scores, f"best.metric={name} is not one of {', '.join(scores)}{hint}")

    def track(self, **owners: Any) -> None:
        """Save these objects' `state_dict()` in every checkpoint; restore them now if resuming."""
        require(self._state is None, "call run.track() once, with everything to be saved")
        own = {"best": self.best, "history": self._history}
        reserved = owners.keys() & {*own, "format", "meters", "step", "total_steps", "data"}
        require(not reserved, f"run.track() needs {reserved} for itself; choose another name")
        self._state = TrackedState(self.folder.path, self.cfg.checkpoint.keep, owners | own)
        self._optimizer, self._scheduler = owners.get("optimizer"), owners.get("scheduler")
        replay_schedule = schedules.replayer(self._scheduler)
        if saved := self._state.restore():
            if saved["total_steps"] != self.total_steps:
                replay_schedule(self.step)
            self.meters.load_state_dict(saved["meters"], self._batches.rank, self._batches.ranks)
            if self.best.step is not None and not self._state.confirm_best(self.best.step):
                self.best.step = None
            log.info(f"continuing from step {self.step} of {self.total_steps}")
        self._history.rewind()
        self.folder.warn_of_gaps()
        if self._is_main and self.cfg.get("tracker"):
            known = {"folder": self.folder.path, "run_id": self.folder.data["id"]}
            known |= {"start_step": self.step, "settings": self.folder.config}
            self._tracker = Guarded(partial(build, self.cfg, "tracker", **known))
        self.mark("model")

    def rounds(self, summarize: Callable[[Scores], Scores]) -> Iterator[Steps]:
        """Each round is the steps up to the next validation; none, if a stop cut that short."""
        assert self._state, "call run.track() first"
        cfg, batches, self._summarize = self.cfg, self._batches, summarize
        self._progress = Progress(self.step, self.total_steps, batches.per_epoch, self._show_bar)
        self._cleanup.callback(self._progress.close)
        self._saved_at, every = time.monotonic(), cfg.eval_every or batches.per_epoch
        steps = batches.steps(self.step, self.total_steps)
        if cfg.profile and self._is_main:
            steps = profiled(steps, self.total_steps - self.step, self.folder.path / "profile.json")
        self._cleanup.enter_context(closing(steps))
        self._between_steps()
        while self.best.latest_step < self.total_steps:
            if cfg.patience and self.best.stale >= cfg.patience:
                log.info(
                    f"stopping early: no better {self.best.metric} in {cfg.patience} validations"
                )
                break
            owed = self.step % every == 0 and self.best.latest_step < self.step
            end = self.step if owed else min(self.total_steps, (self.step // every + 1) * every)
            yield self._steps(islice(steps, end - self.step), end)
            require(self.best.latest_step == end, "each round must end with run.report('val', ...)")
            self._between_steps(save=self.best.step == self.step)

    def _steps(self, steps: Steps, end: int) -> Steps:
        log_every = self.cfg.log_every
        for micro_batches in self._progress.timed(steps):
            rate = {"lr": self._optimizer.param_groups[0]["lr"]} if self._optimizer else {}
            yield micro_batches
            self.step, self._unsaved = self.step + 1, True
            self._losses.note(self.step, self.meters.meters["loss"].local[0])
            if self.step % log_every == 0 or self.step == end:
                self._losses.check()
                self._log("train", self.step, self._summarize(self.meters.averages()) | rate)
                self.meters.meters.clear()
            self._progress.step_done(self.step)
            if self.step < end:  # otherwise validation comes first
                self._between_steps()

    def _between_steps(self, save: bool = False) -> None:
        assert self._state
        self._state.saver.check()
        steps_here = self.step - self._start_step
        if steps_here == 1:
            self._state.reserve()
            schedules.warn_if_meant_for_epochs(self._scheduler, self.step)
        every_steps, every_minutes, stop_at_step = self._cadence
        overdue = every_minutes and time.monotonic() - self._saved_at > 60 * every_minutes
        if stop_at_step == self.step and steps_here:
            raise signals.Stopped(signal.SIGTERM)
        overdue = self._stop_if_asked(bool(overdue))
        if save or overdue or (every_steps and self.step % every_steps == 0):
            self._save()

    def _stop_if_asked(self, flag: bool = False) -> bool:
        """The ranks agree here on stopping. `flag` rides along, and is true if any rank's is."""
        anyone, signum = distributed.reduce([flag, signals.pending()], "MAX")
        if signum:
            raise signals.Stopped(signum)
        return bool(anyone)

    def watch(self, batches: Batches) -> Iterator[MicroBatch]:
        """Pass on an evaluation's batches, so that a stop need not wait for its end."""
        for number, micro_batch in enumerate(batches):
            self._stop_if_asked()
            self._progress.status(f"scoring {number // batches.accumulate + 1}/{batches.per_epoch}")
            yield micro_batch

    def report(self, split: str, scores: Scores) -> None:
        """Record the scores of "val" after a round, or of "test" after `restore_best`."""
        scores = {name: float(value) for name, value in scores.items()}
        for name in ("loss", self.best.metric) if split == "val" else ():
            problem = f"the validation {name} is non-finite at step {self.step}"
            require(math.isfinite(scores.get(name, 0)), f"training diverged: {problem}. {ADVICE}")
        if split == "val":
            self.best.update(self.step, scores)
            self._unsaved = True
        elif split == "test":
            self.folder.data["metrics"]["test"] = finite(scores)
        self._log(split, self.best.step or self.step if split == "test" else self.step, scores)
        self.mark(f"{split} {self.step}")

    def _log(self, split: str, step: int, scores: Scores) -> None:
        row = {"step": step, "epoch": -(-step // self._batches.per_epoch), "split": split}
        row |= {name: float(value) for name, value in scores.items()}
        self._history.append(row)
        self._tracker.log(row)
        if split != "test":  # the summary has that
            self._progress.show(row)

    def _save(self) -> None:
        if self._state and self._unsaved:
            self._losses.check()
            extra = {"step": self.step, "meters": self.meters.state_dict(), "data": self._data_info}
            extra["total_steps"] = self.total_steps
            when_saved = partial(self.folder.update, saved_step=self.step, **self._outcome())
            self._state.save(extra, self.best.step == self.step, when_saved)
            self._unsaved, self._saved_at = False, time.monotonic()

    def _outcome(self) -> dict[str, Any]:
        best = {"metric": self.best.metric, "mode": self.best.mode, "step": self.best.step}
        scores = {"val": finite(self.best.scores)} if self.best.step else {}
        return {"step": self.step, "best": best, "metrics": self.folder.data["metrics"] | scores}

    def restore_best(self) -> None:
        """Load the best checkpoint's weights into the tracked model."""
        assert self._state
        self._save()  # the last weights, however the loop ended
        self._state.wait()
        self._state.saver.release()
        if self.best.step is None or not self._state.confirm_best(self.best.step):
            self.best.step, self.best.scores = self.step, self.best.latest_scores
            self._state.confirm_best(self.step)
        self._state.load_model(self.best.step)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        signals.stop_at_once(False)
        try:
            if isinstance(error, KeyboardInterrupt):
                return
            if self._state and (error is None or isinstance(error, signals.Stopped)):
                self._save()
                self._state.wait()
            elif self._state:
                with suppress(UserError):  # the first error is the one to report
                    self._state.saver.wait()
        finally:
            signals.workers_needed().value = False
            self.folder.data["step"] = self.step
            self.mark("end")
            self._cleanup.close()
            if not isinstance(error, KeyboardInterrupt):  # an upload can take a while
                self._tracker.close()
        if self._memory and self.step:
            with suppress(UserError):  # pictures are not worth failing for
                self._memory.plot()
                plot_curves({"": self.folder.history()}, self.folder.path / "curves.png")
        if error is None:
            self._progress.log_speed(len(self._batches.dataset) / self._batches.per_epoch)
            self.folder.update(status="finished", **self._outcome())
