"""Tables that fit a terminal, and tables to paste into a paper."""

import re
import shutil
import statistics
import sys
from collections.abc import Sequence

from rich.cells import cell_len

from ..base.text import decimals_for, format_table, printable, shorten
from ..records.ranking import Group
from ..records.ranking_rows import RankingRow, ranking_rows
from ..records.summary import format_setting

LATEX = {"\\": "textbackslash", "^": "textasciicircum", "~": "textasciitilde", "|": "textbar"}
LATEX |= {"<": "textless", ">": "textgreater"}


def fitted(table: Sequence[Sequence[object]], spare: Sequence[str]) -> str:
    """Where the last column would have too little room, the `spare` ones go, in that order."""
    if not sys.stdout.isatty():
        return format_table(table)
    width = shutil.get_terminal_size().columns
    wanted = min(24 if "size" in table[0] else 56, max(cell_len(str(row[-1])) for row in table))
    for name in spare:
        before = format_table([[*row[:-1], "|"] for row in table]).partition("\n")[0]
        if cell_len(before) + wanted > width and name in table[0]:
            column = list(table[0]).index(name)
            table = [[*row[:column], *row[column + 1 :]] for row in table]
    return "\n".join(shorten(line, width) for line in format_table(table).split("\n"))


def paper_table(groups: Sequence[Group], form: str, notes: Sequence[str]) -> str:
    """A column for each setting that differs, then n, and each split's mean with its interval."""
    from tabulate import tabulate  # here, so that `update` runs where it is not yet installed

    rows = ranking_rows(groups)
    keys = dict.fromkeys(key for row in rows for key in row.settings)
    metrics = {row.metric for row in rows if row.metric}
    names = {key: [_setting(row, key) for row in rows] for key in keys}
    if len(metrics) > 1:
        names["metric"] = [row.metric or "-" for row in rows]
    figures = {"n": [f"{row.size} ({row.gaps})" if row.gaps else row.size for row in rows]}
    for split in rows[0].scores:
        title = " ".join([split, *metrics]) if len(metrics) == 1 else split
        figures[title] = _scores(rows, split)
    escape = _latex if form == "latex" else _markdown
    table = tabulate(
        zip(*(map(escape, cells) for cells in [*names.values(), *figures.values()]), strict=True),
        headers=[escape(title) for title in [*names, *figures]],
        tablefmt="latex_raw" if form == "latex" else "pipe",
        colalign=["left"] * len(names) + ["right"] * len(figures),
        disable_numparse=True,
    )
    notes = ["Means over n runs, with 95% Student intervals.", *notes]
    if form == "latex":
        return "\n".join([*(f"% {_one_line(note)}" for note in notes), table])
    return "\n".join([table, "", *map(escape, notes)])


def _setting(row: RankingRow, key: str) -> str:
    return format_setting(row.settings[key]) if key in row.settings else "-"


def _scores(rows: Sequence[RankingRow], split: str) -> list[str]:
    """One metric's figures get the same decimals: two digits of its typical interval."""
    decimals = {}
    for metric in {row.metric for row in rows}:
        scores = [row.scores[split] for row in rows if row.metric == metric]
        margins = [score.margin for score in scores if score.margin]
        hundredths = [abs(score.mean) / 100 for score in scores if score.mean]
        decimals[metric] = decimals_for(statistics.median(margins or hundredths or [1]))
    cells = []
    for row in rows:
        figures = [x for x in (row.scores[split].mean, row.scores[split].margin) if x is not None]
        cells.append(" ± ".join(f"{x:.{decimals[row.metric]}f}" for x in figures) or "-")
    return cells


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def _latex(text: str) -> str:
    def spell(match: re.Match[str]) -> str:
        mark = match[0]
        if mark in LATEX:
            return rf"\{LATEX[mark]}{{}}"
        return r"$\pm$" if mark == "±" else f"{{{mark}}}" if mark in "[*" else rf"\{mark}"

    return re.sub(r"[\\^~|<>±\[*{}$&#_%]", spell, _one_line(text))


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", _one_line(text))
