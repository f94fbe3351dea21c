"""Telling which examples are copies of each other, without decoding or augmenting them."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from utils.training.tensors import as_bytes

ID_KEYS = ("id", "idx", "index")  # of an item that is a dict
USUAL_NAMES = ("inputs", "data", "images", "x", "X")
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


def keys_of(parts: Sequence[Any]) -> list[np.ndarray]:
    """A number for each example, which only its copies share, in any of the parts.

    A part is an array with a row for each example, or a list of files, or a list of items.
    """
    if all(isinstance(part, list) and isinstance(part[0], Path) for part in parts):
        keys = np.array(_file_keys([file for part in parts for file in part]), np.uint64)
        return np.split(keys, np.cumsum([len(part) for part in parts])[:-1])
    return [_row_keys(part) if _is_array(part) else item_keys(part) for part in parts]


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
    if isinstance(item, str | bytes | int | float | Path | None):
        return ascii(item).encode()
    item = as_bytes(item) if torch.is_tensor(item) else item
    is_plain = hasattr(item, "tobytes") and getattr(item, "dtype", None) != np.dtype(object)
    return item.tobytes() if is_plain else np.random.default_rng().bytes(16)  # like no other


def _row_keys(rows: Any) -> np.ndarray:
    """Sums the words of each row, each with a random factor of its own, modulo 2 ** 64."""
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


def _file_keys(files: list[Path]) -> list[int]:
    """Only files of one size are opened, and only those that also end alike are read whole."""
    marks: list[Any] = [file.stat().st_size if file.is_file() else file for file in files]
    for length in (4096, 1 << 62):
        counts = Counter(marks)
        pairs = zip(files, marks, strict=True)
        marks = [
            (mark, _tail(file, length)) if counts[mark] > 1 and mark != file else mark
            for file, mark in pairs
        ]
    numbers = {mark: number for number, mark in enumerate(marks)}
    return [numbers[mark] for mark in marks]


def _tail(path: Path, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - length))
        return hashlib.sha256(file.read()).digest()
