"""Telling cheaply whether a value has changed: its kind, its parts, and a mark of its contents."""

import gc
import sys
import zlib
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from types import FunctionType, GeneratorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from .. import meters
from ..training.model import get_model_obj
from ..training.seed import GENERATORS, generator_state, is_private, state_digest
from . import interpreter
from .passes import Pass
from .plain import SCALARS

Key = tuple[str, Any]  # (".", an attribute's name) or ("[", an item's key)
SAMPLE = 4096  # of a larger array, so many values are looked at
# What these modules define shows or records training, and has no effect on it.
BYSTANDERS = """_io _thread aim comet_ml concurrent contextlib datetime io logging matplotlib mlflow
    multiprocessing neptune omegaconf queue rich subprocess tempfile tensorboard tensorboardX
    threading torch.autograd.profiler torch.cuda torch.profiler torch.utils.tensorboard tqdm
    re types typing wandb weakref"""
_MODULE_PLUMBING = vars(nn.Module()).keys() - {"training"}


class Kind(Enum):
    IGNORED = auto()
    SCALAR = auto()
    ARRAY = auto()
    GENERATOR = auto()  # of random numbers
    CONTAINER = auto()
    MODULE = auto()
    OBJECT = auto()  # of a class of the script's, or one that holds only its attributes
    STATEFUL = auto()  # an optimizer, a scheduler, or a library's object with a state_dict()
    ITERATOR = auto()
    FOREIGN = auto()  # any other object of a library's


def kind_of(value: Any) -> Kind:
    cls: type = type(value)
    kind = _kind_of_class(cls)
    if kind is Kind.GENERATOR and not is_private(value):
        return Kind.IGNORED
    if kind is Kind.STATEFUL and isinstance(value, DataLoader):  # Accelerate's only claims to be
        return Kind.OBJECT
    return Kind.IGNORED if kind is Kind.ITERATOR and interpreter.is_ours(value) else kind


@cache
def _kind_of_class(cls: type) -> Kind:
    modules = [f"{base.__module__}." for base in cls.__mro__ if base.__name__ != "Generic"]
    bystanders = tuple(f"{name}." for name in BYSTANDERS.split())
    rules: list[tuple[Any, Kind]] = [
        ((*SCALARS, bytes, complex, np.generic, torch.dtype), Kind.SCALAR),
        ((Tensor, np.ndarray), Kind.ARRAY),
        (GENERATORS, Kind.GENERATOR),
        ((dict, list, tuple, deque, set), Kind.CONTAINER),
        (nn.Module, Kind.MODULE),
        (Pass, Kind.ITERATOR),
        ((ModuleType, IterableDataset), Kind.IGNORED),  # a stream finds its place by itself
        ((torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler), Kind.STATEFUL),
        ((DataLoader, Dataset, Sampler, SimpleNamespace, FunctionType, type), Kind.OBJECT),
    ]
    if kind := next((kind for bases, kind in rules if issubclass(cls, bases)), None):
        return kind
    if any(module.startswith(bystanders) for module in modules):
        return Kind.IGNORED
    if _is_the_users(cls) or cls.__module__ in (meters.__name__, "argparse"):
        return Kind.OBJECT
    if _file_of(cls).startswith(interpreter.MACHINERY):
        return Kind.OBJECT if hasattr(cls, "__wrapped__") else Kind.IGNORED  # a run.loader
    if hasattr(cls, "state_dict"):
        return Kind.STATEFUL
    return Kind.ITERATOR if hasattr(cls, "__next__") else Kind.FOREIGN


def _file_of(cls: type) -> str:
    return getattr(sys.modules.get(cls.__module__), "__file__", None) or "<frozen>"


@cache
def _is_the_users(cls: type) -> bool:
    return cls.__module__ == "__main__" or interpreter.is_the_users(_file_of(cls))


@cache
def _slots(cls: type) -> list[str]:
    names = (name for base in cls.__mro__ for name in vars(base).get("__slots__", ()))
    return [name for name in names if name[:2] != "__"]


def _attributes(value: Any) -> dict[str, Any]:
    cls: type = type(value)
    own = {name: getattr(value, name) for name in _slots(cls) if hasattr(value, name)}
    return own | dict(getattr(value, "__dict__", {}))


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """What the module's state_dict() holds of its own, without its layers."""
    buffers = {
        n: b for n, b in module._buffers.items() if n not in module._non_persistent_buffers_set
    }
    return {n: tensor for n, tensor in (module._parameters | buffers).items() if tensor is not None}


def parts_of(value: Any, kind: Kind) -> dict[Key, Any]:
    """What leads on from a value. A library's private attributes are its own business."""
    if kind is Kind.CONTAINER:
        return {
            ("[", k): v for k, v in (value.items() if isinstance(value, dict) else enumerate(value))
        }
    if isinstance(value, FunctionType):
        return {
            ("cell", n): c.cell_contents for n, c in _cells(value).items() if gc.get_referents(c)
        }
    if isinstance(value, type):
        found = dict(vars(value)) if _is_the_users(value) else {}
        found = {n: v for n, v in found.items() if n[0] != "_" and not hasattr(v, "__get__")}
    elif isinstance(value, Tensor):
        found = {"requires_grad": value.requires_grad, "dtype": value.dtype}
    elif kind is Kind.FOREIGN:
        found = {n: v for n, v in _attributes(value).items() if type(v) in (int, float)}
        found = {n: v for n, v in found.items() if n[0] != "_"}
        found |= {name: getattr(value, name) for name in ("__self__",) if hasattr(value, name)}
    elif kind in (Kind.MODULE, Kind.OBJECT):
        found = _own_attributes(value)
    else:
        found = {}
    return {(".", name): part for name, part in found.items()}


