"""`runs.py list`: choosing, ordering and grouping runs."""

import gc
import json
import operator
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..base.errors import UserError, did_you_mean, require
from ..base.text import format_csv, format_duration, printable, short_path
from ..records import SWEEP_FILE, default_outputs, run_folders
from ..records.intervals import half_width
from ..records.ranking import Group, best_first, group_runs, verdict
from ..records.record import find_folder
from ..records.settings import key_with_role
from ..records.summary import Summary, differing_settings, format_settings, summarize
from .tables import fitted, paper_table, splits_of

TESTS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
TESTS |= {">": operator.gt, ">=": operator.ge}
NUMBER, TEXT, NOTHING = range(3)


def select(places: Sequence[str], filters: Sequence[str] = ()) -> list[Summary]:
    tops = [find_folder(place) for place in places]
    for top in tops:
        require(top.is_dir(), f"there is no folder {top}")
    folders = (folder for top in tops or [default_outputs()] for folder in run_folders(top))
    runs = everything = [summarize(folder) for folder in dict.fromkeys(folders)]
    for text in filters:
        match = re.fullmatch(r"([^<>=!]+?)\s*(!=|<=|>=|=|<|>)\s*(.*)", text)
        if not match:
            raise UserError(f"cannot read the filter {text!r}; try model=cnn or 'score>95'")
        key, test, wanted = match[1], TESTS[match[2]], _comparable(match[3])
        _check_key(key, everything)
        values = [_comparable(_lookup(run, key)) for run in runs]
        kinds = {kind for kind, _ in values} - {NOTHING}
        is_futile = match[2][0] in "<>" and kinds == {NUMBER} and wanted[0] != NUMBER
        require(not is_futile, f"in the filter {text!r}, {key} must be compared with a number")
        runs = [
            run
            for run, value in zip(runs, values, strict=True)
            if (value[0] == wanted[0] or test is operator.ne) and test(value, wanted)
        ]
    return runs


def _lookup(run: Summary, key: str) -> Any:
    return run.score if key == run.metric else vars(run).get(key, run.settings.get(key))


def _order(run: Summary, key: str) -> Any:
    """A score's best comes first; anything else's lowest."""
    if key in ("score", "test"):
        return replace(run, score=getattr(run, key)).rank
    return _comparable(_lookup(run, key))


def _check_key(key: str, runs: Sequence[Summary]) -> None:
    known = {name for run in runs for name in (*vars(run), *run.settings, run.metric or "score")}
    require(key in known or not runs, f"no run has {key!r}{did_you_mean(key, known)}")


def _comparable(value: Any) -> tuple[int, Any]:
    """Numbers, then text, then nothing; 1e-3 equals 0.001."""
    if value is None or value == "null":
        return NOTHING, ""
    text = format_settings({"": value})[1:] if isinstance(value, bool | list) else str(value)
    with suppress(ValueError):
        return NUMBER, float(text)
    return TEXT, text


def run_table(runs: Sequence[Summary]) -> list[list[object]]:
    others = list(dict.fromkeys(split for run in runs for split in run.others))
    table: list[list[object]] = [
        ["run", "status", "step", "metric", "val", "test", *others, "time", "settings"]
    ]
    for run, settings in zip(runs, _telling_settings(runs), strict=True):
        time = None if run.seconds is None else format_duration(run.seconds)
        text = run.problem if run.status == "damaged" else format_settings(settings)
        scores = [run.score, run.test, *map(run.others.get, others)]
        table.append(
            [
                short_path(Path(run.path)),
                run.marked_status,
                run.step,
                run.metric,
                *scores,
                time,
                text,
            ]
        )
    return table


def _telling_settings(runs: Sequence[Summary]) -> list[dict[str, Any]]:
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
    return fitted([["name", *header], *rows], spare=["run", "time", "step"])


def _as_json(group: Group) -> dict[str, Any]:
    row: dict[str, Any] = {"n": len(group.counted), "metric": group.metric}
    for name, prefix in (("score", ""), ("test", "test_")):
        values = group.scores(name)
        row[f"{prefix}mean"] = group.mean(name)
        row[f"{prefix}std"] = statistics.stdev(values) if len(values) > 1 else None
    row |= {"ci95": half_width(group.scores()), "test_ci95": half_width(group.scores("test"))}
    others = {split: group.mean(split) for split in group.runs[0].others}
    paths = [run.path for run in group.runs if run.status == "finished"]
    row["inexact"] = len(group.inexact)
    return row | {"gaps": group.notes, "others": others, "settings": group.settings, "paths": paths}


