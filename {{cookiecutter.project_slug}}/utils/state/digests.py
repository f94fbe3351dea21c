"""A few numbers that tell whether a value has changed, and that are the same in every process."""

import os
import pickle
import warnings
import zlib
from array import array
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, GeneratorType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..training.seed import generator_state
from ..training.tensors import as_bytes, checksum, is_sharded
from .interpreter import held_iterators
from .kinds import FEW, Kind, attributes_of, is_an_iterator, kind_of
from .passes import Pass

WHOLE = 1 << 30  # bytes; of a larger array, only so many PIECES are looked at
PIECES = 64


class Digest(NamedTuple):
    """Floats stand apart, since other hardware may round them differently."""

    shape: Any
    structure: int  # with the strings and Python's whole numbers
    integers: int  # in arrays
    floats: int


def digest(value: Any, known: Mapping[int, str]) -> Digest:
    """Other objects that are `known` by their ids count only by their names."""
    sums = _Sums()
    with suppress(RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that itertools will stop being picklable
        _Reader(sums, known, value).dump(value)
    floats = zlib.crc32(sums.numbers, sums.floats)
    return Digest(_shape(value), sums.structure, sums.integers, floats)


def _shape(value: Any) -> Any:
    if isinstance(value, dict | list | tuple | deque | set | str):
        return (len(value),)
    is_an_array = not nn.parameter.is_lazy(value) and isinstance(value, Tensor | np.ndarray)
    return tuple(value.shape) if is_an_array else None


def as_array(numbers: list[Any]) -> np.ndarray | None:
    """A long list of NumPy's numbers, which pickle would take one by one, and slowly."""
    if len(numbers) <= FEW or not isinstance(numbers[0], np.number):
        return None
    return np.array(numbers) if len(set(map(type, numbers))) == 1 else None


class _Sums:
    def __init__(self) -> None:
        self.structure = self.integers = self.floats = 0
        self.numbers = array("d")

    def write(self, data: bytes) -> None:
        self.structure = zlib.crc32(data, self.structure)

    def add(self, values: Any) -> None:
        is_float = "float" in str(values.dtype) or "complex" in str(values.dtype)
        for piece in _pieces(values):
            if is_float:
                self.floats = zlib.crc32(_bytes_of(piece), self.floats)
            else:
                self.integers = zlib.crc32(_bytes_of(piece), self.integers)


def _pieces(values: Any) -> list[Any]:
    if values.nbytes <= WHOLE:
        return [values]
    if len(values) < PIECES:
        return [piece for row in values for piece in _pieces(row)]
    rows = max(1, len(values) * (WHOLE // 16) // values.nbytes // PIECES)
    return [values[start : start + rows] for start in range(0, len(values), len(values) // PIECES)]


def _bytes_of(values: Any) -> Any:
    if isinstance(values, np.ndarray):
        return np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    if values.device.type == "cpu":
        return as_bytes(values.resolve_conj())
    parts = values.detach().flatten().split(1 << 24)  # which bounds the memory that it takes
    return as_bytes(torch.stack([checksum(part) for part in parts]))


class _Reader(pickle.Pickler):
    """pickle goes through large containers quickly. `persistent_id` gives it their stand-ins."""

    def __init__(self, sums: _Sums, known: Mapping[int, str], top: Any) -> None:
        super().__init__(sums, protocol=4)
        self.fast = True  # so equal strings count alike, whether or not they are one object
        self._sums = sums
        self._known = known
        self._top = top
        self._seen: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> Any:
        cls = type(value)
        if cls is int or cls is bool or value is None or cls is bytes:
            return None
        if cls is str:  # data may move to another folder between two attempts
            return os.path.basename(value) if os.sep in value and " " not in value else None
        if cls is float:
            self._sums.numbers.append(value)
            return 0
        if id(value) in self._seen:
            return 1
        if id(value) in self._known and value is not self._top:
            return self._known[id(value)]
        if cls is tuple:
            return None
        self._seen[id(value)] = value
        if cls is list and (numbers := as_array(value)) is not None:
            return (numbers,)
        return None if cls is list or cls is dict else (self._stand_in(value),)

    def _stand_in(self, value: Any) -> Any:
        kind = kind_of(value)
        if isinstance(value, FunctionType | BuiltinFunctionType | type) or kind is Kind.BYSTANDER:
            return None
        if kind is Kind.ARRAY:
            return self._array(value)
        if kind is Kind.CONSTANT:
            return value.name if isinstance(value, PurePath) else _plain(value)
        if kind is Kind.GENERATOR:
            return generator_state(value)
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if kind is Kind.CONTAINER or isinstance(value, tuple):
            return dict(value) if isinstance(value, dict) else list(value)
        if kind is Kind.OBJECT:
            return list(attributes_of(value).values())
        if isinstance(value, Pass):
            return value.reading.taken
        with suppress(Exception):
            reduced = value.__reduce_ex__(4)
            return [list(one) if is_an_iterator(one) else one for one in reduced[1:]]
        return _position(value) if is_an_iterator(value) else None

    def _array(self, values: Any) -> Any:
        if isinstance(values, np.ndarray):
            if values.dtype.hasobject:
                return values.tolist()
            is_a_file = not values.flags.writeable and isinstance(values, np.memmap)
            if not is_a_file:
                self._sums.add(np.asarray(values))
            return values.shape
        if nn.parameter.is_lazy(values) or values.is_meta or values.is_nested:
            return None
        if values.layout != torch.strided:
            values = values.detach().to_sparse_coo().coalesce().values()
        elif values.is_quantized:
            values = values.int_repr()
        self._sums.add(values.to_local() if is_sharded(values) else values)
        return tuple(values.shape)


def _plain(constant: Any) -> Any:
    return constant.item() if isinstance(constant, np.number) else repr(constant)


def _position(iterator: Any) -> Any:
    """Of one that cannot be pickled: its counters, and those of the iterators that it reads."""
    found = held_iterators(iterator)
    if isinstance(iterator, GeneratorType):
        frame = iterator.gi_frame
        return frame and (frame.f_lasti, found, [*map(_identity, frame.f_locals.values())])
    return found, [one for one in getattr(iterator, "__dict__", {}).values() if type(one) is int]


def _identity(value: Any) -> Any:
    """A generator's variables may hold all of the data, so they are not read."""
    return value if kind_of(value) in (Kind.CONSTANT, Kind.GENERATOR) else id(value)
