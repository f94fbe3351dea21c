"""Text in and out: encodings, and users' words kept literal in shells, terminals and CSV."""

import codecs
import csv
import io
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from datetime import timedelta
from pathlib import Path

from rich.cells import cell_len

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def detect_encoding(path: Path) -> str:
    """The Unicode form that the file is in; failing that, Western Windows."""
    with path.open("rb") as file:
        chunk = file.read(1 << 20)
        for mark, encoding in BYTE_ORDER_MARKS.items():
            if chunk.startswith(mark):
                return encoding
        if chunk.count(0) > len(chunk) // 4:
            return "utf-16-le" if chunk[1::2].count(0) > chunk[::2].count(0) else "utf-16-be"
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            while chunk:
                decoder.decode(chunk)
                chunk = file.read(1 << 20)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return "cp1252"
    return "utf-8"


def shell_line(words: Iterable[str | Path]) -> str:
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([str(word) for word in words])


def short_path(path: Path) -> str:
    """Relative to the working directory, if it lies inside."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def format_value(value: object) -> str:
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def format_scores(scores: dict[str, float]) -> str:
    return "  ".join(f"{name} {format_value(value)}" for name, value in scores.items())


def format_table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(format_value(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    padded = (
        [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        for row in cells
    )
    return "\n".join("  ".join(row).rstrip() for row in padded)


def spreadsheet_safe(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    if not isinstance(cell, str) or re.fullmatch(r"[+-]?\d+(\.\d+)?", cell):
        return cell
    return "'" + cell if re.match(r"[\t\r]|\s*[=+\-@]", cell) else cell


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(spreadsheet_safe, row) for row in rows)
    return text.getvalue()
