"""A table's target column: the rows that have one, its classes, and what is unclear about them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from readers.data import Info, class_info
from readers.names import in_order
from readers.questions import Question, override
from readers.table_cells import Table, counted, label_numbers
from utils.base.errors import require
from utils.base.text import first_few, yaml_spellings

log = logging.getLogger(__name__)
MOST_SUMMARIES = 3  # rows at the end of a table
SEVERAL_LABELS = "'Several labels for each example' in docs/recipes.md"


def without_a_total(table: Table) -> Table:
    """A spreadsheet may end in a row of sums, and beside it in others such as one of means."""
    columns = [cells.to_numpy() for cells in table.by_name.values() if cells.dtype.kind in "if"]
    for count in range(1, MOST_SUMMARIES + 1) if len(table.cells) > 10 else ():
        if any(_holds_the_sum(values[-count:], values[:-count]) for values in columns):
            rows = ", ".join(map(str, table.cells.index[-count:]))
            log.info(f"{table.path}: leaving out row {rows}, as a total of those above")
            return replace(table, cells=table.cells.iloc[:-count])
    return table


def _holds_the_sum(last: np.ndarray, others: np.ndarray) -> bool:
    """Chance would not give four digits of it."""
    highest = np.fmax.reduce(last)
    if not highest / 3 > np.fmax.reduce(others[:1000]) > 0:  # which spares reading all the rest
        return False
    is_far_above = highest / 2 > np.fmax.reduce(others)
    return bool(is_far_above and np.isclose(np.nansum(others, dtype=float), last, rtol=1e-4).any())


def targets_of(table: Table, column: str, by_class: bool) -> pd.Series:
    """With "" or NaN for a gap."""
    is_empty = not table.is_parsed(column) and (table.text(column, by_class) == "").all()
    require(not is_empty, f"the column {column!r} of {table.path} is empty")
    if by_class:
        return table.labels(column, is_label=True)
    table.find_unit(column)
    require(table.number_share(column) > 0.5, f"{column!r} holds text; use task=classify")
    return pd.Series(table.numbers(column), table.cells.index)


def without_gaps(table: Table, column: str, targets: pd.Series) -> tuple[Table, pd.Series]:
    absent = targets.isna() if targets.dtype.kind == "f" else targets == ""
    if not absent.any():
        return table, targets
    rows = first_few(absent[absent].index.tolist(), 5)
    log.info(f"{table.path}: leaving out {absent.sum()} row(s) with no {column!r}: {rows}")
    return replace(table, cells=table.cells[~absent]), targets[~absent]


def about_gap_words(table: Table, column: str, labels: pd.Series) -> Iterator[Question]:
    """NA may be North America: if many rows have it, or if no other column has a gap."""
    declared = {word.lower() for entry in table.missing for word in yaml_spellings(entry)}
    counts = counted(table.cells[column][labels == ""])
    words = [word for word in counts if word[:1].isalpha() and word.lower() not in declared]
    count = sum(counts[word] for word in words)
    others = (str(name) for name in table.cells if name != column)
    if count > len(labels) / 10 or (count >= 3 and not any(map(table.has_gaps, others))):
        yield Question(
            f"{count:,} of the {len(labels):,} rows have {first_few(words, 3)} for their "
            f"{column!r}. Is that a class?",
            {
                "Yes": override("data.also_classes", [*table.also_classes, *words]),
                "No, it is a gap, so leave them out": override(
                    "data.missing", [*table.missing, *words]
                ),
            },
        )


def about_lists(classes: list[str], target: str, categorical: Sequence[Any]) -> Iterator[Question]:
    """Such as dry;hot, where hot comes first in another class. Paris, TX is no such list."""
    for separator in ";|,":
        lists = [[tag.strip() for tag in name.split(separator)] for name in classes]
        firsts = {tags[0] for tags in lists}
        if joined := [n for n, tags in zip(classes, lists, strict=True) if firsts & {*tags[1:]}]:
            yield Question(
                f"Classes such as {joined[0]!r} look like lists of labels. Can a row have several?",
                {
                    "Yes, so follow this recipe": SEVERAL_LABELS,
                    "No, each is one class": override("data.categorical", [*categorical, target]),
                },
            )
            return


def fit_classes(table: Table, target: str, labels: pd.Series, is_declared: bool) -> Info:
    classes = in_order(counted(labels))
    if not is_declared and table.number_share(target) > 0.5:
        are_whole = all(name.lstrip("+-").isdigit() for name in classes)
        require(
            len(classes) <= (max(20, len(labels) / 10) if are_whole else 10),
            f"{target!r} has {len(classes)} different numbers, so it looks like a quantity: use "
            "task=regress. If they are classes, list the column in data.categorical=[...].",
        )
    return class_info(classes)


def encode_targets(table: Table, targets: pd.Series, info: Info) -> Tensor:
    if "classes" not in info:
        return torch.tensor(targets.to_numpy())  # float64, or a timestamp would lose its seconds
    numbers = label_numbers(targets, info["classes"])
    unknown = sorted(set(targets[numbers < 0].tolist()))[:9]
    require(not unknown, f"{table.path} has classes that are not in the training data: {unknown}")
    return torch.tensor(numbers)
