"""Checks whatever a data `_target_` gave, and completes a user's own dataset."""

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset

from readers import augmented
from readers.apart import keep_apart
from readers.baselines import constant_guess
from readers.copies import item_keys, keys_of, originals_of
from readers.data import PADDING, TARGET_KEYS, Data, Info, class_info, unpack, value_info
from readers.holdout import Holdout
from readers.questions import ask
from utils.base.errors import require
from utils.base.text import first_few, with_progress
from utils.batching.batches import stack_items
from utils.batching.streams import first_items, is_stream
from utils.training.seed import own_generators, seed_for_an_item, seed_host
from utils.training.tensors import as_bytes, map_tensors

log = logging.getLogger(__name__)
TASKS = {"class": "task=classify", "value": "task=regress", "token": "task=language model=gpt"}
SAMPLE = 1000  # the items that stand for a stream or a huge dataset
RULES = 2  # by which rows are read and split; a run from before this key keeps the first ones
RARE = 4  # times fewer examples than the commonest class has
MAX_ITEMS = 500_000_000  # in one that is split, and shuffled by a list of its indices


def as_data(
    read: Any, holdout: Holdout, fitted: Info | None, target_kind: str | None, clean: Any = None
) -> Data:
    """Check what a data `_target_` gave. A bare dataset is split, and its sizes worked out.

    `clean` is the same dataset without its augmentation, from which the held-out examples come.
    """
    require(
        not (
            isinstance(read, tuple | list) and any(isinstance(part, Dataset) for part in read[:1])
        ),
        'the data is several datasets; say which is which, as in {"train": ..., "val": ...}',
    )
    if isinstance(read, dict):
        require("train" in read, f"the data has the parts {list(read)}; name one of them train")
        others = {"val" if n in ("valid", "validation") else str(n): d for n, d in read.items()}
        usual = [others.pop(name, None) for name in ("train", "val", "test")]
        read = Data(usual[0], usual[1], usual[2], others=others)
    data = read if isinstance(read, Data) else Data(read)
    for dataset in (data.train, data.val, data.test, *data.others.values()):
        is_map = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        require(
            dataset is None or is_map or is_stream(dataset),
            f"{type(dataset).__name__} is not a dataset; give it __len__ and __getitem__, or make "
            "it an IterableDataset",
        )
    require("train" in data.splits, "the training data is empty")
    if "target_kind" not in data.info:
        targets, originals = _complete(data, holdout, fitted, target_kind, clean)
    else:
        splits = {name: split for name, split in data.splits.items() if not _is_unbounded(split)}
        listed = {name: _listed_targets(split) for name, split in splits.items()}
        targets = {name: own for name, own in listed.items() if own.size}
        originals = {name: originals_of(split) for name, split in splits.items()}
    ask([] if fitted else data.questions)
    known = {name: own for name, own in originals.items() if own is not None}
    for name, rows in keep_apart(data, holdout, known).items():
        targets |= {name: targets[name][rows]} if name in targets else {}
    data.info = data.info | {"cut": holdout.cut}
    if not fitted:
        data.info |= {"spreads": holdout.spreads, "names": "readers.names.names_in", "rules": RULES}
    if not fitted and "train" in targets and data.info["target_kind"] == "class":
        data.info |= _class_balance(targets["train"])
    if not fitted and "train" in targets and data.info["target_kind"] in ("class", "value"):
        data.info["baselines"] = constant_guess(targets, data.info["target_kind"])
    if target_kind is None or data.info.get(
        "has_several_labels"
    ):  # there the guess is no yardstick
        data.info.pop("baselines", None)
    kind = data.info["target_kind"]
    require(
        target_kind in (None, kind),
        f"the task predicts a {target_kind}, but this data has a {kind}; use {TASKS.get(kind)}",
    )
    is_folded = holdout.has_folded or holdout.whole or not holdout.folds
    require(is_folded, "this data is not split example by example; leave out holdout.folds")
    if "val" not in data.splits and holdout.val:
        require(_is_unbounded(data.train), "the validation split is empty; raise holdout.val")
        log.info("nothing is held out of a stream or a huge dataset; give it a val split")
    if kind == "token" and (fitted.get("shift_labels") if fitted else _labels_are_inputs(data)):
        log.info("the labels are the inputs themselves, so each position learns the next one")
        data.info["shift_labels"] = True
    if not holdout.whole:
        _describe(data)
    return data


def _class_balance(targets: np.ndarray) -> Info:
    """The targets are class numbers, or a row of marks or probabilities for each example."""
    if targets.size > len(targets):
        return {} if np.allclose(targets.sum(1), 1, atol=0.01) else {"has_several_labels": True}
    counts = np.bincount(targets[targets >= 0].astype(np.int64))
    return {"has_rare_classes": True} if RARE * counts[counts > 0].min() < counts.max() else {}


