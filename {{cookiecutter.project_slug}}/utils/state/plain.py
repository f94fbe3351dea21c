"""State without a state_dict(), in a form that loads with `weights_only=True`, and back again."""

import copy
import io
import pickle
import pkgutil
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from ..base.errors import UserError, require
from ..training.parallel import full_state, load_full_state
from ..training.seed import GENERATORS, generator_state, set_generator_state

KIND = "__kind__"  # the key of a dict that stands for something else
SMALL_ARRAY = 64  # up to so many values go in a list: each tensor is a file in the checkpoint
SCALARS = (int, float, str, bool, type(None))
DEFAULTS = {kind.__name__: kind for kind in (int, float, str, list, dict, set)}  # of a defaultdict
CONTAINERS = (dict, list, deque, set, np.ndarray, Tensor)
Place = tuple[Any, ...]  # the keys that lead to a value
_RUNS_DEVICE = (KIND,)  # in `replaced`, it marks the tensors of a run that was on the CPU


def has_own_state(value: Any) -> bool:
    return hasattr(value, "state_dict") or isinstance(value, GENERATORS)


class Tracked:
    """One tracked value. Whatever in it is still the object it was at first is restored in place.

    So `buffer = state["buffer"]` stays valid, and an entry that the loop has replaced is replaced
    again, without writing into whatever stood there first.
    """

    def __init__(self, name: str, value: Any, device: torch.device) -> None:
        self.name = name
        self.value = value
        self.device = device
        self._first = dict(_parts(value, ()))
        fix = f'put it in a dict, as in state={{"{name}": ...}}, and change it there'
        require(self._first, f"{name} is a {type(value).__name__}, which cannot be restored; {fix}")
        self.replaced: dict[Place, str] = {}  # with the type of the device that each was on
        self.is_strict = True  # or else what cannot be saved here is left to variables.py

    @property
    def objects(self) -> dict[Place, Any]:
        """The modules, optimizers, weights and so on, by their places in a checkpoint."""
        return {
            (self.name, *place): part
            for place, part in self._first.items()
            if hasattr(part, "state_dict") or getattr(part, "requires_grad", False)
        }

    def arrays_in_place(self) -> list[Any]:
        """Those that a load fills, since they still stand where they stood at first."""
        arrays = (item for item in self._first.items() if isinstance(item[1], Tensor | np.ndarray))
        return [array for place, array in arrays if saved_at(self.value, place) is array]

    def state_dict(self) -> Any:
        self.replaced = {}
        return self._encode(self.value, ())

    def load_state_dict(self, state: Any) -> None:
        self._restore(self.value, state, ())

    def _encode(self, value: Any, place: Place | None) -> Any:
        """`place` is None inside a state_dict(), whose owner does its own restoring."""
        if type(value) in SCALARS:
            return value
        try:
            return self._encode_more(value, place)
        except UserError:
            if self.is_strict:
                raise
            return None

    def _encode_more(self, value: Any, place: Place | None) -> Any:
        if place is not None and has_own_state(value):
            fix = "make it before the loop starts, or keep its state_dict() there instead"
            require(place in self._first, f"{self._label(place)} was added in the loop; {fix}.")
            return self._encode(_get_state(value), None)
        if is_new := place is not None and self._first.get(place) is not value:
            device = value.device.type if isinstance(value, Tensor) else "cpu"
            if place in self._first or device != "cpu":
                self.replaced[place] = device  # type: ignore[index]
            if isinstance(value, Tensor) and self.device.type == "cpu":
                self.replaced[_RUNS_DEVICE] = "cpu"
        if isinstance(value, Tensor):
            is_weight = value.is_leaf and (value.requires_grad or isinstance(value, Parameter))
            return _encode_weight(value) if is_new and is_weight else value
        if isinstance(value, np.ma.MaskedArray):
            arrays = {"data": np.asarray(value.data), "mask": np.ma.getmaskarray(value)}
            return {KIND: "masked"} | {name: _encode_array(part) for name, part in arrays.items()}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcU":
            return _encode_array(value)
        if isinstance(value, dict):
            encoded = copy.copy(value) if type(value) in (OrderedDict, Counter) else {}
            encoded.clear()  # the copy is for a module's _metadata
            for key, item in value.items():
                key = _plain_key(key)
                self._check(key, place)
                encoded[key] = self._encode(item, _below(place, key))
            if is_new and (factory := getattr(value, "default_factory", None)):
                if factory in DEFAULTS.values():
                    return {KIND: "defaultdict", "items": encoded, "factory": factory.__name__}
                fix = "Make it before the loop starts, or let its default be a class such as list."
                is_made_again = place and self._is_in_a_table(place)
                require(is_made_again, f"cannot save the default of {self._label(place)}. {fix}")
            return encoded
        if type(value) is list and set(map(type, value)) <= {*SCALARS}:
            return list(value)
        if isinstance(value, list | tuple | deque | set) and not isinstance(value, torch.Size):
            items = sorted(value, key=repr) if isinstance(value, set) else value
            parts = [self._encode(item, _below(place, i)) for i, item in enumerate(items)]
            if type(value) in (list, tuple):
                return type(value)(parts)
            kind = f"{type(value).__module__}:{type(value).__qualname__}"
            fields = getattr(value, "_fields", None)
            maxlen = getattr(value, "maxlen", None)
            fix = "define its class at the top level of a module, under its own name"
            require(fields or _named(kind), f"cannot save {self._label(place)}; {fix}.")
            return {KIND: kind, "items": parts, "fields": fields, "maxlen": maxlen}
        self._check(value, place)
        return value

    def _is_in_a_table(self, place: Place) -> bool:
        """Whether a defaultdict from before the loop makes what stands there."""
        return any(
            isinstance(self._first.get(place[:n]), defaultdict) for n in range(len(place) + 1)
        )

    def _check(self, value: Any, place: Place | None) -> None:
        if type(value) in (int, str) or _loads_safely(value):
            return
        raise UserError(
            f"cannot save {self._label(place)}: it holds a {type(value).__name__}. Keep to "
            "numbers, strings, arrays, tensors, and lists and dicts of them, or give the object "
            "state_dict() and load_state_dict()."
        )

    def _label(self, place: Place | None) -> str:
        if place is None:
            return f"the state_dict() in {self.name}"
        return self.name + "".join(f"[{key!r}]" for key in place)

    def _restore(self, current: Any, saved: Any, place: Place | None) -> Any:
        if has_own_state(current) and saved is not None:
            _set_state(current, self._restore(None, saved, None))
            return current
        value = self._rebuild(current, saved, place)
        is_new = place is not None and (place in self.replaced or place not in self._first)
        has_moved = _RUNS_DEVICE in self.replaced and self.device.type != "cpu"
        if is_new and has_moved and isinstance(value, Tensor):  # it was on the CPU, as all were
            return _moved(value, current.device if isinstance(current, Tensor) else self.device)
        if place in self.replaced:
            return value if self.replaced[place] == "cpu" else _moved(value, self.device)
        if place not in self._first or not isinstance(current, CONTAINERS) or value is None:
            return value
        _fill(current, value)
        return current

    def _rebuild(self, current: Any, saved: Any, place: Place | None) -> Any:
        """A new value like `saved`, whose parts are restored from those of `current`."""
        kind = saved.get(KIND) if isinstance(saved, dict) else None
        if kind in ("array", "scalar"):
            array = np.array(np.asarray(saved["values"]), saved["dtype"]).reshape(saved["shape"])
            array = np.asfortranarray(array) if saved.get("is_transposed") else array
            return array if kind == "array" else array[()]
        if kind == "masked":
            return np.ma.array(**{k: self._rebuild(None, saved[k], None) for k in ("data", "mask")})
        if kind == "weight":
            weight = Parameter(saved["values"]) if saved["is_parameter"] else saved["values"]
            weight.grad = saved["grad"]
            return weight.requires_grad_(saved["requires_grad"])
        if kind == "defaultdict":
            current = defaultdict(DEFAULTS[saved["factory"]])
            saved = saved["items"]
            kind = None
        if isinstance(saved, dict) and kind is None:
            value = copy.copy(current if isinstance(current, dict) else saved)  # keeps its type
            value.clear()
            for key, item in saved.items():
                value[key] = self._restore(_part(current, key), item, _below(place, key))
            return value
        if kind is None and type(saved) not in (list, tuple):
            return saved
        if type(saved) is list and set(map(type, saved)) <= {*SCALARS}:
            return list(saved)
        parts = list(current) if isinstance(current, list | tuple | deque) else []
        items = [
            self._restore(parts[i] if i < len(parts) else None, item, _below(place, i))
            for i, item in enumerate(saved["items"] if kind else saved)
        ]
        cls = _named(kind, saved["fields"]) if kind else type(saved)
        require(cls, f"{self._label(place)} was saved as a {kind}, which this code does not have")
        if issubclass(cls, deque):
            return cls(items, saved["maxlen"])
        return cls(*items) if hasattr(cls, "_fields") else cls(items)


