"""The rows of a ranking, for a terminal, a paper, JSON or CSV; and a sweep's closing table."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ..base.text import format_table, format_value, printable
from .curves import curves_of
from .finding import run_of
from .ranking import Estimate, Group, best_first, grid_of, group_runs, rivals, verdict
from .score_names import is_usual
from .summary import as_summarized, format_settings, summarize

MOST_FOUND = 5  # columns
Found = dict[str, list[float | None]]  # by the name of a score, a value for each group


@dataclass
class RankingRow:
    n: int  # the repeats that count
    inexact: int  # how many of those were resumed inexactly
    metric: str | None
    column: str  # of `scores`, the one that it is ranked by
    scores: dict[str, Estimate]  # by split; all rows of a ranking have the same splits
    gaps: str  # the repeats that do not count
    settings: dict[str, Any]

    @property
    def size(self) -> str:
        return f"{self.n} ({self.inexact} inexact)" if self.inexact else str(self.n)


def ranking_rows(groups: Sequence[Group]) -> list[RankingRow]:
    """One for each group, in their order. A split that no group has a score on is left out."""
    splits = dict.fromkeys(split for g in groups for run in g.runs for split in run.by_split)
    scored = [split for split in splits if any(group.scores(split) for group in groups)]
    return [
        RankingRow(
            n=len(group.counted),
            inexact=len(group.inexact),
            metric=group.metric,
            column=group.runs[0].column,
            scores={split: Estimate.of(group.scores(split)) for split in scored},
            gaps=group.notes,
            settings=group.settings,
        )
        for group in groups
    ]


def found_scores(groups: Sequence[Group]) -> Found:
    """By name, each group's mean of the last values. Those with a usual name come first."""
    lasts: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in groups])
    for place, group in enumerate(groups):
        for run in group.counted.values():
            for curve in curves_of(as_summarized(run)):
                lasts[curve.name][place] += [] if curve.last is None else [curve.last]
    names = sorted(lasts, key=lambda name: (not is_usual(name), "val" not in name.lower()))
    return {name: [fmean(values) if values else None for values in lasts[name]] for name in names}


def how_to_rank(names: Sequence[str], command: str) -> list[str]:
    """`command` lists the runs by their settings."""
    more = f" There are also {', '.join(names[MOST_FOUND:])}." if names[MOST_FOUND:] else ""
    return [
        f"No score is chosen. These are the last values, as means over the repeats.{more}",
        "To rank by one, put its name for SCORE, and add --best for its best value:",
        f"{command} --by SCORE",
    ]


def closing_table(folders: Sequence[Path], sweep: Path, command: str) -> tuple[str, bool]:
    """A sweep's ranking with its verdict, and whether every job came to its end."""
    runs = [summarize(folder) for folder in dict.fromkeys(folders)]
    groups = best_first(group_runs(runs))
    found = {} if rivals(groups) else found_scores(groups)
    table = _job_table(groups, sweep, found)
    no_scores = [None] * (len(table[0]) - 4)
    for run in runs:
        if run.status == "damaged":
            table.append([None, Path(run.path).name, "damaged", *no_scores, "see train.log"])
    statuses = {run.status for run in runs}
    if ranked := rivals(groups):
        lines = verdict(ranked)
    elif found:
        lines = how_to_rank(list(found), command)
    elif "finished" in statuses:
        lines = ['No job has a score to rank it by. Print one, as in print("val loss", loss).']
    else:
        lines = ["No job finished."]
    planned = math.prod(map(len, grid_of(sweep).values()))
    if runs and planned > len(folders):
        lines.append(f"{planned - len(folders)} of {planned} jobs have not started.")
    is_over = "finished" in statuses and statuses <= {"finished", "dropped"}
    return "\n".join([format_table(table), *map(printable, lines)]), is_over


def _job_table(groups: Sequence[Group], sweep: Path, found: Found) -> list[list[object]]:
    job_of = {str(run_of(job)): job.name for job in sweep.glob("*/")}  # some may be reused
    rows = ranking_rows(groups)
    ranked = rivals(groups)
    has_repeats = any(len(group.runs) + len(group.missing) > 1 for group in groups)
    titles = list(rows[0].scores) if rows else []
    if ranked:
        titles[0] = str(ranked[0].measure) + (" ± 95%" if has_repeats else "")
    names = list(found)[:MOST_FOUND]
    table: list[list[object]] = [["rank", "job", "status", *titles, *names, "settings"]]
    for place, (group, row) in enumerate(zip(groups, rows, strict=True), start=1):
        jobs = [job_of.get(run.path, Path(run.path).name) for run in group.runs]
        jobs.sort(key=lambda name: (len(name), name))
        first = group.runs[0]
        status = first.marked_status
        if first.status == "dropped":
            so_far = [run.score for run in group.runs if run.score is not None]
            status += f" at step {first.step}, on {format_value(fmean(so_far) if so_far else None)}"
        elif has_repeats:
            status = "; ".join(filter(None, [f"n={row.size}", row.gaps]))
        rank = place if group in ranked else None
        scores: list[object] = [score if rank else None for score in row.scores.values()]
        scores += [found[name][place - 1] for name in names]
        table.append([rank, ",".join(jobs), status, *scores, format_settings(row.settings)])
    return table
