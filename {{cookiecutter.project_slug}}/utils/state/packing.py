"""Any values, as tensors that a checkpoint can hold, and back again.

They are pickled together, so what they share stays shared. An object from before the loop goes
only by its name, since a resume makes it again. The pickle is stored as a tensor of bytes, so the
checkpoint still opens with `weights_only=True`.
"""

import io
import math
import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import GeneratorType
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from ..base.errors import UserError
from ..records.redact import blank
from ..training.tensors import is_sharded
from . import interpreter
from .digests import as_array
from .kinds import Kind, kind_of
from .passes import Pass
from .randomness import Loaders

ACTIVATION = 16 << 20  # bytes; a larger result of a forward pass is never stored
OWN_FILE = 1 << 20  # bytes; a larger array is not copied into the pickle
CHECKED_TEXTS = 200  # so many of a value's strings are searched for secrets


class TooLarge(Exception):
    pass


class Item(NamedTuple):
    value: Any
    most_bytes: float = math.inf
    is_strict: bool = False  # it may not hold a bystander
    is_own_copy: bool = False  # it is a tensor's contents, and so no view of that tensor


@dataclass
class Context:
    """What both ways need to know about the process."""

    objects: Mapping[str, Any]  # by name, those that go only by their names
    loaders: Loaders
    device: torch.device
    translate: Callable[[str], str]  # a path into a form that fits any attempt, or back


class Lost:
    """Takes the place of a value that was not saved. Only a use of it stops the run."""

    def __init__(self, stop: Callable[[], NoReturn], is_in_doubt: bool = False) -> None:
        self._stop = stop
        self.is_in_doubt = is_in_doubt  # it was saved, but new settings have changed it too

    def _use(self, *_: object, **__: object) -> NoReturn:
        self._stop()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name in ("state_dict", "requires_grad"):  # code only asks
            raise AttributeError(name)
        self._stop()

    def __deepcopy__(self, _memo: object) -> "Lost":
        return self

    def __reduce__(self) -> Any:
        return type(None), ()

    @classmethod
    def __torch_function__(cls, _f: Any, _t: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        given += [one for pack in given if type(pack) in (list, tuple) for one in pack]
        next(one for one in given if type(one) is cls)._stop()


_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor"
_USES = "call bool len iter next getitem setitem contains enter str format int float index neg abs"
for _name in f"{_USES} array fspath eq ne lt le gt ge {_OPERATORS}".split():
    setattr(Lost, f"__{_name}__", Lost._use)
for _name in _OPERATORS.split():
    setattr(Lost, f"__r{_name}__", Lost._use)


def pack(
    items: Sequence[Item], context: Context, iterators: Mapping[int, str]
) -> tuple[dict[str, Any], dict[int, Exception]]:
    """Returns the packed items, and by number the errors of those that had to be left out.

    `iterators` names by id those from before the loop, which a resume brings to their places.
    """
    errors: dict[int, Exception] = {}
    while True:  # an error spoils the pickle, which is then made again without that item
        packer = _Packer(context, iterators)
        known_errors = len(errors)
        for number, item in enumerate(items):
            try:
                if number not in errors:
                    packer.add(item)
            except Exception as error:
                errors[number] = error.with_traceback(None)
        if len(errors) == known_errors:
            return packer.result(), errors


def as_tensor(data: Any) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8))


def _storage(tensor: Any) -> Any:
    """The same for a tensor and its views. None if it is of an unusual sort."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    if is_plain and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested):
        return tensor.device, tensor.untyped_storage().data_ptr()
    return None


class _Memory(NamedTuple):
    """Behind a tensor: a known tensor's name, or else the number of a stored one."""

    place: str | int
    device: str


