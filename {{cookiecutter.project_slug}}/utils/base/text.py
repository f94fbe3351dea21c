"""Text in and out: encodings, `key=value` words, and users' words kept literal wherever shown."""

import codecs
import csv
import io
import logging
import math
import os
import re
import shlex
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence, Sized
from datetime import timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from charset_normalizer import from_bytes
from rich.cells import cell_len, set_cell_size

log = logging.getLogger(__name__)
T = TypeVar("T")
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # UTF-16 and UTF-32 need a byte order mark


def detect_encoding(path: Path) -> str:
    """The first of ENCODINGS that fits. The library's own ranking misreads some short files."""
    matches = from_bytes(_sample(path), cp_isolation=ENCODINGS, threshold=math.inf)
    best = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    name = codecs.lookup(best.encoding).name if best else "utf-8"
    return "utf-8-sig" if best and best.bom and name == "utf-8" else name


def _sample(path: Path) -> bytes:
    """At most 1 MiB: the file's start, and the blocks after it that are more than ASCII."""
    with path.open("rb") as file:
        blocks = iter(partial(file.read, 1 << 16), b"")
        sample = next(blocks, b"") + b"".join(islice((b for b in blocks if not b.isascii()), 15))
        end = len(sample)
        while file.peek(1) and end > 4 and sample[end - 1] > 127:  # not inside a character
            end -= 4
    return sample[:end]


def yaml_spellings(value: object) -> list[str]:
    """What may have been written: YAML reads an unquoted No or off as false."""
    if isinstance(value, bool):
        return ["true", "yes", "on"] if value else ["false", "no", "off"]
    return [str(value)]


def quoting_hint(value: object) -> str:
    """For a value of the wrong type, where YAML's quotes are the likely cause."""
    values = value if isinstance(value, list) else [value]
    if any(isinstance(item, bool) for item in values):
        return '; YAML reads yes, no, on and off as true or false, unless quoted as in "No"'
    is_quoted = any(re.fullmatch(r"'([\d.e+-]+|true|false|null)'", repr(v), re.I) for v in values)
    return "; in quotes it is text, so take them away" if is_quoted else ""


def shell_line(words: Iterable[str | Path]) -> str:
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([str(word) for word in words])


def short_path(path: Path) -> str:
    """Relative to the working directory, if it lies below that."""
    return str(path.relative_to(Path.cwd()) if Path.cwd() in path.parents else path)


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def first_few(words: Sequence[object], most: int) -> str:
    listed = ", ".join(map(str, words[:most]))
    return f"{listed}, ..." if len(words) > most else listed


def format_value(value: object) -> str:
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def decimals_for(margin: float) -> int:
    """Enough to show two digits of it."""
    return max(0, 1 - math.floor(math.log10(margin)))


def format_estimate(mean: float | None, margin: float | None) -> str:
    if mean is None or not margin:
        return f"{format_value(mean)} ± 0" if margin == 0 else format_value(mean)
    decimals = min(decimals_for(margin), 8)
    return f"{mean:.{decimals}f} ± {margin:.{decimals}f}"


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def format_size(size: float) -> str:
    unit = min(4, max(1, (len(str(round(size * 1.001))) - 1) // 3))
    return f"{size / 1000**unit:.3g} {' kMGT'[unit]}B"


def with_progress(items: Iterable[T], doing: str, total: int = 0) -> Iterator[T]:
    """Silent if it is quick; else a line after five seconds, and ever more seldom from then on."""
    total = len(items) if isinstance(items, Sized) else total
    began = time.monotonic()
    due = 5.0
    for done, item in enumerate(items, start=1):
        yield item
        if (spent := time.monotonic() - began) > due:
            left = format_duration(spent * max(0, total - done) / done)
            log.info(f"{doing}: {done / max(total, done):.0%}, eta {left}")
            due = spent + min(spent, 60)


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


def shorten(text: str, width: int) -> str:
    """To so many cells of a terminal."""
    return text if cell_len(text) <= width else set_cell_size(text, max(0, width - 1)) + "…"


def spreadsheet_safe(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    if not isinstance(cell, str) or re.fullmatch(r"[+-]?\d+(\.\d+)?", cell):
        return cell
    return "'" + cell if re.match(r"[\t\r]|\s*[=+\-@]", cell) else cell


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(spreadsheet_safe, row) for row in rows)
    return text.getvalue()


class Override(NamedTuple):
    prefix: str  # + and ++ add the key, and ~ takes it away
    key: str
    value: str | None  # with its quotes, if it has any; None for a word without =

    @classmethod
    def of(cls, word: str) -> "Override":
        name, equals, value = word.partition("=")
        key = name.lstrip("+~")
        return cls(name.removesuffix(key), key, value if equals else None)

    def with_value(self, value: object) -> str:
        return f"{self.prefix}{self.key}={value}"


def key_of(word: str) -> str:
    return Override.of(word).key
