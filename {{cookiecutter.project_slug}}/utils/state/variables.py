"""The script's variables on their way into a checkpoint, and back into a resumed script.

Whatever the loop has changed is saved, whether or not it was passed to the loop. merge.py decides
what a resume does where its own set-up has come out differently.
"""

import math
import pickle
import zlib
from collections.abc import Callable, Collection
from functools import partial
from types import GeneratorType, NoneType
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from ..checkpoint import State
from ..records.own_files import OwnFiles
from . import kinds, packing
from .baseline import Baseline, Change, Node, Within
from .clocks import Clocks
from .digests import digest
from .kinds import CONTENTS, HOOKS, Absent, Key, Kind, is_an_iterator, kind_of
from .merge import Merge, Place, describe_set_up, mark_before
from .packing import Item, Lost
from .passes import Pass
from .randomness import Loaders
from .tracked import TrackedState

BORN_BYTES = 32 << 20  # with the size of the weights, the most for a value that the loop has made
CACHE_BYTES = 1 << 20  # a larger cache is left to fill itself again
EXCUSED = Within.PRIVATE | Within.OWN_STATE | Within.CACHE  # what cannot be saved there is left
MADE_AT_THE_TOP = "made at the top"  # of an epoch, which then cannot be saved half way
EARLY = "before the top: "  # starts the keys of what a resume needs to run the top of an epoch
STORED = "stored"
LEFT = "left"  # as the set-up makes it
LOST = "lost"  # and a resume stops if the script uses it
LEFT_ALONE = object()  # in the place of a value to put back


class Loss(NamedTuple):
    label: str
    why: str  # a key of WORDS in audit.py
    detail: str = ""


class Look(NamedTuple):
    entry: State
    losses: list[Loss]