def verdicts(groups: Sequence[Group]) -> list[str]:
    """For each experiment and data set that has several settings with a score."""
    contests = defaultdict(list)
    for group in best_first(groups):
        if group.mean() is not None:
            contests[_contest_of(group.runs[0]), group.metric].append(group)
    lines = []
    for (title, _), ranked in contests.items():
        if ranked[1:]:  # grouped anew, for the settings that differ among these alone
            first, *more = verdict(best_first(group_runs([run for g in ranked for run in g.runs])))
            lines += [f"{title}: {first}" if len(contests) > 1 else first, *more]
    return lines


def _contest_of(run: Summary) -> str:
    keys = [
        "data",
        *(key for key in run.inputs if key.startswith("data")),
        key_with_role("names the data"),
    ]
    data = {key: run.settings[key] for key in keys if key in run.settings}
    return f"{run.settings['name']} {format_settings(data)}".rstrip()


def _format_groups(groups: Sequence[Group]) -> str:
    splits = splits_of(groups)
    has_gaps = any(group.gaps for group in groups)
    titles = [f"{title} ± 95%" for title in splits]
    if has_gaps:
        titles.append("not counted")
    table: list[list[object]] = [["n", "metric", *titles, "settings"]]
    for group, telling in zip(groups, _telling_settings([g.runs[0] for g in groups]), strict=True):
        scores = [group.estimate(name) for name in splits.values()]
        if has_gaps:
            scores.append(group.notes)
        settings = {k: group.settings[k] for k in [*telling, "origin"] if k in group.settings}
        table.append([group.size, group.metric, *scores, format_settings(settings)])
    return fitted(table, spare=[])


def _is_worth_a_row(group: Group) -> bool:
    """A single run that is merely under way is not."""
    in_sweep = (Path(group.runs[0].path).parent / SWEEP_FILE).exists()
    return bool(group.counted) or in_sweep or "failed" in group.gaps


def _list_groups(runs: list[Summary], sort: str | None, reverse: bool, form: str | None) -> None:
    groups = group_runs([run for g in group_runs(runs) if _is_worth_a_row(g) for run in g.runs])
    if sort in (None, "score"):
        groups = best_first(groups)[:: -1 if reverse else 1]
    notes = verdicts(groups)
    if rest := len(runs) - sum(len(group.runs) for group in groups):
        notes.append(f"{rest} unfinished or damaged run(s) are in no row; see `runs.py list`.")
    if form in ("json", "csv"):
        _print_rows([_as_json(group) for group in groups], form)
    elif not groups:
        print("no finished runs")
    elif form:
        print(paper_table(groups, form, notes))
    else:
        print("\n".join([_format_groups(groups), *map(printable, notes)]))


def list_runs(
    places: list[str],
    filters: list[str],
    sort: str | None,
    reverse: bool,
    group: bool,
    form: str | None,
) -> None:
    """Each run's name, status, best score, duration and the settings that differ."""
    gc.disable()  # it would search a thousand parsed configs again and again
    runs = select(places, filters)
    if sort:
        _check_key(sort, runs)
        runs.sort(key=lambda run: _order(run, sort))
    if reverse:
        runs.reverse()
    if group or form in ("latex", "markdown"):
        _list_groups(runs, sort, reverse, form)
    elif form:
        pairs = zip(runs, differing_settings(runs), strict=True)
        _print_rows([vars(run) | {"settings": settings} for run, settings in pairs], form)
    else:
        print(format_runs(runs) if runs else "no runs")


def _print_rows(rows: list[dict[str, Any]], form: str) -> None:
    if form == "json":
        print(json.dumps(rows, indent=1, default=str))
        return
    flat = [
        {name: value for name, value in row.items() if not isinstance(value, dict | list)}
        | ({"inexact": True} if row["inexact"] else {})
        | row["others"]
        | row["settings"]
        for row in rows
    ]
    names = list(dict.fromkeys(name for row in flat for name in row))
    sys.stdout.buffer.write(format_csv([names, *(map(row.get, names) for row in flat)]).encode())
