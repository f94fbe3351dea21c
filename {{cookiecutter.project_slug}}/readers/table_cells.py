"""What a table's cells mean: missing, a number in some spelling, or text."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from utils.errors import UserError, require

MISSING_LABELS = ("", "na", "n/a", "nan", "null", "#n/a", "<na>")
# These could be the name of a class, so they count only outside the target.
MISSING = (*MISSING_LABELS, "none", "?", "-", "--", "\u2013", "\u2014", ".", "\\n")
GROUPING = {".": ",", ",": "."}
NOT_DIGITS = r"[$€£¥%]|(?<=\d)[\s'\u2019](?=\d{3}(?!\d))"  # units, and gaps between thousands


def parse_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """NaN where a cell is not a number with this decimal mark."""
    grouping = GROUPING[decimal]
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}})+"
    number = re.compile(rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?")

    def parse(cell: str) -> float:
        if cell.strip("0123456789.,-"):  # most cells need no cleaning
            cell = re.sub(NOT_DIGITS, "", cell).strip().replace("\u2212", "-")
            cell = re.sub(r"^\((.+)\)$", r"-\1", cell)
        plain = cell.replace(grouping, "").replace(decimal, ".")
        return float(plain) if number.fullmatch(cell) else np.nan

    codes, distinct = cells.factorize()
    values = np.array([parse(str(cell)) for cell in distinct.tolist()])
    return pd.Series(np.where(np.isfinite(values), values, np.nan)[codes], cells.index)


@dataclass
class Table:
    path: Path
    cells: pd.DataFrame
    decimal: str | None = None
    missing: Sequence[object] = ()
    comma_is_usual: bool = False  # as the decimal mark of the file that the run was trained on
    also_classes: Sequence[str] = ()  # such as NA, where that is North America
    _texts: dict[tuple[str, bool], pd.Series] = field(default_factory=dict, init=False)
    _parsed: dict[tuple[str, str], pd.Series] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        require(self.decimal in (None, ".", ","), f"data.decimal={self.decimal} must be . or ,")

    def text(self, column: str, is_label: bool = False) -> pd.Series:
        """The cells, with "" for every way of writing a missing value."""
        if (column, is_label) not in self._texts:
            own = [str(word).lower() for word in self.missing]
            words = [*(MISSING_LABELS if is_label else MISSING), *own]
            cells = self.cells[column]
            is_class = cells.isin(self.also_classes if is_label else ())
            self._texts[column, is_label] = cells.mask(
                cells.str.lower().isin(words) & ~is_class, ""
            )
        return self._texts[column, is_label]

    def _parse(self, column: str, decimal: str) -> pd.Series:
        if (column, decimal) not in self._parsed:
            self._parsed[column, decimal] = parse_numbers(self.text(column), decimal)
        return self._parsed[column, decimal]

    def number_share(self, column: str) -> float:
        numbers = self._parse(column, ".").notna() | self._parse(column, ",").notna()
        return numbers.sum() / max(1, (self.text(column) != "").sum())

    def _votes(self, columns: Sequence[str]) -> int:
        """Above 0 if more cells need a decimal point than a decimal comma."""
        return sum(self._parse(c, ".").count() - self._parse(c, ",").count() for c in columns)

    def decimal_mark(self, column: str) -> str:
        point, comma = self._parse(column, "."), self._parse(column, ",")
        if self.decimal or point.equals(comma):
            return self.decimal or "."
        numeric = (name for name in self.cells if self.number_share(str(name)) > 0.5)
        if votes := self._votes([column]) or self._votes([str(name) for name in numeric]):
            return "." if votes > 0 else ","
        separator = self.cells.attrs.get("separator")
        if self.comma_is_usual and separator != ",":
            return ","
        unclear = self.text(column)[point.fillna(0) != comma.fillna(0)]
        require(
            separator != ";" and not unclear.str.contains(",").any(),
            f"{self.path}, row {unclear.index[0]}: {unclear.iloc[0]!r} in column {column!r} could "
            "have a decimal mark or a thousands mark; set data.decimal=. or data.decimal=,",
        )
        return "."

    def numbers(self, column: str) -> np.ndarray:
        """NaN for missing cells. Anything else that is not a number is an error."""
        values = self._parse(column, self.decimal_mark(column))
        stray = self.text(column)[values.isna() & (self.text(column) != "")]
        if len(stray):
            more = f" (nor are {len(stray) - 1} more)" if len(stray) > 1 else ""
            raise UserError(
                f"{self.path}, row {stray.index[0]}: {stray.iloc[0]!r} in the numeric column "
                f"{column!r} is not a number{more}. Correct it, list it in data.missing=[...], "
                "or list the column in data.categorical=[...] or data.ignore=[...]."
            )
        return self._without_codes(values, values, np.nan).to_numpy()

    def _without_codes(self, cells: pd.Series, values: pd.Series, gap: Any) -> pd.Series:
        """A number in `missing` stands for a gap in any spelling: -999, -999.0 or -999,00."""
        codes = parse_numbers(pd.Series(map(str, self.missing), dtype=object), ".").dropna()
        return cells.mask(values.isin(codes), gap)

    def labels(self, column: str, is_label: bool = False) -> pd.Series:
        """Text in which 1.0 is 1 and TRUE is True."""
        text = self.text(column, is_label)
        text = text.str.replace(r"^([+-]?\d+)[.,]0{1,2}$", r"\1", regex=True)
        text = text.mask(text.str.lower().isin(["true", "false"]), text.str.capitalize())
        return self._without_codes(text, parse_numbers(text, "."), "") if self.missing else text


def usual_spellings(labels: pd.Series) -> pd.Series:
    """A rare MALE among many Male is Male. Two common spellings, such as a and A, stay two."""
    counts: dict[Any, int] = labels.value_counts().to_dict()
    usual = {_spelling_key(label): label for label in reversed(counts)}
    twins = {label: usual[_spelling_key(label)] for label in counts}
    return labels.map({a: b if counts[a] * 4 <= counts[b] else a for a, b in twins.items()})


def _spelling_key(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".") or label


def label_numbers(labels: Iterable[str], known: Sequence[str]) -> np.ndarray:
    """Each label's place in `known`, in its exact spelling or else a near one; else -1."""
    codes, distinct = pd.Series(list(labels), dtype=object).factorize()
    exact = {label: number for number, label in enumerate(known)}
    near = {_spelling_key(label): number for label, number in exact.items()}
    return np.array([exact.get(x, near.get(_spelling_key(x), -1)) for x in distinct])[codes]
