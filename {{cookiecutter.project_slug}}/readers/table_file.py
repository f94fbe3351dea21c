"""A table file as people save it, as a frame indexed by row number. pandas does the parsing.

A column whose first rows are plain numbers or ISO times arrives as such, if the rest are too. Any
other arrives as categories of text, so that later rules see each distinct cell only once.
"""

import io
import logging
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from readers.data import guess_encoding
from readers.table_cells import MISSING, by_distinct
from readers.table_layout import Layout, find_layout, name_key, tidy
from utils.base.errors import UserError, did_you_mean, needs_extra, require
from utils.base.text import first_few, with_progress, yaml_spellings

log = logging.getLogger(__name__)
MAX_BYTES = 512 << 20
CHUNK_CELLS = 1 << 24
BLOCK = 1 << 16  # characters; pandas fills up short rows many times slower in larger blocks
ISO_TIME = re.compile(r"(19|20)\d\d-\d\d-\d\d[ T]\d\d:[\d:.]+(Z|[+-]\d\d:\d\d)?")
# Round brackets need a space after each comma, since an accountant's (1,234) is one number.
LIST = re.compile(r"\[[-+\d.,eE\s]*\]|\([-+\d.eE]+(, [-+\d.eE]+)+\)")
STRAY_QUOTE = 'Look for a stray or unclosed ", or set data.quotes=false to take quotes literally.'
# Before 3.1, pandas rounds the last digit of a long number otherwise than Python does.
_IS_EXACT = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)
PRECISION: Any = {} if _IS_EXACT else {"float_precision": "round_trip"}


def find_column(columns: Sequence[str] | pd.Index, name: object, where: str) -> str:
    if str(name) in columns:
        return str(name)
    keys = {name_key(spelling) for spelling in yaml_spellings(name)}
    matches = [column for column in columns if name_key(column) in keys]
    require(len(matches) < 2, f"{where}: {name!r} could be any of {matches}; spell it exactly")
    if not matches:
        hint = did_you_mean(str(name), columns) if len(columns) > 1 else " (set data.separator?)"
        hint = " (a position needs data.header=false)" if str(name).isdecimal() else hint
        listed = first_few(list(columns), 40)
        raise UserError(f"{where}: no column {name!r}{hint}. The columns are: {listed}")
    return matches[0]


def find_columns(columns: pd.Index, names: Iterable[object], where: str) -> list[str]:
    """The name of a column of lists stands for all of its entries."""
    found: list[str] = []
    for name in (name for name in names if name is not None):
        entries = [c for c in columns if re.fullmatch(rf"{re.escape(str(name))}\[\d+\]", c)]
        found += entries if entries and name not in columns else [find_column(columns, name, where)]
    return found


def read_frame(
    path: Path,
    expected: Sequence[str],
    as_text: Collection[object] | None = (),
    decimal: str | None = None,
    missing: Sequence[object] = (),
    encoding: str | None = None,
    quotes: bool | None = None,
    **layout_options: Any,
) -> pd.DataFrame:
    """`as_text` names the columns in which 007 is not 7; None is all. Empty rows are dropped."""
    require(path.stat().st_size <= MAX_BYTES, f"{path} is over the limit of {MAX_BYTES >> 20} MiB")
    with path.open("rb") as file:
        magic = file.read(4)
    keys = {name_key(spelling) for name in as_text or () for spelling in yaml_spellings(name)}

    def may_be_numbers(name: str) -> bool:
        return as_text is not None and name_key(name) not in keys

    if magic == b"PAR1":
        return _read_parquet(path, may_be_numbers)
    packed = magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b"))
    require(not packed, f"{path} is a workbook or an archive; unpack it, or save the table as CSV")
    encoding = encoding or guess_encoding(path)
    layout = find_layout(path, encoding, expected, quotes=quotes, **layout_options)
    gaps = {*MISSING, *(word.lower() for entry in missing for word in yaml_spellings(entry))}
    candidates = [index for index, name in enumerate(layout.header) if may_be_numbers(name)]
    mark, numeric = _plain_numbers(layout, candidates, gaps, decimal)
    frame = _parse_and_check(layout, mark, numeric, gaps, is_quoted=bool(quotes))
    require(len(frame), f"{path} has no rows of data")
    names = layout.header[: layout.width]
    unnamed = [n + 1 for n, name in enumerate(names) if not name and not _gaps(frame[n]).all()]
    if unnamed:
        log.info(f"{path}: leaving out column {unnamed}, which has no name")
    columns: dict[str, pd.Series] = {}
    for index, name in enumerate(names):
        lists = _as_lists(frame[index]) if name and may_be_numbers(name) else None
        if name:
            columns |= {name: frame[index]} if lists is None else _entries(path, name, lists)
    frame = pd.DataFrame(columns, copy=False)
    frame.attrs.update(separator=layout.separator, decimal=mark)
    return frame


