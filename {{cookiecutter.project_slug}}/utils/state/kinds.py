"""The kinds of value that a script holds, the parts of each, and how a part is set."""

import argparse
import datetime
import enum
import functools
import gc
import numbers
import sys
from collections import deque
from functools import cache
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from .. import meters
from ..training.model import get_model_obj
from ..training.seed import GENERATORS, generator_state, is_private, set_generator_state
from . import interpreter
from .interpreter import Scope
from .passes import Pass

Key = tuple[str, Any]  # (".", an attribute), ("[", an item), or (where else it lies, its name)
CONTENTS = ("contents", "")  # all of an array, a generator or a container at once
ORDER = ("order", "")  # of a dict's keys
HOOKS = ("hooks", "")  # how many a module has
LONG_TEXT = 100_000  # characters, beyond which a string is data
FEW = 16
# What these modules define shows or records training, or stands for something outside the process.
BYSTANDERS = """_io _thread absl accelerate.tracking aim argparse click comet_ml concurrent
    contextlib h5py io lmdb logging matplotlib mlflow mmap multiprocessing neptune omegaconf os
    psutil queue rich socket sqlite3 subprocess tarfile tempfile tensorboard tensorboardX threading
    torch.autograd.profiler torch.cuda torch.distributed torch.profiler torch.utils.tensorboard
    tqdm types typing wandb weakref zipfile"""
CONSTANTS: tuple[type, ...] = (numbers.Number, np.generic, str, bytes, type(None), PurePath, range)
CONSTANTS += (enum.Enum, datetime.date, datetime.timedelta, torch.dtype, torch.device)
TORCH_PLUMBING = ("torch.nn.", "torch.utils.data.", "torch._dynamo.", "torch.distributed.")
_MODULE_PLUMBING = vars(nn.Module()).keys() - {"training"}


class Kind(enum.Enum):
    CONSTANT = enum.auto()  # it cannot change, as with a number
    BYSTANDER = enum.auto()  # it has no effect on training, as with a progress bar
    ARRAY = enum.auto()
    GENERATOR = enum.auto()  # of random numbers
    CONTAINER = enum.auto()
    OBJECT = enum.auto()  # its state is in its attributes
    SEALED = enum.auto()  # it can only be replaced as a whole, as with a tuple or a DataFrame


class Absent:
    """Stands for a part that is not there."""


def kind_of(value: Any) -> Kind:
    cls: type = type(value)
    kind = _kind_of_class(cls)
    if value is Absent:
        return Kind.CONSTANT
    if kind is Kind.CONSTANT:
        return Kind.SEALED if cls in (str, bytes) and len(value) > LONG_TEXT else kind
    if cls in (tuple, torch.Size) and len(value) <= FEW:
        return Kind.CONSTANT if all(kind_of(one) is Kind.CONSTANT for one in value) else kind
    if cls is FunctionType:
        return kind if interpreter.is_the_users(value.__code__.co_filename) else Kind.SEALED
    if issubclass(cls, type):
        is_open = is_the_users(value) and not issubclass(value, enum.Enum)
        return Kind.OBJECT if is_open else Kind.SEALED
    is_global = kind is Kind.GENERATOR and not is_private(value)  # randomness.py saves those
    return Kind.BYSTANDER if is_global or interpreter.is_ours(value) else kind


@cache
def _kind_of_class(cls: type) -> Kind:
    with_attributes = (nn.Module, Optimizer, DataLoader, Dataset, Sampler, argparse.Namespace)
    rules: list[tuple[Any, Kind]] = [
        (CONSTANTS, Kind.CONSTANT),
        ((Tensor, np.ndarray), Kind.ARRAY),
        (GENERATORS, Kind.GENERATOR),
        ((dict, list, deque, set), Kind.CONTAINER),
        ((tuple, Pass), Kind.SEALED),
        ((ModuleType, IterableDataset), Kind.BYSTANDER),  # a stream finds its place by itself
        (with_attributes, Kind.OBJECT),
        ((SimpleNamespace, DictConfig, Scope), Kind.OBJECT),
        ((FunctionType, MethodType, functools.partial), Kind.OBJECT),
    ]
    if kind := next((kind for bases, kind in rules if issubclass(cls, bases)), None):
        return kind
    if _file_of(cls).startswith(interpreter.MACHINERY) and cls.__module__ != meters.__name__:
        return Kind.OBJECT if "__wrapped__" in vars(cls) else Kind.BYSTANDER  # a run.loader
    if hasattr(cls, "state_dict"):
        return Kind.OBJECT
    bases = [cls, *(b for b in cls.__mro__[1:-1] if b.__module__ not in ("typing", "contextlib"))]
    bystanders = tuple(f"{name}." for name in BYSTANDERS.split())
    if any(f"{base.__module__}.".startswith(bystanders) for base in bases):
        return Kind.BYSTANDER
    if is_the_users(cls) or any(base.__name__ == "Env" for base in bases):  # whose pickle is empty
        return Kind.OBJECT
    pickling = ("__reduce__", "__reduce_ex__", "__getstate__", "__next__")
    has_own_way = any(name in vars(base) for base in bases for name in pickling)
    return Kind.OBJECT if cls.__dictoffset__ and not has_own_way else Kind.SEALED


def _file_of(cls: type) -> str:
    return getattr(sys.modules.get(cls.__module__), "__file__", None) or "<frozen>"


@cache
def is_the_users(cls: type) -> bool:
    return cls.__module__ in ("__main__", meters.__name__) or interpreter.is_the_users(
        _file_of(cls)
    )


def is_an_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__")


def items_of(container: Any) -> dict[Key, Any]:
    pairs = container.items() if isinstance(container, dict) else enumerate(container)
    return {("[", key): item for key, item in pairs}


