"""What a table's cells mean: missing, a number in some spelling, or text."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from readers.table_units import shared_unit, without_unit
from utils.base.errors import UserError, require
from utils.base.text import yaml_spellings

MISSING_LABELS = ("", "na", "n/a", "nan", "null", "#n/a", "<na>")
# These could be the name of a class, so they count only outside the target.
MISSING = (*MISSING_LABELS, "none", "?", "-", "--", "\u2013", "\u2014", ".", "\\n")
GROUPING = {".": ",", ",": "."}
THOUSANDS = re.compile(r"[$£]\d{1,3},\d{3}")  # nobody means a decimal comma there
NOT_DIGITS = r"[$€£¥%]|(?<=\d)[\s'\u2019](?=\d{3}(?!\d))"  # units, and gaps between thousands


def by_distinct(cells: pd.Series, rule: Callable[[pd.Series], Any]) -> pd.Series:
    """Apply a rule to each distinct cell only once. Text comes back as categories."""
    codes, found = cells.factorize(use_na_sentinel=False)
    distinct = np.asarray(found, object)
    results = np.asarray(rule(pd.Series(distinct, dtype=object)))
    if results.dtype.kind in "biuf":
        return pd.Series(results[codes], cells.index)
    is_same = np.array_equal(results, distinct)
    numbers, texts = (np.arange(len(results)), results) if is_same else pd.factorize(results)
    kinds = pd.Index(texts, dtype=object)
    return pd.Series(pd.Categorical.from_codes(numbers[codes], kinds, validate=False), cells.index)


def parse_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """NaN where a cell is not a number with this decimal mark."""
    grouping = GROUPING[decimal]
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}})+"
    number = re.compile(rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?")

    def parse(cell: str) -> float:
        if cell.strip("0123456789.,-"):  # most cells need no cleaning
            if re.search("[a-df-zA-DF-Z:]", cell) or (decimal == "," and THOUSANDS.fullmatch(cell)):
                return np.nan
            cell = re.sub(NOT_DIGITS, "", cell).strip().replace("\u2212", "-")
            cell = re.sub(r"^\((.+)\)$", r"-\1", cell)
        plain = cell.replace(grouping, "").replace(decimal, ".")
        return float(plain) if number.fullmatch(cell) else np.nan

    def parse_all(distinct: pd.Series) -> np.ndarray:
        values = np.array([parse(str(cell)) for cell in distinct.tolist()], float)
        return np.where(np.isfinite(values), values, np.nan)

    return by_distinct(cells, parse_all)


@dataclass
class Table:
    """`cells` may hold text, or numbers or times where the file left no doubt about them."""

    path: Path
    cells: pd.DataFrame
    decimal: str | None = None
    missing: Sequence[object] = ()
    comma_is_usual: bool = False  # as the decimal mark of the file that the run was trained on
    also_classes: Sequence[str] = ()  # such as NA, where that is North America
    day_first: bool | None = None
    seconds: dict[str, np.ndarray] = field(default_factory=dict, init=False)  # of date columns
    units: dict[str, str] = field(default_factory=dict, init=False)  # such as g, by column
    _texts: dict[tuple[str, bool], pd.Series] = field(default_factory=dict, init=False)
    _labels: dict[tuple[str, bool], pd.Series] = field(default_factory=dict, init=False)
    _parsed: dict[tuple[str, str], pd.Series] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        require(self.decimal in (None, ".", ","), f"data.decimal={self.decimal} must be . or ,")
        self._codes = parse_numbers(pd.Series(map(str, self.missing), dtype=object), ".").dropna()

    def text(self, column: str, is_label: bool = False) -> pd.Series:
        """The cells, with "" for every way of writing a missing value."""
        own = [word.lower() for entry in self.missing for word in yaml_spellings(entry)]
        words = {*(MISSING_LABELS if is_label else MISSING), *own}
        classes = self.also_classes if is_label else ()
        longest = max(map(len, words))

        def blank_gaps(cells: pd.Series) -> np.ndarray:
            texts = [*map(str, cells.tolist())]
            gaps = {x for x in texts if len(x) <= longest and x.lower() in words} - {*classes}
            return np.array(["" if x in gaps else x for x in texts] if gaps else texts, object)

        if (column, is_label) not in self._texts:
            self._texts[column, is_label] = by_distinct(self.by_name[column], blank_gaps)
        return self._texts[column, is_label]

    def is_parsed(self, column: str) -> bool:
        return self.by_name[column].dtype.kind in "ifM"

    def has_gaps(self, column: str) -> bool:
        cells = self.by_name[column]
        return bool(
            cells.isna().any() if self.is_parsed(column) else (self.text(column) == "").any()
        )

    def find_unit(self, column: str) -> str:
        """One that most of its cells have, as in 3750 g. From now on they count as numbers."""
        first: Any = [] if self.is_parsed(column) else self.text(column).cat.categories[:1000]
        self.units[column] = shared_unit(first)
        return self.units[column]

    def _parse(self, column: str, decimal: str) -> pd.Series:
        unit = self.units.get(column, "")
        if (column, decimal + unit) not in self._parsed:
            cells = self.text(column)
            if unit:
                cells = by_distinct(cells, lambda own: own.apply(without_unit, unit=unit))
            self._parsed[column, decimal + unit] = parse_numbers(cells, decimal)
        return self._parsed[column, decimal + unit]

    def strays(self, column: str) -> pd.Series:
        """The cells that are neither numbers nor gaps."""
        if self.is_parsed(column):
            return pd.Series([], dtype=object)
        is_text = self._parse(column, ".").isna() & self._parse(column, ",").isna()
        return self.text(column)[is_text & (self.text(column) != "")]

    def number_share(self, column: str) -> float:
        if self.is_parsed(column):
            return float(
                self.by_name[column].dtype.kind != "M" and self.by_name[column].notna().any()
            )
        few = self.text(column).iloc[:: 1 + len(self.cells) // 1000]
        worded = sum(bool(re.search("[a-df-zA-DF-Z:]", cell)) for cell in few)
        if worded > 0.9 * len(few) > 100 and not self.units.get(column):
            return 0.0  # plainly text, which spares a look at a million IDs
        filled = (self.text(column) != "").sum()
        return (filled - len(self.strays(column))) / max(1, filled)

    def _vote(self, column: str) -> int:
        """Above 0 if more cells need a decimal point than a decimal comma."""
        if self.is_parsed(column):
            fractions = np.count_nonzero(self.by_name[column].to_numpy(float) % 1 > 0)
            return int(-fractions if self.cells.attrs.get("decimal") == "," else fractions)
        return self._parse(column, ".").count() - self._parse(column, ",").count()

    def decimal_mark(self, column: str) -> str:
        if self.is_parsed(column):
            is_comma = self.cells.attrs.get("decimal") == "," and self._vote(column)
            return self.decimal or ("," if is_comma else ".")
        point = self._parse(column, ".")
        comma = self._parse(column, ",")
        if self.decimal or point.equals(comma):
            return self.decimal or "."
        numeric = (name for name in self.cells if self.number_share(str(name)) > 0.5)
        if votes := self._vote(column) or sum(self._vote(str(name)) for name in numeric):
            return "." if votes > 0 else ","
        separator = self.cells.attrs.get("separator")
        if self.comma_is_usual and separator != ",":
            return ","
        unclear = self.text(column)[point.fillna(0) != comma.fillna(0)]
        require(
            separator != ";" and not any("," in cell for cell in unclear.unique()),
            f"{self.path}, row {unclear.index[0]}: {unclear.iloc[0]!r} in column {column!r} could "
            "have a decimal mark or a thousands mark; set data.decimal=. or data.decimal=,",
        )
        return "."

    def numbers(self, column: str, rows: Any = slice(None)) -> np.ndarray:
        """NaN for missing cells. Anything else that is not a number is an error."""
        if self.by_name[column].dtype.kind in "if":
            return self._without_codes(
                self.by_name[column].to_numpy()[rows].astype(float, copy=False)
            )
        values = self._parse(column, self.decimal_mark(column))
        stray = self.text(column)[values.isna() & (self.text(column) != "")]
        if len(stray):
            more = f" (nor are {len(stray) - 1} more)" if len(stray) > 1 else ""
            raise UserError(
                f"{self.path}, row {stray.index[0]}: {stray.iloc[0]!r} in the numeric column "
                f"{column!r} is not a number{more}. Correct it, or list it in data.missing=[...]. "
                "A new run can also list the column in data.categorical=[...] or data.ignore=[...]."
            )
        return self._without_codes(values.to_numpy()[rows])

    def _without_codes(self, values: np.ndarray) -> np.ndarray:
        """A number in `missing` stands for a gap in any spelling: -999, -999.0 or -999,00."""
        return np.where(np.isin(values, self._codes), np.nan, values) if self.missing else values

    @cached_property
    def by_name(self) -> dict[Any, pd.Series]:
        """The columns. Asking pandas for one each time would show in a wide table."""
        return dict(self.cells.items())

    def labels(self, column: str, is_label: bool = False) -> pd.Series:
        """Text in which 1.0 is 1 and TRUE is True."""

        def respell(cell: str) -> str:
            if cell[-1:] == "0":
                return re.sub(r"^([+-]?\d+)[.,]0{1,2}$", r"\1", cell)
            return cell.capitalize() if cell.lower() in ("true", "false") else cell

        def relabel(cells: pd.Series) -> np.ndarray:
            labels = np.array([respell(cell) for cell in cells.tolist()], object)
            if self.missing:
                numbers = parse_numbers(pd.Series(labels, dtype=object), ".").to_numpy()
                labels[~np.isnan(numbers) & np.isnan(self._without_codes(numbers))] = ""
            return labels

        if (column, is_label) not in self._labels:
            self._labels[column, is_label] = by_distinct(self.text(column, is_label), relabel)
        return self._labels[column, is_label]


def counted(labels: pd.Series) -> dict[str, int]:
    """In the order of their first appearance."""
    codes, distinct = labels.factorize()
    return dict(zip(np.asarray(distinct).tolist(), np.bincount(codes).tolist(), strict=True))


def usual_spellings(labels: pd.Series, in_any_case: bool = False) -> pd.Series:
    """A rare MALE among many Male is Male. Two common spellings, such as a and A, stay two.

    Those that look alike, as with a no-break space, are always one. With `in_any_case`, so are
    Yes and yes, but not single letters.
    """
    counts = counted(labels)
    keys = {label: _spelling_key(label) for label in counts}
    usual = {keys[label]: label for label in sorted(counts, key=lambda x: -counts[x])[::-1]}

    def respell(label: str) -> str:
        twin = usual[keys[label]]
        is_stray = label == twin or counts[label] * 4 <= counts[twin]
        is_stray = is_stray or (in_any_case and sum(map(str.isalpha, label)) > 1)
        return twin if is_stray or _as_seen(label) == _as_seen(twin) else label

    return by_distinct(labels, lambda distinct: np.array([*map(respell, distinct)], object))


def _as_seen(label: str) -> str:
    return " ".join(re.sub("[\u200b\u2060\ufeff\xad]", "", label).split())


def _spelling_key(label: str) -> str:
    return unicodedata.normalize("NFKC", _as_seen(label)).casefold().rstrip(".") or label


def label_numbers(labels: Iterable[str], known: Sequence[str]) -> np.ndarray:
    """Each label's place in `known`, in its exact spelling or else a near one; else -1."""
    exact = {label: number for number, label in enumerate(known)}
    near = {_spelling_key(label): number for label, number in exact.items()}

    def find(distinct: pd.Series) -> np.ndarray:
        return np.array([exact.get(x, near.get(_spelling_key(x), -1)) for x in distinct], int)

    cells = labels if isinstance(labels, pd.Series) else pd.Series(list(labels), dtype=object)
    return by_distinct(cells, find).to_numpy()
