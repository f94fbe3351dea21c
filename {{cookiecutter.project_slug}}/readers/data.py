"""What every reader returns, and the parts that readers share."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from readers.copies import ID_KEYS
from readers.questions import Question
from utils.base.errors import require
from utils.base.text import detect_encoding
from utils.batching.streams import is_stream
from utils.training.tensors import note_as_data

log = logging.getLogger(__name__)
UNMARKED_UTF16 = "If it is UTF-16 without a byte order mark, set data.encoding=utf-16-le."
Info = dict[str, Any]
PADDING = -100  # a token target that does not count; torch's losses skip it too
TARGET_KEYS = ("target", "targets", "label", "labels", "y")


@dataclass
class Data:
    """Datasets, and `info`: plain JSON values for the model, the task and predict.py.

    `others` are further splits by name, which are scored at the end like `test`. `questions`
    stop a new run until the user has answered them; see questions.py.
    """

    train: Any
    val: Any = None
    test: Any = None
    info: Info = field(default_factory=dict)
    collate: Callable[[list[Any]], Any] | None = None
    others: dict[str, Any] = field(default_factory=dict)
    questions: list[Question] = field(default_factory=list)

    @property
    def splits(self) -> dict[str, Any]:
        splits = {"train": self.train, "val": self.val, "test": self.test} | self.others
        return {
            name: split
            for name, split in splits.items()
            if split is not None and (is_stream(split) or len(split))
        }

    @property
    def tested(self) -> list[str]:
        return [name for name in self.splits if name not in ("train", "val")]


class Arrays:
    """Examples held in tensors, and indexed a batch at a time, which is many times quicker."""

    def __init__(
        self,
        inputs: Tensor,
        targets: Tensor,
        prepare: Callable[[Tensor], Tensor] | None = None,
        is_random: bool = False,
        originals: Any = None,  # what `inputs` were made from, if they are prepared already
    ) -> None:
        self.originals = inputs if originals is None else originals
        self.inputs = inputs
        self.targets = targets
        self.prepare = prepare
        self.is_random = is_random
        note_as_data(inputs)
        note_as_data(originals)

    def __len__(self) -> int:
        return len(self.targets)

    def some(self, indices: Tensor) -> "Arrays":
        originals = self.originals[indices.numpy()]
        inputs = self.inputs[indices]
        return Arrays(inputs, self.targets[indices], self.prepare, self.is_random, originals)

    def get_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.inputs.index_select(0, indices)
        targets = self.targets.index_select(0, indices)
        return self.prepare(inputs) if self.prepare else inputs, targets

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self.get_batch(torch.tensor([range(len(self))[index]]))
        return inputs[0], targets[0]


def existing(path: str, key: str = "data.path", folder: bool = False) -> Path:
    found = Path(path).expanduser()
    require(found.exists(), f"{key}={path} does not exist (looked from {Path.cwd()})")
    require(found.is_dir() == folder, f"{key}={path} must be a {'folder' if folder else 'file'}")
    return found


def guess_encoding(path: Path) -> str:
    encoding = detect_encoding(path)
    if encoding == "cp1252":
        log.warning(f"{path} is not UTF-8; reading it as Windows-1252. Else set data.encoding.")
    return encoding


def class_info(classes: list[str]) -> Info:
    require(len(classes) > 1, f"classification needs two classes or more; the data has {classes}")
    sizes = dict.fromkeys(("num_outputs", "num_classes", "num_labels"), len(classes))
    return {"target_kind": "class", "classes": classes, **sizes}


def varies(values: np.ndarray) -> Any:
    """For each column, whether by more than rounding: 0.1 many times has a deviation of 1e-17."""
    return np.ptp(values, axis=0) > 1e-12 * np.abs(values).max(axis=0)


def value_info(targets: np.ndarray) -> Info:
    columns = targets.reshape(len(targets), -1).astype(np.float64)
    spread = np.where(varies(columns), columns.std(0), 1.0)
    scaling = {"target_mean": columns.mean(0).tolist(), "target_std": spread.tolist()}
    return {"target_kind": "value", "num_outputs": columns.shape[1], **scaling}


def unpack(batch: Any) -> tuple[Any, Any]:
    """(inputs, target) of a tuple, whose last entry is the target, or of a dict."""
    if type(batch) is tuple and len(batch) == 2:  # the usual case, which every step meets
        return batch
    if isinstance(batch, Mapping):
        key = next((key for key in TARGET_KEYS if key in batch), None)
        require(key, f"items have the keys {list(batch)}; name the target one of {TARGET_KEYS}")
        inputs = {
            name: value
            for name, value in batch.items()
            if torch.is_tensor(value) and name not in (key, *ID_KEYS)
        }
        return next(iter(inputs.values())) if len(inputs) == 1 else inputs, batch[key]
    is_pair = isinstance(batch, tuple | list) and len(batch) > 1
    require(is_pair, "this task needs items that are (input, target) tuples or dicts")
    return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
