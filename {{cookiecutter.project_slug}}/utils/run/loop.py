"""The core of a run: one clock, and between its steps the logging, saving and stopping."""

import logging
import math
import os
import signal
import time
from bdb import BdbQuit
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

from omegaconf import DictConfig

from utils import distributed, schedules, signals
from utils.checkpoint import State
from utils.device import check_own_cards, check_scaling, describe_device, get_device
from utils.errors import UserError, did_you_mean, require
from utils.memory_recorder import MemoryRecorder
from utils.plots import plot_curves
from utils.records.metrics_file import finite, thinned
from utils.records.record import PAUSE_AT, Row, Scores
from utils.run.best import Best, Reports
from utils.run.code_watch import CodeWatch
from utils.run.divergence import ADVICE, Diverged, check_loss
from utils.run.forks import NewSettings
from utils.run.heartbeat import beating
from utils.run.journal import Journal
from utils.run.live_folder import RunFolder
from utils.run.media import as_png
from utils.run.profiling import profiled
from utils.run.progress import Progress
from utils.run.step_meters import StepMeters
from utils.run.tracked import TrackedState
from utils.seed import seed_everything, seed_step
from utils.text import short_path

log = logging.getLogger(__name__)
T = TypeVar("T")
Self = TypeVar("Self", bound="Loop")


