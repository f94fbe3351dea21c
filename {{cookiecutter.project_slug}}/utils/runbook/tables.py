"""Tables that fit a terminal, and tables to paste into a paper."""

import re
import shutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence

from rich.cells import cell_len

from ..base.text import decimals_for, format_table, printable, shorten
from ..records.intervals import half_width
from ..records.ranking import Group
from ..records.summary import format_settings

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


def splits_of(groups: Sequence[Group]) -> dict[str, str]:
    """The title of each score that any of them has, with its name in `Group.scores`."""
    others = {split: split for group in groups for run in group.runs for split in run.others}
    titles = {"val": "score", "test": "test"} | others
    return {title: name for title, name in titles.items() if any(g.scores(name) for g in groups)}


def paper_table(groups: Sequence[Group], form: str, notes: Sequence[str]) -> str:
    """A column for each setting that differs, then n, and each split's mean with its interval."""
    escape = _latex if form == "latex" else _markdown
    keys = list(dict.fromkeys(key for group in groups for key in group.settings))
    metrics = {group.metric for group in groups if group.metric}
    columns = {key: [_setting(group, key) for group in groups] for key in keys}
    if len(metrics) > 1:
        columns["metric"] = [group.metric or "-" for group in groups]
    named = len(columns)
    columns["n"] = [str(g.size) + (f" ({g.notes})" if g.notes else "") for g in groups]
    for title, name in splits_of(groups).items():
        columns[" ".join([title, *metrics] if len(metrics) == 1 else [title])] = _scores(
            groups, name
        )
    rows = [list(map(escape, row)) for row in [columns, *zip(*columns.values(), strict=True)]]
    notes = ["Means over n runs, with 95% Student intervals.", *notes]
    if form == "markdown":
        rule = ["---"] * named + ["---:"] * (len(columns) - named)
        lines = [f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]]]
        return "\n".join([*lines, "", *map(escape, notes)])
    lines = [" & ".join(row) + r" \\" for row in rows]
    start = rf"\begin{{tabular}}{{{'l' * named}{'r' * (len(columns) - named)}}}"
    body = [start, r"\hline", lines[0], r"\hline", *lines[1:], r"\hline", r"\end{tabular}"]
    return "\n".join([*(f"% {_one_line(note)}" for note in notes), *body])


def _setting(group: Group, key: str) -> str:
    return format_settings({"": group.settings[key]})[1:] if key in group.settings else "-"


def _scores(groups: Sequence[Group], name: str) -> list[str]:
    """One metric's figures get the same decimals: two digits of its typical interval."""
    margins: dict[str | None, list[float]] = defaultdict(list)
    sizes: dict[str | None, list[float]] = defaultdict(list)
    for group in (group for group in groups if group.scores(name)):
        margins[group.metric] += filter(None, [half_width(group.scores(name))])
        sizes[group.metric] += filter(None, [abs(group.scores(name)[0]) / 100])
    typical = {m: statistics.median(margins[m] or sizes[m] or [1]) for m in sizes}
    cells = []
    for group in groups:
        decimals = decimals_for(typical.get(group.metric, 1))
        figures = (group.mean(name), half_width(group.scores(name)))
        cells.append(" ± ".join(f"{x:.{decimals}f}" for x in figures if x is not None) or "-")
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
