"""A table's columns as a model's inputs: numbers standardised, dates as cycles, labels one-hot."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from readers import table_dates as dates
from readers import table_words as words
from readers.data import Info, varies
from readers.names import WIDTHS, inputs_of
from readers.questions import Question, override
from readers.table_cells import Table, by_distinct, counted, label_numbers, usual_spellings
from readers.table_file import find_column
from readers.table_layout import name_key
from readers.table_units import units_in
from utils.base.text import first_few, format_table
from utils.training.seed import derive_seed

log = logging.getLogger(__name__)
MAX_CATEGORIES = 5000  # in a column; rarer and unseen ones are all encoded as "none of these"
RARE_CATEGORIES = 100  # beyond so many, a value needs COMMON rows and not only two
COMMON = 5
LISTED = 30  # columns that are described one by one
VALUE = -2  # in place of the category that an input stands for
GAP = -3


def plan_column(table: Table, name: str, as_text: bool, is_kept: bool) -> Info:
    """What kind of column it is. That is judged from all rows, and before they are split."""
    plan: Info = {"name": name, "kind": "categories"}
    own = table.by_name[name]
    if len(pd.unique(own.array[:100])) == 1 and own.nunique(dropna=False) == 1:
        return plan | {"kind": "constant"}
    if as_text:
        return plan
    if unit := table.find_unit(name):
        plan["unit"] = unit
    if table.number_share(name) > 0.5 and not _is_mixed(table, name):
        is_a_count = not is_kept and not unit and _numbers_the_rows(table.numbers(name))
        return plan | {"kind": "row number" if is_a_count else "number"}
    if dates.holds_dates(table, name):
        return plan | {"kind": "date", "day_first": dates.is_day_first(table, name)}
    cells = table.text(name)
    if words.is_free_text(cells):
        return plan | {"kind": "words"}
    is_each_new = len(cells.cat.categories) > max(20, 0.7 * (cells != "").sum())
    return plan | {"kind": "names"} if is_each_new else plan


def _numbers_the_rows(values: np.ndarray) -> bool:
    """Whole numbers that do not repeat, and that nearly fill their range or count upwards."""
    few = values[:1000]
    if len(values) < 20 or (few % 1).any() or len(np.unique(few)) < 0.95 * len(few):
        return False
    is_dense = np.ptp(values) < 2 * len(values) and len(np.unique(values)) > 0.95 * len(values)
    return bool(is_dense or (np.diff(values) > 0).all())


def read_column(table: Table, plan: Info, rows: Any = slice(None)) -> Any:
    """An array of numbers or seconds, or else a series of texts."""
    name = find_column(table.cells.columns, plan["name"], str(table.path))
    if plan["kind"] == "date":
        return dates.seconds_of(table, name, plan["day_first"])[rows]
    if plan["kind"] in ("number", "row number"):
        table.units[name] = plan.get("unit", table.units.get(name, ""))
        return table.numbers(name, rows)
    return (table.text(name) if plan["kind"] == "words" else table.labels(name)).iloc[rows]


def cell_keys(table: Table, plan: Info) -> np.ndarray:
    """The same for cells of this column that a model cannot tell apart, in any file."""
    values = read_column(table, plan)
    if plan["kind"] == "words":
        values = by_distinct(values, lambda own: own.apply(words.bare))
    elif plan["kind"] == "number":  # a spreadsheet saves only 15 digits
        with np.errstate(over="ignore"):
            values = values.astype(np.float32).astype(float)
    if isinstance(values, pd.Series):
        values = values.astype("category")
        texts = np.asarray(values.cat.categories, object)
        bits = pd.util.hash_array(texts, categorize=False)[values.cat.codes.to_numpy()]
    else:
        bits = np.where(np.isnan(values), np.inf, values + 0.0).view(np.uint64)
    bits ^= bits >> np.uint64(32)
    bits *= np.uint64(derive_seed(name_key(plan["name"])) << 32 | 0x9E3779B1)
    return bits


def row_keys(table: Table, plans: list[Info]) -> tuple[np.ndarray, np.ndarray]:
    """Those of its rows, and those of 500 rows that are pieced together from its columns."""
    keys = np.zeros(len(table.cells), np.uint64)
    made_up = np.zeros(500, np.uint64)
    random = np.random.RandomState(0)
    for plan in sorted(plans, key=lambda plan: name_key(plan["name"])):
        own = cell_keys(table, plan)
        keys += own
        made_up += own[random.randint(len(own), size=len(made_up))]
    return keys, made_up


def fit_column(table: Table, plan: Info, train: np.ndarray) -> Info:
    """How to encode a column, from the training rows alone."""
    column: Info = {key: plan[key] for key in ("name", "unit") if key in plan}
    if plan["kind"] == "constant":
        return column | {"categories": []}
    if plan["kind"] == "row number":
        return column | {"categories": [], "is_a_row_number": True}
    if plan["kind"] == "words":
        return column | words.fit_words(read_column(table, plan, train))
    if plan["kind"] in ("number", "date"):
        known = _fit_scale(column, read_column(table, plan, train))
        if plan["kind"] == "date" and "mean" in column:
            column |= {"day_first": plan["day_first"], "cycles": dates.cycles_in(known)}
        return column
    counts = counted(usual_spellings(read_column(table, plan)).iloc[train])
    ranked = enumerate(Counter(counts).most_common(MAX_CATEGORIES))
    common = {label for at, (label, n) in ranked if n >= (2 if at < RARE_CATEGORIES else COMMON)}
    return column | {"categories": [label for label in counts if label in common and any(counts)]}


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
    """Codes such as 3328 and K-5506, or words for a gap. A few slips are errors instead."""
    strays = table.strays(name)
    return len(strays) >= 5 and (table.number_share(name) <= 0.9 or strays.nunique() <= 10)


def about_unread_numbers(
    table: Table, plans: list[Info], categorical: Sequence[str], ignore: Sequence[Any]
) -> Iterator[Question]:
    """Columns of many numbers that would be read as categories, and so teach the model nothing."""
    gaps: dict[str, list[str]] = {}
    amounts = []
    for name in (plan["name"] for plan in plans if plan["kind"] in ("categories", "names")):
        distinct = table.text(name).cat.categories[:1000]
        if name in categorical or len(distinct) <= 20:
            continue
        units = units_in(distinct)
        if table.number_share(name) > 0.5 and table.strays(name).nunique() <= 10:
            gaps[name] = sorted(table.strays(name).unique())
        elif units.total() > 0.8 * len(distinct) and len(units) <= 5:
            amounts.append(name)
    if gaps:
        found = sorted({word for own in gaps.values() for word in own})
        yield Question(
            f"{first_few([*map(repr, gaps)], 5)} holds numbers, and also words such as "
            f"{found[0]!r}. Do those mark gaps?",
            {
                "Yes": override("data.missing", [*table.missing, *found]),
                "No, all are labels": override("data.categorical", [*categorical, *gaps]),
            },
        )
    if amounts:
        yield Question(
            f"{first_few([*map(repr, amounts)], 5)} holds amounts in several units, which cannot "
            "be read as numbers. Write them in one unit, or else say what to do.",
            {
                "Leave it out": override("data.ignore", [*ignore, *amounts]),
                "They are labels": override("data.categorical", [*categorical, *amounts]),
            },
        )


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
        unit = f" in {column['unit']}" if "unit" in column else ""
        return f"number{unit}, mean {column['mean']:.4g}, deviation {column['std']:.4g}{gaps}"
    if "words" in column:
        return f"free text, by its words, {_some(column['words'])}"
    if column.get("is_a_row_number"):
        return "left out: it numbers the rows (data.keep takes it all the same)"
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
    table.units[name] = column.get("unit", "")
    return table.numbers(name)


class Encoder:
    """One-hot inputs can be a hundred times their table's size, so they are made in two steps."""

    def __init__(self, columns: list[Info]) -> None:
        self._columns = [column for column in columns if "words" not in column]
        self._texts = [column for column in columns if "words" in column]
        self._weights = [torch.tensor(column["weights"]) for column in self._texts]
        parts = [part for column in self._columns for part in _parts(column)]
        self._sizes = [len(parts), *(column["most_words"] for column in self._texts)]
        self._sources = torch.tensor(
            [n for n, part in enumerate(parts) for _ in part], dtype=torch.long
        )
        self._codes = torch.tensor([code for part in parts for code in part], dtype=torch.float32)
        self._is_value = self._codes == VALUE
        self._is_flag = self._codes == GAP
        self.width = sum(map(width, columns))

    def compact(self, table: Table, rows: np.ndarray | slice = slice(None)) -> Tensor:
        """A number for each value, category or word, and NaN for a gap."""
        result = np.empty((sum(self._sizes), len(table.cells.index[rows])), np.float32)
        with np.errstate(over="ignore"):  # predict.py names such a value
            for number, values in enumerate(self._values(table, rows)):
                result[number] = values
        return torch.from_numpy(result).T

    def _values(self, table: Table, rows: np.ndarray | slice) -> Iterator[np.ndarray]:
        for column in self._columns:
            yield from _values_of_parts(table, column, rows)
        for column in self._texts:
            yield from words.word_numbers(
                read_column(table, column | {"kind": "words"}, rows), column
            )

    def expand(self, compact: Tensor) -> Tensor:
        plain, *texts = compact.split(self._sizes, dim=1)
        spread = plain[:, self._sources]
        bits = torch.where(self._is_flag, spread.isnan(), spread == self._codes)
        inputs = torch.where(self._is_value & ~spread.isnan(), spread, bits).contiguous()
        vectors = map(words.as_vectors, texts, self._weights)
        return torch.cat([inputs, *vectors], dim=1) if texts else inputs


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
