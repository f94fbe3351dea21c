"""A table's columns as a model's inputs: numbers standardised, dates as cycles, text one-hot."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from datetime import date, timedelta

import numpy as np
import torch
from torch import Tensor

from readers import table_dates as dates
from readers.data import Info, varies
from readers.names import WIDTHS, inputs_of
from readers.table_cells import Table, counted, label_numbers, usual_spellings
from readers.table_file import find_column
from utils.base.text import first_few, format_table

log = logging.getLogger(__name__)
MAX_CATEGORIES = 100  # in a column; rarer and unseen ones are all encoded as "none of these"
LISTED = 30  # columns that are described one by one
VALUE = -2  # in place of the category that an input stands for
GAP = -3
TEXT_RECIPE = "see 'A table's text column' in docs/recipes.md"


def fit_column(table: Table, name: str, train: np.ndarray, as_text: bool) -> Info:
    """How to encode a column, from the training rows alone."""
    column: Info = {"name": name}
    has_numbers = not as_text and table.number_share(name) > 0.5
    if has_numbers and not _is_mixed(table, name):
        known = _fit_scale(column, table.numbers(name)[train])
        # An ID is a whole number, in a range that it nearly fills.
        unique = len(known) >= 20 and 0.9 * len(known) < np.ptp(known) < 2 * len(table.cells)
        unique = unique and not (known % 1).any() and len(np.unique(known)) > 0.95 * len(known)
    elif not as_text and dates.holds_dates(table, name):
        day_first = dates.is_day_first(table, name)
        known = _fit_scale(column, dates.seconds_of(table, name, day_first)[train])
        if "mean" in column:
            column |= {"day_first": day_first, "cycles": dates.cycles_in(known)}
        unique = False
    else:
        counts = counted(usual_spellings(table.labels(name)).iloc[train])
        common = {label for label, n in Counter(counts).most_common(MAX_CATEGORIES) if n > 1}
        column["categories"] = [label for label in counts if label in common and any(counts)]
        counts.pop("", None)
        unique = _judge_text(name, counts, as_text or has_numbers)
    if unique or re.search(r"(?i:(^|[\W_])(id|uuid|index)$)|[a-z]I[dD]$", name):
        log.warning(f"{name!r} looks like an ID, which can leak the answer; see data.ignore=[...]")
    return column


def _fit_scale(column: Info, values: np.ndarray) -> np.ndarray:
    """Returns the values that are not gaps."""
    known = values[~np.isnan(values)]
    has_gaps = len(known) < len(values)
    is_varied = len(known) and varies(known)
    if len(known) and (has_gaps or is_varied):
        column |= {"mean": float(known.mean()), "std": float(known.std()) if is_varied else 1.0}
        column["has_gaps"] = has_gaps
    else:  # every row is the same
        column["categories"] = []
    return known


def _is_mixed(table: Table, name: str) -> bool:
    """Codes such as 3328 and K-5506. A few slips, or one word for a gap, are errors instead."""
    strays = table.strays(name)
    if len(strays) < 5 or table.number_share(name) > 0.9:
        return False
    if strays.nunique() < 3 and table.text(name).nunique() > 20:
        return False
    log.warning(
        f"{name!r} mixes numbers with text such as {strays.iloc[0]!r} ({len(strays):,} cells), so "
        "it is read as categories. If those are gaps, list them in data.missing=[...]."
    )
    return True


def _judge_text(name: str, counts: dict[str, int], is_meant: bool) -> bool:
    """Warns of what is ill served by categories. Returns whether it looks like an ID."""
    first = list(counts)[:1000]
    amounts = [label for label in first if re.match(r"\W?\d", label)]
    if len(first) > 20 and not is_meant and np.mean([len(x.split()) for x in first]) >= 4:
        log.warning(f"{name!r} is free text, which categories cannot learn from; {TEXT_RECIPE}")
        return False
    if len(amounts) > 20 and not is_meant:
        log.warning(
            f"{name!r} is read as categories, although it has values such as {amounts[0]!r}. "
            "Make them plain numbers, list its words for a gap in data.missing=[...], or "
            "list it in data.categorical=[...]."
        )
    return 20 <= sum(counts.values()) < 2 * len(counts)


def width(column: Info) -> int:
    return len(inputs_of(column))


def describe_columns(columns: list[Info], target: str, about: Info) -> None:
    kind = f"classes, {_some(about['classes'])}" if "classes" in about else "number"
    lines = [(f"  {target}", f"target: {kind}")]
    if len(columns) <= LISTED:
        lines += [(f"  {column['name']}", _describe(column)) for column in columns]
    else:
        kinds: dict[str, list[str]] = {}
        for column in columns:
            kinds.setdefault(re.split("[,:]", _describe(column))[0], []).append(column["name"])
        lines += [(f"  {kind}", _some(names)) for kind, names in kinds.items()]
    log.info(f"columns:\n{format_table(lines)}")


def _some(labels: list[str]) -> str:
    return f"{len(labels)}: {first_few([label[:24] or '(missing)' for label in labels], 4)}"


def _describe(column: Info) -> str:
    gaps = ", some missing" if column.get("has_gaps") else ""
    if "cycles" in column:
        middle = date(1970, 1, 1) + timedelta(seconds=column["mean"])
        return f"date, around {middle}: {', '.join(['trend', *column['cycles']])}{gaps}"
    if "mean" in column:
        return f"number, mean {column['mean']:.4g}, deviation {column['std']:.4g}{gaps}"
    if column["categories"]:
        return f"categories, {_some(column['categories'])}"
    return "left out: it is constant, or no value occurs twice"


def values_of(table: Table, column: Info) -> np.ndarray:
    """A fitted column's numbers, seconds or category numbers."""
    name = find_column(table.cells.columns, column["name"], str(table.path))
    if "categories" in column:
        return label_numbers(table.labels(name), column["categories"])
    if "cycles" in column:
        return dates.seconds_of(table, name, column["day_first"])
    return table.numbers(name)


