"""Where a text file's table starts and how it is written, judged from its first rows."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, TextIO

from readers.data import UNMARKED_UTF16
from utils.base.errors import UserError, require

SEPARATORS = ",;\t|"
HEADER_WITHIN = 100
SAMPLE_ROWS = 1000
SAMPLE_CHARACTERS = 1 << 20


def tidy(cell: str) -> str:
    cell = cell if cell.isascii() else unicodedata.normalize("NFC", cell)
    return cell.strip().strip("\ufeff\u200b\x1a\0")


def name_key(name: object) -> str:
    """Column names match whatever their letter case and spacing."""
    return re.sub(r"[\s_]+", " ", tidy(str(name))).casefold()


@dataclass
class Layout:
    path: Path
    encoding: str
    separator: str
    quoting: Any  # a constant of `csv`
    start: int  # the rows before the first one of data
    header: list[str]
    sample: list[list[str]]  # the first rows of data

    @property
    def width(self) -> int:
        """Without the empty names after the last."""
        return max(index for index, name in enumerate(self.header) if name) + 1

    def column(self, index: int) -> list[str]:
        return [row[index] for row in self.sample if len(row) > index and row[index]]

    def rows(self, file: Any) -> Iterator[list[str]]:
        return _rows(iter(file.readline, ""), self.separator, self.quoting)

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        """At the first row of data."""
        with _opened(self.path, self.encoding) as file:
            list(islice(self.rows(file), self.start))
            yield file


@contextmanager
def _opened(path: Path, encoding: str) -> Iterator[TextIO]:
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except (UnicodeError, LookupError) as error:
        raise UserError(f"{path} is not {encoding} text ({error}); set data.encoding") from error


def _rows(lines: Any, separator: str, quoting: Any) -> Iterator[list[str]]:
    csv.field_size_limit(1 << 30)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, quoting=quoting)


def find_layout(
    path: Path,
    encoding: str,
    expected: Sequence[str],
    separator: str | None = None,
    header: bool | None = None,
    quotes: bool | None = None,
) -> Layout:
    """Titles may stand above the header, which is wider than they are. See `_find_header`."""
    separator = {"tab": "\t", "\\t": "\t"}.get(separator or "", separator)
    require(len(separator or ",") == 1, f"data.separator={separator} must be one character, or tab")
    quoting = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    with _opened(path, encoding) as file:
        lines = file.readlines(SAMPLE_CHARACTERS)
        lines += islice(file, max(0, HEADER_WITHIN - len(lines)))
    is_text = "\0" not in "".join(lines).rstrip("\0\x1a")
    require(is_text, f"{path} is not a text file; save it as CSV. {UNMARKED_UTF16}")
    words = [name for name in expected if _as_number(name) is None]  # a number could be data
    wanted = set() if header is False else {name_key(name) for name in words}
    separator, start = _find_header(lines, separator or SEPARATORS, quoting, wanted, header)
    first = islice(_rows(lines, separator, quoting), start + SAMPLE_ROWS)
    rows = [[tidy(cell) for cell in row] for row in first]
    start += next((n for n, row in enumerate(rows[start:]) if any(row)), 0)
    names, *sample = [row for row in rows[start:] if any(row)] or [[]]
    require(sample or (names and header is False), f"{path} has no rows of data")
    if header is False:
        sample = [names, *sample]
        numbers = range(1 + max(n for row in sample for n, cell in enumerate(row) if cell))
        return Layout(path, encoding, separator, quoting, start, [*map(str, numbers)], sample)
    sample = [row for row in sample if row != names]  # where two files were joined
    if sample and all(len(row) == len(names) + 1 and row[-1] for row in sample[:20]):
        labels = [row[0] for row in sample]
        names = ["", *names] if len(set(labels)) == len(labels) > 1 else names  # R's row names
    layout = Layout(path, encoding, separator, quoting, start + 1, names, sample)
    require(
        header or not _is_like_its_rows(layout),
        f"{path} seems to have no header: row {start + 1} is like those below it. Set "
        "data.header=false, and name columns by their position from 0; or data.header=true if "
        "those are names.",
    )
    repeated = [name for name, count in Counter(names).items() if name and count > 1]
    require(not repeated, f"{path} has several columns named {repeated}; rename them")
    return layout


def _find_header(
    lines: list[str], separators: str, quoting: Any, wanted: set[str], header: bool | None
) -> tuple[str, int]:
    """The first wide row, or a still wider one with the `wanted` names; never one below data."""
    candidates = []
    for separator in separators:
        rows = list(islice(_rows(lines, separator, quoting), HEADER_WITHIN))
        filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
        for index, row in enumerate(rows):
            has_data = header is False and any(_as_number(cell) is not None for cell in row)
            is_wide = 2 * (len(row) if has_data else filled[index]) > max(2, *filled)
            is_widest = filled[index] > max(filled[:index], default=0)
            found = len(wanted & {name_key(cell) for cell in row}) if is_widest else 0
            # Without names to go by, 1,5;2,5 has the rarer separator.
            breadth = filled[index] if wanted else (separator != ",", filled[index])
            merit = found + is_wide, found and filled[index] > 1, is_wide
            candidates.append((merit, -index, breadth, separator))
    _, index, _, separator = max(candidates, default=(0, 0, 0, separators[0]))
    return separator, -index


def _as_number(cell: str) -> float | None:
    with suppress(ValueError):
        return float(cell.replace(",", ".")) if cell[-1:].isdigit() else None
    return None


def _is_like_its_rows(layout: Layout) -> bool:
    """Names that count upwards, such as years or wavelengths, are names."""
    alike = []
    for index, name in enumerate(layout.header):
        below = layout.column(index)[:200]
        if name and below and sum(_as_number(cell) is not None for cell in below) > len(below) / 2:
            alike.append(_as_number(name) is not None)
        elif name and len(set(below)) < len(below) / 2:  # else each cell is new, as an ID is
            alike.append(name in layout.column(index))
    numbers = [number for number in map(_as_number, layout.header) if number is not None]
    gaps = {round(b - a, 9) for a, b in pairwise(numbers)}
    is_even = len(gaps) == 1 and (len(numbers) > 3 or gaps == {1})
    counts_up = min(gaps, default=0) > 0 and (is_even or len(numbers) > 7)
    return bool(alike) and all(alike) and not counts_up
