"""`runs.py list`: choosing, ordering and grouping runs."""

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

from utils.errors import UserError, did_you_mean, require
from utils.records import default_outputs, find_run, run_folders
from utils.records.settings import identity
from utils.records.summary import Summary, differing_settings, format_settings, summarize
from utils.text import format_csv, format_duration, format_table, short_path

TESTS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
TESTS |= {">": operator.gt, ">=": operator.ge}


def select(places: Sequence[str], filters: Sequence[str] = ()) -> list[Summary]:
    tops = [find_run(p).path if p == "latest" else Path(p).expanduser().absolute() for p in places]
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
        return 2, ""
    text = format_settings({"": value})[1:] if isinstance(value, bool | list) else str(value)
    with suppress(ValueError):
        return 0, float(text)
    return 1, text


def _over_seeds(runs: Sequence[Summary]) -> list[dict[str, Any]]:
    """Only finished runs count, and only those with the same code and data belong together."""
    groups = defaultdict(list)
    for run in runs:
        if run.status == "finished":
            key = identity(run.settings, {})
            groups[
                repr({k: v for k, v in key.items() if k != "seed"}),
                run.settings["name"],
                run.origin,
            ].append(run)
    rows = []
    firsts = differing_settings([members[0] for members in groups.values()])
    for members, settings in zip(groups.values(), firsts, strict=True):
        seeds = {run.settings["seed"]: run for run in members}.values()  # a repeat is no new sample
        row: dict[str, Any] = {"n": len(seeds), "metric": members[0].metric}
        for name, prefix in (("score", ""), ("test", "test_")):
            values = [value for run in seeds if (value := getattr(run, name)) is not None]
            row[f"{prefix}mean"] = statistics.fmean(values) if values else None
            row[f"{prefix}std"] = statistics.stdev(values) if len(values) > 1 else None
        settings.pop("seed", None)
        if len({origin for _, _, origin in groups}) > 1:
            settings["origin"] = members[0].origin
        rows.append(row | {"settings": settings, "paths": [run.path for run in members]})
    return rows


def run_table(runs: Sequence[Summary]) -> list[list[object]]:
    table: list[list[object]] = [
        ["run", "status", "step", "metric", "val", "test", "time", "settings"]
    ]
    for run, settings in zip(runs, differing_settings(runs), strict=True):
        time = None if run.seconds is None else format_duration(run.seconds)
        text = run.problem if run.status == "damaged" else format_settings(settings)
        path = short_path(Path(run.path))
        table.append([path, run.status, run.step, run.metric, run.score, run.test, time, text])
    return table


def list_runs(
    places: list[str],
    filters: list[str],
    sort: str | None,
    reverse: bool,
    group: bool,
    form: str | None,
) -> None:
    """Each run's status, best score, duration and the settings that differ."""
    runs = select(places, filters)
    if sort:
        _check_key(sort, runs)
        runs.sort(key=lambda run: _order(run, sort))
    if reverse:
        runs.reverse()
    if group:
        rows = _over_seeds(runs)
        if sort == "score":
            modes = {run.metric: run.mode for run in runs}
            signs = {metric: -1 if mode == "max" else 1 for metric, mode in modes.items()}
            rows.sort(
                key=lambda r: (
                    r["mean"] is None,
                    str(r["metric"]),
                    signs[r["metric"]] * (r["mean"] or 0),
                ),
                reverse=reverse,
            )
    else:
        pairs = zip(runs, differing_settings(runs), strict=True)
        rows = [vars(run) | {"settings": settings} for run, settings in pairs]
    if form == "json":
        print(json.dumps(rows, indent=1, default=str))
    elif form == "csv":
        flat = [_columns(row) | row["settings"] for row in rows]
        names = list(dict.fromkeys(name for row in flat for name in row))
        sys.stdout.buffer.write(
            format_csv([names, *(map(row.get, names) for row in flat)]).encode()
        )
    elif not rows:
        print("no finished runs" if group else "no runs")
    elif group:
        flat = [_columns(row) | {"settings": format_settings(row["settings"])} for row in rows]
        print(format_table([list(flat[0]), *(list(row.values()) for row in flat)]))
    else:
        print(format_table(run_table(runs)))


def _columns(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in ("settings", "paths")}
