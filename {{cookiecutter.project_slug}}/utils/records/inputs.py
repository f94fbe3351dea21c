"""The data that a run reads: where it is, and a fingerprint that shows a change."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from utils.errors import UserError
from utils.records.record import flatten, may_be_path, weights_file

HASHED_FILES, HASHED_BYTES = 10_000, 1 << 30


def input_paths(settings: Mapping[str, Any]) -> dict[str, Path]:
    """The files and folders that a run reads: init_from, and the paths under `data`."""
    paths = {}
    for key, value in flatten(settings).items():
        if key == "init_from" and value:
            with suppress(UserError):  # reported if and when the weights are needed
                paths[key] = weights_file(value)
        elif key.startswith("data.") and may_be_path(key, value):
            paths[key] = Path(value)
    return {key: path for key, path in paths.items() if os.path.exists(path)}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def visible_files(folder: Path) -> list[Path]:
    """Every file under `folder` that is not hidden, in an order that is the same everywhere."""
    found: list[Path] = []
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        subfolders[:] = [
            name
            for name in sorted(subfolders)
            if not is_hidden(name) and not real.is_relative_to((real / name).resolve())
        ]
        found += [Path(parent, name) for name in sorted(files) if not is_hidden(name)]
    return found


def fingerprint(path: Path) -> str:
    """Hashes every name and size, and the contents as far as HASHED_FILES and HASHED_BYTES go."""
    files = visible_files(path) if path.is_dir() else [path]
    stride = 1 + len(files) // HASHED_FILES
    allowance = HASHED_BYTES // max(1, len(files) // stride)
    digest = hashlib.sha256()
    for index, file in enumerate(files):
        with suppress(OSError):  # the reader will say what is wrong with it
            digest.update(ascii((file.relative_to(path).parts, file.stat().st_size)).encode())
            if index % stride == 0 and file.is_file():
                with file.open("rb") as stream:
                    while chunk := stream.read(min(1 << 20, allowance - stream.tell())):
                        digest.update(chunk)
    return digest.hexdigest()[:16]


def fingerprints(settings: Mapping[str, Any]) -> dict[str, str]:
    return {key: fingerprint(path) for key, path in input_paths(settings).items()}
