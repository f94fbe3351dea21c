"""The one clock under every loop. Between two steps it logs, saves and stops.

A loop is a row of epochs, and an epoch is either one step or a row of batches. A resume runs the
script again with its output muted, until it reaches the place that the checkpoint was saved at. If
that lies inside an epoch, the epoch's start has run twice, so the checkpoint is loaded once more.
"""

import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from enum import Enum, auto
from itertools import count
from typing import Any

import torch
from omegaconf import DictConfig

from ..base import signals
from ..base.errors import UserError, require
from ..records.live_folder import RunFolder
from ..records.record import PAUSE_AT
from ..state.place import Place
from ..training import distributed
from .progress import profiled
from .scores import Scoreboard
from .store import Store

log = logging.getLogger(__name__)
WITNESS_SECONDS = 10  # the longest that a stop waits for the step after its save
REPLAY_STRAYED = (
    "the resumed script left its loop before it came back to the place where it was stopped. The "
    "start of that epoch or step runs again on the saved weights, so move any `break` to its end."
)


class Mode(Enum):
    REPLAYING = auto()  # a resume is on its way to the saved place, and records nothing
    BETWEEN_STEPS = auto()
    IN_A_STEP = auto()
    ENDED = auto()  # no loop is under way
    BROKEN = auto()  # a stop or an error has left the loop, and nothing more is recorded


class _BreakingOff:
    """A `with` block around the clock's own work, whose failure the script must not swallow."""

    def __init__(self, clock: "Clock") -> None:
        self._clock = clock

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and not isinstance(error, StopIteration | GeneratorExit):
            self._clock.break_off(error)


