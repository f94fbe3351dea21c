"""Holding a resume to its promise: either the bits are the same, or the run names what is lost."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any
from unittest.mock import patch

from torch.nn.parallel import DistributedDataParallel

from ..base.errors import UserError
from ..base.files import write_json
from ..checkpoint import State
from ..records.live_folder import RunFolder
from ..training import distributed
from ..training.tensors import map_tensors
from . import interpreter, plain
from .interpreter import Scope
from .place import Place
from .randomness import Randomness
from .tracked import TrackedState
from .variables import TRACKED, Change, Look, Loss, Path, Variables, label

log = logging.getLogger(__name__)
ENTRY = "run.variables"
LARGE = 100 << 20  # bytes
WORDS = {
    "untracked": "{name} changes in the loop but is not tracked, so a resume would lose that. "
    "Pass it to the loop, as in run.{loop}(..., {keyword}={name})",
    "replaced": "{name} is replaced by a new object in the loop, which a resume cannot make again. "
    "Make it once before the loop and change it in place, as load_state_dict() does for a model, "
    "or choose it anew in each step",
    "not plain": "{name} holds objects or views of tracked weights, which a resume cannot make "
    "again. Keep to numbers and tensors there, and copy weights with copy.deepcopy()",
    "rebuilt": "{name} gains, loses or resizes a layer, a weight or a hook in the loop, so a "
    "resume would not find it as it was. Make that change between two loops, as in "
    "run.{loop}(...) twice",
    "iterator": "{name} is an iterator, which a resume would start again. Take it from a "
    "run.loader that is made before the loop, as in {name} = iter(loader), or draw each batch "
    "inside its step",
    "foreign": "{name} changes in the loop and cannot be saved, so a resume would lose that. Put "
    "it in an object with state_dict() and load_state_dict(), and pass that to run.{loop}",
    "rebound": "{name} now names a new value, so the checkpoints hold the first one under that "
    "name. Change it in place, as in {name}[:] = ..., or keep it in a dict that you track",
}
PLAIN_DDP = (
    "{line} makes a DistributedDataParallel that would add up its gradients in another order after "
    "a resume, and so change the last bits. Give it find_unused_parameters=True."
)
FILE = ".witness.json"  # checksums of the tracked tensors, one step after the newest checkpoint


class Audit:
    """It looks after the first step, at the first epoch's end and at saves. All ranks call it."""

    def __init__(self, folder: RunFolder, randomness: Randomness, place: Place) -> None:
        self._folder = folder
        self._randomness = randomness
        self._place = place
        self.ignored: set[str] = set()
        self.loop_call = "steps"  # what the script calls its loop with
        self.obstacle: Callable[[], str] | None = None  # says why this epoch cannot be saved
        self.saves_only_between_epochs = False
        self._said: set[str] = set(folder.data.get("findings", ()))
        self._positions: dict[Any, set[int]] = {}
        self._unsaid: list[str] = []
        self._lost_in_every_loop: list[str] = []

    @contextmanager
    def watching_ddp(self) -> Iterator[None]:
        """DDP regroups its gradients after a process's first step, which shows on three ranks."""
        make = DistributedDataParallel.__init__

        @wraps(make)
        def make_and_check(model: DistributedDataParallel, *args: Any, **options: Any) -> None:
            make(model, *args, **options)
            frames = interpreter.script_frames()
            if frames and not model.find_unused_parameters and model.process_group.size() > 2:
                line = f"{os.path.basename(frames[0].f_code.co_filename)}:{frames[0].f_lineno}"
                self._lost_in_every_loop.append(PLAIN_DDP.format(line=line))

        with patch.object(DistributedDataParallel, "__init__", make_and_check):
            yield

    def begin_loop(self, state: TrackedState) -> None:
        self._say(self._unsaid + self._lost_in_every_loop)
        self._state = state
        self._witness = Witness(self._folder, state)
        self._variables = Variables(state, self._randomness.loaders, self.ignored)
        self._saved: State = {}
        self._always_lost: list[str] = []
        self._at_the_top: dict[Path, Any] = {}
        self._made: list[Any] = []
        self._look: tuple[object, State, list[Loss]] = None, {}, []
        self._blocked_in: int | None = None
        self._steps = self._epochs = 0
        self.obstacle = None
        self.saves_only_between_epochs = False

    def check_wrappers(self, reader: interpreter.Reader) -> None:
        """Call this as the script starts to go through the loop."""
        if found := interpreter.wrappers() if reader.is_a_for else []:
            self._always_lost = [
                f"the {type(found[0]).__name__}() around run.{self.loop_call} has a position of "
                "its own, which a resume would set back. Loop over it directly, and use run.step."
            ]

    def note_the_epoch(self) -> None:
        """Keep the numbers that the top of this epoch sees, since a resume runs that again."""
        self._variables.made_at_the_top = set()
        if self._place.batches is not None or not self._place.epoch:
            roots = self._variables.roots(interpreter.scopes({}))
            self._at_the_top = {path: v for path, v in roots if type(v) in (int, float, bool)}

    def note_the_top(self) -> None:
        """Call this when the top of an epoch has run, and its batches begin."""
        values = (value for _, value in self._variables.roots(interpreter.scopes({})))
        self._made = [*values]  # kept, so that their ids stay their own
        self._variables.made_at_the_top = set(map(id, self._made))

    def after_step(self) -> None:
        self._steps += 1
        if self._witness.is_due:
            self._witness.after_step(self._place.step)
        if self._steps == 1 and not (self.obstacle and self.is_obstructed()):
            self.entries()

    def after_epoch(self) -> None:
        self._epochs += 1
        if self._epochs == 1 and self.obstacle and any(distributed.gather(self.obstacle())):
            self.is_obstructed()  # which some show only late in an epoch
        self.obstacle = None
        self._made = []
        self._variables.made_at_the_top = set()
        if self._epochs == 1 and self._place.batches is not None:
            self.entries()

    def expect_a_witness(self) -> None:
        self._witness.is_due = True

    def is_obstructed(self) -> bool:
        """Whether a resume from inside this epoch would differ, and one from its end would not."""
        if self.obstacle is None or self._blocked_in == self._place.epoch:
            return self.obstacle is not None
        reason = self.obstacle()
        if not reason and (made := [loss for loss in self._take_a_look()[1] if _is_made(loss)]):
            reason = f"{label(made[0].path)} is made inside the epoch. Make it before the loop, "
            reason += "and pass it to run.epochs"
        if not (reason := next(filter(None, distributed.gather(reason)), "")):
            return False
        if not self.saves_only_between_epochs:
            log.info(
                f"this run is saved between epochs only, because {reason} to save inside them."
            )
        self.saves_only_between_epochs = True
        self._blocked_in = self._place.epoch
        return True

    def entries(self) -> State:
        """For a checkpoint. What it would lose is said now, unless the loop has ended."""
        entry = self._take_a_look()[0]
        place = self._place
        unsaveable = self._state.unsaveable
        entry = entry | {key: entry[key] + unsaveable for key in ("lost", "lost_after")}
        is_last = place.was_left or (place.step == place.total_steps and not self.obstacle)
        self._unsaid = entry["lost_after"] if is_last else []
        self._say(entry["notes"] + ([] if is_last and self._steps > 1 else entry["lost"]))
        self._mention_the_size(entry["changes"])
        return {ENTRY: entry | {"random": self._randomness.state(place.is_inside_an_epoch)}}

    def _mention_the_size(self, changes: list[Change]) -> None:
        for path, _, packed in changes:
            sizes: list[int] = []
            map_tensors(lambda tensor: sizes.append(tensor.numel() * tensor.itemsize), packed)  # noqa: B023
            if sum(sizes) > LARGE and (name := label(path)) not in self._said:
                self._said.add(name)
                log.info(
                    f"{name} changes in the loop, and adds {sum(sizes) >> 20} MiB to each "
                    f"checkpoint. If a resume can do without it, write run.ignore({name!r})."
                )

    def _take_a_look(self) -> tuple[State, list[Loss]]:
        place = self._place
        if self._look[0] == (moment := (place.step, place.epoch, place.was_left)):
            return self._look[1:]
        scopes = self._variables.scopes()
        look = self._variables.look(self._needed(scopes))
        losses = [loss for loss in look.losses if loss.why != "rebound"]
        going_on = [loss for loss in losses if _is_read(scopes, loss, "on")]
        entry = {
            "changes": look.changes,
            "at_the_top": self._at_the_top if place.is_inside_an_epoch else {},
            "lost": self._in_words(going_on) + self._always_lost + self._lost_in_every_loop,
            "lost_after": self._in_words(x for x in losses if _is_read(scopes, x, "out")),
            "notes": self._in_words(self._rebound(scopes, look)),
        }
        self._look = moment, entry, going_on
        return entry, going_on

    def _needed(self, scopes: dict[str, Scope]) -> list[tuple[Path, Any]]:
        """Without the variables that the script sets anew before it reads them."""
        needed = {}
        for name, scope in scopes.items():
            if scope.frame is not None:
                code = scope.frame.f_code
                # After a `break`, an extension still needs what the loop's head reads.
                positions = self._positions.setdefault(code, set())
                positions.add(at := interpreter.position(scope.frame))
                reads = (
                    interpreter.read_from(code, p)
                    for p in (positions if self._place.was_left else [at])
                )
                needed[name] = interpreter.read_by_functions(code).union(*reads)
        roots = self._variables.roots(scopes)
        return [(p, v) for p, v in roots if p[0] not in needed or p[1][1] in needed[p[0]]]

    def _rebound(self, scopes: dict[str, Scope], look: Look) -> Iterable[Loss]:
        """The tracked values that no variable names any longer."""
        named = {id(v) for path, v in self._variables.roots(scopes) if path[0] != TRACKED}
        rebound = (loss for loss in look.losses if loss.why == "rebound")
        return [loss for loss in rebound if id(self._variables.first(loss.path)) not in named]

    def _in_words(self, losses: Iterable[Loss]) -> list[str]:
        texts = {}
        for loss in losses:
            name = label(loss.path)
            keyword = "_".join(
                filter(None, "".join(c if c.isalnum() else " " for c in name).split())
            )
            text = WORDS[loss.why].format(name=name, keyword=keyword, loop=self.loop_call)
            texts[name] = f"{text}. If it does not matter, write run.ignore({name!r})."
        return [*texts.values()]

    def _say(self, findings: list[str]) -> None:
        findings = [text for own in distributed.gather(findings) for text in own]
        if new := [text for text in dict.fromkeys(findings) if text not in self._said]:
            self._said.update(new)
            self._folder.update(findings=[*self._folder.data.get("findings", ()), *new])
            for text in new:
                log.warning(text)

    def before_load(self, saved: State) -> None:
        """The tracked state first needs its aliases, and the types of its weights."""
        self._saved = saved.get(ENTRY, {})
        self._randomness.load(self._saved.get("random", {}))
        changes = self._changes(of_tracked=True)
        self._variables.put_back(
            [c for c in changes if c[1] == "was" or c[0][-1] == (".", "dtype")]
        )

    @property
    def known_losses(self) -> list[str]:
        """Those that the checkpoint being loaded has on record."""
        return self._saved.get("lost", [])

    def after_load(self) -> None:
        self._variables.put_back(self._changes(of_tracked=True))

    def _changes(self, of_tracked: bool = False) -> list[Change]:
        changes = self._saved.get("changes", [])
        return [change for change in changes if change[0][0] == TRACKED or not of_tracked]

    def meet_the_script(self, is_loop_over: bool, is_fork: bool) -> None:
        """The script's variables are put back only now, as it asks for the first epoch."""
        self._variables.note_new_variables()
        self._needed(self._variables.scopes())  # reads the bytecode, ahead of the first step
        if not self._saved:
            return
        self._randomness.put_back_the_loaders()
        missing = self._variables.put_back(self._changes())
        if self._place.is_inside_an_epoch:
            at_the_top = self._saved["at_the_top"].items()
            self._variables.put_back(
                [
                    (p, "set", plain.pack(v, self._state.device))
                    for p, v in at_the_top
                    if self._is_carried(p)
                ]
            )
            missing = []  # the top of the epoch has yet to make them
        own = sorted({label(path) for path, _, _ in self._changes() if len(path) == 2})
        if is_fork and own and not is_loop_over:
            log.info(f"these variables go on from the parent's values: {', '.join(own)}")
        self._mark_inexact(self._saved["lost_after" if is_loop_over else "lost"], missing)

    def _is_carried(self, path: Path) -> bool:
        return any(path == change[0] for change in self._changes())

    def put_back_inside_an_epoch(self) -> None:
        """Undo what the top of the epoch has done a second time."""
        self._randomness.put_back_the_loaders()
        changes = self._changes()
        firsts = self._variables.look(self._needed(self._variables.scopes())).firsts
        undone = {path: firsts[path] for path in firsts.keys() - {change[0] for change in changes}}
        self._variables.put_back(
            [
                (p, "set", plain.pack(v, self._state.device))
                for p, v in undone.items()
                if type(v) in plain.SCALARS
            ]
        )
        self._mark_inexact([], self._variables.put_back(changes))

    def _mark_inexact(self, lost: list[str], missing: list[Path]) -> None:
        if not self._folder.attempt["changes"]:  # other code may well have other variables
            lost = lost + [f"{label(path)} could not be put back." for path in missing[:3]]
        for text in (text for own in distributed.gather(lost) for text in own):
            if text in self._folder.attempt.get("inexact", ()):
                continue
            self._folder.attempt.setdefault("inexact", []).append(text)
            self._said.add(text)
            log.warning(f"this resume is not exact: {text}")