class Loop:
    """With several processes, all of them must make the same calls, `log` and `mark` aside."""

    def __init__(self, cfg: DictConfig, folder: RunFolder, show_bar: bool = True) -> None:
        self.cfg, self.folder, self.path = cfg, folder, folder.path
        self.device = get_device(cfg.device)
        self.step = folder.attempt["start_step"]  # the one clock
        self.total_steps = 0
        self.resumed = self.step > 0
        self.is_logging = False  # whether the step in progress ends in a training row
        self.meters = StepMeters(self.device)
        self.best = Best(cfg.best.metric, cfg.best.mode)
        self._reports = Reports()
        self._rank = distributed.get_rank()
        self._show_bar = show_bar and not self._rank
        self._journal = Journal(cfg, folder)
        self._journal.is_muted = self.resumed
        self._progress = Progress(self.step, 0, 0, show_bar=False)
        self._code = CodeWatch(folder)
        self._cleanup = ExitStack()
        self._memory: MemoryRecorder | None = None
        self._state: TrackedState | None = None
        self._when_saved: Callable[[], None] = lambda: None
        self._saved_at = time.monotonic()
        self._unsaved = self._in_step = self._is_looping = self._has_ended = False
        self._was_left = False  # by a `break`, after which a resume must not train on
        self._restored_step: int | None = None  # later scores belong to those weights
        self._schedule_replays: list[Callable[[int], None]] = []
        self._new_settings: NewSettings | None = None
        self._pause_at = float(os.environ.get(PAUSE_AT, "inf"))  # a share of the run
        # Read once: a lookup in cfg is slow enough to show in a step.
        self._seed, self._log_every, self._stop_at = cfg.seed, cfg.log_every, cfg.stop_at_step
        self._save_every = cfg.checkpoint.every_steps, cfg.checkpoint.every_minutes

    def steps(self, total: int, **state: Any) -> Iterator[int]:
        """The remaining steps, counted from 1. `state` is all that carries over between them.

        It is restored now if the run is being continued, and saved between steps.
        """
        is_count = hasattr(total, "__index__") and total > 0
        require(is_count, f"run.steps() needs a number of steps, not {total}; set max_steps")
        self._set_length(int(total))
        self._track(state)
        return self._count_steps()

    def every(self, n: int | None) -> bool:
        """True at each nth step, and at the last."""
        return self.step == self.total_steps or bool(n and self.step % n == 0)

    def get_step(self) -> int:
        """`step`, or after `restore_best` the step that those weights are from."""
        return self._restored_step or self.step

    def log(self, n: float | None = None, **values: Any) -> None:
        """Add to the next training row. A value is a mean over `n` items, or has one per item."""
        if "step" in values or "split" in values:
            raise UserError("each row has its own step and split; log under other names")
        self.meters.update(n, **values)

    def report(self, split: str, scores: Mapping[str, Any]) -> None:
        """Record the scores of any named split. Those of "val" choose best.pt by best.metric."""
        if self._journal.is_muted or scores == {}:
            return
        step, scores = self.get_step(), _as_numbers(split, scores)
        if split == "val" and self.best.metric:  # all ranks must agree on when to save
            scores = distributed.gather(scores)[0]
        if split == "val" and self.step and not self._restored_step:
            self._validate(scores)
        self._reports.latest[split] = step, scores
        self._reports.keep(self.best)
        self._journal.add_row(row := self._row(split, step, scores))
        if not self._has_ended:  # the summary has the rest
            self._progress.show(row)
        self.mark(f"{split} {self.step}")

    def save_image(self, name: str, images: Any) -> None:
        """One image, or a batch as a grid: to media/ and the tracker."""
        if not self._journal.is_muted:
            self._journal.add_file(name, self.step, ".png", b"" if self._rank else as_png(images))

    def save_text(self, name: str, text: str) -> None:
        if not self._journal.is_muted:
            self._journal.add_file(name, self.step, ".txt", str(text).encode(errors="replace"))

    def mark(self, label: str) -> None:
        """Label this moment in the memory record."""
        if self._memory:
            self._memory.record(label)

    def check_metric(self, scores: Scores) -> None:
        if name := self.best.metric:
            hint = did_you_mean(name, scores)
            require(name in scores, f"best.metric={name} is not one of {', '.join(scores)}{hint}")

    def restore_best(self) -> None:
        """After the loop: go back to the best checkpoint, if the run has chosen one."""
        assert self._state, "call this after the loop"
        self._end_loop()
        if self.best.step is not None and not self._state.confirm_best(self.best.step, True):
            self.best.step = None
        if self.best.step is None and self.best.metric and self.best.latest_scores:  # it was lost
            self.best.step, self.best.scores = self.step, self.best.latest_scores
            self._state.confirm_best(self.step)
        if self.best.step is not None:
            self._load_best(self._state, self.best.step)
            self._restored_step = self.best.step

    def _load_best(self, state: TrackedState, step: int) -> None:
        state.load_all(step)

    def _count_steps(self) -> Iterator[int]:
        if self._was_left:  # and entries stay muted up to the point where that was saved
            return
        steps = self._start_loop(iter(range(self.step + 1, self.total_steps + 1)), per_epoch=0)
        self._journal.is_muted = False
        for step in self._progress.timed(steps):
            self.step = self.meters.step = step
            self._in_step, self.is_logging = True, self.every(self._log_every)
            seed_step(self.device, self._seed, step - 1, self._rank)
            yield step
            self._end_step(self.is_logging)
            self._between_steps(save=self.best.step == self.step)
        self._is_looping = False
        self._end_loop()

    def _reseed(self, *moment: object) -> None:
        seed_everything(self.device, self._seed, *moment, self._rank)

    def _set_length(self, total: int) -> None:
        signals.stop_at_once(False)
        fix = "restore its data, or raise its length"
        require(
            self.step <= total, f"the run would now end at step {total}, before {self.step}; {fix}"
        )
        self.total_steps = total

    def _track(self, owners: dict[str, Any]) -> None:
        require(self._state is None, "a run has one loop; give it everything to be saved at once")
        keep, trainable_only = self.cfg.checkpoint.keep, self.cfg.checkpoint.get("trainable_only")
        self._state = TrackedState(self.path, keep, owners, self.device, trainable_only)
        objects = self._state.objects
        check_scaling(self.device, objects.values())
        self.folder.note_hub_revisions()
        self._schedule_replays = [schedules.replayer(one) for one in objects.values()]
        if changed := self.folder.attempt.get("fork", {}).get("changed"):
            self._new_settings = NewSettings(objects, changed)
        if saved := self._restore():
            self._load_own(saved)
            self._was_left = saved.get("left_within") == self._limits() and not changed
            if changed:  # the parent's scores were earned with other settings
                self.best = Best(**self.cfg.best, latest_step=self.best.latest_step)
                self._reports = Reports()
            if self.best.step is not None and not self._state.confirm_best(self.best.step):
                self.best.step = None
            log.info(f"continuing from step {self.step} of {self.total_steps}")
        self._code.look()
        self.mark("model")

    def _restore(self) -> State | None:
        assert self._state
        saved = self._state.restore(self._new_settings.put_into if self._new_settings else None)
        if self._new_settings:
            self._new_settings.catch_up()
        elif saved and saved["total_steps"] != self.total_steps:
            for replay in self._schedule_replays:
                replay(self.step)
        return saved

    def _own_state(self) -> State:
        return {
            "step": self.step,
            "total_steps": self.total_steps,
            "meters": self.meters.state_dict(),
            "best": self.best.state_dict(),
            "reports": asdict(self._reports),
            "history": self._journal.history.state_dict(),
            "left_within": self._limits() if self._was_left else None,
        }

    def _limits(self) -> list[int | None]:
        """Raising one of these asks a run to go on."""
        return [self.total_steps, self.cfg.get("patience")]

    def _load_own(self, saved: State) -> None:
        self.meters.meters.clear()
        self.meters.load_state_dict(saved["meters"], self._rank, distributed.get_world_size())
        self.best.load_state_dict(saved["best"])
        self._reports = Reports(**saved.get("reports", {}))
        self._journal.history.load_state_dict(saved["history"])

    def _start_loop(self, steps: Iterator[T], per_epoch: int) -> Iterator[T]:
        self._progress = Progress(self.step, self.total_steps, per_epoch, self._show_bar)
        self._cleanup.callback(self._progress.close)
        if self.cfg.profile and not self._rank:
            steps = profiled(steps, self.total_steps - self.step, self.path / "profile.json")
            self._cleanup.enter_context(closing(steps))
        self._saved_at, self._is_looping = time.monotonic(), True
        self._between_steps()
        return steps

    def _end_step(self, log_row: bool) -> None:
        assert self._state
        self._unsaved, self._in_step = True, False
        if self.step == self.folder.attempt["start_step"] + 1:
            self._state.reserve()
            self._journal.open()
            if self.folder.data.get("total_steps") != self.total_steps:
                self.folder.update(total_steps=self.total_steps)
        if log_row:
            self._check_finite()
            scores = self._training_scores(self.meters.averages())
            self.meters.meters.clear()
            row = self._row("train", self.step, scores)
            if scores:
                self._journal.add_row(row)
            self._progress.show(row)
        self._progress.step_done(self.step)

    def _training_scores(self, means: Scores) -> Scores:
        return means

    def _row(self, split: str, step: int, scores: Scores) -> Row:
        return {"step": step, "split": split} | {n: float(value) for n, value in scores.items()}

    def _validate(self, scores: Scores) -> None:
        self.check_metric(scores)
        for name in ("loss", self.best.metric):
            if name in scores and not math.isfinite(scores[name]):
                problem = f"the validation {name} is non-finite at step {self.step}"
                raise Diverged(f"training diverged: {problem}. {ADVICE}")
        self.best.update(self.step, scores)
        self._unsaved = not self._has_ended
        if self._state and self._has_ended and self.best.step == self.step:
            self._state.confirm_best(self.step)

    def _check_finite(self) -> None:
        """A value of any other name than `loss` may be NaN by design, if the weights are sound."""
        assert self._state
        first_bad = self.meters.take_non_finite()
        check_loss(first_bad.get("loss"))
        found = [
            (step, name) for bad in distributed.gather(first_bad) for name, step in bad.items()
        ]
        if found and any(distributed.gather(self._state.non_finite_weights())):
            step, name = min(found)
            raise Diverged(f"training diverged: {name} is non-finite at step {step}. {ADVICE}")

    def _between_steps(self, save: bool = False) -> None:
        assert self._state
        self._state.saver.check()
        self._code.look()
        every_steps, every_minutes = self._save_every
        overdue = every_minutes and time.monotonic() - self._saved_at > 60 * every_minutes
        overdue, signum = distributed.reduce([bool(overdue), signals.pending()], "MAX")
        if self._stop_at == self.step > self.folder.attempt["start_step"]:
            signum = signum or signal.SIGTERM
        is_paused = self._is_due_to_pause()
        if signum or is_paused or save or overdue or (every_steps and self.step % every_steps == 0):
            self._save()
        if signum or is_paused:
            raise signals.Stopped(signum)

    def _is_due_to_pause(self) -> bool:
        """For successive halving: at the first validation after its share of the run."""
        is_past = round(self._pause_at * self.total_steps, 6) <= self.step < self.total_steps
        return is_past and self.best.latest_step == self.step and bool(self.best.latest_scores)

    def _hold(self) -> None:
        """Copy the state while it is whole. However the run then ends, that copy is saved."""
        if self._state and self._unsaved:
            self._check_finite()
            self._state.hold(self._own_state())
            self._when_saved = partial(self.folder.update, saved_step=self.step, **self._outcome())

    def _save(self) -> None:
        if self._state and self._unsaved:
            self._hold()
            self._state.write_held(self.best.step == self.step, self._when_saved)
            self._unsaved, self._saved_at = False, time.monotonic()

    def _end_loop(self) -> None:
        """Save the last state, before any later code can change it."""
        if self._is_looping:  # a `break`
            self._is_looping = False
            self._was_left = self._unsaved = self.step > 0
        if self._in_step:
            self._end_step(log_row=True)
        self._save()
        if not self._has_ended:
            self._reseed("end")
        self._has_ended, self._journal.is_muted = True, False
        if self._state:
            self._state.wait()
            self._state.saver.release()

    def _outcome(self) -> dict[str, Any]:
        shown = self._reports.shown(self.best)
        return {
            "step": self.step,
            "best": {"metric": self.best.metric, "mode": self.best.mode, "step": self.best.step},
            "metrics": {split: finite(scores) for split, (_, scores) in shown.items()},
            "scored_at": {split: step for split, (step, _) in shown.items()},
        }

    def __enter__(self: Self) -> Self:
        check_own_cards(self.device)
        self.folder.note_devices(distributed.gather(describe_device(self.device)))
        if not self._rank:
            self._cleanup.enter_context(beating(self.path))
            self._memory = self._cleanup.enter_context(MemoryRecorder(self.path))
        self.mark("resume" if self.resumed else "start")
        log.info(f"run {short_path(self.path)} on {', '.join(self.folder.attempt['devices'])}")
        signals.workers_needed().value = True
        seed_everything(self.device, self._seed, "start")  # the same on every rank
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        signals.stop_at_once(False)
        is_abandoned = isinstance(error, KeyboardInterrupt | BdbQuit)  # which waits for nothing
        with ExitStack() as last:
            if not is_abandoned:
                last.callback(lambda: self._journal.close(self.folder.data["status"] == "finished"))
            try:
                if error is None:
                    self._end_loop()
                    self._journal.open()
                elif self._state and error and not is_abandoned:
                    self._keep_the_work(self._state, error)
            finally:
                signals.workers_needed().value = False
                self.folder.note_step(self.step - self._in_step)
                self._code.look()
                self.mark("end")
                self._cleanup.close()
            if not is_abandoned:
                self._draw()
            if error is None:
                self._log_speed()
                self.folder.update(status="finished", **self._outcome())

    def _draw(self) -> None:
        if self._memory and self._journal.is_open:
            with suppress(UserError):  # pictures are not worth failing for
                self._memory.plot()
                if rows := thinned(self.folder.rows(), self.step):
                    plot_curves({"": rows}, self.path / "curves.png")

    def _keep_the_work(self, state: TrackedState, error: BaseException) -> None:
        """After a failure, the first error is the one to report."""
        with suppress(*[] if isinstance(error, signals.Stopped) else [UserError]):
            if not isinstance(error, Diverged):
                state.write_held(False, self._when_saved)
            state.saver.wait()

    def _log_speed(self) -> None:
        self._progress.log_speed(0)


def _as_numbers(split: str, scores: Mapping[str, Any]) -> Scores:
    require(isinstance(scores, Mapping), f'run.report("{split}", ...) needs a dict of scores')
    require(not {"step", "split"} & {*scores}, "each row has its own step and split; rename those")
    try:
        return {name: float(v.item() if hasattr(v, "item") else v) for name, v in scores.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"each score of {split} must be one number ({error})") from error