class Encoder:
    """One-hot inputs can be a hundred times their table's size, so they are made in two steps."""

    def __init__(self, columns: list[Info]) -> None:
        self.columns = columns
        sources = []
        codes = []
        for number, part in enumerate(part for column in columns for part in _parts(column)):
            sources += [number] * len(part)
            codes += part
        self.sources = torch.tensor(sources)
        self.codes = torch.tensor(codes, dtype=torch.float32)
        self.is_value = self.codes == VALUE
        self.is_flag = self.codes == GAP

    def compact(self, table: Table, rows: np.ndarray | slice = slice(None)) -> Tensor:
        """A number for each value or category, and NaN for a gap."""
        size = len(table.cells.index[rows])
        result = np.empty((int(self.sources[-1]) + 1, size), np.float32)
        parts = (part for column in self.columns for part in _values_of_parts(table, column, rows))
        with np.errstate(over="ignore"):  # predict.py names such a value
            for number, values in enumerate(parts):
                result[number] = values
        return torch.from_numpy(result).T

    def expand(self, compact: Tensor) -> Tensor:
        spread = compact[:, self.sources]
        bits = torch.where(self.is_flag, spread.isnan(), spread == self.codes)
        return torch.where(self.is_value & ~spread.isnan(), spread, bits).contiguous()


def _parts(column: Info) -> Iterator[list[int]]:
    """For each number that the column is stored as, the inputs that are made from it."""
    if "categories" in column:
        yield list(range(width(column)))
        return
    yield [VALUE, GAP] if column["has_gaps"] else [VALUE]
    for cycle in column.get("cycles", ()):
        yield from [list(range(7))] if cycle == "weekday" else [[VALUE]] * WIDTHS[cycle]


def _values_of_parts(table: Table, column: Info, rows: np.ndarray | slice) -> Iterator[np.ndarray]:
    values = values_of(table, column)[rows]
    yield values if "categories" in column else (values - column["mean"]) / column["std"]
    for cycle in column.get("cycles", ()):
        yield from [dates.weekdays(values)] if cycle == "weekday" else dates.waves(values, cycle)