def _is_made(loss: Loss) -> bool:
    return loss.is_new and loss.path[0] != TRACKED


def _is_read(scopes: dict[str, Scope], loss: Loss, way: str) -> bool:
    """Whether the script is sure to need it, if its loop goes "on", or else ends."""
    frame = scopes[loss.path[0]].frame
    name = loss.path[1][1]
    if frame is None:
        return way == "on" or loss.path[0] == TRACKED
    code = frame.f_code
    is_renewed = loss.is_new and name in interpreter.set_in_a_loop(code)
    is_shared = name in interpreter.read_by_functions(code) and not is_renewed and way == "on"
    return is_shared or name in interpreter.read_from(code, interpreter.position(frame), way)


class Witness:
    def __init__(self, folder: RunFolder, state: TrackedState) -> None:
        self._folder = folder
        self._state = state
        self.is_due = folder.attempt["start_step"] > 0 and "checked" not in folder.attempt

    def after_step(self, step: int) -> None:
        """Call this only if it `is_due`."""
        self.is_due = False
        if not distributed.is_main_process():
            return
        sums = self._state.checksums()

        def record() -> None:
            with suppress(UserError):  # a full disk shows at the next checkpoint
                numbers = {name: int(total) for name, total in sums.items()}
                write_json(self._folder.path / FILE, {"step": step, "sums": numbers})

        if step == self._folder.attempt["start_step"] + 1 and step > 1:
            self._compare(step, {name: int(total) for name, total in sums.items()})
            self._folder.update()
        self._state.saver.afterwards(record)  # so that training does not wait for the device

    def _compare(self, step: int, sums: dict[str, int]) -> None:
        attempt = self._folder.attempt
        seen = {}
        with suppress(OSError, ValueError):
            seen = json.loads((self._folder.path / FILE).read_bytes())
        attempt["checked"] = bool(sums) and seen.get("step") == step and not attempt["changes"]
        if not attempt["checked"]:
            if "fork" not in attempt and not attempt["changes"]:
                log.info(f"the resume was not checked, since no attempt had taken step {step}")
        elif differing := [name for name in sums if sums[name] != seen["sums"].get(name)]:
            text = f"step {step} left {', '.join(differing)} otherwise than before the stop."
            if not attempt.get("inexact"):
                text += (
                    " Look for state that is not tracked, a random generator without a fixed "
                    "seed, the time of day, or a kernel that is not deterministic."
                )
            attempt.setdefault("inexact", []).append(text)
            log.warning(f"this resume is not exact: {text}")
        elif not attempt.get("inexact"):
            log.info(f"the resume is checked: step {step} gave the same bits as before the stop")
