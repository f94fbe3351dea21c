"""Looking into a checkpoint without torch, to compare it or to read its plain entries."""

import hashlib
import pickle
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..base.errors import UserError

VARIABLES = "run.variables"  # the script's own. They are not compared, as they may hold timers


class Opaque(NamedTuple):
    """Stands for a tensor, or for anything else that would take torch to build."""

    kind: str
    parts: tuple[Any, ...]


class _Reader(pickle.Unpickler):
    """A checkpoint is a zip of one pickle, and of each tensor's bytes. This runs no code of its."""

    def __init__(self, archive: zipfile.ZipFile, hash_tensors: bool) -> None:
        self.archive = archive
        self.hash_tensors = hash_tensors
        self.folder = archive.namelist()[0].partition("/")[0]
        super().__init__(archive.open(f"{self.folder}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        def describe(*parts: Any) -> Opaque:
            return Opaque(name, tuple(getattr(part, "__name__", part) for part in parts))

        describe.__name__ = name  # a dtype is passed without being called
        return {"OrderedDict": OrderedDict, "Counter": Counter}.get(name, describe)

    def persistent_load(self, storage: Any) -> tuple[str, str]:
        digest = hashlib.sha256()
        if self.hash_tensors:
            with self.archive.open(f"{self.folder}/data/{storage[2]}") as member:
                while chunk := member.read(1 << 20):
                    digest.update(chunk)
        return storage[1].__name__, digest.hexdigest()


def read_checkpoint(path: Path, hash_tensors: bool = True) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            return _Reader(archive, hash_tensors).load()
    except (OSError, KeyError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged or missing ({error})") from error


def differing_entries(
    first: Any, second: Any, name: str = "", only_tensors: bool = False
) -> Iterator[str]:
    """The dotted names at which two results of `read_checkpoint` differ."""
    if type(first) is type(second) is list and len(first) == len(second):
        first = dict(enumerate(first))
        second = dict(enumerate(second))
    if isinstance(first, dict) and isinstance(second, dict):
        for key in {**first, **second}:
            is_of_a_rank = type(key) is tuple and key[:1] == (VARIABLES,)
            if (key == VARIABLES and not name) or is_of_a_rank:
                continue
            inner = f"{name}.{key}" if name else str(key)
            yield from differing_entries(first.get(key), second.get(key), inner, only_tensors)
    elif only_tensors and not isinstance(first, Opaque):
        return
    elif repr(first) != repr(second):  # unlike ==, this takes one NaN for another
        yield name
