"""One look at the splits of any reader, for what would make a score mean less than it seems.

Each caveat is a line that ends with its remedy. The run says them once, and keeps them.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from readers.baselines import labels_of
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
    if data.info["target_kind"] == "class" and (classes := data.info.get("classes")):
        found += [*_lacking_classes(holdout, targets, classes), *_joined_labels(classes)]
    return found + data.caveats


def _copies(
    holdout: Holdout, targets: Mapping[str, np.ndarray], originals: Mapping[str, Any]
) -> Iterator[str]:
    if "train" not in originals:
        return
    keys = dict(zip(originals, keys_of([*originals.values()]), strict=True))
    copies = _trained_on(keys)
    if copies and targets.keys() >= keys.keys():  # with another target, it gives nothing away
        answers = keys_of([targets[name].astype(np.float64) for name in keys])
        copies = _trained_on({n: 3 * keys[n] + own for n, own in zip(keys, answers, strict=True)})
    if copies:
        counts = " and ".join(
            f"{n:,} of the {len(keys[name]):,} {name}" for name, n in copies.items()
        )
        is_drawn = all(name in holdout.drawn for name in copies)
        fix = "set holdout.copies_together=true" if is_drawn else "remove them from one side"
        yield f"{counts} examples are also trained on. Unless they are alike by chance, {fix}."


def _trained_on(keys: dict[str, np.ndarray]) -> dict[str, int]:
    """For each held-out split that has any, how many of its keys are in the training split."""
    train, counts = np.sort(keys["train"]), {}
    for name in (name for name in keys if name != "train"):
        own = np.sort(keys[name])  # in order, they are found many times sooner
        counts[name] = int((train.take(train.searchsorted(own), mode="clip") == own).sum())
    return {name: count for name, count in counts.items() if count}


def _lacking_classes(
    holdout: Holdout, targets: Mapping[str, np.ndarray], classes: list[str]
) -> Iterator[str]:
    for name, own in targets.items():
        counts = np.bincount(labels_of(own).clip(0), minlength=len(classes))
        if lacking := [repr(classes[number]) for number in np.flatnonzero(counts == 0)]:
            which = f"the class {lacking[0]}"
            if len(lacking) > 1:
                which = (
                    f"{len(lacking):,} of the {len(classes):,} classes ({first_few(lacking, 5)})"
                )
            effect = "the model cannot learn" if name == "train" else "its scores leave out"
            fix = "Add examples"
            if name in holdout.shares:
                is_fold = name == "val" and holdout.folds
                fix += ", or lower holdout.folds" if is_fold else f", or raise holdout.{name}"
            yield f"the {name} split has no example of {which}, which {effect}. {fix}."


def _joined_labels(classes: list[str]) -> Iterator[str]:
    """Such as dry;hot, where dry and hot are in other classes too."""
    for separator in ";|,":
        tags = {name: {tag.strip() for tag in name.split(separator)} for name in classes}
        distinct = set().union(*tags.values())
        joined = [name for name in classes if len(tags[name]) > 1]
        if joined and len(distinct) < len(classes) and distinct & {*classes}:
            yield (
                f"classes such as {joined[0]!r} look like lists of {len(distinct)} labels, but "
                f"each of the {len(classes)} lists counts as a class; {SEVERAL_LABELS}."
            )
