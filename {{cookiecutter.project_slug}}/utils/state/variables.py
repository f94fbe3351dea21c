"""What has changed in the script since its loop began, beyond the state that it tracks.

A change to a plain value, such as a counter, a running sum or a module's mode, goes into the
checkpoint under its path, and is put back by a resume. Any other change is a loss, and is named.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base.errors import UserError
from ..training.tensors import map_tensors
from . import interpreter, marks, plain
from .interpreter import Scope
from .marks import Key, Kind, kind_of
from .randomness import Loaders
from .tracked import TrackedState

Path = tuple[Any, ...]  # the name of a scope, then keys
Change = tuple[
    Path, str, Any
]  # how it is put back: set, fill, refill, was, is or pass; and from what
TRACKED = "run"  # the scope of the objects that the script has passed to its loop
ROOM = 20_000
DEPTH = 16  # the parts that are told apart below one variable, and how far below
ACTIVATION = 10_000  # a larger tensor that an attribute keeps from a forward pass is no state
WEIGHTS = ("[", "params")  # in an optimizer's group
PLAIN = (Kind.ARRAY, Kind.CONTAINER, Kind.GENERATOR)


def label(path: Path) -> str:
    """As the script would write it: model.drop.p, or state["teacher"]."""
    parts = (f"[{key!r}]".replace("'", '"') if how == "[" else f".{key}" for how, key in path[2:])
    return str(path[1][1]) + "".join(part for part in parts if part != ".__wrapped__")


class Loss(NamedTuple):
    path: Path
    why: str  # a key of WORDS in audit.py
    is_new: bool  # the object was made in the loop


@dataclass
class _First:
    """A value as it was when the loop began."""

    value: Any
    path: Path
    is_tracked: bool
    mark: Any = None
    parts: "dict[Key, _First] | None" = None  # None if it is too large, and is judged as a whole
    is_inert: bool = False  # nothing about it can change, as with a number or a function
    places: int = 1  # within the tracked state


@dataclass
class Look:
    changes: list[Change] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    firsts: dict[Path, Any] = field(default_factory=dict)  # of the numbers that have changed
    seen: dict[int, Path] = field(default_factory=dict)


class _Switches(Scope):
    """Settings of the whole process that a loop may change."""

    def __init__(self) -> None:
        super().__init__({})
        for name in ("default_dtype", "float32_matmul_precision"):
            with suppress(RuntimeError):  # torch cannot say, once its newer switches are in use
                self.variables[name] = getattr(torch, f"get_{name}")()

    def assign(self, name: str, value: Any) -> None:
        getattr(torch, f"set_{name}")(value)


class Variables:
    def __init__(self, state: TrackedState, loaders: Loaders, ignored: Collection[str]) -> None:
        owners = state.owners
        # Optimizers come last, so that a weight is known by its place in a module if it has one.
        order = sorted(owners, key=lambda name: kind_of(owners[name]) is Kind.STATEFUL)
        self._owners = {n: owners[n] for n in order}
        self._device = state.device
        self._loaders = loaders
        self._ignored = ignored
        self._modules = interpreter.project_modules()
        self._roots: dict[Path, _First] = {}
        self._by_id: dict[int, _First] = {}
        self._tracked: set[int] = set()  # ids and memories
        self._optimized: set[int] = set()
        self.made_at_the_top: set[int] = set()  # of an epoch, which a resume runs again
        self._note_the_layers(state.objects.values())
        self.note_new_variables()

    def _note_the_layers(self, objects: Iterable[Any]) -> None:
        """They are tracked however deep they lie, and wherever the walk first meets them."""
        for module in (one for one in objects if isinstance(one, nn.Module)):
            for layer in module.modules():
                weights = marks.weights_of(layer).values()
                self._tracked.update(map(id, (layer, *weights)))
                self._tracked.update(filter(None, map(marks.memory_of, weights)))

    def scopes(self) -> dict[str, Scope]:
        return {TRACKED: Scope(self._owners), "torch": _Switches()} | interpreter.scopes(
            self._modules
        )

    def roots(self, scopes: dict[str, Scope]) -> Iterator[tuple[Path, Any]]:
        for scope_name, scope in scopes.items():
            for name, value in list(scope.variables.items()):
                if name.isidentifier() and name[:2] != "__" or scope_name == TRACKED:
                    yield (scope_name, ("[", name)), value

    def first(self, path: Path) -> Any:
        """What a variable held when the loop began."""
        return self._roots[path].value

    def note_new_variables(self) -> None:
        for path, value in self.roots(self.scopes()):
            if path not in self._roots or self._roots[path].value is not value:
                self._roots[path] = self._note(path, value, path[0] == TRACKED, ROOM)

    def _note(self, path: Path, value: Any, is_tracked: bool, room: int) -> _First:
        kind = kind_of(value)
        if kind in (Kind.SCALAR, Kind.IGNORED):
            return _First(value, path, is_tracked, is_inert=True)
        if first := self._by_id.get(id(value)):
            first.places += is_tracked
            return first
        is_tracked = is_tracked or id(value) in self._tracked
        first = self._by_id[id(value)] = _First(value, path, is_tracked)
        if is_tracked:
            self._tracked.add(id(value))
            if kind is Kind.ARRAY and (memory := marks.memory_of(value)):
                self._tracked.add(memory)
        parts = self._parts(value, kind, is_tracked, room) if len(path) < DEPTH else None
        if parts is not None:
            first.parts = {}
            room = max(100, room // max(1, len(parts)))
            for key, part in parts.items():
                is_saved = self._is_saved(value, key, part, is_tracked)
                first.parts[key] = self._note((*path, key), part, is_saved, room)
        first.mark = self._mark(first, value, kind)
        first.is_inert = isinstance(value, FunctionType | type) and not parts
        return first

    def _parts(self, value: Any, kind: Kind, is_tracked: bool, room: int) -> dict[Key, Any] | None:
        if kind is Kind.CONTAINER:
            keys = value if isinstance(value, dict) else ()
            is_flat = not keys and len(value) <= room and set(map(type, value)) <= {*plain.SCALARS}
            is_whole = len(value) > room // 20 + 10 or isinstance(value, set)
            if is_whole or (is_flat and value) or not set(map(type, keys)) <= {str, int}:
                return None
        if is_tracked and isinstance(value, torch.optim.Optimizer):
            self._optimized.update(id(p) for group in value.param_groups for p in group["params"])
            return {(".", "param_groups"): value.param_groups}
        parts = marks.parts_of(value, kind)
        if is_tracked and kind is not Kind.MODULE and hasattr(value, "state_dict"):
            return {
                key: part
                for key, part in parts.items()
                if kind_of(part) in (Kind.SCALAR, Kind.MODULE)
            }
        return parts

    def _is_saved(self, owner: Any, key: Key, part: Any, is_tracked: bool) -> bool:
        """Whether the checkpoint's entry for a tracked `owner` holds this part of it."""
        if isinstance(owner, nn.Module):
            return is_tracked and (key[1] in owner._modules or key[1] in marks.weights_of(owner))
        if key == WEIGHTS and "lr" in owner:  # an optimizer saves none of its weights
            return False
        if not is_tracked or kind_of(owner) is Kind.CONTAINER:
            return is_tracked
        return not isinstance(owner, Tensor) and kind_of(part) is not Kind.SCALAR

    def _mark(self, first: _First, value: Any, kind: Kind) -> Any:
        """What tells a change that the value's parts do not show."""
        if kind is Kind.MODULE:
            weights = marks.weights_of(value)
            if any(map(nn.parameter.is_lazy, weights.values())):
                return None
            layout = [*weights, *value._modules, *(w.shape for w in weights.values())]
            hooks = [value._forward_hooks, value._forward_pre_hooks, value._backward_hooks]
            hooks += [weight._backward_hooks or () for weight in weights.values()]
            return layout, sum(map(len, hooks))
        if first.is_tracked:
            return None
        if kind is Kind.CONTAINER and first.parts is not None:
            return list(value) if isinstance(value, dict) else len(value)
        if kind is Kind.ITERATOR:
            return marks.iterator_mark(value)
        if kind is Kind.STATEFUL:
            return [*marks.deep_mark(value.state_dict(), room=200_000)]
        if kind is Kind.FOREIGN:
            return self._arrays_in(value)
        if isinstance(value, Tensor) and id(value) in self._optimized and value.grad is not None:
            value = [value, value.grad]  # which a later step may use
        return None if kind is Kind.OBJECT else [*marks.deep_mark(value, self._tracked)]

    def _arrays_in(self, value: Any) -> list[Any]:
        found = marks.deep_mark(value, self._tracked, room=200_000)
        return [mark for mark in found if type(mark) is tuple and mark[:1] == (Kind.ARRAY,)]

    def look(self, roots: Collection[tuple[Path, Any]]) -> Look:
        look = Look()
        for path, value in roots:
            is_remade = id(value) in self.made_at_the_top
            self._compare(look, path, self._roots.get(path), value, path[0] == TRACKED, is_remade)
        return look

    def _compare(
        self,
        look: Look,
        path: Path,
        first: _First | None,
        value: Any,
        is_saved: bool,
        is_remade: bool,
    ) -> None:
        if first and first.value is value and first.is_inert:
            return
        kind = kind_of(value)
        if (
            kind is Kind.IGNORED
            or len(path) > DEPTH
            or (self._ignored and label(path) in self._ignored)
        ):
            return
        if kind is Kind.SCALAR:
            if not is_saved and not (first and _is_equal(first.value, value)):
                self._carry(look, path, "set", value)
                look.firsts |= {path: first.value} if first else {}
            return
        if kind is Kind.ITERATOR and self._loaders.holds(value):
            return
        is_new = first is None or first.value is not value
        if is_new and (known := self._by_id.get(id(value))):
            look.changes.append((path, "was", known.path))
            first = known
            is_new = False
            if is_saved and kind in PLAIN and id(value) not in look.seen and known.is_tracked:
                self._carry(look, path, "fill", value)  # a resume only replaces what has moved
        elif is_new and id(value) in look.seen:
            look.changes.append((path, "is", look.seen[id(value)]))
        if id(value) in look.seen:
            return
        look.seen[id(value)] = path
        if kind is Kind.ITERATOR and (position := self._loaders.position_of(value)):
            look.changes.append((path, "pass", position))
        elif is_new or first is None:
            self._compare_new(look, path, first, value, kind, is_saved, is_remade)
        else:
            self._compare_contents(look, path, first, value, kind)

    def _compare_contents(
        self, look: Look, path: Path, first: _First, value: Any, kind: Kind
    ) -> None:
        mark = self._mark(first, value, kind)
        has_grown = isinstance(value, dict) and first.parts is not None and not first.is_tracked
        has_grown = has_grown and mark[: len(first.mark)] == first.mark and len(mark) < 100
        has_grown = has_grown and set(map(type, mark)) <= {str, int}
        if first.mark is not None and not has_grown and not _is_equal(first.mark, mark):
            if kind not in PLAIN:
                why = {Kind.MODULE: "rebuilt", Kind.ITERATOR: "iterator", Kind.FOREIGN: "foreign"}
                look.losses.append(Loss(path, why.get(kind, "untracked"), False))
                return
            if not self._carry(look, path, "fill", value):
                look.losses.append(Loss(path, "foreign", False))
            if kind is not Kind.ARRAY:
                return
        if first.parts is not None:
            self._compare_parts(look, path, first, value, kind, first.is_tracked, False)

    def _compare_parts(
        self,
        look: Look,
        path: Path,
        first: _First | None,
        value: Any,
        kind: Kind,
        is_tracked: bool,
        is_remade: bool,
    ) -> None:
        firsts = (first and first.parts) or {}
        weights = marks.weights_of(value) if kind is Kind.MODULE else {}
        for key, part in (self._parts(value, kind, is_tracked, ROOM) or {}).items():
            if key[1] not in weights:
                is_saved = self._is_saved(value, key, part, is_tracked)
                self._compare(look, (*path, key), firsts.get(key), part, is_saved, is_remade)
                continue
            # FSDP and .to() put other tensors in a weight's place, so only its name counts.
            was = firsts.get(key)
            is_loose = not is_tracked and id(part) not in self._tracked
            if is_loose and (not was or was.mark != [*marks.deep_mark(part, self._tracked)]):
                look.losses.append(Loss(self._outermost_module(path), "untracked", not was))
            if id(part) not in look.seen:
                look.seen[id(part)] = (*path, key)
                self._compare_parts(look, (*path, key), was, part, Kind.ARRAY, is_tracked, False)

    def _outermost_module(self, path: Path) -> Path:
        scopes = self.scopes()
        heads = (path[:end] for end in range(2, len(path) + 1))
        return next(head for head in heads if isinstance(_follow(scopes, head), nn.Module))

    def _compare_new(
        self,
        look: Look,
        path: Path,
        first: _First | None,
        value: Any,
        kind: Kind,
        is_saved: bool,
        is_remade: bool,
    ) -> None:
        """An object that the loop has made. A resume can make it again only if it is plain."""
        if path[-1] == WEIGHTS and (".", "param_groups") in path:  # an added group is saved
            return
        if len(path) > 2 and _is_from_a_forward_pass(value):
            return
        if kind in PLAIN and not is_saved:
            if first and first.is_tracked and len(first.path) == 2 == len(path):
                look.losses.append(Loss(path, "rebound", True))
            if self._carry(look, path, "refill" if is_remade else "set", value):
                return
        is_in_its_place = (
            first and first.is_tracked == is_saved and self._can_stand_for(first, value, kind)
        )
        if is_saved and kind in (Kind.ARRAY, Kind.CONTAINER):
            if isinstance(value, dict | list):  # it may hold objects, or aliases
                self._compare_parts(look, path, None, value, kind, True, False)
        elif is_in_its_place or (is_remade and self._is_made_alike(value, kind)):
            self._compare_parts(
                look, path, None if is_remade else first, value, kind, is_saved, is_remade
            )
        elif not (is_saved and first is None):  # which the tracked state names itself
            whys = {Kind.ITERATOR: "iterator"} | dict.fromkeys(PLAIN, "not plain")
            look.losses.append(Loss(path, whys.get(kind, "replaced"), True))

    def _can_stand_for(self, first: _First, value: Any, kind: Kind) -> bool:
        """Whether the object that a resume makes before the loop can be turned into this one."""
        old = first.value
        if type(old) is not type(value) or first.places > 1:
            return False
        if kind is Kind.MODULE:
            is_trained = any(id(p) in self._optimized for p in old.parameters())
            shapes = [{n: w.shape for n, w in m.named_parameters()} for m in (old, value)]
            return shapes[0] == shapes[1] and not is_trained and (first.is_tracked or not shapes[0])
        if isinstance(value, torch.optim.Optimizer):
            ids = [[[*map(id, g["params"])] for g in one.param_groups] for one in (old, value)]
            return first.is_tracked and ids[0] == ids[1]
        if first.is_tracked:
            return not isinstance(value, torch.optim.lr_scheduler.LRScheduler)
        return kind is Kind.OBJECT and not callable(value)

    def _is_made_alike(self, value: Any, kind: Kind) -> bool:
        """Whether the top of the epoch, when it runs again, gives all of this but its numbers."""
        is_stateless = kind is Kind.FOREIGN and not self._arrays_in(value)
        return is_stateless or kind in (Kind.OBJECT, Kind.MODULE, Kind.CONTAINER, Kind.ARRAY)

    def _carry(self, look: Look, path: Path, how: str, value: Any) -> bool:
        """False if it is not plain, or if a copy would no longer follow the tracked state."""
        shared = []
        try:
            packed = plain.pack(value, self._device)
        except UserError:
            return False
        if how != "fill" or kind_of(value) is Kind.CONTAINER:
            map_tensors(lambda t: shared.append(marks.memory_of(t) in self._tracked), packed)
        if not any(shared):
            look.changes.append((path, how, packed))
        return not any(shared)

    def put_back(self, changes: Collection[Change]) -> list[Path]:
        """Returns the paths that lead nowhere in the script as it now stands."""
        scopes = self.scopes()
        missing = []
        # A pass starts workers, which must find the dataset as it was. An alias may name that pass.
        for path, how, source in sorted(changes, key=lambda change: change[1] in ("pass", "is")):
            try:
                self._put(scopes, path, how, source)
            except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
                missing.append(path)
        return missing

    def _put(self, scopes: dict[str, Scope], path: Path, how: str, source: Any) -> None:
        try:
            current = _follow(scopes, path)
        except (LookupError, AttributeError):
            current = scopes  # which equals nothing
        if how == "was":
            first = self._roots[source[:2]]
            for key in source[2:]:
                first = (first.parts or {})[key]
            value = first.value
        elif how == "pass":
            value = self._loaders.reopen(source, current)
        else:
            value = _follow(scopes, source) if how == "is" else plain.unpack(source, self._device)
        if current is value or (kind_of(value) is Kind.SCALAR and _is_equal(current, value)):
            return
        if how in ("fill", "refill") and plain.fill_if_alike(current, value):
            return
        if len(path) == 2:
            scopes[path[0]].assign(path[1][1], value)
        else:
            marks.set_part(_follow(scopes, path[:-1]), path[-1], value)


def _follow(scopes: dict[str, Scope], path: Path) -> Any:
    value = scopes[path[0]].variables
    for key in path[1:]:
        value = marks.get_part(value, key)
    return value


def _is_from_a_forward_pass(value: Any) -> bool:
    """Modules keep such things as attributes, and make them anew before they are read again."""
    is_large = isinstance(value, Tensor) and value.grad_fn and value.numel() > ACTIVATION
    return bool(is_large) or isinstance(value, torch.distributions.Distribution)


def _is_equal(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and bool(old == new))