class _Packer(pickle.Pickler):
    def __init__(self, context: Context, iterators: Mapping[int, str]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5, buffer_callback=self._take_buffer)
        self._context = context
        self._iterators = iterators
        self._names = {id(value): name for name, value in context.objects.items()}
        self._memories: dict[Any, str | int] = {
            _storage(value): name for name, value in context.objects.items() if _storage(value)
        }
        self._tensors: list[Tensor] = []
        self._buffers: list[Tensor] = []

    def add(self, item: Item) -> None:
        self._item = item
        self._room = item.most_bytes + self._file.tell()
        self._texts = 0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that itertools will stop being picklable
            self.dump(item.value)
        self._take_room(0)

    def result(self) -> dict[str, Any]:
        """Each tensor has a key of its own, so one that all ranks share is stored once."""
        stored: dict[str, Any] = {
            "pickle": as_tensor(self._file.getbuffer()),
            "device": str(self._context.device),
        }
        stored |= {f"tensor {number}": one for number, one in enumerate(self._tensors)}
        stored |= {f"buffer {number}": one for number, one in enumerate(self._buffers)}
        return stored | {"buffers": len(self._buffers)}

    def _take_room(self, size: int) -> None:
        self._room -= size
        if self._room < self._file.tell():
            raise TooLarge("it is too large")

    def _take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Returns whether it goes into the pickle."""
        data = buffer.raw()
        if data.nbytes < OWN_FILE or data.readonly:
            self._take_room(0)
            return True
        self._take_room(data.nbytes)
        self._buffers.append(as_tensor(data))
        return False

    def persistent_id(self, value: Any) -> Any:
        cls = type(value)
        if cls is int or cls is float:
            return None
        if cls is str or issubclass(cls, PurePath):
            return self._text(value)
        if cls is Lost:
            return ("lost",)
        if id(value) in self._names:
            return "known", self._names[id(value)].encode()
        if cls is list and (numbers := as_array(value)) is not None:
            return "numbers", id(value), numbers
        if cls is _Memory:
            place = value.place.encode() if isinstance(value.place, str) else value.place
            return "memory", place, value.device
        if cls is Pass or cls is GeneratorType:
            return self._iterator(value)
        if cls not in (tuple, list, dict, bytes) and kind_of(value) is Kind.BYSTANDER:
            return self._lost(f"it holds a {cls.__name__}")
        return None

    def _lost(self, reason: str) -> Any:
        if self._item.is_strict:
            raise TypeError(reason)
        return ("lost",)

    def _text(self, value: Any) -> Any:
        text = str(value)
        self._texts += len(text) >= 8
        if 8 <= len(text) < 10_000 and self._texts < CHECKED_TEXTS and blank(text) != text:
            return self._lost("it holds a secret")
        if (portable := self._context.translate(text)) != text:
            return "path", portable.encode(errors="surrogateescape"), type(value) is not str
        return None

    def _iterator(self, iterator: Any) -> Any:
        name = self._iterators.get(id(iterator), "").encode()
        position = self._context.loaders.position_of(iterator)
        if position and (name or type(iterator) is Pass):
            return "pass", name or id(iterator), position
        state = interpreter.generator_state(iterator) if type(iterator) is not Pass else None
        if name and state is not None:
            return "generator", name, state
        return self._lost("it holds an iterator") if interpreter.is_ours(iterator) else None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Pass or is_sharded(value):
            raise TypeError(f"cannot save a {type(value).__name__}")
        if not isinstance(value, Tensor):
            return NotImplemented
        if value.grad_fn and value.nbytes > ACTIVATION:
            raise TooLarge("it is too large")
        if not _storage(value):
            return value.detach().__reduce_ex__(4) if value.grad_fn else NotImplemented
        plain = value.detach().resolve_conj()
        form = plain.dtype, plain.storage_offset(), tuple(plain.shape), plain.stride()
        role = type(value) if value.is_leaf else None, value.requires_grad
        grad = value.grad if value.is_leaf else None
        memory = self._memory(plain, self._item.is_own_copy and value is self._item.value)
        return _tensor, (memory, form, role, grad, dict(vars(value)))

    def _memory(self, tensor: Tensor, is_own_copy: bool) -> _Memory:
        place = self._memories.get(_storage(tensor))
        if place is None or (is_own_copy and isinstance(place, str)):
            storage = tensor.untyped_storage()
            self._take_room(storage.nbytes())
            # As it is, if it can be, so that the checkpoint holds a tracked tensor only once.
            is_whole = tensor.is_contiguous() and tensor.nbytes == storage.nbytes()
            self._tensors.append(tensor if is_whole else tensor.new_empty(0).set_(storage))
            place = len(self._tensors) - 1
            self._memories.setdefault(_storage(tensor), place)
        return _Memory(place, str(tensor.device))


def _tensor(memory: Any, form: Any, role: Any, grad: Any, attributes: dict[str, Any]) -> Any:
    if isinstance(memory, Lost):
        return memory
    dtype, *layout = form
    cls, requires_grad = role
    tensor = torch.empty(0, dtype=dtype, device=memory.device)
    tensor.set_(memory.untyped_storage(), *layout)
    tensor = nn.Parameter(tensor, False) if cls is nn.Parameter else tensor
    tensor.requires_grad_(requires_grad)
    if cls is None:
        tensor.register_hook(_refuse_a_backward_pass)
        with torch.enable_grad():
            return tensor.clone()
    tensor.grad = grad
    vars(tensor).update(attributes)
    return tensor


def _refuse_a_backward_pass(_gradient: Tensor) -> NoReturn:
    raise UserError(
        "backward() goes through a tensor from before the stop, whose graph cannot be saved. Call "
        "backward() in each step, and let the gradients add up."
    )


class Unpacker(pickle.Unpickler):
    """Call `bring_iterators_back` once the items are in their places."""

    def __init__(self, packed: dict[str, Any], context: Context) -> None:
        buffers = [packed[f"buffer {number}"].numpy() for number in range(packed["buffers"])]
        super().__init__(io.BytesIO(packed["pickle"].numpy()), buffers=buffers)
        self._packed = packed
        self._context = context
        self._is_spoilt = False
        self._made: dict[Any, Any] = {}
        self._waiting: dict[Any, tuple[str, Any, Any]] = {}  # iterators, each with its state

    def next_item(self, lost: Lost) -> Any:
        """`lost` takes the place of whatever cannot be made again."""
        self._lost = lost
        if not self._is_spoilt:
            with suppress(Exception):
                return self.load()
        self._is_spoilt = True
        return lost

    def persistent_load(self, pid: Any) -> Any:
        how, *facts = pid
        if how == "path":
            text = self._context.translate(facts[0].decode(errors="surrogateescape"))
            return Path(text) if facts[1] else text
        if how == "lost":
            return self._lost
        place = facts[0]
        if isinstance(place, bytes):
            if place.decode() not in self._context.objects:
                return self._lost
            found = self._context.objects[place.decode()]
        else:
            if (how, place) not in self._made:
                self._made[how, place] = self._make(how, place, facts[1])
            found = self._made[how, place]
        if how in ("pass", "generator"):
            self._waiting[place] = how, found, facts[1]
        return found

    def _make(self, how: str, number: int, detail: Any) -> Any:
        if how == "numbers":
            return list(detail)
        if how == "pass":
            return Pass.__new__(Pass)
        tensor = self._packed[f"tensor {number}"]
        with suppress(RuntimeError, AssertionError):  # that card is not here
            if detail != self._packed["device"]:
                return tensor.to(detail)
        return tensor.to(self._context.device)

    def bring_iterators_back(self) -> list[Any]:
        """A pass starts workers, which must find the dataset as it was."""
        waiting = list(self._waiting.values())
        self._waiting = {}
        for how, iterator, state in waiting:
            if how == "pass":
                self._context.loaders.reopen(state, iterator)
            else:
                interpreter.set_generator_state(iterator, state)
        return [iterator for _, iterator, _ in waiting]