def _cells(function: FunctionType) -> dict[str, Any]:
    """Those of a closure. One of a function that is still running is among its variables."""
    if not function.__closure__ or not interpreter.is_the_users(function.__code__.co_filename):
        return {}
    running = {name for frame in interpreter.script_frames() for name in frame.f_code.co_cellvars}
    cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    return {name: cell for name, cell in cells if name not in running}


def _own_attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, nn.Module) and get_model_obj(value) is not value:
        return dict(value._modules)  # type: ignore[arg-type]
    if hasattr(type(value), "__wrapped__"):
        return {"__wrapped__": value.__wrapped__}
    cls: type = type(value)
    is_open = _is_the_users(cls) or cls.__module__ == meters.__name__
    found = {name: part for name, part in _attributes(value).items() if is_open or name[0] != "_"}
    if isinstance(value, nn.Module):
        found = {name: part for name, part in found.items() if name not in _MODULE_PLUMBING}
        return value._modules | found | value._parameters | value._buffers  # layers by their names
    if isinstance(value, Dataset):  # whose cache of examples would fill every checkpoint
        return {name: part for name, part in found.items() if "cache" not in name.lower()}
    return found


def get_part(owner: Any, key: Key) -> Any:
    how, name = key
    if how == "cell":
        return _cells(owner)[name].cell_contents
    if how == "[" and isinstance(owner, dict) and name not in owner:
        raise KeyError(name)  # and a defaultdict stays as it is
    return owner[name] if how == "[" else getattr(owner, name)


def set_part(owner: Any, key: Key, value: Any) -> None:
    how, name = key
    if how == "cell":
        _cells(owner)[name].cell_contents = value
    elif how == "[":
        owner[name] = value
    elif isinstance(owner, Tensor) and name == "dtype":
        owner.data = owner.data.to(value)
    elif isinstance(owner, Tensor | nn.Module | type):
        setattr(owner, name, value)
    else:
        object.__setattr__(owner, name, value)  # also for a frozen dataclass


def memory_of(array: Any) -> int | None:
    """The same for an array and all views of it."""
    while isinstance(array, np.ndarray):
        if not isinstance(array.base, np.ndarray | Tensor):
            return id(array)
        array = array.base
    with suppress(RuntimeError, NotImplementedError, ValueError):  # sparse, sharded or lazy
        return array.untyped_storage().data_ptr() or None
    return None


def array_mark(array: Any) -> Any:
    """A write through `.data` or NumPy leaves torch's count of writes as it is, so look too."""
    if isinstance(array, np.ndarray):
        is_read_only = not array.flags.writeable and array.base is not None  # as a mapped file is
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        stride = 1 + array.size // (64 * SAMPLE)
        return array.shape, is_read_only or zlib.crc32(np.asarray(flat[::stride]).tobytes())
    if nn.parameter.is_lazy(array) or memory_of(array) is None or array.is_quantized:
        return None
    writes = 0 if array.is_inference() else array._version
    array = array.detach()
    if array.numel() <= SAMPLE:
        values = array
    elif array.is_contiguous():  # in 64 runs, which is much quicker than value by value
        values = array.as_strided((64, SAMPLE // 64), (array.numel() // 64, 1))
    else:
        values = array[:0]
    values = values.resolve_conj().clone(memory_format=torch.contiguous_format).flatten()
    return array.shape, writes, zlib.crc32(values.view(torch.uint8).cpu().numpy().tobytes())


def deep_mark(value: Any, skip: Collection[int] = (), room: int = 2000) -> Iterator[Any]:
    """Marks of all that a value holds, or of an even sample. `skip` has ids and memories."""
    kind = kind_of(value)
    if kind is Kind.SCALAR:
        yield value if value == value else "nan"
    elif kind is Kind.IGNORED or id(value) in skip or isinstance(value, Dataset | type):
        return
    elif kind is Kind.ARRAY:
        if memory_of(value) not in skip:
            yield Kind.ARRAY, array_mark(value)
    elif kind is Kind.GENERATOR:
        yield Kind.ARRAY, state_digest(generator_state(value))
    elif room:
        items = _contents(value, kind)
        yield len(items)
        if set(map(type, items)) <= set(SCALARS):
            yield tuple(items)
            return
        sample = items[:: 1 + len(items) // min(room, 200)] + items[200:][-1:]
        for item in sample:
            yield from deep_mark(item, skip, room // (len(sample) + 1))


def _contents(value: Any, kind: Kind) -> list[Any]:
    if kind is Kind.CONTAINER:
        return [*value, *value.values()] if isinstance(value, dict) else list(value)
    if kind is Kind.FOREIGN and not callable(value):  # also what an object written in C holds
        return gc.get_referents(value)
    return list(_attributes(value).values())


def iterator_mark(iterator: Any) -> Any:
    """One that does not say where it stands is taken to have moved."""
    if isinstance(iterator, Pass):
        return iterator.reading.taken
    if hasattr(iterator, "__length_hint__"):
        return iterator.__length_hint__()
    if isinstance(iterator, GeneratorType) and (frame := iterator.gi_frame):
        is_in_a_for = any(hasattr(held, "__next__") for held in gc.get_referents(iterator, frame))
        read = interpreter.read_from(frame.f_code, max(0, interpreter.position(frame)))
        values = [value for name, value in frame.f_locals.items() if name in read]
        return object() if is_in_a_for else [*deep_mark(values)]
    return None if isinstance(iterator, GeneratorType) else object()
