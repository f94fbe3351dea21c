"""Holding a resume to its promise: it goes on to the same bits, or it stops and says why."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
from torch.nn.parallel import DistributedDataParallel

from ..base.errors import CannotResume
from ..base.text import first_few
from ..checkpoint import State
from ..records.checkpoint_file import VARIABLES
from ..records.live_folder import RunFolder
from ..training import distributed
from . import interpreter
from .baseline import Node, Within
from .circumstances import Circumstances
from .figures import Figures
from .merge import Merge
from .packing import Lost
from .place import Place
from .randomness import Randomness
from .tracked import TrackedState
from .variables import Look, Loss, Variables

log = logging.getLogger(__name__)
EARLY_LOOK = 45  # seconds into a loop, long before its first save
IGNORE = " If it does not matter, write run.ignore({name!r})."
WORDS = {
    "iterator": "{name} is an iterator that a resume cannot bring to its place. Take it from a "
    "run.loader that is made before the loop, as in {name} = iter(loader), or draw each batch "
    "inside its step." + IGNORE,
    "unsaveable": "{name} changes in the loop and cannot be saved ({detail}). Make it once before "
    "the loop, or keep it in an object with state_dict() and load_state_dict() that you pass to "
    "run.{loop}." + IGNORE,
    "hooks": "{name} gains or loses a hook in the loop, which a resume cannot repeat. Make that "
    "change between two loops, as in run.{loop}(...) twice." + IGNORE,
    "used": "the script has used {name}, which the loop made before the stop and which was too "
    "large or could not be saved. Give it a first value, such as None, before the loop, and keep "
    "to tensors, numbers and objects that pickle can store.",
    "conflict": "the loop has changed {name}, and so have the new settings or the new code, so "
    "neither value is right. Work it out inside the loop, from run.step or the epoch." + IGNORE,
    "set-up": "{name} is not what it was when the run began, so the code before the loop does not "
    "repeat. Give each random generator there a seed, and put back any data that has "
    "changed." + IGNORE,
    "missing": "the loop had changed {name}, which the script no longer has before its loop.",
    "not put back": "{name} could not be put back ({detail}).",
    "text": "{detail}",
}
PLAIN_DDP = (
    "{line} makes a DistributedDataParallel that would add up its gradients in another order after "
    "a resume, and so change the last bits. Give it find_unused_parameters=True."
)
NO_SEED = (
    "{line} draws from a generator without a seed before the loop. If that decides the data or its "
    "split, a resume will stop. Give it a seed, as in default_rng(0)."
)
REBOUND = (
    "{name} now names a new value, so best.pt and last.pt hold the first one under that name. "
    "Change it in place, as load_state_dict() does, or keep it in a dict that you pass to the loop."
)


class Audit:
    """It looks after the first step, epoch and minute, and at each save. All ranks call it."""

    def __init__(
        self, folder: RunFolder, randomness: Randomness, place: Place, now: Circumstances
    ) -> None:
        self._folder = folder
        self._randomness = randomness
        self._place = place
        self._circumstances = now
        self.ignored: set[str] = set()
        self.loop_call = "steps"  # what the script calls its loop with
        self.obstacle: Callable[[], str] | None = None  # says why this epoch cannot be saved
        self.saves_only_between_epochs = False
        self.on_failure: Callable[[BaseException], None] = lambda error: None
        self._said: set[str] = set(folder.data.get("findings", ()))
        self._unsaid: list[str] = []
        self._lost_in_every_loop: list[Loss] = []
        self._unseeded: list[
            tuple[str, Any, Any]
        ] = []  # a line, its generator, and its first state
        self._temporaries: set[str] = set()

    @contextmanager
    def watching_the_set_up(self) -> Iterator[None]:
        """For what will stand in the way of a resume, but shows in no variable."""
        make_ddp = DistributedDataParallel.__init__
        make_generator = np.random.default_rng

        @wraps(make_ddp)
        def make_and_check(model: DistributedDataParallel, *args: Any, **options: Any) -> None:
            make_ddp(model, *args, **options)
            # It regroups its gradients after a process's first step, which shows on three ranks.
            is_at_risk = not model.find_unused_parameters and model.process_group.size() > 2
            if is_at_risk and (line := interpreter.line_of_the_script()):
                self._lost_in_every_loop.append(Loss("", "text", PLAIN_DDP.format(line=line)))

        @wraps(make_generator)
        def make_and_note(seed: Any = None) -> Any:
            generator = make_generator(seed)
            is_set_up = not self._place.starts and len(self._unseeded) < 100
            if seed is None and is_set_up and interpreter.is_called_by_the_script():
                line = interpreter.line_of_the_script()
                self._unseeded.append((line, generator, generator.bit_generator.state))
            return generator

        with (
            patch.object(DistributedDataParallel, "__init__", make_and_check),
            patch.object(np.random, "default_rng", make_and_note),
        ):
            yield

    def begin_loop(self, state: TrackedState, items: Any) -> None:
        """`items` is what the loop goes through."""
        drawn = (line for line, one, first in self._unseeded if one.bit_generator.state != first)
        self._say([NO_SEED.format(line=line) for line in drawn])
        self._say(self._unsaid + self._stopping(self._lost_in_every_loop))
        self._unseeded = []
        self._state = state
        self._range = [items.start, items.step] if isinstance(items, range) else None
        loaders = self._randomness.loaders
        self.variables = Variables(state, loaders, self._folder.own, self.ignored, self._stop)
        self.variables.read_by_the_loop = interpreter.iterators_behind(items)
        self.variables.temporaries = self._temporaries
        self._figures = Figures()
        self._saved: State = {}
        self._merge: Merge | None = None
        self._always_lost: list[Loss] = []
        self._at_the_top: dict[Any, Any] = {}
        self._blocked_in: int | None = None
        self._steps = self._epochs = 0
        self._early_look_at = time.monotonic() + EARLY_LOOK
        self.obstacle = None
        self.saves_only_between_epochs = False

    def check_wrappers(self, reader: interpreter.Reader) -> None:
        """Call this as the script starts to go through the loop."""
        if found := interpreter.wrappers() if reader.is_a_for else []:
            text = (
                f"the {type(found[0]).__name__}() around run.{self.loop_call} has a position of "
                "its own, which a resume would set back. Loop over it directly, and use run.step."
            )
            self._always_lost = [Loss("", "text", text)]

    def note_the_epoch(self) -> None:
        """Keep the numbers that the top of this epoch sees, since a resume runs that again."""
        if self._place.batches is not None or not self._place.epoch:
            scopes = self.variables.baseline.before_the_top()
            self._at_the_top = {
                (scope, ("variable", name)): value
                for scope, variables in scopes.items()
                for name, value in variables.items()
                if type(value) in (int, float, bool)
            }

    def before_a_step_counts(self) -> None:
        if self._merge and not self._steps:
            self._refuse(Loss(*problem) for problem in self._merge.unsettled())

    def after_step(self) -> None:
        self._steps += 1
        if self._steps == 1 and not (self.obstacle and self.is_obstructed()):
            self._look(with_contents=False)

    def is_a_look_due(self) -> bool:
        return time.monotonic() > self._early_look_at

    def look_early(self) -> None:
        self._early_look_at = math.inf
        self._look(with_contents=False)

    def after_epoch(self) -> None:
        self._epochs += 1
        if self._epochs == 1 and self.obstacle and any(distributed.gather(self.obstacle())):
            self.is_obstructed()  # which some show only late in an epoch
        self.obstacle = None
        self.variables.baseline.forget_the_top()
        if self._epochs == 1 and self._place.batches is not None:
            self._look(with_contents=False)

    def is_obstructed(self) -> bool:
        """Whether a resume from inside this epoch would differ, and one from its end would not."""
        if self.obstacle is None or self._blocked_in == self._place.epoch:
            return self.obstacle is not None
        reason = self.obstacle()
        if not reason and (made := self.variables.unsaveable_at_the_top()):
            reason = f"{made} is made inside the epoch and cannot be saved. Make it before the loop"
        if not (reason := next(filter(None, distributed.gather(reason)), "")):
            return False
        if not self.saves_only_between_epochs:
            log.info(
                f"this run is saved between epochs only, because {reason} to save inside them."
            )
        self.saves_only_between_epochs = True
        self._blocked_in = self._place.epoch
        return True

    def entry(self) -> State:
        """For a checkpoint."""
        is_inside = self._place.is_inside_an_epoch
        if not is_inside:
            self.variables.baseline.forget_the_top()
        entry, losses = self._look(with_contents=True)
        return entry | {
            "losses": [tuple(loss) for loss in losses],
            "at_the_top": self._at_the_top if is_inside else {},
            "range": self._range,
            "figures": self._figures.state(),
            "circumstances": self._circumstances.state(self._state.device),
            "random": self._randomness.state(is_inside),
        }

    def _look(self, with_contents: bool) -> Look:
        """What would stop a resume is said now. After a loop, only if another follows."""
        entry, losses = self.variables.look(with_contents)
        losses += self._always_lost + self._lost_in_every_loop
        losses += [Loss("", "text", text) for text in self._state.unsaveable]
        place = self._place
        is_last = place.was_left or (place.step == place.total_steps and not self.obstacle)
        self._unsaid = self._stopping(_after_the_loop(losses)) if is_last else []
        self._say([REBOUND.format(name=name) for name in self.variables.baseline.rebound()])
        self._say([] if is_last and self._steps > 1 else self._stopping(losses))
        return Look(entry, losses)

    def _in_words(self, losses: Iterable[Loss]) -> list[str]:
        """Those that have one cause are named together."""
        ignored = tuple(name + after for name in self.ignored for after in (" ", ".", "["))
        labels: dict[tuple[str, str], dict[str, None]] = {}
        for label, why, detail in losses:
            if not f"{label} ".startswith(ignored):
                labels.setdefault((why, detail), {})[label] = None
        texts = []
        for (why, detail), (first, *others) in labels.items():
            text = WORDS[why].format(name=first, detail=detail, loop=self.loop_call)
            texts.append(text + (f" The same holds for {first_few(others, 5)}." if others else ""))
        return texts

    def _stopping(self, losses: Iterable[Loss]) -> list[str]:
        return [f"a resume of this run would stop: {text}" for text in self._in_words(losses)]

    def _say(self, findings: list[str]) -> None:
        findings = [text for own in distributed.gather(findings) for text in own]
        if new := [text for text in dict.fromkeys(findings) if text not in self._said]:
            self._said.update(new)
            self._folder.update(findings=[*self._folder.data.get("findings", ()), *new])
            for text in new:
                log.warning(text)

    def _refuse(self, losses: Iterable[Loss]) -> None:
        texts = [text for own in distributed.gather(self._in_words(losses)) for text in own]
        self._folder.refuse([*dict.fromkeys(texts)])

    def _stop(self, loss: Loss) -> NoReturn:
        """The script may catch the error, so the run hears of it too."""
        text = WORDS[loss.why].format(name=loss.label)
        error = CannotResume([text], may_go_on=loss.why == "conflict")
        self.on_failure(error)
        raise error

    def before_load(self, saved: State, is_before_the_top: bool, with_schedules: bool) -> None:
        """The tracked objects first need their layers, their aliases and their weights' types."""
        entry = saved.get(VARIABLES, {})
        self._randomness.load(entry.get("random", {}))
        self._saved = entry if "set_up" in entry else {}  # an earlier release's has no such form
        self._is_loaded_early = partial(_is_loaded_early, with_schedules)
        if self._saved:
            self.variables.load(self._saved, is_before_the_top)
            self.variables.put_back(self._is_loaded_early)

    def after_load(self) -> None:
        if self._saved:
            self.variables.put_back(self._is_loaded_early)

    @property
    def known_losses(self) -> list[str]:
        """Those that the checkpoint being loaded has on record."""
        return self._in_words(Loss(*loss) for loss in self._saved.get("losses", ()))

    def meet_the_script(self, is_loop_over: bool) -> None:
        """The script's variables are put back only now, as it asks for the first epoch."""
        if not self._saved:
            return
        self._randomness.put_back_the_loaders()
        losses = [Loss(*loss) for loss in self._saved["losses"]]
        losses = _after_the_loop(losses) if is_loop_over else losses
        if self._range != self._saved["range"]:
            losses.append(Loss("the start of the loop's range", "set-up"))
        differences = self._circumstances.since(self._saved["circumstances"], self._state.device)
        differences.only_longer = bool(self._folder.unless_longer)
        in_doubt = None if self._folder.may_be_inexact else self._stand_in_for_a_conflict
        settings = self._circumstances.settings
        merge = Merge(self.variables.baseline, self._folder.own, differences, settings, in_doubt)
        self._refuse(losses + self.variables.merge(self._saved, merge))
        self._merge = None if is_loop_over else merge
        self._put_back()
        merge.leave_the_doubts()
        self.variables.set_numbers(self._saved["at_the_top"])
        is_a_fork = differences.settings and "fork" in self._folder.attempt and not is_loop_over
        if is_a_fork and (carried := self.variables.carried_over()):
            log.info(f"these variables go on from the parent's values: {', '.join(carried)}")

    def _stand_in_for_a_conflict(self, label: str) -> Lost:
        return Lost(partial(self._stop, Loss(label, "conflict")), is_in_doubt=True)

    def put_back_inside_an_epoch(self) -> None:
        """Undo what the top of the epoch has done a second time."""
        self._randomness.put_back_the_loaders()
        if self._saved:
            self._put_back()

    def _put_back(self) -> None:
        """Optimizers and schedulers have been loaded already, and have got a fork's settings."""
        known = {label for label, _, _ in self._saved["losses"]}
        spared = known if self._folder.may_be_inexact else set()
        self._refuse(self.variables.put_back(_is_loaded_late, spared))
        self._figures.put_back(self._saved["figures"])
        if self.variables.bring_iterators_back():  # which may have read a dataset, or drawn
            self.variables.put_back(_is_loaded_late, spared)


def _is_loaded_early(with_schedules: bool, node: Node) -> bool:
    return with_schedules if Within.SCHEDULE in node.within else node.name.startswith("run: ")


def _is_loaded_late(node: Node) -> bool:
    return Within.SCHEDULE not in node.within


def _after_the_loop(losses: list[Loss]) -> list[Loss]:
    """An iterator matters from there on only if the script uses it, which then stops the run."""
    return [loss for loss in losses if loss.why not in ("iterator", "text")]