def _as_lists(cells: pd.Series) -> pd.Series | None:
    """Cells such as [0.1, 0.7], as arrays, or None if the column has anything else."""
    if not any(LIST.fullmatch(str(cell)) for cell in _distinct(cells)[:2]):
        return None
    distinct = [cell for cell in _distinct(cells) if cell]
    if not all(map(LIST.fullmatch, distinct)):
        return None
    with suppress(ValueError):
        lists = {cell: np.array(cell[1:-1].replace(",", " ").split(), float) for cell in distinct}
        return pd.Series([*map(lists.get, cells.tolist())], cells.index, object)
    return None


def _entries(path: Path, name: str, lists: pd.Series) -> dict[str, pd.Series]:
    """A column for each entry of its lists, as embedding[0]. A shorter list leaves gaps."""
    rows = [() if row is None else row for row in lists.tolist()]
    longest = max(map(len, rows))
    require(longest * len(rows) <= MAX_BYTES // 2, f"the lists in {name!r} of {path} are too long")
    values = np.full((longest, len(rows)), np.nan)
    for number, row in enumerate(rows):
        values[: len(row), number] = row
    return {f"{name}[{n}]": pd.Series(own, lists.index) for n, own in enumerate(values)}


def read_cells(
    path: Path, expected: Sequence[str], separator: str | None = None, encoding: str | None = None
) -> pd.DataFrame:
    """Every cell as text."""
    return read_frame(path, expected, None, encoding=encoding, separator=separator).astype(object)


def _plain_numbers(
    layout: Layout, candidates: list[int], gaps: set[str], decimal: str | None
) -> tuple[str, dict[int, type]]:
    """The usual decimal mark, and the columns that pandas can take: as int, float or datetime."""
    found: dict[str, dict[int, type]] = {".": {}, ",": {}}
    for index in candidates:
        cells = {cell for cell in layout.column(index) if cell.lower() not in gaps}
        for mark, columns in found.items():
            number = re.compile(rf"[+-]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][+-]?\d+)?", re.ASCII)
            unclear = re.compile(rf"[+-]?(\d+|[1-9]\d?\d?[{mark}]\d{{3}})")  # 1.234 could be 1234
            is_clear = decimal or not all(map(unclear.fullmatch, cells))
            if cells and all(cell.lstrip("+-").isdecimal() for cell in cells):
                columns[index] = int
            elif len(cells) > 100 and all(map(ISO_TIME.fullmatch, cells)):
                columns[index] = datetime
            elif cells and is_clear and all(map(number.fullmatch, cells)):
                columns[index] = float
    mark = decimal if decimal in found else max(found, key=lambda mark: len(found[mark]))
    mark = "." if mark == layout.separator else mark
    return mark, {} if decimal not in (None, mark) else found[mark]


def _parse_and_check(
    layout: Layout, mark: str, numeric: dict[int, type], gaps: set[str], is_quoted: bool
) -> pd.DataFrame:
    """pandas fills up a short row in silence, so any sign of one has each row looked at."""
    width = max(len(layout.header), *map(len, layout.sample)) + 1  # the last catches a surplus
    parse = partial(_parse, layout, mark, gaps)
    try:
        frame = parse(numeric, width)
        skipped = None
    except pd.errors.ParserError as error:
        skipped, widest = _check_rows(layout)
        require(widest >= width, f"{layout.path}: {error}. {STRAY_QUOTE}")
        frame = parse(numeric, width := widest + 1)
    if odd := [index for index, kind in numeric.items() if not _is_plain(frame[index], kind)]:
        del frame
        frame = parse({index: kind for index, kind in numeric.items() if index not in odd}, width)
    last = frame[layout.width - 1]
    is_ragged = not all(_gaps(frame[index]).all() for index in range(len(layout.header), width))
    is_joined = layout.header[layout.width - 1] in _distinct(last)
    if skipped is None and (is_ragged or is_joined or _gaps(last).any()):
        skipped, _ = _check_rows(layout)
    if not is_quoted:
        _check_quotes(layout, frame)
    return frame.drop(index=skipped) if skipped else frame


class _Blocks(io.TextIOBase):
    """Shows progress, and refuses the NULs at which pandas would cut a cell short."""

    def __init__(self, layout: Layout, file: Any) -> None:
        blocks = iter(partial(file.read, BLOCK), "")
        self.path = layout.path
        total = layout.path.stat().st_size // BLOCK
        self.blocks: Iterator[str] = with_progress(blocks, f"reading {layout.path}", total)

    def read(self, _size: int | None = -1) -> str:
        block = next(self.blocks, "")
        require("\0" not in block.rstrip("\0\x1a"), f"{self.path} is not a text file")
        return block.rstrip("\0\x1a")


def _parse(
    layout: Layout, mark: str, gaps: set[str], numeric: dict[int, type], width: int
) -> pd.DataFrame:
    spellings = {spell(word) for word in gaps for spell in (str.lower, str.upper, str.title)}
    words = [word for word in [*spellings, "NaN"] if not re.search(r"\d", word)]
    # A column's name turns up in it where two files were joined.
    na_values: Any = {n: [*words, *filter(_is_word, [layout.header[n]])] for n in numeric}
    with layout.opened() as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a column of mixed kinds, which is read again
        blocks: Any = _Blocks(layout, file)
        chunks: Any = pd.read_csv(
            blocks,
            sep=layout.separator,
            decimal=mark,
            quoting=layout.quoting,
            names=range(width),
            index_col=False,
            dtype={n: str for n in range(width) if numeric.get(n, datetime) is datetime},
            na_values=na_values,
            keep_default_na=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            chunksize=1 + CHUNK_CELLS // width,
            **PRECISION,
        )
        frame = pd.concat([_compacted(chunk, numeric) for chunk in chunks])
    frame.index = pd.RangeIndex(len(frame)) + layout.start + 1
    columns = {n: own if n in numeric else by_distinct(own, _tidied) for n, own in frame.items()}
    return pd.DataFrame(columns, copy=False)


def _compacted(chunk: pd.DataFrame, kinds: dict[int, type]) -> pd.DataFrame:
    """Eight bytes for each digit of a large file would be too many, and so would a time's text."""
    columns = dict(chunk.items())
    for index, cells in ((index, chunk[index]) for index in kinds):
        if kinds[index] is datetime:
            with suppress(ValueError, AttributeError):  # a stray word, or several time zones
                columns[index] = pd.to_datetime(cells, format="ISO8601").dt.tz_localize(None)
        elif cells.dtype.kind == "i":
            columns[index] = pd.to_numeric(cells, downcast="integer")
        elif kinds[index] is int and cells.dtype.kind == "f" and cells.abs().max() < 2**24:
            columns[index] = cells.astype("float64" if (cells % 1 > 0).any() else "float32")
    return pd.DataFrame(columns, copy=False)


def _is_word(name: str) -> bool:
    return not re.fullmatch(r"[\d.,eE+-]*\d", name)


def _tidied(distinct: pd.Series) -> np.ndarray:
    cells = distinct.fillna("").tolist()
    return np.array([*map(str.strip if "".join(cells).isascii() else tidy, cells)], object)


def _is_plain(column: pd.Series, kind: type) -> bool:
    """A fraction after a thousand whole numbers could have a thousands mark."""
    if column.dtype.kind != "f" or kind is datetime:
        return column.dtype.kind == ("M" if kind is datetime else "i")
    values = column.to_numpy()
    if kind is int and not np.isnan(values).any():
        return False
    return not np.isinf(values).any() and (kind is float or not (values % 1 > 0).any())


def _gaps(column: pd.Series) -> pd.Series:
    return column == "" if column.dtype == "category" else column.isna()


def _distinct(column: pd.Series) -> Any:
    return column.cat.categories if column.dtype == "category" else ()


def _check_rows(layout: Layout) -> tuple[list[int], int]:
    """Refuse a row of the wrong width. Returns the rows without data, and the greatest width."""
    header = layout.header
    width = layout.width
    skipped = []
    widest = 0
    with layout.opened() as file:
        for number, row in enumerate(layout.rows(file), start=layout.start + 1):
            first = tidy(row[0]) if row else ""
            if len(row) == len(header) and first and first != header[0]:
                continue
            cells = [tidy(cell) for cell in row]
            widest = max(widest, len(row))
            if not any(cells) or (cells == header and _is_word(header[0])):
                skipped.append(number)
            elif len(cells) < width or any(cells[len(header) :]):
                where = f"{layout.path}, row {number}"
                require(not any("\n" in cell for cell in cells), f"{where}: {STRAY_QUOTE}")
                raise UserError(
                    f"{where} has {len(cells)} cells, but the header has {width}: "
                    f"{' | '.join(cells)[:80]!r}. Mend or delete that row, or set data.separator."
                )
    return skipped, widest


def _check_quotes(layout: Layout, frame: pd.DataFrame) -> None:
    """Two stray quotes make one cell of all the rows between them."""
    separator = layout.separator
    each = len(layout.header) - 1
    for _, column in frame.items():
        cells = [cell for cell in np.asarray(_distinct(column)).tolist() if separator in cell]
        lines = {cell: len(re.findall(r"\n+", cell)) for cell in cells if "\n" in cell}
        swallowed = [cell for cell, count in lines.items() if cell.count(separator) == count * each]
        if len(swallowed) < len(cells):  # the file does use quotes, so a short one may be chance
            swallowed = [cell for cell in swallowed if lines[cell] > 2]
        if swallowed:
            raise UserError(
                f"{layout.path}, row {column.isin(swallowed).idxmax()}: a cell that opens with a "
                f"quote runs on over what look like {lines[swallowed[0]]} more rows. {STRAY_QUOTE} "
                "If it is one cell, set data.quotes=true."
            )


def _read_parquet(path: Path, may_be_numbers: Any) -> pd.DataFrame:
    with needs_extra("parquet"):
        from pyarrow import parquet
    try:
        size = parquet.read_metadata(path)
        cells = size.num_rows * size.num_columns
        require(cells <= MAX_BYTES // 2, f"{path} has {cells:,} cells, which is over the limit")
        typed = pd.read_parquet(path)
    except (OSError, ValueError, NotImplementedError) as error:
        raise UserError(f"cannot read {path} ({error})") from error
    columns: dict[str, pd.Series] = {}
    for name, column in typed.set_axis(range(1, len(typed) + 1)).items():
        first = next(iter(column.dropna().head(1)), None) if column.dtype == object else None
        if isinstance(first, np.ndarray) and first.dtype.kind in "biuf":
            columns |= _entries(path, tidy(str(name)), column)
            continue
        is_plain = isinstance(column.dtype, np.dtype) and _is_plain(column, float)
        if not (is_plain and may_be_numbers(str(name))):
            column = by_distinct(column.astype(object).map(str, na_action="ignore"), _tidied)
        columns[tidy(str(name))] = column
    return pd.DataFrame(columns, copy=False)
