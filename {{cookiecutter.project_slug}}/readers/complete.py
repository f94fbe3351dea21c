"""Checks whatever a data `_target_` gave, and completes a user's own dataset."""

import hashlib
import logging
from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Subset

from readers.data import Data, Holdout, Info, class_info, unpack, value_info
from utils.batches import stack_items
from utils.errors import require
from utils.seed import seed_host
from utils.tensors import map_tensors

log = logging.getLogger(__name__)
TASKS = {"class": "task=classify", "value": "task=regress", "token": "task=language model=gpt"}


def as_data(read: Any, holdout: Holdout, fitted: Info | None, target_kind: str | None) -> Data:
    """Check what a data `_target_` gave. A bare dataset is split, and its sizes worked out."""
    require(
        not (
            isinstance(read, tuple | list) and any(isinstance(part, Dataset) for part in read[:1])
        ),
        'the data is several datasets; say which is which, as in {"train": ..., "val": ...}',
    )
    if isinstance(read, dict):
        require(
            "train" in read and read.keys() <= {"train", "val", "test"},
            f"the data has the parts {list(read)}; name them train, val and test",
        )
        read = Data(**read)
    data = read if isinstance(read, Data) else Data(read)
    for dataset in (data.train, data.val, data.test):
        map_style = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
        require(
            dataset is None or (map_style and hasattr(dataset, "__getitem__")),
            f"{type(dataset).__name__} is an iterable dataset, or none at all. Exact resume needs "
            "a map-style one: give it __len__ and __getitem__.",
        )
    require(data.train is not None and len(data.train), "the training data is empty")
    if "target_kind" not in data.info:
        _complete(data, holdout, fitted, target_kind)
    data.info = data.info | {"cut": holdout.cut}
    kind = data.info["target_kind"]
    require(
        target_kind in (None, kind),
        f"the task predicts a {target_kind}, but this data has a {kind}; use {TASKS.get(kind)}",
    )
    require("val" in data.splits, "the validation split is empty; raise holdout.val")
    if not holdout.whole:
        sizes = ", ".join(f"{len(split):,} {name}" for name, split in data.splits.items())
        classes = data.info.get("classes", [])
        names = ", ".join(name[:20] for name in classes[:10]) + ", ..." * (len(classes) > 10)
        log.info(f"data: {sizes}" + f"; {len(classes)} classes: {names}" * bool(classes))
    return data


def _complete(data: Data, holdout: Holdout, fitted: Info | None, kind: str | None) -> None:
    dataset = data.train
    data.collate = data.collate or getattr(dataset, "collate_fn", getattr(dataset, "collate", None))
    targets = _read_targets(dataset, data) if kind in ("class", "value") else None
    fingerprint = _fingerprint(data, targets)
    by_class = targets is not None and kind == "class" and _are_class_numbers(targets)
    require(
        by_class or kind != "class" or targets is None or targets.ndim > 1,
        f"{type(dataset).__name__}'s targets are not class numbers; for values use task=regress",
    )
    if by_class and targets is not None:
        _check_classes(dataset, targets, fitted)
    elif kind == "class" and targets is not None and not np.allclose(targets.sum(1), 1, atol=0.01):
        log.warning("the targets do not add up to 1; several labels an example need your own task")
    labels: Any = targets if by_class else np.zeros(len(dataset))
    given = tuple(name for name in ("val", "test") if getattr(data, name) is not None)
    splits = holdout.split(np.reshape(labels, (len(dataset), -1))[:, 0], given)
    if holdout.cut and targets is not None:
        holdout.note_cut(targets)
    for name, indices in splits.items():
        setattr(data, name, Subset(dataset, indices.tolist()))
    info: Info = {"target_kind": kind}
    if kind and not fitted:
        inputs, _ = unpack(_batch(data, dataset, [0]))
        if torch.is_tensor(inputs):
            info["input_shape"] = list(inputs.shape[1:])
        else:
            several = ", ".join(inputs) if isinstance(inputs, dict) else "all but the target"
            log.info(f"the model gets several inputs ({several}), so there is no input_shape")
        if targets is not None and kind == "class":
            count = int(targets.max()) + 1 if by_class else targets.shape[1]
            info |= class_info(_class_names(dataset) or [str(number) for number in range(count)])
        elif targets is not None:
            info |= value_info(targets[splits["train"]])
    own = getattr(dataset, "info", None)
    data.info = fitted or info | (own if isinstance(own, dict) else {}) | data.info
    data.info = data.info | {"fingerprint": fingerprint}


def _batch(data: Data, dataset: Any, indices: Iterable[int]) -> Any:
    return (data.collate or stack_items)([dataset[i] for i in indices])


def _few(dataset: Sized) -> range:
    return range(0, len(dataset), 1 + len(dataset) // 8)


def _fingerprint(data: Data, targets: np.ndarray | None) -> str:
    """Of the sizes, the targets and a few items: the config need not say where they come from."""
    digest = hashlib.sha256(b"" if targets is None else targets.tobytes())

    def add(tensor: torch.Tensor) -> None:
        digest.update(tensor.to_dense().flatten().contiguous().view(torch.uint8).cpu().numpy().data)

    seed_host("fingerprint")  # for their augmentation
    for dataset in data.splits.values():
        digest.update(str(len(dataset)).encode())
        map_tensors(add, _batch(data, dataset, _few(dataset)))
    return digest.hexdigest()[:16]


def _are_class_numbers(targets: np.ndarray) -> bool:
    is_binary = targets.size == len(targets) and np.isin(targets, (0, 1)).all()  # such as 0.0, 1.0
    return targets.dtype.kind in "iub" or bool(is_binary)


def _class_names(dataset: Any) -> list[str]:
    classes = getattr(dataset, "classes", None)
    return [str(name) for name in classes] if isinstance(classes, Iterable) else []


def _check_classes(dataset: Any, targets: np.ndarray, fitted: Info | None) -> None:
    names = _class_names(dataset)
    known = fitted["classes"] if fitted else names
    require(names in ([], known), f"the data has the classes {names}, but the run has {known}")
    low, high = int(targets.min()), int(targets.max())
    require(
        low >= 0 and (not known or high < len(known)),
        f"the labels run from {low} to {high}; number them 0, 1, ... in the order of `classes`",
    )
    require(
        len(np.unique(targets)) < len(targets) or fitted,
        "every item has a class of its own; the target must be an item's last entry",
    )


def _read_targets(dataset: Any, data: Data) -> np.ndarray:
    """A `targets` attribute saves reading every item once, if a few items agree with it."""

    def read(indices: range) -> np.ndarray:
        return np.asarray(unpack(_batch(data, dataset, indices))[1])

    everything = range(len(dataset))
    listed, few = np.asarray(getattr(dataset, "targets", ())), _few(dataset)
    if listed.shape[:1] == (len(dataset),) and np.array_equal(listed[few], read(few)):
        targets = listed
    else:
        targets = np.concatenate(
            [read(everything[start : start + 64]) for start in everything[::64]]
        )
    require(targets.dtype.kind in "iubf", "targets must be numbers; list their names in `classes`")
    gaps = np.argwhere(~np.isfinite(targets))[:5, 0].tolist()
    require(not gaps, f"the targets of the items {gaps} are NaN or infinite; leave those out")
    return targets