def saved_at(state: Any, place: Place) -> Any:
    """What a checkpoint holds at that place, or None."""
    for key in place:
        try:
            is_wrapped = isinstance(state, dict) and KIND in state
            state = state["items"][key] if is_wrapped else state[key]
        except (LookupError, TypeError):
            return None
    return state


def dotted(place: Place) -> str:
    return ".".join(map(str, place))


def _below(place: Place | None, key: Any) -> Place | None:
    return None if place is None else (*place, key)


def _parts(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    """All that can be restored in place."""
    if has_own_state(value) or isinstance(value, CONTAINERS):
        yield place, value
    if isinstance(value, dict | list | tuple | deque) and not has_own_state(value):
        if type(value) is list and set(map(type, value)) <= {*SCALARS}:
            return
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts(item, (*place, key))


def _part(current: Any, key: Any) -> Any:
    if isinstance(current, defaultdict) and current.default_factory and key not in current:
        return current.default_factory()  # so that a nested one comes back as what it was
    return current.get(key) if isinstance(current, dict) else None


def _fill(current: Any, value: Any) -> None:
    if isinstance(current, Tensor | np.ndarray):
        if current.shape != value.shape:
            raise ValueError(f"a shape of {list(value.shape)} has become {list(current.shape)}.")
        if isinstance(current, Tensor):
            current.detach().copy_(value)
        elif current.flags.writeable:
            current[...] = value
        return
    current.clear()
    (current.update if isinstance(current, dict | set) else current.extend)(value)


def _plain_key(key: Any) -> Any:
    """NumPy's numbers hash as Python's do."""
    if isinstance(key, tuple):
        return tuple(map(_plain_key, key))
    return key.item() if isinstance(key, np.generic) else key


def _encode_array(value: np.ndarray | np.generic) -> dict[str, Any]:
    is_small = value.size <= SMALL_ARRAY or value.dtype.kind == "U"
    values = value.tolist() if is_small else torch.from_numpy(np.require(value, None, ["C", "W"]))
    kind = "array" if isinstance(value, np.ndarray) else "scalar"
    encoded = {KIND: kind, "dtype": value.dtype.str, "shape": value.shape, "values": values}
    is_transposed = value.flags.f_contiguous and not value.flags.c_contiguous  # sums follow that
    return encoded | ({"is_transposed": True} if is_transposed else {})


def _encode_weight(weight: Tensor) -> dict[str, Any]:
    kind = {"is_parameter": isinstance(weight, Parameter), "requires_grad": weight.requires_grad}
    return {KIND: "weight", "values": weight, "grad": weight.grad} | kind


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    """A weight must stay a leaf."""
    moved = tensor.detach().to(device)
    moved = Parameter(moved) if isinstance(tensor, Parameter) else moved
    moved.grad = None if tensor.grad is None else tensor.grad.to(device)
    return moved.requires_grad_(tensor.requires_grad)


@cache
def _named(kind: str, fields: tuple[str, ...] | None = None) -> Any:
    """The container class of that name. A named tuple's is made anew if it cannot be imported."""
    with suppress(ImportError, AttributeError, ValueError, TypeError):
        cls = pkgutil.resolve_name(kind)
        return cls if issubclass(cls, list | tuple | deque | set) else None
    module, _, name = kind.partition(":")
    return namedtuple(name.rpartition(".")[2], fields, module=module) if fields else None


def _loads_safely(value: Any) -> bool:
    if type(value) is tuple and all(type(item) in (int, float, str, bool) for item in value):
        return True
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
    except (pickle.PicklingError, TypeError, AttributeError):
        return False
    buffer.seek(0)
    return not torch.serialization.get_unsafe_globals_in_checkpoint(buffer)


def _get_state(owner: Any) -> Any:
    return generator_state(owner) if isinstance(owner, GENERATORS) else full_state(owner)


def _set_state(owner: Any, state: Any) -> None:
    (set_generator_state if isinstance(owner, GENERATORS) else load_full_state)(owner, state)