class Clock:
    def __init__(self, cfg: DictConfig, folder: RunFolder, bar: bool) -> None:
        self.start = folder.attempt["start_step"]
        self.place = Place(step=self.start)
        self.mode = Mode.REPLAYING if self.start else Mode.ENDED
        self.board = Scoreboard(cfg, folder, self.place, bar)
        self.store = Store(cfg, folder, self.board)
        self.failure: BaseException | None = None
        self.is_witnessing = False  # it has saved to stop, and takes a step that records nothing
        self.deadline = ExitStack()  # of that step
        self.is_logging = False  # whether the step in progress ends in a training row
        self.has_had_batches = False  # in this epoch
        self.latest_pass: Callable[[], Any] = lambda: None  # through a loader, if it still exists
        self.cleanup = ExitStack()
        self.breaking_off = _BreakingOff(self)
        self.store.audit.on_failure = self.break_off
        self._folder = folder
        self._ticks: Iterator[int] = count()  # one is taken at each step, for the profiler
        self._wants_profile = cfg.profile and distributed.is_main_process()
        # These are read once, since a lookup in cfg is slow enough to show in a step.
        self._stop_at = cfg.stop_at_step or 0
        self._pause_at = float(os.environ.get(PAUSE_AT, "inf"))  # a share of the loop
        self._kill_at = int(os.environ.get(signals.KILL_AT, 0))

    @property
    def is_muted(self) -> bool:
        return self.mode in (Mode.REPLAYING, Mode.BROKEN) or self.is_witnessing

    def enter_loop(
        self, owners: dict[str, Any], items: Any, length: float, device: torch.device
    ) -> None:
        """Track these objects from here on. A resume restores them now."""
        signals.stop_at_once(False)
        self.end_loop()
        signals.has_unsaved_work = True
        self.store.track(owners, items, device)
        self.board.meters.sum_on(device)
        self.board.count_epochs(0, 0)
        if self.mode is Mode.REPLAYING:
            self.store.catch_up(length)
        else:
            self.place.begin_loop(length)
            self.mode = Mode.BETWEEN_STEPS

    def start_loop(self, skip: Callable[[], object]) -> bool:
        """Call this when the script asks for its first epoch. False means that none is left.

        `skip` passes over the loop's items that are done, which may draw random numbers.
        """
        self.store.note_late_variables()
        if not self.store.is_loop_over:
            skip()
        self.store.meet_the_script()
        if self.mode is Mode.REPLAYING:
            self.store.put_back_the_generators()
        if self.store.is_loop_over:
            return False
        self.board.start_loop()
        if self._wants_profile:
            left = self.place.total_steps - self.place.step if self.place.total_steps else 10
            self._ticks = profiled(count(), left, self._folder.path / "profile.json")
            self.cleanup.enter_context(closing(self._ticks))
            self._wants_profile = False
        if not self.place.is_inside_an_epoch:
            self.mode = Mode.BETWEEN_STEPS
        self.pause()
        return True

    def begin_epoch(self) -> None:
        """A resume inside the epoch runs its top again, at the step that it began at."""
        self.place.step = self.place.epoch_began
        self.has_had_batches = False
        self.latest_pass = lambda: None
        self.store.audit.note_the_epoch()
        if self.mode is Mode.REPLAYING:
            self.store.randomness.put_back("at_the_top")
        self.store.randomness.note_the_top()

    def begin_batches(self) -> None:
        """On a resume, the top of the epoch has now run twice, so the state is loaded again."""
        self.raise_if_broken()
        if not self.has_had_batches:
            self.store.audit.variables.baseline.after_the_top()
        if self.mode is Mode.REPLAYING:
            self.store.load_again()
        self.mode = Mode.BETWEEN_STEPS
        self.has_had_batches = True

    def set_batches(self, batches: int) -> None:
        """Now that it is known how many an epoch has, so is the step at which the loop ends."""
        place = self.place
        is_news = place.batches is None
        place.batches = batches
        place.set_length(place.length)
        if is_news:
            self.board.start_loop()

    def end_batches(self) -> None:
        if not self.is_logging:  # it was not known which batch would be the last
            self.write_row()

    def begin_step(self, is_last: bool, batch: Any = None) -> None:
        """`is_last` says that it ends an epoch or a loop, and so gets a training row."""
        step = self.place.step
        self.mode = Mode.IN_A_STEP
        self.is_logging = self.board.begin_step(step + 1) or is_last
        if self.store.witness.is_due:
            self.store.witness.batch = batch
        next(self._ticks)

    def end_step(self) -> None:
        self.raise_if_broken()
        if self.is_witnessing:
            self.store.note_the_witness(self.place.step + 1)
            self._end_the_witnessing()
        self.mode = Mode.BETWEEN_STEPS
        self.place.step += 1
        self.store.after_step()
        if self.is_logging:
            self.write_row()
        self.board.progress.step_done(self.place.step)
        if self.place.step == self._kill_at:
            self.store.state.saver.wait()  # so that the step to resume from is known
            signals.kill_this_process()

    def end_step_early(self) -> None:
        """From here to the end of the loop's body, a copy of the state stands ready to be saved."""
        self.raise_if_broken()
        if self.mode is Mode.REPLAYING:
            self._arrive_in_the_step()
        elif self.mode is Mode.IN_A_STEP:
            self.is_logging = True
            self.end_step()
            self.store.hold()
        signals.has_unsaved_work = False

    def _arrive_in_the_step(self) -> None:
        """A resume has taken the saved step a second time, only to come to what follows it."""
        self.store.load_again()
        self.mode = Mode.BETWEEN_STEPS

    def write_row(self, even_if_empty: bool = True) -> None:
        if not self.is_witnessing:
            self.store.check_finite()
            self.board.write_training_row(even_if_empty)

    def end_epoch(self) -> None:
        if self.mode is Mode.ENDED:  # the script has come back to a loop that it had left
            self.mode = Mode.BETWEEN_STEPS
            self.store.is_in_a_loop = signals.has_unsaved_work = True
            self.place.was_left = False
            return
        if self.mode is Mode.IN_A_STEP:
            self.end_step()
        elif self.mode is Mode.REPLAYING and self.place.batches is None:
            self._arrive_in_the_step()
        signals.has_unsaved_work = True
        self.raise_if_broken()
        require(self.mode is not Mode.REPLAYING, REPLAY_STRAYED)
        self.place.end_epoch()
        self.store.after_epoch()
        self.pause()

    def pause(self) -> None:
        """Between two steps: save if that is due, and stop if that was asked."""
        step = self.place.step
        if self.is_witnessing:
            return
        asked = [self.store.is_save_due(), self.store.audit.is_a_look_due(), signals.pending()]
        is_due, is_a_look_due, signum = distributed.reduce(asked, "MAX")
        if is_a_look_due:
            self.store.audit.look_early()
        must_stop = self.start < self._stop_at <= step
        is_paused = self._is_due_to_pause()
        if not (is_due or signum or must_stop or is_paused):
            return
        if not self.store.save():
            must_stop = is_paused = False  # these can wait for the epoch's end, and a signal cannot
        if is_paused:
            paused = self._folder.data.get("paused", {}) | {str(self._pause_at): step}
            self._folder.update(paused=paused)
        if must_stop and not signum:
            self._stop(signals.Stopped(signal.SIGTERM, "stop_at_step"))
        elif signum or is_paused:
            self._stop(signals.Stopped(signum))

    def _stop(self, stop: signals.Stopped) -> None:
        """Once the checkpoint is written, one more step leaves a witness for the resume."""
        place = self.place
        has_a_next_step = place.epoch < place.length
        is_quick = self.board.progress.step_time.avg < WITNESS_SECONDS
        is_wanted = self.store.witness.is_due and place.step > self.start
        if not all(distributed.gather(is_wanted and has_a_next_step and is_quick)):
            raise stop
        self.store.state.wait()
        self.failure = stop  # whatever that step meets with
        self.is_witnessing = True
        if distributed.get_world_size() == 1:  # several must leave their step together
            self.deadline.enter_context(signals.stopping_within(WITNESS_SECONDS))

    def _end_the_witnessing(self) -> None:
        self.mode = Mode.BROKEN
        self.raise_if_broken()

    def _is_due_to_pause(self) -> bool:
        """Successive halving pauses a job at the first validation after its share of the loop."""
        place = self.place
        best = self.board.best
        if self._pause_at > 1 or best.latest_step != place.step or not best.latest_scores:
            return False
        require(place.total_steps, "halving needs a loop of known length; give it a number")
        due = place.loop_began + round(self._pause_at * (place.total_steps - place.loop_began), 6)
        return due <= place.step < place.total_steps

    def end_loop(self, by_break: bool = True) -> None:
        """Save the loop's last state, before any later code can change it."""
        self.raise_if_broken()
        if not self.store.is_in_a_loop:
            return
        self.store.audit.obstacle = None
        if self.mode is Mode.IN_A_STEP:
            self.is_logging = True
            self.end_step()
        if self.is_witnessing:  # the loop had no further step
            self._end_the_witnessing()
        require(self.mode is not Mode.REPLAYING or self.store.is_loop_over, REPLAY_STRAYED)
        self.store.end_loop(by_break)
        signals.has_unsaved_work = False
        self.board.end_loop()
        if not self.store.has_later_loop:
            self.mode = Mode.ENDED

    def break_off(self, failure: BaseException) -> None:
        """Whatever the script does from here on, the run cannot count as finished."""
        self.mode = Mode.BROKEN
        self.failure = self.failure or failure

    def raise_if_broken(self) -> None:
        if self.mode is Mode.BROKEN:
            raise self.failure or UserError("the loop has failed")
