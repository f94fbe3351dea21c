"""`runs.py list`: choosing, ordering and grouping runs.

A `--filter` is a test such as `score>=95`, `name=pi*` or `started>2026-01-31`. The report's page
has the same grammar, and applies it to the same `fields_of` each run.
"""

import gc
import json
import operator
import os
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..base.errors import UserError, did_you_mean, require
from ..base.files import size_of
from ..base.text import (
    format_csv,
    format_duration,
    format_size,
    format_value,
    printable,
    shell_line,
    short_path,
)
from ..records.curves import Choice, curves_of, named
from ..records.finding import default_outputs, find_folder, run_folders
from ..records.ranking import Estimate, Group, best_first, group_runs, rivals, verdicts
from ..records.ranking_rows import (
    MOST_FOUND,
    Found,
    RankingRow,
    found_scores,
    how_to_rank,
    ranking_rows,
)
from ..records.record import REPRODUCTIONS, SWEEP_FILE, RunRecord
from ..records.score_names import is_usual, usual_direction
from ..records.summary import Summary, differing_settings, format_settings, summarize
from .tables import fitted, paper_table

ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
TEST = re.compile(r"([^<>=!]+?)\s*(!=|<=|>=|=|<|>)\s*(.*)", re.DOTALL)
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
DATE = re.compile(r"\d{4}-\d\d(-\d\d([T ]\d\d(:\d\d){0,2})?)?")
Value = float | str | None


def select(
    places: Sequence[str], filters: Sequence[str] = (), choice: Choice | None = None
) -> list[Summary]:
    """The runs that `reproduce` made are left out, unless their folder is named."""
    tops = [find_folder(place) for place in places]
    for top in tops:
        require(top.is_dir(), f"there is no folder {top}")
    copies = default_outputs() / REPRODUCTIONS
    folders = (
        folder
        for top in tops or [default_outputs()]
        for folder in run_folders(top)
        if folder.parent != copies or top.is_relative_to(copies)
    )
    return matching([summarize(folder, choice) for folder in dict.fromkeys(folders)], filters)


def _order(run: Summary, key: str) -> Any:
    """A score's best comes first; anything else's lowest, with numbers before text."""
    if key in ("score", "test"):
        return replace(run, score=getattr(run, key)).rank
    if key == "size":
        return size_of(Path(run.path))
    value = next(iter(fields_of(run).get(key, ())), None)
    return [float, str, type(None)].index(type(value)), "" if value is None else value


def run_table(runs: Sequence[Summary]) -> list[list[object]]:
    others = list(dict.fromkeys(split for run in runs for split in run.others))
    column = "/".join(dict.fromkeys(run.column for run in runs if run.metric)) or "val"
    titles = ["run", "status", "step", "metric", column, "test", *others, "started", "time", "size"]
    table: list[list[object]] = [[*titles, "settings"]]
    for run, settings in zip(runs, telling_settings(runs), strict=True):
        path = Path(run.path)
        started = run.started and run.started[5:16].replace("T", " ")
        time = None if run.seconds is None else format_duration(run.seconds)
        text = run.problem if run.status == "damaged" else _remarks(run, settings)
        metric = run.measure if run.metric and "/" in column else run.metric
        scores = [metric, run.score, run.test, *map(run.others.get, others)]
        facts = [started, time, format_size(size_of(path)), text]
        table.append([short_path(path), run.marked_status, run.step, *scores, *facts])
    return table


def _remarks(run: Summary, settings: dict[str, Any]) -> str:
    """What a live run is doing, then its tags, the settings that set it apart, and its notes."""
    live = [] if run.loss is None else [f"loss {format_value(run.loss)}"]
    live += [] if run.seconds_left is None else [f"{format_duration(run.seconds_left)} left"]
    parts = [f"[{', '.join(live)}]" if live else "", *(f"#{tag}" for tag in run.tags)]
    parts += [format_settings(settings), *(f'"{note}"' for note in run.notes)]
    return " ".join(filter(None, parts))


def telling_settings(runs: Sequence[Summary]) -> list[dict[str, Any]]:
    """Across experiments nearly everything differs, so each is compared only within itself."""
    experiments = defaultdict(list)
    for run in runs:
        experiments[str(run.settings.get("name")), run.settings.get("script")].append(run)
    if len(experiments) == 1:
        return [_without_empty_fork(own) for own in differing_settings(runs)]
    within: dict[str, dict[str, Any]] = {}
    for members in experiments.values():
        within |= dict(zip((run.path for run in members), differing_settings(members), strict=True))
    telling = []
    for run, across in zip(runs, differing_settings(runs), strict=True):
        experiment = {"name": across["name"]} if "name" in across else {}
        own = _without_empty_fork(within[run.path])
        keys = [key for key in ("script", *run.typed) if across.get(key, "train.py") != "train.py"]
        telling.append(experiment | own | {key: across[key] for key in keys})
    return telling


def _without_empty_fork(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != "fork" or value}


