"""The script's variables as they were when its loop began, and what has changed in them since.

Each object that can be reached from a variable is a node. It is named by the shortest way to it,
such as `model.drop`, and so has the same name in every attempt.
"""

import enum
import re
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from ..training.tensors import is_sharded, is_untouched_data
from . import interpreter, kinds
from .digests import Digest, digest
from .interpreter import Scope
from .kinds import CONTENTS, FEW, ORDER, Absent, Key, Kind, kind_of
from .tracked import TrackedState

ROOM = 200  # items that are told apart in nested containers; a larger one counts as a whole
MOST_NODES = 100_000


class Within(enum.Flag):
    """What a node is, or lies inside."""

    NOTHING = 0
    TRACKED = enum.auto()  # what the script has passed to its loop
    HELD = enum.auto()  # a tracked optimizer's or scheduler's state, which tracked.py saves
    SCHEDULE = enum.auto()  # any optimizer or scheduler, for which forks.py has a rule
    OWN_STATE = enum.auto()  # a tracked object, whose state_dict() knows best what matters in it
    PRIVATE = enum.auto()  # a library's private attribute
    CACHE = enum.auto()
    DATA = enum.auto()
    REMADE = enum.auto()  # made by the top of this epoch, which a resume runs again


@dataclass(eq=False)
class Node:
    value: Any
    name: str  # such as "function 1: model.drop"
    within: Within = Within.NOTHING
    parts: dict[Key, Any] = field(default_factory=dict)
    keys: list[Any] | None = None  # of a container whose items are among its parts
    digest: Digest | None = None

    def name_of(self, key: Key) -> str:
        how, part = key
        if key in (CONTENTS, ORDER, kinds.HOOKS) or part == "__wrapped__":
            return self.name
        if how == "[":
            return self.name + f"[{part!r}]".replace("'", '"')
        return f"{self.name}: {part}" if how == "variable" else f"{self.name}.{part}"

    def label_of(self, key: Key) -> str:
        """As the script would write it."""
        return self.name_of(key).partition(": ")[2].replace("*", "")

    def within_at(self, key: Key) -> Within:
        how, part = key
        within = self.within
        is_private = how == "." and part[0] == "_" and part[:2] != "__"
        cls: type = type(self.value)
        if is_private and not kinds.is_the_users(cls):
            within |= Within.PRIVATE
        if re.search("cache|memo$", str(part), re.IGNORECASE):
            within |= Within.CACHE
        return within


class Change(NamedTuple):
    node: Node
    key: Key
    value: Any

    @property
    def is_born(self) -> bool:
        """Whether there was nothing in its place before the loop."""
        is_new = self.key not in self.node.parts and self.key not in (CONTENTS, ORDER)
        return is_new or Within.REMADE in self.node.within