def _describe(data: Data) -> None:
    sizes = ", ".join(
        f"a {name} stream" if is_stream(split) else f"{len(split):,} {name}"
        for name, split in data.splits.items()
    )
    if classes := data.info.get("classes"):
        sizes += f"; {len(classes)} classes: {first_few([name[:20] for name in classes], 10)}"
    log.info(f"data: {sizes}")


def _is_unbounded(dataset: Any) -> bool:
    return is_stream(dataset) or getattr(dataset, "is_huge", False)


def _sample_of(dataset: Any, size: int = SAMPLE) -> Any:
    """The dataset itself, unless it is too much to go through."""
    if is_stream(dataset):
        items = first_items(dataset, size)
        require(items, f"{type(dataset).__name__} gives no items")
        return items
    if _is_unbounded(dataset):  # not evenly spaced, which could hit the same class each time
        return Subset(dataset, np.random.RandomState(0).randint(len(dataset), size=size).tolist())
    return dataset


def _complete(
    data: Data, holdout: Holdout, fitted: Info | None, kind: str | None, clean: Any
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns each split's targets and originals, as far as they are known."""
    dataset = data.train
    is_cut = not _is_unbounded(data.train)
    require(
        not is_cut or len(dataset) <= MAX_ITEMS,
        f"{type(dataset).__name__} has over {MAX_ITEMS:,} items, too many to read and split. Give "
        "it the attribute `is_huge = True`, and a val split of its own.",
    )
    data.collate = data.collate or getattr(dataset, "collate_fn", getattr(dataset, "collate", None))
    sample = _sample_of(dataset)
    targets, originals = _look_at(sample, data, kind)
    fingerprint = _fingerprint(data, targets)
    by_class = targets is not None and kind == "class" and _are_class_numbers(targets)
    require(
        by_class or kind != "class" or targets is None or targets.ndim > 1,
        f"{type(dataset).__name__}'s targets are not class numbers; for values use task=regress",
    )
    if by_class and targets is not None:
        _check_classes(dataset, targets, fitted)
    rows = {"train": np.arange(len(sample))}
    if is_cut:
        rows = _cut(data, holdout, targets, by_class, originals, clean)
    if holdout.cut and holdout.clean is None and kind in ("class", "value") and not fitted:
        collate = data.collate or stack_items
        data.questions += augmented.questions_of(dataset, lambda item: unpack(collate([item])))
    info: Info = {"target_kind": kind}
    if not fitted:
        info |= _input_info(_batch(data, sample, [0]), kind)
        info |= {"needs_collate": True} if data.collate else {}
        if targets is not None and kind == "class":
            count = int(targets.max()) + 1 if by_class else targets.shape[1]
            if not is_cut and not _class_names(dataset):
                fix = "if there are more, give the dataset a list of them all, as `.classes`"
                log.info(f"the first {SAMPLE:,} items show {count} classes; {fix}")
            info |= class_info(_class_names(dataset) or [str(number) for number in range(count)])
        elif targets is not None:
            info |= value_info(targets[rows["train"]])
    own = getattr(dataset, "info", None)
    data.info = fitted or info | (own if isinstance(own, dict) else {}) | data.info
    data.info = data.info | {"fingerprint": fingerprint}
    seen = {}
    for name, split in data.splits.items():
        if name in rows:
            seen[name] = (
                _some(targets, rows[name]),
                _some(originals if is_cut else None, rows[name]),
            )
        elif not _is_unbounded(split):
            seen[name] = _look_at(split, data, kind)
    known = {name: own for name, (own, _) in seen.items() if own is not None}
    return known, {name: own for name, (_, own) in seen.items()}


def _look_at(dataset: Any, data: Data, kind: str | None) -> tuple[np.ndarray | None, Any]:
    """Its targets and its originals. No item is read for the sake of the originals alone."""
    originals = originals_of(dataset)
    keys = list[np.ndarray]()
    if originals is not None and not isinstance(originals, list):
        originals = keys_of(originals)  # or each split would take a copy of its rows
    if kind not in ("class", "value"):
        return None, originals
    targets = read_targets(dataset, data, keys if originals is None else None)
    return targets, np.concatenate(keys) if keys else originals


def _without_texts(item: Any) -> Any:
    """In a dict, a text such as a file's name reaches the model only through a collate function."""
    is_dict = isinstance(item, Mapping)
    return {key: one for key, one in item.items() if not isinstance(one, str)} if is_dict else item


def _some(values: Any, rows: np.ndarray) -> Any:
    if values is None or isinstance(values, np.ndarray):
        return values if values is None else values[rows]
    return [values[row] for row in rows]


def _cut(
    data: Data, holdout: Holdout, targets: Any, by_class: bool, originals: Any, clean: Any
) -> dict[str, np.ndarray]:
    """Cut the splits that are not given. Returns their rows, and those left to train on."""
    dataset = data.train
    labels = np.reshape(targets, (len(dataset), -1))[:, 0] if by_class else np.zeros(len(dataset))
    given = tuple(name for name in ("val", "test") if getattr(data, name) is not None)
    is_alike = clean is None or (isinstance(clean, Sized) and len(clean) == len(dataset))
    require(is_alike, "holdout.clean must give the same examples, without their augmentation")
    splits = holdout.split(labels, given, originals)
    if holdout.cut and targets is not None:
        holdout.note_cut(targets)
    for name, indices in splits.items():
        is_held_out = clean is not None and (name != "train" or holdout.whole)
        setattr(data, name, Subset(clean if is_held_out else dataset, indices.tolist()))
    return splits


def _input_info(batch: Any, kind: str | None) -> Info:
    """A task without a kind of target may have items without one, of any form."""
    if kind or (isinstance(batch, Mapping) and batch.keys() & {*TARGET_KEYS}):
        inputs = unpack(batch)[0]
    elif isinstance(batch, Mapping):
        inputs = unpack({**batch, "target": None})[0]
    else:
        inputs = batch[0] if isinstance(batch, tuple | list) else batch
    if torch.is_tensor(inputs):
        return {"input_shape": list(inputs.shape[1:])}
    several = ", ".join(inputs) if isinstance(inputs, dict) else "all but the target"
    log.info(f"the model gets several inputs ({several}), so there is no input_shape")
    return {}


def _labels_are_inputs(data: Data) -> bool:
    """Hugging Face's collators give such labels, and leave it to the model to shift them."""
    sample = _sample_of(data.train, 8)
    seed_host("look")
    inputs, labels = unpack(_batch(data, sample, _few(sample)))
    candidates = inputs.values() if isinstance(inputs, dict) else [inputs]
    return any(
        getattr(tokens, "shape", None) == labels.shape
        and bool(((tokens == labels) | (labels == PADDING)).all())
        and len(labels[labels != PADDING].unique()) > 1
        for tokens in (inputs if isinstance(inputs, tuple) else candidates)
    )


def _batch(data: Data, dataset: Any, indices: Iterable[int]) -> Any:
    return (data.collate or stack_items)([dataset[i] for i in indices])


def _few(dataset: Sized) -> range:
    return range(0, len(dataset), 1 + len(dataset) // 8)


def _fingerprint(data: Data, targets: np.ndarray | None) -> str:
    """Of the sizes, the targets and a few items: the config need not say where they come from."""
    digest = hashlib.sha256(b"" if targets is None else targets.tobytes())

    samples = [_sample_of(split, 8) for split in data.splits.values()]
    seed_host("fingerprint")  # for their augmentation
    for sample in samples:
        digest.update(str(len(sample)).encode())
        map_tensors(lambda t: digest.update(as_bytes(t).data), _batch(data, sample, _few(sample)))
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
    low = int(targets.min())
    high = int(targets.max())
    require(
        low >= 0 and (not known or high < len(known)),
        f"the labels run from {low} to {high}; number them 0, 1, ... in the order of `classes`",
    )
    require(
        len(np.unique(targets)) < len(targets) or fitted,
        "every item has a class of its own; the target must be an item's last entry",
    )


def _listed_targets(dataset: Any) -> np.ndarray:
    with suppress(ValueError, TypeError):  # they are of unequal lengths
        if (listed := np.asarray(getattr(dataset, "targets", ()))).dtype.kind in "iubf":
            return listed
    return np.empty(0)


def read_targets(dataset: Any, data: Data, keys: list[np.ndarray] | None = None) -> np.ndarray:
    """A `targets` attribute saves reading every item once, if a few items agree with it.

    Where all are read, `keys` is filled with theirs, since that then costs little.
    """
    generators = own_generators(dataset)

    def item(index: int) -> Any:
        seed_for_an_item(generators, "look")  # so that copies get the same augmentation
        return dataset[index]

    def read(indices: range, keys: list[np.ndarray] | None = None) -> np.ndarray:
        items = [item(index) for index in indices]
        if keys is not None:
            keys.append(item_keys(items if data.collate else map(_without_texts, items)))
        return np.asarray(unpack((data.collate or stack_items)(items))[1])

    everything = range(len(dataset))
    listed = _listed_targets(dataset)
    few = _few(dataset)
    if listed.shape[:1] == (len(dataset),) and np.array_equal(listed[few], read(few)):
        targets = listed
    else:
        starts = with_progress(
            everything[::64], "reading targets (a `targets` attribute saves this)"
        )
        targets = np.concatenate([read(everything[start : start + 64], keys) for start in starts])
    require(targets.dtype.kind in "iubf", "targets must be numbers; list their names in `classes`")
    gaps = np.argwhere(~np.isfinite(targets))[:5, 0].tolist()
    require(not gaps, f"the targets of the items {gaps} are NaN or infinite; leave those out")
    return targets
