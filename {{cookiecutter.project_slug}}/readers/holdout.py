"""How data without splits of its own gets them: at random, by group, or by time."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from readers.copies import are_among, keys_of, pieced_together, share_of_copies
from utils.base.errors import require

MOST_MOVED = 10  # into one split, for the classes that it lacks; more would change what it measures
MANY = 0.25
FEWEST_KINDS = 30  # of different examples, below which repeats are the nature of the data
Parts = dict[Any, np.ndarray]  # indices, by the name of a split or the number of a fold


@dataclass
class Holdout:
    val: float = 0.1
    test: float = 0.1
    seed: int = 0
    whole: bool = False  # for scoring other data: every split is all of it
    folds: int | None = None
    fold: int | None = None
    copies_together: bool = False  # and nothing that was trained on is scored; see apart.py
    clean: Any = None  # the data's settings for held-out examples, or False for none
    trained: list[Any] = field(default_factory=list)  # notes of what earlier runs trained on
    spreads: bool = False  # whether a split is given the rare classes that it lacks
    by_class: bool = True  # whether each class is held out in proportion
    # The rest say what was done.
    cut: str = field(default="", init=False)  # stands for whatever splits were cut from
    shares: dict[str, float] = field(default_factory=dict, init=False)  # of the splits cut here
    has_folded: bool = field(default=False, init=False)
    has_judged: bool = field(default=False, init=False)
    compares: bool = field(default=False, init=False)  # whether equal examples count as copies

    def __post_init__(self) -> None:
        self.compares = self.copies_together
        self.also_trained = np.empty(0, np.uint64)  # keys, beside those in `trained`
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

    def note_trained(self, keys: np.ndarray) -> None:
        self.also_trained = np.concatenate([self.also_trained, keys])

    def judge_the_copies(self, keys: np.ndarray, made_up: np.ndarray | None) -> None:
        """With a few columns of a few values each, examples are alike without being copies.

        `made_up` are the keys of rows that were pieced together from those columns.
        """
        self.has_judged = True
        if not self.whole and (share := share_of_copies(keys)) > MANY:
            has_few_kinds = len(keys) * (1 - share) < FEWEST_KINDS
            is_by_chance = made_up is not None and are_among(made_up, keys).mean() > MANY
            self.compares = self.compares and not (has_few_kinds or is_by_chance)

    def split(
        self, labels: Any, given: tuple[str, ...] = (), originals: Any = None
    ) -> dict[str, np.ndarray]:
        """Indices for "train" and the splits not `given`, with each label in proportion.

        `originals` are what the examples are made from, by which copies are told; see copies.py.
        """
        self._choose_shares(given)
        if self.whole:
            return dict.fromkeys(["train", *self.shares], np.arange(len(labels)))
        if self.compares and originals is not None:
            keys = keys_of(originals)
            if not self.has_judged:
                self.judge_the_copies(keys, pieced_together(originals))
            if self.compares and share_of_copies(keys):
                _, firsts, numbers = np.unique(keys, True, True)
                return self.split_groups(labels, firsts[numbers], given)
        labels = self._classes(labels)
        return self._as_splits(self._spread(self._deal(labels), np.arange(len(labels)), labels))

    def _classes(self, labels: Any) -> np.ndarray:
        """The number of each example's class. All count as one unless the split goes by class."""
        numbers = _numbered(labels)
        return numbers if self.by_class else np.zeros_like(numbers)

    def split_groups(
        self, labels: Any, groups: Any, given: tuple[str, ...] = ()
    ) -> dict[str, np.ndarray]:
        """Like `split`, of whole groups. Each counts as one example, of its commonest label."""
        self._choose_shares(given)
        if self.whole:
            return self.split(labels, given)
        groups = _numbered(groups)
        labels = self._classes(labels)
        pairs, sizes = np.unique(groups * (labels.max() + 1) + labels, return_counts=True)
        holders, held = np.divmod(pairs, labels.max() + 1)
        by_size = sizes.argsort(kind="stable")  # of a group's labels, the last one stands
        commonest = np.empty(holders.max() + 1, int)
        commonest[holders[by_size]] = held[by_size]
        parts = self._deal(_numbered(commonest))
        if self.cut:
            self.note_cut(groups)
        splits = self._as_splits(self._spread(parts, holders, held))
        return {name: np.flatnonzero(np.isin(groups, own)) for name, own in splits.items()}

    def split_by_time(
        self, times: np.ndarray, given: tuple[str, ...] = ()
    ) -> dict[str, np.ndarray]:
        """The latest test, and those before them validate. Equal times stay together."""
        require(not self.folds, "folds would train on the future; leave out them or data.time")
        self._choose_shares(given)
        if self.whole:
            return self.split(times, given)
        splits = {}
        left = np.arange(len(times))
        for name, share in self.shares.items():
            count = min(len(left), max(1, round(share * len(times)))) if share else 0
            is_late = times[left] >= (np.sort(times[left])[-count] if count else np.inf)
            splits[name] = left[is_late]
            left = left[~is_late]
            require(len(left), f"there are too few different times for a {name} split")
            if count:
                self.note_cut(splits[name])
        return {"train": left, **splits}

    def _choose_shares(self, given: tuple[str, ...]) -> None:
        self.shares = {name: getattr(self, name) for name in ("test", "val") if name not in given}
        if self.folds and not self.whole:
            require("val" not in given, "holdout.folds makes the validation split; leave yours out")
            self.shares["val"] = 0

    def _deal(self, labels: np.ndarray) -> Parts:
        if any(self.shares.values()) or self.folds:
            self.note_cut(labels)
        # Spread each class evenly over 0..1, then cut that line. RandomState's stream is frozen.
        random = np.random.RandomState(self.seed % 2**32)
        sizes = np.bincount(labels)
        order = np.lexsort((random.permutation(len(labels)), labels))
        rank = np.arange(len(labels)) - np.repeat(sizes.cumsum() - sizes, sizes)
        place = (rank + np.repeat(random.rand(len(sizes)), sizes)) / np.repeat(sizes, sizes)
        place[sizes.cumsum() - 1] = np.inf  # even the rarest class has an example to train on
        line = order[place.argsort(kind="stable")]
        spare = len(labels) - len(sizes)
        parts: Parts = {}
        for name, share in self.shares.items():
            wanted = max(1, round(share * len(labels))) if share else 0
            count = min(wanted, max(0, spare - (name == "test" and "val" in self.shares)))
            require(count >= bool(share), f"{len(labels)} examples are too few for a {name} split")
            parts[name] = line[:count]
            line = line[count:]
            spare = spare - count
        if not self.folds:
            return {"train": line, **parts}
        dealt = order[np.isin(order, line)]  # class by class, like cards
        self.has_folded = True
        require(len(dealt) >= self.folds, f"{len(dealt)} are too few for {self.folds} folds")
        return parts | {fold: dealt[fold :: self.folds] for fold in range(self.folds)}

    def _spread(self, parts: Parts, holders: np.ndarray, held: np.ndarray) -> Parts:
        """A part that lacks a few classes takes an example or group of each, where one is spare.

        `holders` are the examples or groups, once for each of the classes, `held`, that they have.
        """
        classes = held.max() + 1
        random = np.random.RandomState(self.seed % 2**32)
        if not self.spreads or classes == 1:
            return parts
        homes = np.empty(holders.max() + 1, int)
        for number, own in enumerate(parts.values()):
            homes[own] = number

        def count() -> np.ndarray:
            places = homes[holders] * classes + held
            return np.bincount(places, minlength=len(parts) * classes).reshape(-1, classes)

        counts = count()
        moved = []
        for number, own in enumerate(parts.values()):
            lacking = np.flatnonzero((counts[number] == 0) & (counts.max(0) > 1))
            for label in lacking if len(lacking) <= min(MOST_MOVED, len(own)) else ():
                needed = holders[
                    counts[homes[holders], held] == 1
                ]  # its part's only one of a class
                spare = np.setdiff1d(holders[held == label], needed)
                if len(spare) and not counts[number, label]:
                    plenty = counts[homes[spare], label]
                    moved.append(random.choice(spare[plenty == plenty.max()]))
                    homes[moved[-1]] = number
                    counts = count()
        if not moved:
            return parts
        self.note_cut(moved)
        return {name: np.flatnonzero(homes == number) for number, name in enumerate(parts)}

    def _as_splits(self, parts: Parts) -> dict[str, np.ndarray]:
        if self.folds:
            folds = [parts.pop(fold) for fold in range(self.folds)]
            parts["val"] = folds.pop(self.fold or 0)
            parts = {"train": np.concatenate(folds), **parts}
        return {name: np.sort(own) for name, own in parts.items()}


def _numbered(labels: Any) -> np.ndarray:
    return np.unique(labels, return_inverse=True)[1]