class Baseline:
    def __init__(self, state: TrackedState, ignored: Collection[str]) -> None:
        self.nodes: dict[str, Node] = {}
        self.names: dict[int, str] = {}  # by the id of the node's value
        self.remade: set[int] = set()  # the ids of those that the top of this epoch has made
        self._state = state
        self._ignored = ignored
        self._modules = interpreter.project_modules()
        self._scopes: list[Node] = []
        self._before_the_top: dict[str, dict[str, Any]] = {}
        self._add([Node(Scope(state.owners), "run", Within.TRACKED)])
        self.note_new_variables()

    def scopes(self) -> list[Node]:
        """With each one's present variables. Call `release` afterwards."""
        self._scopes = []
        for name, scope in interpreter.scopes(self._modules).items():
            node = self.nodes.setdefault(name, Node(None, name))
            node.value = scope
            self._scopes.append(node)
        return self._scopes

    def release(self) -> None:
        """A scope would keep a step's tensors alive."""
        for node in self._scopes:
            node.value = None

    def note_new_variables(self) -> bool:
        """Returns whether they hold state that was not known."""
        children = []
        for node in self.scopes():
            new = {
                k: v for k, v in self.parts_of(node).items() if node.parts.get(k, Absent) is not v
            }
            node.parts |= new
            children += self._children(node, new, "")
        added = self._add(children)
        self.release()
        return any(kind_of(node.value) is not Kind.BYSTANDER for node in added)

    def rebound(self) -> list[str]:
        """The tracked values whose variables, of the same names, now hold something else."""
        found = [
            name
            for node in self.scopes()
            for name, value in self._state.owners.items()
            if node.parts.get(("variable", name)) is value
            if node.value.variables.get(name, value) is not value
        ]
        self.release()
        return found

    def of_class(self, cls: Any) -> dict[str, Any]:
        """By label, all such objects that the script has."""
        nodes = (node for node in self.nodes.values() if issubclass(type(node.value), cls))
        return {node.label_of(CONTENTS): node.value for node in nodes}

    def weight_bytes(self) -> int:
        weights = self.of_class(nn.Parameter).values()
        return sum(w.numel() * w.itemsize for w in weights if not nn.parameter.is_lazy(w))

    def before_the_top(self) -> dict[str, dict[str, Any]]:
        """Returns the variables of the running functions."""
        scopes = interpreter.scopes({}).items()
        self._before_the_top = {name: dict(scope.variables) for name, scope in scopes}
        return self._before_the_top

    def after_the_top(self) -> None:
        """A resume inside the epoch makes these objects again, and then fills them."""
        children = []
        for name, scope in interpreter.scopes({}).items():
            before = self._before_the_top.get(name, {})
            node = Node(scope, name, Within.REMADE)
            new = {
                k: v for k, v in self.parts_of(node).items() if before.get(k[1], Absent) is not v
            }
            children += self._children(node, new, "top ")
        self._before_the_top = {}
        self.remade |= {id(node.value) for node in self._add(children)}

    def forget_the_top(self) -> None:
        self._before_the_top = {}
        while self.remade:
            del self.nodes[self.names.pop(self.remade.pop())]

    def _add(self, nodes: list[Node]) -> list[Node]:
        waiting = deque((node, ROOM) for node in nodes)
        added = []
        while waiting and len(self.nodes) < MOST_NODES:
            node, room = waiting.popleft()
            if id(node.value) in self.names:
                continue
            while node.name in self.nodes:
                node.name += "*"
            self.nodes[node.name] = node
            self.names[id(node.value)] = node.name
            added.append(node)
            waiting += self._open(node, room)
        held = self._state.held_in_place() if added else ()
        for node in added:
            has_contents = kind_of(node.value) not in (Kind.OBJECT, Kind.BYSTANDER)
            is_always_saved = Within.REMADE in node.within and not kinds.is_an_iterator(node.value)
            if has_contents and not is_always_saved and not self._is_held(node, held):
                node.digest = digest(node.value, self.names)
        return added

    def _open(self, node: Node, room: int) -> list[tuple[Node, int]]:
        """Note a node's parts. Returns its children, each with the room that is left for it."""
        value = node.value
        node.within = _within(value, node.within)
        if isinstance(value, tuple) and _is_small(value, room):
            items = kinds.items_of(value).items()
            inner = {key: item for key, item in items if kind_of(item) is not Kind.SEALED}
        else:
            if kind_of(value) is Kind.CONTAINER and _is_small(value, room):
                node.keys = list(value if isinstance(value, dict) else range(len(value)))
            inner = node.parts = self.parts_of(node)
        room = max(FEW, room // len(inner)) if inner and kind_of(value) is not Kind.OBJECT else ROOM
        children = self._children(node, inner, "")
        if isinstance(value, Optimizer) and id(value) in map(id, self._state.objects.values()):
            own = {(".", name): getattr(value, name) for name in ("param_groups", "state")}
            held = self._children(Node(value, node.name, node.within | Within.HELD), own, "")
            children[:0] = held
            node.keys = []  # which leaves those two out of its parts
            node.parts = self.parts_of(node)
        return [(child, room) for child in children]

    def _children(self, node: Node, parts: dict[Key, Any], prefix: str) -> list[Node]:
        return [
            Node(part, prefix + node.name_of(key), node.within_at(key))
            for key, part in parts.items()
            if kind_of(part) is not Kind.CONSTANT
        ]

    def parts_of(self, node: Node, with_items: bool = True) -> dict[Key, Any]:
        value = node.value
        if kind_of(value) in (Kind.BYSTANDER, Kind.SEALED, Kind.GENERATOR):
            return {}
        parts = kinds.attributes_of(value)
        if isinstance(value, Optimizer) and node.keys is not None:
            return {k: v for k, v in parts.items() if k[1] not in ("param_groups", "state")}
        if node.keys is not None and with_items:
            parts |= kinds.items_of(value)
        if self._ignored:
            return {k: v for k, v in parts.items() if node.label_of(k) not in self._ignored}
        return parts

    def _is_held(self, node: Node, held: Collection[int]) -> bool:
        return Within.HELD in node.within or id(node.value) in held

    def changes(self, moved: Collection[int], with_contents: bool) -> Iterator[Change]:
        """`moved` has the ids of sealed values that have changed. Contents take the most time."""
        held = self._state.held_in_place()
        for node in list(self.nodes.values()):
            is_ignored = node.label_of(CONTENTS) in self._ignored
            if node.value is None or Within.HELD in node.within or is_ignored:
                continue
            is_split = _is_still_split(node)
            if not is_split and id(node.value) not in held:
                yield from self._new_contents(node, with_contents)
            parts = self.parts_of(node, is_split)
            gone = (key for key in node.parts if key not in parts and (is_split or key[0] != "["))
            for key, part in (parts | dict.fromkeys(gone, Absent)).items():
                is_a_gradient = key == (".", "grad") and id(node.value) in held
                if not is_a_gradient and self._is_new(node, key, part, moved):
                    yield Change(node, key, part)
            if is_split and isinstance(node.value, dict) and list(node.value) != node.keys:
                yield Change(node, ORDER, list(node.value))

    def _new_contents(self, node: Node, with_contents: bool) -> Iterator[Change]:
        value = node.value
        has_contents = kind_of(value) in (Kind.ARRAY, Kind.GENERATOR, Kind.CONTAINER)
        if not has_contents or is_untouched_data(value):
            return
        is_surely_new = node.digest is None or node.keys is not None
        if isinstance(value, list | dict) and node.digest:
            is_surely_new = is_surely_new or (len(value),) != node.digest.shape
        is_worth_a_look = with_contents or Within.REMADE in node.within
        if is_worth_a_look and (is_surely_new or digest(value, self.names) != node.digest):
            yield Change(node, CONTENTS, kinds.contents_of(value))

    def _is_new(self, node: Node, key: Key, part: Any, moved: Collection[int]) -> bool:
        old = node.parts.get(key, Absent)
        if key == kinds.HOOKS:
            return old is not Absent and old != part
        if Within.REMADE in node.within:
            return True
        if is_sharded(old) or (key[0] == "variable" and part is Absent):
            return False  # FSDP swaps its weights as it goes
        return id(part) in moved if old is part else not is_same_constant(old, part)


def is_same_constant(old: Any, new: Any) -> bool:
    return type(old) is type(new) and kind_of(old) is Kind.CONSTANT and repr(old) == repr(new)


def _within(value: Any, within: Within) -> Within:
    """What a node passes on, given what its owner has passed on to it."""
    cls: type = type(value)
    if kinds.is_the_users(cls):
        within &= ~Within.PRIVATE
    is_a_weight = issubclass(cls, Tensor) and value.requires_grad
    if is_a_weight or issubclass(cls, nn.Module | nn.Parameter | Optimizer):
        within &= Within.REMADE | Within.CACHE
        return within | Within.SCHEDULE if issubclass(cls, Optimizer) else within
    if issubclass(cls, LRScheduler):
        within |= Within.SCHEDULE
        return within | Within.HELD if Within.TRACKED in within else within
    if issubclass(cls, Dataset | DataLoader):
        within |= Within.DATA
    if Within.TRACKED in within and hasattr(cls, "state_dict"):
        return within & ~Within.TRACKED | Within.OWN_STATE
    return within


def _is_small(container: Any, room: int) -> bool:
    """Whether its items are told apart. Weights and modules always are, as they have aliases."""
    is_a_dict = isinstance(container, dict)
    if isinstance(container, set) or len(container) > MOST_NODES // 10:
        return False
    if is_a_dict and not set(map(type, container)) <= {str, int}:
        return False
    first = next(iter(container.values() if is_a_dict else container), None)
    if isinstance(first, nn.Module | nn.Parameter):
        return True
    is_flat = not is_a_dict and kind_of(first) is Kind.CONSTANT
    return len(container) <= (FEW if is_flat else room)


def _is_still_split(node: Node) -> bool:
    if node.keys is None or kind_of(node.value) is not Kind.CONTAINER:
        return False
    if isinstance(node.value, dict):
        return _is_small(node.value, len(node.keys) + ROOM)
    return len(node.value) == len(node.keys)
