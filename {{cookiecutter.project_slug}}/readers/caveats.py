"""One look at the splits of any reader, for what would make a score mean less than it seems.

Each caveat is a line that ends with its remedy. The run says them once, and keeps them.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from readers.copies import keys_of
from readers.data import Data
from readers.holdout import Holdout
from utils.base.text import first_few

SEVERAL_LABELS = "see 'Several labels for each example' in docs/recipes.md"


def caveats_of(
    data: Data, holdout: Holdout, targets: Mapping[str, np.ndarray], originals: Mapping[str, Any]
) -> list[str]:
    """The last two are by split, and leave out a split for which they are not known."""
    found = [*_copies(holdout, targets, originals)]
    if classes := data.info.get("classes"):
        found += [*_lacking_classes(holdout, targets, classes), *_joined_labels(classes)]
    return found + data.caveats


def _copies(
    holdout: Holdout, targets: Mapping[str, np.ndarray], originals: Mapping[str, Any]
) -> Iterator[str]:
    if "train" not in originals:
        return
    keys = dict(zip(originals, keys_of([*originals.values()]), strict=True))
    copies = _trained_on(keys)
    share = sum(copies.values()) / max(1, sum(len(keys[name]) for name in copies))
    if not copies or _share_by_chance(originals["train"], keys["train"]) > 0.75 * share:
        return
    if targets.keys() >= keys.keys():  # with another target, it gives nothing away
        answers = keys_of([targets[name].astype(np.float64) for name in keys])
        copies = _trained_on({n: 3 * keys[n] + own for n, own in zip(keys, answers, strict=True)})
    if copies:
        counts = " and ".join(
            f"{n:,} of the {len(keys[name]):,} {name}" for name, n in copies.items()
        )
        is_drawn = all(name in holdout.drawn for name in copies)
        fix = "set holdout.copies_together=true" if is_drawn else "delete the repeats"
        yield f"{counts} examples are also trained on. Unless they are alike by chance, {fix}."


def _trained_on(keys: dict[str, np.ndarray]) -> dict[str, int]:
    """For each held-out split that has any, how many of its keys are in the training split."""
    train = np.sort(keys["train"])
    counts = {}
    for name in (name for name in keys if name != "train"):
        own = np.sort(keys[name])  # in order, they are found many times sooner
        counts[name] = int((train.take(train.searchsorted(own), mode="clip") == own).sum())
    return {name: count for name, count in counts.items() if count}


def _share_by_chance(rows: Any, keys: np.ndarray) -> float:
    """How often a row that is pieced together from a table's columns is in that table.

    With a few columns of a few values each, rows are alike without being copies.
    """
    if getattr(rows, "ndim", 0) != 2:
        return 0.0
    picks = np.random.RandomState(0).randint(len(rows), size=(500, rows.shape[1]))
    (made_up,) = keys_of([rows[picks, np.arange(rows.shape[1])]])
    return _trained_on({"train": keys, "made up": made_up}).get("made up", 0) / len(made_up)


def _lacking_classes(
    holdout: Holdout, targets: Mapping[str, np.ndarray], classes: list[str]
) -> Iterator[str]:
    counts = {name: _class_counts(own, len(classes)) for name, own in targets.items()}
    for name, own in counts.items():
        if lacking := [repr(classes[number]) for number in np.flatnonzero(own == 0)]:
            which = f"the class {lacking[0]}"
            if len(lacking) > 1:
                which = (
                    f"{len(lacking):,} of the {len(classes):,} classes ({first_few(lacking, 5)})"
                )
            effect = "the model cannot learn" if name == "train" else "its scores leave out"
            fix = "Add examples"
            if name in holdout.shares and np.sum([*counts.values()], 0)[own == 0].max() >= len(
                counts
            ):
                is_fold = name == "val" and holdout.folds
                fix += ", or lower holdout.folds" if is_fold else f", or raise holdout.{name}"
            yield f"the {name} split has no example of {which}, which {effect}. {fix}."


def _class_counts(targets: np.ndarray, classes: int) -> np.ndarray:
    """Of class numbers, or of a row of marks or probabilities for each example."""
    if targets.shape[1:] == (classes,):
        return np.count_nonzero(targets, axis=0)
    numbers = targets[targets >= 0].astype(np.int64, copy=False)
    return np.bincount(numbers, minlength=classes)[:classes]


def _joined_labels(classes: list[str]) -> Iterator[str]:
    """Such as dry;hot, where hot comes first in another class. Paris, TX is no such list."""
    for separator in ";|,":
        lists = [[tag.strip() for tag in str(name).split(separator)] for name in classes]
        firsts = {tags[0] for tags in lists}
        if joined := [
            name for name, tags in zip(classes, lists, strict=True) if firsts & {*tags[1:]}
        ]:
            yield (
                f"classes such as {joined[0]!r} look like lists of labels, but each of the "
                f"{len(classes):,} lists counts as a class of its own; {SEVERAL_LABELS}."
            )
