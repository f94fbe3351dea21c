"""A table file as people save it, turned into a frame of text cells indexed by row number."""

import csv
import io
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pandas as pd

from readers.data import guess_encoding
from utils.errors import UserError, did_you_mean, require

log = logging.getLogger(__name__)
MAX_BYTES = 512 << 20
SEPARATORS = ",;\t|"
HEADER_WITHIN = 100  # rows


def tidy(cell: str) -> str:
    return (
        cell.strip()
        if cell.isascii()
        else unicodedata.normalize("NFC", cell).strip().strip("\ufeff\u200b")
    )


def name_key(name: object) -> str:
    """Column names match whatever their letter case and spacing."""
    return re.sub(r"[\s_]+", " ", tidy(str(name))).casefold()


def find_column(columns: Sequence[str], name: object, where: str) -> str:
    matches = [column for column in columns if name_key(column) == name_key(name)]
    if str(name) in matches:
        return str(name)
    require(len(matches) < 2, f"{where}: {name!r} could be any of {matches}; spell it exactly")
    hint = did_you_mean(str(name), columns) if len(columns) > 1 else " (set data.separator?)"
    require(matches, f"{where}: no column {name!r}{hint}. The columns are: {', '.join(columns)}")
    return matches[0]


def read_cells(
    path: Path, expected: Sequence[str], separator: str | None = None, encoding: str | None = None
) -> pd.DataFrame:
    """The header is the first row with most of the `expected` names. Empty rows are dropped."""
    require(path.stat().st_size <= MAX_BYTES, f"{path} is over the limit of {MAX_BYTES >> 20} MiB")
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return _read_parquet(path)
    packed = magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b"))
    require(not packed, f"{path} is a workbook or an archive; save the table as CSV")
    text = _decode(path, encoding)
    separator = {"tab": "\t", "\\t": "\t"}.get(separator or "", separator)
    require(len(separator or ",") == 1, f"data.separator={separator} must be one character, or tab")
    separator, start = _find_header(text, separator or SEPARATORS, expected)
    rows: dict[int, list[str]] = {}
    number = 0
    try:
        for number, row in enumerate(_rows(text, separator, strict=True), start=1):
            if number > start and any(cells := [tidy(cell) for cell in row]):
                rows[number] = cells
    except csv.Error as error:
        problem = f"{path}, row {number + 1}: {error}"
        raise UserError(f'{problem}; look for a stray or unclosed " there') from error
    require(len(rows) > 1, f"{path} has no rows of data")
    frame = _to_frame(path, rows.pop(min(rows)), rows)
    frame.attrs["separator"] = separator
    return frame


def _decode(path: Path, encoding: str | None) -> str:
    chosen = encoding or guess_encoding(path)
    try:
        text = path.read_text(chosen).rstrip("\x1a\0")
    except (UnicodeError, LookupError) as error:
        raise UserError(f"{path} is not {chosen} text ({error}); set data.encoding") from error
    require("\0" not in text, f"{path} is not a text file; save the table as CSV")
    return text


def _rows(text: str, separator: str, strict: bool = False) -> Iterator[list[str]]:
    if strict:  # a space after a closing quote is harmless
        text = re.sub(rf'("[^"]*")(?: +(?=[{re.escape(separator)}\n]|$))?', r"\1", text)
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)


def _find_header(text: str, separators: str, expected: Sequence[str]) -> tuple[str, int]:
    wanted, candidates = {name_key(name) for name in expected}, []
    for separator in separators:
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(islice(_rows(text[: 1 << 22], separator), HEADER_WITHIN))
        filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
        for index, row in enumerate(rows):
            # A title may hold a column's name too, but it is narrower than the table.
            is_wide = filled[index] > max(filled) / 2 and filled[index] >= min(2, len(wanted) + 1)
            found = len(wanted & {name_key(cell) for cell in row})
            candidates.append((found + is_wide, is_wide, -index, filled[index], separator))
    _, _, index, _, separator = max(candidates, default=(0, False, 0, 0, separators[0]))
    return separator, -index


def _to_frame(path: Path, header: list[str], rows: dict[int, list[str]]) -> pd.DataFrame:
    width = max(index for index, name in enumerate(header) if name) + 1
    repeated = [name for name, count in Counter(header).items() if name and count > 1]
    require(not repeated, f"{path} has several columns named {repeated}; rename them")
    kept = {}
    for number, cells in rows.items():
        if cells == header:  # where two files were joined
            continue
        require(
            len(cells) >= width and not any(cells[len(header) :]),
            f"{path}, row {number} has {len(cells)} cells, but the header has {width}: "
            f"{' | '.join(cells)[:80]!r}. Mend or delete that row, or set data.separator.",
        )
        kept[number] = cells[:width]
    frame = pd.DataFrame(list(kept.values()), list(kept), header[:width], dtype=object)
    unnamed = [
        index + 1 for index, name in enumerate(frame) if not name and frame.iloc[:, index].any()
    ]
    if unnamed:
        log.warning(f"{path}: leaving out column {unnamed}, which has no name")
    return frame.loc[:, [bool(name) for name in frame.columns]]


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        typed = pd.read_parquet(path)
    except ImportError as error:
        raise UserError('Parquet needs pyarrow: pip install -e ".[parquet]"') from error
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path} ({error})") from error
    frame = typed.astype(object).where(typed.notna(), "").map(lambda cell: tidy(str(cell)))
    frame = frame.set_axis([tidy(str(name)) for name in frame], axis=1).astype(object)
    return frame.set_axis(range(1, len(frame) + 1))