def format_runs(runs: Sequence[Summary]) -> str:
    """Short names are looked up in outputs/, so a run from elsewhere goes by its folder."""
    outputs = default_outputs()
    names = [run.short_name if Path(run.path).is_relative_to(outputs) else None for run in runs]
    header, *rows = run_table(runs)
    rows = [[name or row[0], *row] for name, row in zip(names, rows, strict=True)]
    if sys.stdout.isatty():  # the folder that all of them lie in goes without saying
        prefix = f"{short_path(outputs)}{os.sep}"
        rows = [[name, str(path).removeprefix(prefix), *rest] for name, path, *rest in rows]
    return fitted([["name", *header], *rows], spare=["time", "metric", "run"])


def _as_json(row: RankingRow, group: Group) -> dict[str, Any]:
    others = dict(row.scores)
    val = others.pop(row.column, Estimate())
    test = others.pop("test", Estimate())
    return {
        "n": row.n,
        "metric": row.metric,
        "column": row.column,
        "mean": val.mean,
        "std": val.std,
        "test_mean": test.mean,
        "test_std": test.std,
        "ci95": val.margin,
        "test_ci95": test.margin,
        "inexact": row.inexact,
        "gaps": row.gaps,
        "others": {split: one.mean for split, one in others.items() if one.mean is not None},
        "settings": row.settings,
        "paths": [run.path for run in group.runs if run.status == "finished"],
    }


def _format_groups(groups: Sequence[Group], found: Found) -> str:
    rows = ranking_rows(groups)
    has_gaps = any(row.gaps for row in rows)
    titles = [f"{split} ± 95%" for split in rows[0].scores]
    names = list(found)[:MOST_FOUND]
    titles += names
    if has_gaps:
        titles.append("not counted")
    table: list[list[object]] = [["n", "metric", *titles, "settings"]]
    tellings = telling_settings([group.runs[0] for group in groups])
    for place, (row, telling) in enumerate(zip(rows, tellings, strict=True)):
        cells: list[object] = [row.size, row.metric, *row.scores.values()]
        cells += [found[name][place] for name in names]
        if has_gaps:
            cells.append(row.gaps)
        settings = {key: row.settings[key] for key in [*telling, "origin"] if key in row.settings}
        table.append([*cells, format_settings(settings)])
    return fitted(table, spare=[])


def _is_worth_a_row(group: Group) -> bool:
    """A single run that is merely under way is not."""
    in_sweep = (Path(group.runs[0].path).parent / SWEEP_FILE).exists()
    return bool(group.counted) or in_sweep or "failed" in group.gaps


def _list_groups(runs: list[Summary], sort: str | None, reverse: bool, form: str | None) -> None:
    groups = group_runs([run for g in group_runs(runs) if _is_worth_a_row(g) for run in g.runs])
    if sort in (None, "score"):
        groups = best_first(groups)
        if reverse:
            groups.reverse()
    notes = verdicts(groups)
    if rest := len(runs) - sum(len(group.runs) for group in groups):
        notes.append(f"{rest} unfinished or damaged run(s) are in no row; see `runs.py list`.")
    if form in ("json", "csv"):
        _print_rows(list(map(_as_json, ranking_rows(groups), groups)), form)
    elif not groups:
        print("no finished runs")
    elif form:
        print(paper_table(groups, form, notes))
    else:
        found = {} if rivals(groups) else found_scores(groups)
        notes += how_to_rank(list(found), shell_line(["python", *sys.argv])) if found else []
        print("\n".join([_format_groups(groups, found), *map(printable, notes)]))


def choose(places: Sequence[str], by: str | None, mode: str | None, best: bool) -> Choice | None:
    """What --by, --mode and --best ask for."""
    if by is None:
        require(not mode and not best, "--mode and --best go with --by SCORE")
        return None
    records = (RunRecord.read(Path(run.path)) for run in select(places) if run.status != "damaged")
    known: dict[str, None] = {}
    for curves in map(curves_of, records):
        if curve := named(curves, by):
            mode = mode or usual_direction(curve.name)
            require(mode, f"is a high or a low {curve.name} better? Add --mode max or --mode min")
            return Choice(curve.name, str(mode), "best" if best else "last")
        known |= dict.fromkeys(curve.name for curve in curves)
    raise UserError(f"no run has a score {by!r}; they have {', '.join(known) or 'none'}")


