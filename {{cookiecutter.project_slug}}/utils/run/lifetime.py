"""The start and the end of an attempt: its memory record, its last save, pictures and status."""

import logging
import os
import sys
import time
from bdb import BdbQuit

import torch

from ..base import signals, workers
from ..base.errors import UserError, require
from ..base.text import short_path
from ..device import check_own_cards, describe_device, device_in_use
from ..memory_recorder import MemoryRecorder
from ..records import logs
from ..records.finding import is_sweep
from ..records.live_folder import RunFolder, beating
from ..records.metrics_file import finite
from ..records.own_files import WORKS_APART, of_other_jobs
from ..records.pictures import draw_pictures
from ..records.record import BEAT_SECONDS, LOCK_FILE
from ..state import interpreter
from ..state.divergence import Diverged
from ..training import distributed
from ..training.seed import seed_all_devices, seed_everything, switches_in_force
from .clock import Clock, Mode
from .loader import watching_every_loader
from .loops import LeftByAnError

log = logging.getLogger(__name__)
NOT_DETERMINISTIC = (
    "torch may use GPU kernels that do not repeat their bits, so a resume or a reproduction can "
    "differ in its rounding. deterministic=true forbids those kernels."
)


class Lifetime:
    def __init__(self, folder: RunFolder, clock: Clock, seed: int, is_foreign: bool) -> None:
        self._folder = folder
        self._clock = clock
        self._seed = seed
        self._is_foreign = is_foreign
        self._torch_seed = 0
        self._memory: MemoryRecorder | None = None

    def mark(self, label: str) -> None:
        if self._memory:
            self._memory.record(label)

    def begin(self, device: torch.device | None) -> None:
        folder = self._folder
        cleanup = self._clock.cleanup
        folder.say_what_has_changed()
        if device:
            check_own_cards(device)
            self._note_devices(device)
        last_sign = 0.0  # of life from the attempt before
        if distributed.is_main_process():
            last_sign = (folder.path / LOCK_FILE).stat().st_mtime + BEAT_SECONDS / 4
            cleanup.enter_context(beating(folder.path, self._progress))
            self._memory = cleanup.enter_context(MemoryRecorder(folder.path, interval=0.25))
        cleanup.enter_context(watching_every_loader(self._clock))
        cleanup.enter_context(self._clock.store.audit.watching_the_set_up())
        self.mark("resume" if self._clock.start else "start")
        where = f" on {', '.join(folder.attempt['devices'])}" if device else ""
        log.info(f"run {short_path(folder.path)}{where}")
        self._watch_the_files(last_sign)
        workers.shield_children()
        interpreter.bottom = sys._getframe(2)
        # Under plain Python, ranks that set no seed differ. An @experiment's agree until its loop.
        rank = distributed.get_rank() if self._is_foreign else 0
        self._torch_seed = seed_all_devices(self._seed, "start", *([rank] if rank else []))

    def _watch_the_files(self, last_sign: float) -> None:
        """A script with no loop of ours keeps its files, since it may load its own checkpoint."""
        own = self._folder.own
        is_a_repeat = WORKS_APART in os.environ
        own.may_append_outside = not is_a_repeat
        if is_sweep(self._folder.path.parent):
            own.of_other_jobs = of_other_jobs(self._folder.path)
        if self._is_foreign or own.originals:
            own.enter()
        self._clock.cleanup.callback(own.leave)
        has_come_to_a_loop = any("in_force" in one for one in self._folder.data["attempts"])
        if self._folder.has_loop or has_come_to_a_loop or is_a_repeat:
            distributed.on_main(lambda: own.take_away(last_sign))
        self._clock.cleanup.enter_context(own.listening())

    def _note_devices(self, device: torch.device) -> None:
        self._folder.note_devices(distributed.gather(describe_device(device)))

    @property
    def own_seed(self) -> int | None:
        """The seed that the script has given torch in place of the run's, if any."""
        return None if torch.initial_seed() == self._torch_seed else torch.initial_seed()

    def begin_training(self, device: torch.device) -> None:
        """The script has made its own choices by now, so these are the ones to record."""
        logs.enable_ours()
        in_force: dict[str, int] = {**switches_in_force()}
        if self._is_foreign and self.own_seed is not None:
            in_force["seed"] = self.own_seed
        self._folder.attempt["in_force"] = in_force
        if not self._folder.attempt["devices"]:
            self._note_devices(device)
        self._folder.update()
        if device.type == "cuda" and not in_force["deterministic"]:
            log.info(NOT_DETERMINISTIC)
        if not self._is_foreign and (rank := distributed.get_rank()):
            seed_everything(device, self._seed, torch.initial_seed(), rank)

    def _progress(self) -> dict[str, float | None]:
        place = self._clock.place
        board = self._clock.board
        pace = board.progress.step_time.avg
        left = place.total_steps - place.step
        return finite(
            {
                "step": place.step,
                "loss": board.latest_loss,
                "seconds": time.time() - self._folder.opened,
                "seconds_left": pace * left if pace and left > 0 else None,
            }
        )

    def end(self, error: BaseException | None) -> bool:
        """Returns whether `error` was only the script's way to end, as sys.exit(0) is."""
        signals.stop_at_once(False)
        self._clock.deadline.close()
        if isinstance(error, KeyboardInterrupt | BdbQuit):  # which waits for nothing
            self._close()
            return False
        is_exit = isinstance(error, SystemExit) and not error.code
        if is_exit:
            self._take_the_exit_for_a_break()
            error = None
        was_stopped = isinstance(self._clock.failure or error, signals.Stopped)
        try:
            self._conclude(error)
        finally:
            has_finished = self._folder.data["status"] == "finished"
            self._clock.board.journal.close(has_finished, was_stopped)
        return is_exit

    def _take_the_exit_for_a_break(self) -> None:
        """To the loop, a sys.exit(0) inside it looked like any error."""
        clock = self._clock
        if isinstance(clock.failure, LeftByAnError):
            clock.mode = clock.failure.mode
            clock.failure = None

    def _conclude(self, error: BaseException | None) -> None:
        board = self._clock.board
        has_finished = False
        try:
            if error is None and self._clock.failure is None:
                self._finish()
                has_finished = True
            else:
                self._keep_the_work(error)
        finally:
            self._keep_the_files(has_finished)
            self._close()
            self._draw()
        if error is None:
            board.progress.log_speed(board.examples_per_step)
            self._folder.update(status="finished", **board.outcome())

    def _keep_the_files(self, has_finished: bool) -> None:
        own = self._folder.own
        own.flush()
        if has_finished:
            distributed.gather(None)  # every rank has written all
        if distributed.is_main_process():
            own.end(self._folder.attempt["false_start"], has_finished)

    def _finish(self) -> None:
        clock = self._clock
        clock.end_loop()
        require(
            clock.mode is not Mode.REPLAYING,
            "the script ended before it came to the loop that this run was stopped in. Continue "
            "it with its own code, as `runs.py resume` does.",
        )
        if "in_force" not in self._folder.attempt:  # the script has no loop of ours
            self.begin_training(device_in_use(()))
        clock.board.journal.open()
        clock.board.write_training_row(even_if_empty=False)  # what was logged after the loop

    def _keep_the_work(self, error: BaseException | None) -> None:
        """The first failure is the one to report, also if the script has caught it."""
        clock = self._clock
        is_own = clock.failure is not None and not isinstance(clock.failure, LeftByAnError)
        first = clock.failure if is_own or error is None else error
        try:
            if not isinstance(first, Diverged):
                clock.store.write_held()
            clock.store.state.saver.wait()
        except UserError:
            if isinstance(first, signals.Stopped):  # a stop that could not save is a failure
                raise
        if first is not None and first is not error:
            raise first

    def _close(self) -> None:
        clock = self._clock
        signals.has_unsaved_work = False
        interpreter.bottom = None
        is_lost = clock.store.audit.saves_only_between_epochs and clock.place.is_inside_an_epoch
        self._folder.note_step(clock.place.epoch_began if is_lost else clock.place.step)
        clock.store.randomness.stepping = None  # and so its workers end
        clock.store.code.look()
        self.mark("end")
        clock.board.progress.close()
        clock.cleanup.close()

    def _draw(self) -> None:
        """A sweep's process draws for its jobs, since importing matplotlib takes half a second."""
        if self._memory and self._clock.board.journal.is_open and not signals.sweeps_process():
            draw_pictures(self._folder)
