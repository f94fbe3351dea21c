"""Flat files of token numbers, as nanoGPT prepares them. They are mapped, and never read whole."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from readers.data import Data, Info, existing
from readers.holdout import Holdout
from readers.windows import Windows
from utils.base.errors import UserError, require
from utils.records.inputs import visible_files

log = logging.getLogger(__name__)
CHECKED_AT_FIRST = 1 << 25  # tokens in all; the rest are checked as they are used
LLM_C_MAGIC = 20240520
LLM_C_HEADER = 1024
LLM_C_TYPES = {LLM_C_MAGIC: "uint16", 20240801: "uint32"}  # GPT-2's shards, and Llama 3's


@dataclass
class Shard:
    path: Path
    dtype: np.dtype
    offset: int  # bytes of header
    length: int
    vocab_size: int

    def take(self, places: np.ndarray) -> np.ndarray:
        """Mapped anew each time, since the pages of a lasting map would count as our memory."""
        try:
            mapped = np.memmap(self.path, self.dtype, "r", self.offset, (self.length,))
        except (OSError, ValueError) as error:
            raise UserError(f"{self.path} was cut short or removed ({error})") from error
        tokens = np.array(mapped[places])
        if len(wrong := np.flatnonzero((tokens < 0) | (tokens >= self.vocab_size))):
            raise UserError(
                f"{self.path} has the token {tokens[wrong[0]]} at position {places[wrong[0]]:,}, "
                f"outside data.vocab_size={self.vocab_size}. Raise that, or check that the file "
                f"is {self.dtype} (data.dtype)."
            )
        return tokens


@dataclass
class Stretch:
    """A part of several shards that are laid end to end."""

    shards: list[Shard]
    start: int
    end: int

    def __len__(self) -> int:
        return self.end - self.start

    def take(self, places: np.ndarray) -> np.ndarray:
        starts = np.cumsum([0] + [shard.length for shard in self.shards])
        places = places + self.start
        tokens = np.empty(places.shape, np.int64)
        numbers = starts.searchsorted(places, side="right") - 1
        for number in np.unique(numbers):
            inside = numbers == number
            tokens[inside] = self.shards[number].take(places[inside] - starts[number])
        return tokens


def read(
    path: str,
    vocab_size: int,
    holdout: Holdout,
    fitted: Info | None = None,
    context: int = 64,
    dtype: Literal["uint16", "uint32"] | None = None,
    scored: int = 1_000_000,
) -> Data:
    require(min(vocab_size, context, scored) > 0, "vocab_size, context and scored must be above 0")
    root = existing(path, folder=Path(path).expanduser().is_dir())
    files = [root] if root.is_file() else visible_files(root)
    files = [file for file in files if file == root or file.suffix in (".bin", ".npy")]
    shards: dict[str, list[Shard]] = {}
    for file in files:
        split = "train" if file == root else _split_of(file.relative_to(root))
        shard = _open(file, vocab_size, dtype)
        checked = min(shard.length, CHECKED_AT_FIRST // len(files))
        for start in range(0, checked, 1 << 20):
            shard.take(np.arange(start, min(checked, start + (1 << 20))))
        shards.setdefault(split, []).append(shard)
    require("train" in shards, f"{path} has no .bin or .npy file to train on")
    parts = {name: Stretch(own, 0, sum(s.length for s in own)) for name, own in shards.items()}
    _hold_out_the_end(parts, holdout, scored)
    splits = {"train": Windows(parts.pop("train"), context, is_random=True, is_huge=True)}
    for name, part in parts.items():
        if len(part) > scored + 1:
            share = f"the first {scored:,} of the {len(part):,} {name} tokens"
            log.info(f"{share} are scored; data.scored sets how many")
        part.end = min(part.end, part.start + scored + 1)
        splits[name] = Windows(part, context)
    info = fitted or {
        "input_kind": "tokens",
        "target_kind": "token",
        "input_shape": [context],
        "num_outputs": vocab_size,
        "read_inputs": "readers.tokens.read_inputs",
    }
    return Data(splits["train"], splits.get("val"), splits.get("test"), info)


def _split_of(name: Path) -> str:
    found = re.search(r"(?<![a-z])(val|test)(id|idation)?(?![a-z])", name.as_posix().lower())
    return found[1] if found else "train"


def _hold_out_the_end(parts: dict[str, Stretch], holdout: Holdout, scored: int) -> None:
    """Files with a validation split of their own are taken as they are."""
    train = parts["train"]
    length = len(parts["train"])
    for name in ("test", "val") if "val" not in parts else ():
        size = min(int(getattr(holdout, name) * length), scored + 1)
        if holdout.whole:
            parts.setdefault(name, Stretch(train.shards, 0, length))
        elif size and name not in parts:
            holdout.note_cut(length)
            parts[name] = Stretch(train.shards, train.end - size, train.end)
            train.end -= size


def _open(path: Path, vocab_size: int, dtype: str | None) -> Shard:
    size = path.stat().st_size
    head = np.fromfile(path, np.uint16, 1 << 16)
    offset = 0
    length = None
    if head.tobytes().startswith(b"\x93NUMPY"):
        try:
            array = np.load(path, mmap_mode="r")
        except ValueError as error:
            raise UserError(f"{path} is truncated ({error}); write it again") from error
        require(array.dtype.kind in "iu", f"{path} holds {array.dtype}, not token numbers")
        return Shard(path, array.dtype, array.offset, array.size, vocab_size)
    magic, _, listed = head[:6].view(np.int32).tolist() if size >= LLM_C_HEADER else (0, 0, 0)
    if magic in LLM_C_TYPES:
        offset = LLM_C_HEADER
        length = listed
        dtype = LLM_C_TYPES[magic]
    is_padded = len(head) > 16 and head.any() and not head[1::2].any()  # the top halves of uint32s
    kind = np.dtype(dtype or ("uint32" if vocab_size > 2**16 or is_padded else "uint16"))
    count, spare = divmod(size - offset, kind.itemsize)
    require(
        count and not spare and length in (None, count),
        f"{path} is truncated: its {size:,} bytes are not {length or 'a whole number of'} {kind} "
        "tokens. Write it again, or set data.dtype.",
    )
    return Shard(path, kind, offset, count, vocab_size)


def read_inputs(source: str, info: Info) -> Iterator[tuple[dict[str, object], Tensor]]:
    """A prompt of token numbers, such as "464 3290"."""
    words = source.replace(",", " ").split()
    is_valid = words and all(word.isdecimal() and int(word) < info["num_outputs"] for word in words)
    require(is_valid, f"the prompt must be token numbers below {info['num_outputs']}")
    yield {"prompt": source}, torch.tensor([int(word) for word in words])
