"""Telling which examples are copies of each other, without decoding or augmenting them."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from utils.training.tensors import as_bytes

ID_KEYS = ("id", "idx", "index")  # of an item that is a dict
USUAL_NAMES = ("inputs", "data", "images", "x", "X")
PIECE = 1 << 14  # bytes of a file
CHUNK = 1 << 16  # values that are hashed at once, which then fit in the CPU's cache


def originals_of(dataset: Any) -> Any:
    """What its examples are made from, if it holds that as `originals` or as a usual array."""
    held = getattr(dataset, "originals", None)
    for name in USUAL_NAMES if hasattr(dataset, "targets") else ():  # or else its items are read
        array: Any = getattr(dataset, "__dict__", {}).get(name)
        held = array if held is None and _is_array(array) and array.ndim > 1 else held
    if held is None or len(held) != len(dataset):
        return None
    held = held.to_numpy() if hasattr(held, "to_numpy") else held  # of pandas
    return held if _is_array(held) else held.tolist() if hasattr(held, "tolist") else list(held)


def keys_of(examples: Any) -> np.ndarray:
    """A number for each example, which only its copies share, in any split and any run.

    They are an array with a row for each, or a list of files, or a list of items.
    """
    return _row_keys(examples) if _is_array(examples) else item_keys(examples)


def are_among(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A table of bits passes over most keys, since a search for each would be slow."""
    if not len(others):
        return np.zeros(len(keys), bool)
    size = np.uint64((1 << 24) - 3)
    is_marked = np.zeros(size, bool)
    is_marked[others % size] = True
    found = is_marked[keys % size]
    found[found] = np.isin(keys[found], others)
    return found


def first_of_each(keys: np.ndarray) -> np.ndarray:
    """The places of the examples that are no copy of an earlier one."""
    return np.arange(len(keys)) if not share_of_copies(keys) else np.sort(np.unique(keys, True)[1])


def share_of_copies(keys: np.ndarray) -> float:
    in_order = np.sort(keys)
    return float(np.count_nonzero(in_order[1:] == in_order[:-1]) / max(1, len(keys)))


def pieced_together(rows: Any) -> np.ndarray | None:
    """The keys of 500 rows that take each column from another example, if they have columns."""
    if getattr(rows, "ndim", 0) != 2:
        return None
    picks = np.random.RandomState(0).randint(len(rows), size=(500, rows.shape[1]))
    return _row_keys(rows[picks, np.arange(rows.shape[1])])


def item_keys(items: Any) -> np.ndarray:
    digests = (hashlib.sha256(_content(item)).digest()[:8] for item in items)
    return np.frombuffer(b"".join(digests), np.uint64)


def _is_array(value: Any) -> bool:
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return is_numeric or (torch.is_tensor(value) and value.layout == torch.strided)


def _content(item: Any) -> bytes:
    if isinstance(item, Mapping):
        item = [value for key, value in item.items() if key not in ID_KEYS]
    if isinstance(item, list | tuple):
        return b"\0".join(map(_content, item))
    if isinstance(item, Path) and item.is_file():
        return _sample_of(item)
    if isinstance(item, str | bytes | int | float | Path | None):
        return ascii(item).encode()
    item = as_bytes(item) if torch.is_tensor(item) else item
    is_plain = hasattr(item, "tobytes") and getattr(item, "dtype", None) != np.dtype(object)
    return item.tobytes() if is_plain else np.random.default_rng().bytes(16)  # like no other


def _row_keys(rows: Any) -> np.ndarray:
    """Sums the words of each row, each with a random factor of its own, modulo 2 ** 64."""
    if isinstance(rows, np.ndarray) and rows.dtype == np.uint64 and rows.ndim == 1:
        return rows  # they are keys already
    keys = np.empty(len(rows), np.uint64)
    factors = None
    step = 1 + CHUNK // max(1, np.prod(rows.shape[1:], dtype=int))
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step]
        raw = as_bytes(chunk) if torch.is_tensor(chunk) else np.ascontiguousarray(chunk).view("u1")
        raw = raw.reshape(len(chunk), -1)
        words = raw if raw.shape[1] % 4 else raw.view(np.uint32)
        if factors is None:
            factors = np.random.PCG64(0).random_raw(words.shape[1]) | np.uint64(1)
        # A round number ends in zero bits, which would waste those of the sum.
        keys[start : start + step] = (words ^ (words >> 16)).astype(np.uint64) @ factors
    return keys


def _sample_of(path: Path) -> bytes:
    """All of a small file. Of a larger one its size, and some of its start, middle and end."""
    size = path.stat().st_size
    pieces = [str(size).encode()]
    with path.open("rb") as file:
        for start in (0, size // 2, size - PIECE) if size > 3 * PIECE else range(0, size, PIECE):
            file.seek(start)
            pieces.append(file.read(PIECE))
    return b"".join(pieces)