def attributes_of(value: Any) -> dict[Key, Any]:
    """All that leads on from a value, apart from a container's items."""
    cls: type = type(value)
    if issubclass(cls, Scope):
        names = (name for name in value.variables if name.isidentifier() and name[:2] != "__")
        return {("variable", name): value.variables[name] for name in names}
    if issubclass(cls, nn.Module):
        return _parts_of_a_module(value)
    if issubclass(cls, DictConfig):
        return _parts_of_a_config(value)
    found = _own_attributes(value)
    parts = {(".", name): part for name, part in found.items()}
    if cls is FunctionType:
        cells = (cell for cell in _cells(value).items() if gc.get_referents(cell[1]))
        parts |= {("cell", name): cell.cell_contents for name, cell in cells}
    return parts


def _own_attributes(value: Any) -> dict[str, Any]:
    cls: Any = type(value)
    if issubclass(cls, Tensor):
        grad = value.grad if value.is_leaf else None
        return {"dtype": value.dtype, "requires_grad": value.requires_grad, "grad": grad}
    if "__wrapped__" in vars(cls):
        return {"__wrapped__": value.__wrapped__}
    if cls is MethodType:
        return {"__self__": value.__self__}
    if cls is functools.partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    space = getattr(value, "__dict__", {})
    found = {} if space is value else {n: v for n, v in space.items() if str(n)[:2] != "__"}
    if issubclass(cls, type):
        return {name: part for name, part in found.items() if not hasattr(type(part), "__get__")}
    if cls is FunctionType:
        return found | {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
    if issubclass(cls, Optimizer):  # a new scheduler wraps step(), only to see that it is called
        return {name: part for name, part in found.items() if name not in ("step", "_opt_called")}
    if cls.__module__.startswith(TORCH_PLUMBING):
        return {name: part for name, part in found.items() if name[0] != "_"}
    return found | {name: getattr(value, name) for name in _slots(cls) if hasattr(value, name)}


@cache
def _slots(cls: type) -> list[str]:
    names = (name for base in cls.__mro__ for name in vars(base).get("__slots__", ()))
    return [name for name in names if name[:2] != "__"]


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _parts_of_a_config(config: DictConfig) -> dict[Key, Any]:
    """As they are written, since a reference such as ${now:} may give another value each time."""
    nodes = config._content if isinstance(config._content, dict) else {}
    values = {k: n if isinstance(n, DictConfig) else n._value() for k, n in nodes.items()}
    return items_of({key: value for key, value in values.items() if not isinstance(value, list)})


def _parts_of_a_module(module: nn.Module) -> dict[Key, Any]:
    parts: dict[Key, Any] = {("_modules", name): one for name, one in module._modules.items()}
    if get_model_obj(module) is not module:  # the rest is the business of DDP or torch.compile
        return parts
    own = _own_attributes(module).items()
    parts |= {(".", name): part for name, part in own if name not in _MODULE_PLUMBING}
    for table in ("_parameters", "_buffers"):
        parts |= {(table, name): one for name, one in getattr(module, table).items()}
    if unsaved := module._non_persistent_buffers_set:
        parts[".", "_non_persistent_buffers_set"] = unsaved
    weights = [weight for weight in module._parameters.values() if weight is not None]
    if not any(map(nn.parameter.is_lazy, weights)):  # which take their hooks away themselves
        hooks = [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks]
        parts[HOOKS] = sum(map(len, hooks + [weight._backward_hooks or () for weight in weights]))
    return parts


def contents_of(value: Any) -> Any:
    """What `set_part` needs to fill an array, a generator or a container again."""
    if isinstance(value, GENERATORS):
        return generator_state(value)
    if isinstance(value, np.ndarray):
        return np.asarray(value) if isinstance(value, np.memmap) else value.view()
    if isinstance(value, Tensor):
        return value.detach()
    return dict(value) if isinstance(value, dict) else list(value)


def set_part(owner: Any, key: Key, value: Any) -> None:
    how, name = key
    if key == CONTENTS:
        _fill(owner, value)
    elif key == ORDER:
        if list(owner) != value:
            _fill(owner, {name: owner[name] for name in value if name in owner} | dict(owner))
    elif how == "variable":
        owner.assign(name, value)
    elif how == "cell":
        _cells(owner)[name].cell_contents = value
    elif how != ".":
        _set_item(owner if how == "[" else getattr(owner, how), name, value)
    elif isinstance(owner, Tensor) and name == "dtype":
        owner.data = owner.data.to(value)
    elif isinstance(owner, type):
        setattr(owner, name, value)
    elif name in getattr(owner, "__dict__", ()):
        _set_item(vars(owner), name, value)
    else:
        object.__setattr__(owner, name, value)  # also for a frozen dataclass


def _set_item(owner: Any, name: Any, value: Any) -> None:
    if value is Absent:
        owner.pop(name, None)
    else:
        owner[name] = value


def _fill(owner: Any, contents: Any) -> None:
    if isinstance(owner, GENERATORS):
        set_generator_state(owner, contents)
    elif isinstance(owner, np.ndarray):
        if owner.flags.writeable:  # or else it is a view of an array that is filled too
            owner[...] = contents.reshape(owner.shape)
    elif isinstance(owner, Tensor):
        _fill_tensor(owner, contents)
    else:
        owner.clear()
        (owner.update if isinstance(owner, dict | set) else owner.extend)(contents)


def _fill_tensor(tensor: Any, values: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        tensor.materialize(values.shape)
    if (tensor.shape, tensor.dtype) != (values.shape, values.dtype) or tensor.is_sparse:
        tensor.data = values.to(tensor.device)
    elif 0 not in tensor.stride():  # or else it is an expanded view, whose base is filled too
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(values)
