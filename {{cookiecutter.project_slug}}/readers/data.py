"""What every reader returns, and how data without splits of its own gets them."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from utils.base.errors import require
from utils.base.text import detect_encoding
from utils.batching.streams import is_stream

log = logging.getLogger(__name__)
Info = dict[str, Any]
PADDING = -100  # a token target that does not count; torch's losses skip it too
TARGET_KEYS = ("target", "targets", "label", "labels", "y")


@dataclass
class Data:
    """Datasets, and `info`: plain JSON values for the model, the task and predict.py.

    `others` are further splits by name, which are scored at the end like `test`.
    """

    train: Any
    val: Any = None
    test: Any = None
    info: Info = field(default_factory=dict)
    collate: Callable[[list[Any]], Any] | None = None
    others: dict[str, Any] = field(default_factory=dict)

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


@dataclass
class Holdout:
    val: float = 0.1
    test: float = 0.1
    seed: int = 0
    whole: bool = False  # for scoring other data: every split is all of it
    folds: int | None = None
    fold: int | None = None
    cut: str = field(default="", init=False)  # stands for whatever splits were cut from
    has_folded: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        require(
            self.fold in range(self.folds or 0) or not (self.folds or self.fold is not None),
            f"holdout.fold={self.fold} is not one of holdout.folds={self.folds}; give both, as in "
            "-m holdout.folds=3 holdout.fold=0,1,2",
        )
        fix = "leave nothing to train on; lower them"
        require(self.val + self.test < 1, f"holdout.val and holdout.test {fix}")

    def note_cut(self, labels: Any) -> None:
        """A run refuses to go on once this has changed, as held-out examples could be others."""
        digest = hashlib.sha256(self.cut.encode() + np.asarray(labels).tobytes())
        self.cut = digest.hexdigest()[:16]

    def split(self, labels: Any, given: tuple[str, ...] = ()) -> dict[str, np.ndarray]:
        """Indices for "train" and the splits not `given`, with each label in proportion."""
        _, groups, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        shares = {"test": self.test, "val": self.val}
        shares = {name: share for name, share in shares.items() if name not in given}
        if self.whole:
            return dict.fromkeys(["train", *shares], np.arange(len(groups)))
        if self.folds:
            require("val" in shares, "holdout.folds makes the validation split; leave yours out")
            shares["val"] = 0
        if any(shares.values()) or self.folds:
            self.note_cut(groups)
        # Spread each class evenly over 0..1, then cut that line. RandomState's stream is frozen.
        random = np.random.RandomState(self.seed % 2**32)
        order = np.lexsort((random.permutation(len(groups)), groups))
        rank = np.arange(len(groups)) - np.repeat(sizes.cumsum() - sizes, sizes)
        place = (rank + np.repeat(random.rand(len(sizes)), sizes)) / np.repeat(sizes, sizes)
        place[sizes.cumsum() - 1] = np.inf  # even the rarest class has an example to train on
        line, spare = order[place.argsort(kind="stable")], len(groups) - len(sizes)
        splits = {}
        for name, share in shares.items():
            wanted = max(1, round(share * len(groups))) if share else 0
            count = min(wanted, spare - (name == "test" and "val" in shares))
            require(count >= bool(share), f"{len(groups)} examples are too few for a {name} split")
            splits[name], line, spare = np.sort(line[:count]), line[count:], spare - count
        if self.folds:  # dealt out class by class, like cards
            dealt, self.has_folded = order[np.isin(order, line)], True
            require(len(dealt) >= self.folds, f"{len(dealt)} are too few for {self.folds} folds")
            splits["val"] = np.sort(dealt[self.fold :: self.folds])
            line = np.setdiff1d(line, splits["val"])
        return {"train": np.sort(line), **splits}

    def split_groups(
        self, labels: Any, groups: Any, given: tuple[str, ...] = ()
    ) -> dict[str, np.ndarray]:
        """Like `split`, of whole groups. Each counts as one example, of its commonest label."""
        groups, labels = (np.unique(x, return_inverse=True)[1] for x in (groups, labels))
        pairs, sizes = np.unique(np.stack([groups, labels], 1), axis=0, return_counts=True)
        commonest = dict(pairs[sizes.argsort(kind="stable")].tolist())  # the last one stands
        splits = self.split([commonest[group] for group in range(len(commonest))], given)
        if self.cut:
            self.note_cut(groups)
        return {name: np.flatnonzero(np.isin(groups, own)) for name, own in splits.items()}

    def split_by_time(
        self, times: np.ndarray, given: tuple[str, ...] = ()
    ) -> dict[str, np.ndarray]:
        """The latest test, and those before them validate. Equal times stay together."""
        require(not self.folds, "folds would train on the future; leave out them or data.time")
        if self.whole:
            return self.split(times, given)
        splits, left = {}, np.arange(len(times))
        for name in (name for name in ("test", "val") if name not in given):
            share = getattr(self, name)
            count = min(len(left), max(1, round(share * len(times)))) if share else 0
            is_late = times[left] >= (np.sort(times[left])[-count] if count else np.inf)
            splits[name], left = left[is_late], left[~is_late]
            require(len(left), f"there are too few different times for a {name} split")
            if count:
                self.note_cut(splits[name])
        return {"train": left, **splits}


class Arrays:
    """Examples held in tensors, and indexed a batch at a time, which is many times quicker."""

    def __init__(
        self,
        inputs: Tensor,
        targets: Tensor,
        prepare: Callable[[Tensor], Tensor] | None = None,
        is_random: bool = False,
    ) -> None:
        self.inputs, self.targets = inputs, targets
        self.prepare, self.is_random = prepare, is_random

    def __len__(self) -> int:
        return len(self.targets)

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
    if isinstance(batch, Mapping):
        key = next((key for key in TARGET_KEYS if key in batch), None)
        require(key, f"items have the keys {list(batch)}; name the target one of {TARGET_KEYS}")
        inputs = {
            name: value
            for name, value in batch.items()
            if torch.is_tensor(value) and name not in (key, "id", "idx", "index")
        }
        return next(iter(inputs.values())) if len(inputs) == 1 else inputs, batch[key]
    is_pair = isinstance(batch, tuple | list) and len(batch) > 1
    require(is_pair, "this task needs items that are (input, target) tuples or dicts")
    return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
