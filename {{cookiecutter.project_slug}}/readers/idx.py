"""MNIST-style IDX files, gzipped or not."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from readers.data import Data, Info, existing
from readers.holdout import Holdout
from readers.images import from_arrays
from utils.base.errors import UserError, require
from utils.records.inputs import visible_files

MAX_BYTES = 8 << 30
PREFIXES = {"train": "train", "val": "val|valid", "test": "t10k|test"}


def read(
    path: str, holdout: Holdout, fitted: Info | None = None, flip: bool = False, shift: int = 0
) -> Data:
    files = visible_files(existing(path, folder=True))
    parts = {}
    for split, prefix in PREFIXES.items():
        image_file, label_file = (_find(files, prefix, kind) for kind in ("images", "labels"))
        if split != "train" and not image_file and not label_file:
            continue
        if not image_file or not label_file:
            wanted = f"{prefix.partition('|')[0]}-{'labels-idx1' if image_file else 'images-idx3'}"
            raise UserError(
                f"data.path={path} has no file like {wanted}-ubyte or {wanted}-ubyte.gz"
            )
        images = read_array(image_file)
        labels = read_array(label_file)
        require(
            images.ndim == 3 and labels.shape == images.shape[:1] and images.size,
            f"{image_file.name} {images.shape} and {label_file.name} {labels.shape} are not "
            "images with one label each",
        )
        parts[split] = images[:, None], labels
    return from_arrays(parts, holdout, fitted, flip, shift)


def _find(files: list[Path], prefix: str, kind: str) -> Path | None:
    pattern = rf"(.*[-_])?({prefix})[-_]{kind}[-_.]idx\d[-_]ubyte(\.gz)?"
    found = [file for file in files if re.fullmatch(pattern, file.name, re.IGNORECASE)]
    names = sorted({re.sub(r"[-_.]|gz$", "", file.name.lower()) for file in found})
    listed = ", ".join(file.name for file in found)
    require(len(names) < 2, f"data.path holds several data sets ({listed}); give each a folder")
    return found[0] if found else None


def read_array(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            header = file.read(4)
            is_idx = len(header) == 4 and header[:3] == b"\0\0\x08"
            require(is_idx, f"{path} is not an IDX file of bytes")
            shape = [int.from_bytes(file.read(4), "big") for _ in range(header[3])]
            size = math.prod(shape)
            require(size <= MAX_BYTES, f"{path} claims {size:,} bytes; the limit is 8 GiB")
            values = file.read(size + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path} ({error}); download it again") from error
    require(len(values) == size, f"{path} is not the size that its header says; download it again")
    return np.frombuffer(values, np.uint8).reshape(shape)