class Variables:
    def __init__(
        self,
        state: TrackedState,
        loaders: Loaders,
        files: OwnFiles,
        ignored: Collection[str],
        stop: Callable[[Loss], NoReturn],
    ) -> None:
        """`stop` is called if the script uses a value that a resume could not bring back."""
        self.baseline = Baseline(state, ignored)
        self.read_by_the_loop: set[int] = set()  # ids of iterators, which a resume winds on
        self.temporaries: set[str] = set()  # born in this loop or an earlier one, and not saved
        self.clocks = Clocks()
        self._state = state
        self._loaders = loaders
        self._files = files
        self._stop = stop
        self._saved: dict[Place, Any] = {}
        self._merge: Merge | None = None
        self._brought_back: dict[int, Any] = {}
        self._unpacker: packing.Unpacker | None = None

    def look(self, with_contents: bool) -> Look:
        """Without contents it is quick, and finds the losses but gives no entry to save."""
        entry, losses = self._look(with_contents)
        return Look(entry, [loss for loss in losses if loss.why != MADE_AT_THE_TOP])

    def unsaveable_at_the_top(self) -> str:
        """The label of something that the top of this epoch has made and that cannot be saved."""
        losses = self._look(with_contents=False).losses if self.baseline.remade else []
        return next((loss.label for loss in losses if loss.why == MADE_AT_THE_TOP), "")

    def _look(self, with_contents: bool) -> Look:
        self.baseline.scopes()
        nodes = self.baseline.nodes
        moved = {id(n.value) for n in nodes.values() if self._has_moved(n, with_contents)}
        changes = [c for c in self.baseline.changes(moved, with_contents) if _matters(c.value)]
        known = {n: node for n, node in nodes.items() if id(node.value) in self.baseline.names}
        packed, losses = self._pack(changes, known, moved)
        entry: State = packed | {"clocks": self.clocks.state(), "has_a_top": False}
        if with_contents:
            entry["set_up"] = _compressed(describe_set_up(self.baseline, self._files))
        if with_contents and self.baseline.remade:  # which a resume has yet to make at first
            known = {n: node for n, node in known.items() if Within.REMADE not in node.within}
            changes = [change for change in changes if Within.REMADE not in change.node.within]
            packed, _ = self._pack(changes, known, moved)
            entry |= {EARLY + key: value for key, value in packed.items()} | {"has_a_top": True}
        self.baseline.release()
        return Look(entry, losses)

    def _has_moved(self, node: Node, with_contents: bool) -> bool:
        """Whether a sealed value is no longer what a resume will make."""
        value = node.value
        if kind_of(value) is not Kind.SEALED or callable(value) or Within.HELD in node.within:
            return False
        if not is_an_iterator(value):
            is_remade = Within.REMADE in node.within
            return is_remade or (
                with_contents and digest(value, self.baseline.names) != node.digest
            )
        if id(value) in self.read_by_the_loop or self._loaders.holds(value):
            return False
        is_waiting = id(value) in self._brought_back  # it goes to its place at its next use
        return is_waiting or digest(value, self.baseline.names) != node.digest

    def _pack(
        self, changes: list[Change], known: dict[str, Node], moved: set[int]
    ) -> tuple[State, list[Loss]]:
        objects = {name: node.value for name, node in known.items() if id(node.value) not in moved}
        iterators = {
            id(node.value): name
            for name, node in known.items()
            if id(node.value) in moved and isinstance(node.value, GeneratorType | Pass)
        }
        context = packing.Context(objects, self._loaders, self._state.device, self._files.portable)
        changes = sorted(changes, key=lambda change: change.is_born)
        most_born = BORN_BYTES + self.baseline.weight_bytes()
        items = [_item(change, most_born) for change in changes]
        packed, errors = packing.pack(items, context, iterators)
        listed = []
        losses = []
        for number, change in enumerate(changes):
            fate, loss = self._fate(change, errors.get(number))
            mark = None if change.is_born else mark_before(self.baseline, change.node, change.key)
            place = change.node.name, change.key
            listed.append(
                (place, change.node.label_of(change.key), number not in errors, fate, mark)
            )
            losses += [loss] if loss else []
        return packed | {"list": _compressed(listed)}, losses

    def _fate(self, change: Change, error: Exception | None) -> tuple[str, Loss | None]:
        node, key, value = change
        label = node.label_of(key)
        if key == HOOKS:
            return LEFT, Loss(label, "hooks")
        if error is None:
            return LOST if type(value) is Lost else STORED, None
        if node.within_at(key) & EXCUSED:
            return LEFT, None
        if Within.REMADE in node.within or id(value) in self.baseline.remade:
            return LOST, Loss(label, MADE_AT_THE_TOP)
        if key == CONTENTS:
            return LEFT, Loss(label, "unsaveable", str(error))
        old = node.parts.get(key, Absent)
        if key[0] == "variable" and (change.is_born or node.name_of(key) in self.temporaries):
            self.temporaries.add(node.name_of(key))
            return LOST, None
        if is_an_iterator(value) and type(old) is not Lost:
            return LOST, Loss(label, "iterator")
        if old is value or hasattr(type(value), "state_dict"):
            return LEFT, Loss(label, "unsaveable", str(error))
        is_a_handle = old is None and key[0] == "." and kind_of(value) is Kind.SEALED
        return LEFT if is_a_handle and not callable(value) else LOST, None  # opened at first use

    def load(self, entry: State, is_before_the_top: bool) -> None:
        """Nothing is put back yet."""
        prefix = EARLY if is_before_the_top and entry["has_a_top"] else ""
        packed = {k.removeprefix(prefix): v for k, v in entry.items() if k.startswith(prefix)}
        self.clocks = Clocks(entry["clocks"])
        objects = {name: node.value for name, node in self.baseline.nodes.items()}
        context = packing.Context(objects, self._loaders, self._state.device, self._files.local)
        self._listed = _expanded(packed["list"])
        self._unpacker = packing.Unpacker(packed, context)
        self._saved = {}
        self._first_seen: dict[Place, Any] = {}
        for place, label, is_packed, fate, _ in self._listed:
            lost = Lost(partial(self._stop, Loss(label, "used")))
            value = self._unpacker.next_item(lost) if is_packed else lost
            self._saved[place] = {STORED: value, LOST: lost}.get(fate, LEFT_ALONE)

    def merge(self, entry: State, merge: Merge) -> list[Loss]:
        """Compare this attempt's set-up with that of the one that saved."""
        self._merge = merge
        marks = {place: (label, mark) for place, label, _, _, mark in self._listed}
        found = merge.compare(_expanded(entry["set_up"]), marks, self._saved, self.clocks)
        return [Loss(*problem) for problem in found]

    def put_back(
        self, is_wanted: Callable[[Node], bool], spared: Collection[str] = ()
    ) -> list[Loss]:
        """Also undo what has changed since the loop began here, and had not by the save.

        `spared` has the labels of lost values that may stay as the set-up has made them.
        """
        self.baseline.scopes()
        wanted: dict[Place, Any] = {}
        for node, key, value in self.baseline.changes((), with_contents=False):
            is_ours = not node.within_at(key) & (EXCUSED | Within.SCHEDULE | Within.REMADE)
            if is_ours and key in node.parts and key != HOOKS and _matters(value):
                wanted[node.name, key] = node.parts[key]
        wanted |= self._saved
        wanted |= {place: LEFT_ALONE for place, label, *_ in self._listed if label in spared}
        if self._merge:
            wanted |= self._merge.decided | dict.fromkeys(self._merge.left_alone, LEFT_ALONE)
        by_node: dict[str, dict[Key, Any]] = {}
        for (name, key), value in wanted.items():
            if value is not LEFT_ALONE:
                by_node.setdefault(name, {})[key] = value
        losses = []
        for name, values in by_node.items():
            owner = self.baseline.nodes.get(name)
            if owner and type(owner.value) not in (NoneType, Lost) and is_wanted(owner):
                losses += self._put(owner, values)
        self.baseline.release()
        return losses

    def _put(self, node: Node, values: dict[Key, Any]) -> list[Loss]:
        current = self.baseline.parts_of(node)
        losses = []
        for key, value in values.items():
            old = current.get(key, Absent)
            if (node.name, key) in self._saved:
                own = self._first_seen.setdefault((node.name, key), node.parts.get(key, old))
                value = self.clocks.moved_on(value, own, may_be_ahead=False) or value
            try:
                if old is not value:
                    kinds.set_part(node.value, key, value)
            except Exception as error:
                losses.append(Loss(node.label_of(key), "not put back", str(error)))
        return losses

    def set_numbers(self, numbers: dict[Place, Any]) -> None:
        """In those variables that the loop has changed."""
        scopes = {node.name: node.value for node in self.baseline.scopes()}
        left_alone = self._merge.left_alone if self._merge else ()
        for (name, key), number in numbers.items():
            if (name, key) in self._saved and (name, key) not in left_alone and name in scopes:
                kinds.set_part(scopes[name], key, number)
        self.baseline.release()

    def bring_iterators_back(self) -> bool:
        """Returns whether there were any."""
        iterators = self._unpacker.bring_iterators_back() if self._unpacker else []
        self._brought_back |= {id(one): one for one in iterators}
        return bool(iterators)

    def carried_over(self) -> list[str]:
        """The variables from before the loop that have got saved values."""
        return sorted({label for _, label, _, _, mark in self._listed if mark and "." not in label})


def _matters(value: Any) -> bool:
    return type(value) is Lost or kind_of(value) is not Kind.BYSTANDER


def _item(change: Change, most_born: int) -> Item:
    node, key, value = change
    within = node.within_at(key)
    most_bytes = most_born if change.is_born else math.inf
    return Item(
        None if type(value) is Lost else value,
        CACHE_BYTES if Within.CACHE in within else most_bytes,
        is_strict=bool(within & EXCUSED),
        is_own_copy=key == CONTENTS and isinstance(value, Tensor),
    )


def _compressed(value: Any) -> Tensor:
    return packing.as_tensor(bytearray(zlib.compress(pickle.dumps(value, 4), 1)))


def _expanded(tensor: Tensor) -> Any:
    return pickle.loads(zlib.decompress(tensor.numpy().data))
