"""What a run's checkpoints hold, when one is due, and how a resume catches up from them.

A loop that has finished keeps its last checkpoint, so that the code after it can be replayed. If
the weights move between a best validation and the next checkpoint, the weights that earned the
score go into a file of their own, scored_STEP.pt, and best.pt points at that.
"""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from omegaconf import DictConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..base.errors import UserError, require
from ..base.text import first_few
from ..checkpoint import State
from ..device import check_scaling
from ..records import migrate
from ..records.checkpoint_file import VARIABLES, read_checkpoint
from ..records.live_folder import RunFolder
from ..records.logs import BACK_AT, FILE_ONLY, SAVED_AT
from ..records.settings import key_with_role
from ..state.audit import Audit
from ..state.circumstances import Circumstances
from ..state.code_watch import CodeWatch
from ..state.divergence import ADVICE, Diverged, check_loss
from ..state.forks import UNTRACKED, NewSettings, rates_in
from ..state.place import Place
from ..state.plain import dotted
from ..state.randomness import Randomness
from ..state.tracked import TrackedState
from ..state.witness import Witness
from ..training import distributed, schedules
from ..training.seed import seed_everything
from .scores import Scoreboard

log = logging.getLogger(__name__)
OLDER_VARIABLES = (
    "an earlier version of the template saved the script's variables in a form that today's code "
    "does not read. Leave out --current-code."
)
STOPPED_EARLY = (
    "the script left its loop early, at step {step}, and would have left a longer one there too. "
    "To train on all the same, fork the run with the new length."
)