def list_runs(
    places: list[str],
    filters: list[str],
    sort: str | None,
    reverse: bool,
    group: bool,
    form: str | None,
    by: str | None = None,
    mode: str | None = None,
    best: bool = False,
) -> None:
    """Each run's name, status, best score, start and size, and the settings that differ."""
    gc.disable()  # it would search a thousand parsed configs again and again
    runs = select(places, filters, choose(places, by, mode, best))
    if sort := sort or ("score" if by else None):
        key, *_ = keys_for(sort, [fields_of(run) | {"size": []} for run in runs])
        runs.sort(key=lambda run: _order(run, key))
    if reverse:
        runs.reverse()
    if group or form in ("latex", "markdown"):
        _list_groups(runs, sort, reverse, form)
    elif form:
        pairs = zip(runs, differing_settings(runs), strict=True)
        _print_rows([run.public() | {"settings": settings} for run, settings in pairs], form)
    else:
        print(format_runs(runs) if runs else "no runs")
        if not places and (copies := len([*run_folders(default_outputs() / REPRODUCTIONS)])):
            print(f"{copies} reproduction(s) are left out; `show` links each to its run.")


def _print_rows(rows: list[dict[str, Any]], form: str) -> None:
    if form == "json":
        print(json.dumps(rows, indent=1, default=str))
        return
    flat = [
        {name: value for name, value in row.items() if not isinstance(value, dict | list)}
        | ({"inexact": True} if row["inexact"] else {})
        | {name: "; ".join(row[name]) for name in ("tags", "notes") if row.get(name)}
        | row["others"]
        | row["settings"]
        for row in rows
    ]
    names = list(dict.fromkeys(name for row in flat for name in row))
    text = format_csv([names, *(map(row.get, names) for row in flat)])
    if sys.stdout.isatty():
        text = printable(text.replace("\r\n", "\n"))
    sys.stdout.buffer.write(text.encode())


def as_value(value: Any) -> Value:
    """A number if it reads as one, so that 1e-3 equals 0.001; else text, or nothing."""
    if value is None or value == "null":
        return None
    text = format_settings({"": value})[1:] if isinstance(value, bool | list | dict) else str(value)
    return float(text) if NUMBER.fullmatch(text) else text


def fields_of(run: Summary) -> dict[str, list[Value]]:
    """All that a filter can ask about. Each key has one value, but `tag` and `note` any number."""
    facts = {k: v for k, v in run.public().items() if not isinstance(v, dict | list)}
    scores = {run.metric or "score": run.score, run.column: run.score} | run.others
    single = run.settings | facts | scores | {"run": run.short_name, "inexact": bool(run.inexact)}
    fields = {key: [as_value(value)] for key, value in single.items()}
    return fields | {"tag": [*map(as_value, run.tags)], "note": [*map(as_value, run.notes)]}


def keys_for(key: str, fields: Sequence[dict[str, list[Value]]]) -> list[str]:
    """`lr` and `--lr` stand for optimizer.lr and args.lr, unless a setting has that very name."""
    known = {name for own in fields for name in own}
    ending = "." + key.lstrip("-").replace("-", "_")
    keys = [key] if key in known or not fields else [k for k in known if f".{k}".endswith(ending)]
    hint = f"; for a score of that name, add --by {key}" if is_usual(key) else ""
    require(keys, f"no run has {key!r}{hint or did_you_mean(key, known)}")
    return sorted(keys)


def matching(runs: Sequence[Summary], filters: Sequence[str]) -> list[Summary]:
    fields = [fields_of(run) for run in runs] if filters else []
    chosen = range(len(runs))
    for text in filters:
        if not (match := TEST.fullmatch(text)):
            raise UserError(f"cannot read the filter {text!r}; try model=cnn or 'score>95'")
        key, test, wanted = match.groups()
        keys = keys_for(key, fields)
        values = [[v for k in keys for v in own.get(k, ())] or [None] for own in fields]
        is_numeric = {type(v) for own in values for v in own} - {type(None)} == {float}
        is_futile = test in ORDERS and is_numeric and type(as_value(wanted)) is not float
        require(not is_futile, f"in the filter {text!r}, {key} must be compared with a number")
        is_date = key != "started" or "*" in wanted or DATE.fullmatch(wanted)
        require(
            is_date, f"in the filter {text!r}, give a date such as 2026-01-31 or 2026-01-31T14:00"
        )
        chosen = [n for n in chosen if _passes(values[n], test, wanted)]  # type: ignore[assignment]
    return [runs[number] for number in chosen]


def asks_for_a_tag(filters: Sequence[str]) -> bool:
    return any(re.match(r"tag\s*=", text) for text in filters)


def _passes(values: list[Value], test: str, wanted: str) -> bool:
    if test == "!=":
        return not _passes(values, "=", wanted)
    return any(_holds(value, test, wanted) for value in values)


def _holds(value: Value, test: str, text: str) -> bool:
    wanted: Any = as_value(text)
    if isinstance(value, str) and DATE.fullmatch(text) and DATE.match(value):
        wanted = text.replace(" ", "T")
        value = value[: len(wanted)]  # so a day stands for all of its moments
    if test != "=":
        return value is not None and type(value) is type(wanted) and ORDERS[test](value, wanted)
    is_a_pattern = isinstance(value, str) and isinstance(wanted, str)  # with * and ?, and no [ ]
    return fnmatchcase(str(value), wanted.replace("[", "[[]")) if is_a_pattern else value == wanted
