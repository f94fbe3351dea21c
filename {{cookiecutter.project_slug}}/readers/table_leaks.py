"""Columns that would give a table's targets away, and numbers that stand for gaps.

One measure finds the first kind: sort the rows by a column, and see how far neighbours agree in
their target. 0 is what chance gives, and 1 is always.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from readers.data import Info
from readers.questions import Question, override
from readers.table_cells import Table
from readers.table_columns import cell_keys, read_column
from readers.table_layout import name_key
from utils.base.text import first_few

SAMPLE = 20_000  # rows
FEWEST = 20  # pairs of neighbours, and values in a column of groups
COPY = 0.98  # the agreement, both ways, of a column that repeats the classes
COPIED_NUMBER = 0.9999
GROUP = 0.7
TIME = 0.5


class Neighbours(NamedTuple):
    """The agreement of those with equal values, of those with the next value, and of all."""

    equal: float
    next: float
    all: float
    share_equal: float


def neighbours(values: np.ndarray, targets: np.ndarray, by_class: bool) -> Neighbours:
    order = np.random.RandomState(0).permutation(len(values))  # the file's own order must not count
    order = order[values[order].argsort(kind="stable")]
    is_equal = values[order][1:] == values[order][:-1]
    if by_class:
        chance = 1 - np.square(np.unique(targets, return_counts=True)[1] / len(targets)).sum()
        misses = targets[order][1:] != targets[order][:-1]
    else:
        ranks = pd.Series(targets).rank().to_numpy()
        chance = 2 * ranks.var()
        misses = np.square(np.diff(ranks[order]))

    def agreement(own: np.ndarray) -> float:
        return 1 - own.mean() / chance if len(own) >= FEWEST - 1 and chance else 0.0

    shares = agreement(misses[is_equal]), agreement(misses[~is_equal]), agreement(misses)
    return Neighbours(*shares, float(is_equal.mean()) if len(is_equal) else 0.0)


def _fix_each_other(values: np.ndarray, classes: np.ndarray) -> bool:
    there = neighbours(values, classes, by_class=True)
    return there.equal > COPY and neighbours(classes, values, by_class=True).equal > COPY


class Evidence:
    """`rows` are those to go by, without copies, since copies agree in everything."""

    def __init__(self, table: Table, targets: np.ndarray, by_class: bool, rows: np.ndarray) -> None:
        self._table = table
        self._targets = targets
        self._by_class = by_class
        self._rows = rows
        self._few = rows[:: 1 + len(rows) // SAMPLE]

    def _values(self, plan: Info, rows: np.ndarray) -> np.ndarray:
        """As numbers, with NaN for a gap."""
        values = read_column(self._table, plan, rows)
        if isinstance(values, pd.Series):
            return np.where(values == "", np.nan, values.factorize()[0])
        return values

    def _sortable(self, plan: Info, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A column's values in these rows, and their targets, without the gaps."""
        values = self._values(plan, rows)
        return values[~np.isnan(values)], self._targets[rows][~np.isnan(values)]

    def repeats_the_target(self, plan: Info) -> bool:
        """It fixes the target, and the target fixes it. Where its gaps are may do so too."""
        if plan["kind"] in ("constant", "row number"):
            return False
        rows = self._few[:: 1 + len(self._few) // 2000]
        is_gap = np.isnan(self._values(plan, rows))
        if self._by_class and is_gap.any() and _fix_each_other(is_gap, self._targets[rows]):
            return True
        if plan["kind"] not in ("number", "categories"):
            return False
        values, targets = self._sortable(plan, rows)
        if len(values) < 0.9 * min(1000, len(self._few)) or len(values) < FEWEST:
            return False
        if not self._by_class:
            ranks = [pd.Series(one).rank() for one in (values, targets)]
            return bool(
                np.ptp(values) and np.ptp(targets) and abs(ranks[0].corr(ranks[1])) > COPIED_NUMBER
            )
        return _fix_each_other(values, targets)

    def as_group(self, plan: Info) -> float:
        """The agreement of rows with one value, if that is not because the values are amounts."""
        if plan["kind"] not in ("number", "categories"):
            return 0.0
        values, _ = self._sortable(plan, self._few)
        counts = np.unique(values, return_counts=True)[1]
        if len(counts) < FEWEST or counts.max() > len(values) / 5 or (values % 1).any():
            return 0.0
        rows = self._rows
        if stride := len(rows) // SAMPLE:  # some of the values, each with all of its rows
            rows = rows[(cell_keys(self._table, plan)[rows] >> np.uint64(32)) % (stride + 1) == 0]
        values, targets = self._sortable(plan, rows)
        found = neighbours(values, targets, self._by_class)
        is_numbered = (
            (np.diff(values) >= 0).all() and np.ptp(values) < len(np.unique(values))
            if len(values)
            else False
        )
        is_a_name = (
            plan["kind"] == "categories" or is_numbered or found.equal - found.next > GROUP / 2
        )
        return found.equal if is_a_name and found.share_equal > 0.25 else 0.0

    def as_time(self, plan: Info) -> float:
        if plan["kind"] != "date":
            return 0.0
        return neighbours(*self._sortable(plan, self._few), self._by_class).all


def about_copies(
    evidence: Evidence, inputs: list[Info], ignore: Sequence[Any], keep: Sequence[Any]
) -> Iterator[Question]:
    if names := [plan["name"] for plan in inputs if evidence.repeats_the_target(plan)]:
        yield Question(
            f"The column {first_few([*map(repr, names)], 5)} repeats the target, so the model "
            "would only read it off. Is it known before the target is?",
            {
                "No, so leave it out": override("data.ignore", [*ignore, *names]),
                "Yes, it is a fair input": override("data.keep", [*keep, *names]),
            },
        )


def about_lost_columns(table: Table, trained: list[Info]) -> Iterator[Question]:
    """An earlier run's rows are known by all of its columns. With few, this is other data."""
    here = set(map(name_key, table.cells.columns))
    for plans in (entry["columns"] or [] for entry in trained):
        lost = [repr(plan["name"]) for plan in plans if name_key(plan["name"]) not in here]
        if 0 < len(lost) < len(plans) / 2:
            yield Question(
                f"This table lacks {first_few(lost, 5)}, so the rows that the run of init_from "
                "trained on cannot be recognised. If it has any of them, put that column back and "
                "list it in data.ignore.",
                {"It has none of those rows": "holdout.copies_together=false"},
            )
            return


def _most_telling(plans: list[Info], agreement: Callable[[Info], float], above: float) -> str:
    """The column with the highest agreement, or no text if none is high enough."""
    agreements = {plan["name"]: agreement(plan) for plan in plans}
    name = max(agreements, key=lambda name: agreements[name], default="")
    return name if agreements.get(name, 0) > above else ""


def about_groups(evidence: Evidence, plans: list[Info]) -> Iterator[Question]:
    if name := _most_telling(plans, evidence.as_group, above=GROUP):
        yield Question(
            f"Rows with the same {name!r} mostly share their target, so a random split would score "
            f"the model on cases that it has met. Will it be used on new values of {name!r}?",
            {
                "Yes, so keep each one's rows in one split": override("data.group", name),
                "No, on the same ones, so split at random": "data.group=false",
            },
        )


def about_time(evidence: Evidence, plans: list[Info]) -> Iterator[Question]:
    if name := _most_telling(plans, evidence.as_time, above=TIME):
        yield Question(
            f"Rows that are close in {name!r} have much the same target, so a random split would "
            "let the model fill in between them. Is it to predict the future?",
            {
                "Yes, so score it on the latest rows": override("data.time", name),
                "No, so split at random": "data.time=false",
            },
        )


def about_gap_codes(table: Table, plans: list[Info], real: Sequence[float]) -> Iterator[Question]:
    rows = np.arange(len(table.cells))[:: 1 + len(table.cells) // SAMPLE]
    codes: dict[float, list[str]] = {}
    for plan in (plan for plan in plans if plan["kind"] == "number"):
        for code in _gap_codes(np.asarray(read_column(table, plan, rows))):
            codes.setdefault(code, []).append(repr(plan["name"]))
    if found := [code for code in codes if code not in real]:
        places = "; ".join(f"{code} in {first_few(codes[code], 3)}" for code in found)
        yield Question(
            f"A number recurs far from all others in its column ({places}). Does it mark a gap?",
            {
                "Yes": override("data.missing", [*table.missing, *found]),
                "No, it is a real value": override("data.real", [*real, *found]),
            },
        )


def _gap_codes(values: np.ndarray) -> Iterator[float]:
    """Such as -200 or 9999, if it lies further from the other values than they are wide."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    for end, nearest, farthest in ((0, 1, -1), (-1, -2, 0)) if len(distinct) > 10 else ():
        code = distinct[end]
        is_apart = abs(code - distinct[nearest]) > abs(distinct[nearest] - distinct[farthest])
        is_usual = code in (-9, -99, -999, -9999) and distinct[nearest] >= 0
        is_a_code = code % 1 == 0 and (code < 0 or set(str(int(code))) == {"9"})
        if is_a_code and counts[end] >= 3 and (is_apart or is_usual):
            yield int(code)