class Store:
    """All ranks must make the same calls."""

    def __init__(self, cfg: DictConfig, folder: RunFolder, board: Scoreboard) -> None:
        self._saving = cfg.checkpoint
        self._folder = folder
        self._seed = cfg.seed
        self._board = board
        self._place = board.place
        self.randomness = Randomness(folder)
        circumstances = Circumstances(cfg, folder)
        self.audit = Audit(folder, self.randomness, board.place, circumstances)
        self.witness = Witness(folder, circumstances)
        self.code = CodeWatch(folder)
        self.state = self._tracking({}, torch.device("cpu"))
        self.extras: State = {}  # further entries for each checkpoint
        self.is_in_a_loop = False
        self.is_loop_over = False  # a resume has found that nothing is left of it
        self._loops = 0  # those that this process has entered
        self._patience = cfg.get(key_with_role("early stop"))
        self._first_rates: dict[str, Any] = {}

        self._start = folder.attempt["start_step"]
        self._target = self._saved_place()
        self._forked_settings = folder.attempt.get("fork", {}).get("changed")
        self._new_settings: NewSettings | None = None
        self._loaded: tuple[int, bool] | None = None  # in this loop: a step, and if provisionally
        self._has_files = False  # that checkpoint counts on the script's own
        self._replays: list[Callable[..., None]] = []  # take schedules along a longer curve

        self._is_unsaved = False
        self._is_owed = False  # a save must come at the next chance
        self._saved_at = time.monotonic()
        self._when_saved: Callable[[], None] = lambda: None
        self._every_steps = cfg.checkpoint.every_steps
        self._every_seconds = 60 * (cfg.checkpoint.every_minutes or float("inf"))

    def _tracking(self, owners: dict[str, Any], device: torch.device) -> TrackedState:
        frozen = self._saving.get("trainable_only")
        return TrackedState(self._folder.path, self._saving.keep, owners, device, frozen)

    def _saved_place(self) -> Place:
        """Where a resume is heading."""
        if not self._start:
            return Place()
        saved = read_checkpoint(self._folder.step_file(self._start), hash_tensors=False)
        self._migrate(saved)
        if migrate.lacks_generators(saved) and "steps_per_epoch" not in self._folder.data:
            self._folder.attempt["changes"].append("its checkpoint holds no random generators")
        if migrate.has_older_variables(saved) and not self._folder.has_data_info:
            self._folder.refuse([OLDER_VARIABLES])
        return Place(**saved["run.place"])

    def _migrate(self, saved: State) -> None:
        migrate.update_checkpoint(saved, "steps_per_epoch" in self._folder.data, self._patience)

    @property
    def has_later_loop(self) -> bool:
        return self._loops < len(self._target.starts)

    def track(self, owners: dict[str, Any], items: Any, device: torch.device) -> None:
        place = self._place
        if self._loops:
            fix = "go through each loop before you ask for the next"
            require(place.step > place.loop_began, f"the loop before this took no step; {fix}")
            best_step = self._board.best.step or place.step
            place.kept = sorted({*self.state.kept, place.step, best_step} - {0})
        self.state = self._tracking(owners, device)
        self._loops += 1
        self.is_in_a_loop = True
        self.is_loop_over = False
        self._loaded = None
        check_scaling(device, self.state.objects.values())
        self._folder.note_hub_revisions()
        self._folder.own.end_the_set_up()
        distributed.gather(self._folder.own.flush())
        distributed.on_main(self._folder.own.begin_loop)
        self.audit.begin_loop(self.state, items)
        self._first_rates = rates_in(self._schedules())
        self.code.look()

    def _schedules(self) -> dict[Any, Any]:
        """The optimizers and schedulers, whether or not they were passed to the loop."""
        found = self.audit.variables.baseline.of_class((Optimizer, LRScheduler))
        inner = [one for outer in found.values() for one in getattr(outer, "_schedulers", ())]
        covered = set(map(id, [*self.state.objects.values(), *inner]))
        others = {(UNTRACKED, label): one for label, one in found.items() if id(one) not in covered}
        return self.state.objects | others

    def catch_up(self, length: float) -> None:
        """Load what a resume needs as the script comes to a loop of this length."""
        objects = self._schedules()
        self._replays = [schedules.replayer(one) for one in objects.values()]
        if self._forked_settings:
            self._new_settings = NewSettings(objects, self._forked_settings)
        if self.has_later_loop:
            self._pass_a_finished_loop(length)
        else:
            self._continue_the_loop(length)

    def _pass_a_finished_loop(self, length: float) -> None:
        place = self._place
        self._board.load_state_dict(self._load(self._target.starts[self._loops]))
        self.is_loop_over = True
        require(
            length == place.length,
            f"loop {self._loops} of the script has ended, so its length cannot change from "
            f"{place.length} to {length}. Fork the run there, with --step {place.step}.",
        )

    def _continue_the_loop(self, length: float) -> None:
        refusal = self._folder.unless_longer
        require(not refusal or self._target.length < length < math.inf, refusal)
        saved = self._load(self._start, is_provisional=self._target.is_inside_an_epoch)
        self._board.load_state_dict(saved)
        self.is_loop_over = self._place.was_left and not self._is_asked_to_go_on(saved, length)
        self._set_length(length)
        if self._forked_settings:
            self._board.forget_the_scores()
        best = self._board.best
        if best.step is not None and not self.state.point_at_best(best.step):
            best.step = None

    def _is_asked_to_go_on(self, saved: State, length: float) -> bool:
        """A loop that a `break` has ended goes on only under other settings.

        A longer loop would have met the same `break`, unless that came in the last epoch.
        """
        place = self._place
        _, patience = saved["left_within"]
        is_longer = length != place.length
        was_at_the_end = place.epoch >= place.length
        if patience != self._patience or (is_longer and (was_at_the_end or self._forked_settings)):
            return True
        if is_longer:
            log.info(STOPPED_EARLY.format(step=place.step))
        parent_went_on = len(self._folder.data.get("loops", ())) > self._loops
        return bool(self._forked_settings) and not parent_went_on

    def _set_length(self, length: float) -> None:
        """After a load, which brings back the length and the schedules of the saved attempt."""
        place = self._place
        was_extended = length != place.length and not self._new_settings
        place.set_length(length)
        place.was_left = self.is_loop_over
        if was_extended:
            for replay in self._replays:
                replay(place.step - place.loop_began, place.epoch)

    def _load(self, step: int, is_provisional: bool = False) -> State:
        """A provisional load is followed by a replay of the start of an epoch, or of a step."""
        settings = self._new_settings

        def prepare(saved: State) -> None:
            self._migrate(saved)
            self.audit.before_load(saved, is_provisional, with_schedules=not is_before_a_step)
            if settings:
                settings.put_into(saved)

        # A replayed step would take a schedule past its end, which some refuse.
        is_before_a_step = is_provisional and self._target.batches is None
        spared = self.state.schedulers() if is_before_a_step else []
        try:
            saved = self.state.load(step, prepare, is_provisional, spared)
        except UserError as error:
            raise UserError("\n".join([*self.audit.known_losses, str(error)])) from error
        self.audit.after_load()
        self._loaded = step, is_provisional
        self._has_files = saved.get("variables", {}).get("has_files", False)
        self._place.load(saved["place"])
        self.state.kept = self._place.kept
        if settings and not is_before_a_step:
            settings.catch_up(saved.get("rates", {}))
        return saved

    def note_late_variables(self) -> None:
        """Those that the script has made between asking for its loop and entering it."""
        if self.audit.variables.baseline.note_new_variables() and self._loaded:
            self._load_once_more(*self._loaded)

    def _load_once_more(self, step: int, is_provisional: bool = False) -> None:
        length = self._place.length
        self._load(step, is_provisional)
        self._set_length(length)

    def _put_back_the_files(self) -> None:
        if not self._loaded or not self._has_files:
            return
        own = self._folder.own
        step = self._loaded[0]
        handles = own.handles_for(step)
        distributed.gather(None)  # every rank has flushed
        lost = distributed.on_main(lambda: own.put_back(step))
        own.go_to_the_ends(handles)
        if lost:
            problem = f"the run no longer has the script's {first_few(lost, 3)} as of step {step}"
            self._folder.refuse([f"{problem}. Restore the run's file_versions/ from a copy."])

    def meet_the_script(self) -> None:
        self.audit.meet_the_script(self.is_loop_over)
        self._put_back_the_files()
        self._saved_at = time.monotonic()
        if self._start and not self.has_later_loop and self._place.step == self._start:
            end = self._place.total_steps
            log.info(f"continuing from step {self._start}" + (f" of {end}" if end else ""))

    def load_again(self) -> None:
        self._load_once_more(self._start)
        self._put_back_the_files()
        self.put_back_variables()
        log.info(f"{BACK_AT}{self._start}", extra=FILE_ONLY)

    def put_back_variables(self) -> None:
        self.audit.put_back_inside_an_epoch()
        self.put_back_the_generators()

    def put_back_the_generators(self) -> None:
        """Call this last of all, as whatever a resume does before it may draw from them."""
        own_seed = torch.initial_seed()
        self.randomness.put_back()
        changed = () if self.has_later_loop else self._forked_settings or ()
        is_a_new_rank = distributed.get_rank() >= self.randomness.saved.get("ranks", math.inf)
        if is_a_new_rank or any("seed" in key.lower() for key in changed):
            key = (self._seed, own_seed, self._place.step, distributed.get_rank())
            seed_everything(self.state.device, *key)

    def after_step(self) -> None:
        self._is_unsaved = True
        self.audit.before_a_step_counts()
        if self.witness.is_due:
            self.note_the_witness(self._place.step)
        if self._place.step in (self._start + 1, self._place.loop_began + 1):
            self._after_the_first_step()
        self.audit.after_step()

    def note_the_witness(self, step: int) -> None:
        learners = {dotted(place): one for place, one in self._schedules().items()}
        self.witness.after_step(step, learners, self.state.device)

    def _after_the_first_step(self) -> None:
        place = self._place
        self.state.reserve()
        self._board.journal.open()
        facts = {"total_steps": place.total_steps, "loops": place.starts}
        if self.audit.obstacle and place.batches:
            facts["epoch_steps"] = place.batches
        if self._board.steps_per_epoch or self._board.examples_per_step:
            facts["steps_per_epoch"] = self._board.steps_per_epoch
            for one in self.state.objects.values():
                schedules.warn_if_meant_for_epochs(one, place.step - place.loop_began)
        if any(self._folder.data.get(key) != value for key, value in facts.items()):
            self._folder.update(**facts)

    def after_epoch(self) -> None:
        self._is_unsaved = True
        self.randomness.stepping = None
        self.audit.after_epoch()
        if self.audit.saves_only_between_epochs:
            self.hold()  # a signal in the next epoch saves this

    def keep_the_best(self) -> None:
        """Call this right after a best validation, while the weights are those that earned it."""
        self.state.hold_scored({"step": self._board.best.step} | self.extras)
        if self.is_in_a_loop:
            self._is_owed = True
        else:
            self.state.write_scored()

    def settle_the_best(self) -> None:
        """After a loop. If the best checkpoint is lost, the last one takes its place."""
        best = self._board.best
        if best.step is not None:
            self.state.drop_a_stand_in(best.step)
            if self.state.point_at_best(best.step):
                return
            best.step = None
        if best.metric and best.latest_scores:
            best.step = self._place.step
            best.scores = best.latest_scores
            self.state.point_at_best(best.step)

    def load_the_best(self, step: int) -> None:
        """From an earlier loop only the weights, since its optimizer would not fit."""
        self.state.load_best(step, only_weights=step <= self._place.loop_began)

    def check_finite(self) -> None:
        """A value of any other name than `loss` may be NaN by design, if the weights are sound."""
        first_bad = self._board.meters.take_non_finite()
        check_loss(first_bad.get("loss"))
        found = [(at, name) for bad in distributed.gather(first_bad) for name, at in bad.items()]
        if found and any(distributed.gather(self.state.non_finite_weights())):
            step, name = min(found)
            raise Diverged(f"training diverged: {name} is non-finite at step {step}. {ADVICE}")

    def is_save_due(self) -> bool:
        self.state.saver.check()
        self.code.look()
        is_regular = self._every_steps and self._place.step % self._every_steps == 0
        is_overdue = time.monotonic() - self._saved_at > self._every_seconds
        return bool(self._is_owed or is_regular or is_overdue)

    def hold(self) -> None:
        """Copy the state while it is whole. However the run then ends, that copy is saved."""
        if not self._is_unsaved:
            return
        self.check_finite()
        place = self._place
        limits = [place.total_steps, self._patience]  # raising one asks it to go on
        own = {"step": place.step, "total_steps": place.total_steps} | self._board.state_dict()
        own |= {"left_within": limits if place.was_left else None, "run.place": asdict(place)}
        self.state.kept = place.kept
        own |= {"run.rates": self._first_rates} | self.extras
        files = self._folder.own
        open_names = [name for names in distributed.gather(files.flush()) for name in names]
        has_files = distributed.on_main(lambda: files.save(place.step, open_names))
        self.state.hold(own, lambda: {VARIABLES: self.audit.entry() | {"has_files": has_files}})
        self.witness.is_due = True
        log.info(f"{SAVED_AT}{place.step}", extra=FILE_ONLY)
        outcome = self._board.outcome()
        self._when_saved = partial(self._folder.update, saved_step=place.step, **outcome)

    def write_held(self) -> None:
        self.state.write_held(self._when_saved)

    def save(self) -> bool:
        """Where something stands in the way, this writes the state from the epoch's start."""
        if self._is_unsaved and self.audit.is_obstructed():
            self._is_owed = True
            self.write_held()
            return False
        if self._is_unsaved:
            self.hold()
            self.write_held()
            self._is_unsaved = False
            self._saved_at = time.monotonic()
        self._is_owed = False
        return True

    def end_loop(self, by_break: bool) -> None:
        place = self._place
        if by_break and not self.is_loop_over and place.step > place.loop_began:
            if place.step > place.epoch_began:
                place.end_epoch()
            place.was_left = self._is_unsaved = True
            if place.step < place.total_steps:
                log.info(f"stopping early, at step {place.step} of {place.total_steps}")
        self.is_in_a_loop = False
        self.randomness.stepping = None
        self.save()
        self.state.wait()
        self.state.saver.release()
        self.state.kept = [*place.kept, self._board.best.step or 0]  # until the run has ended
