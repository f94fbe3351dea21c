"""A table with one column to predict: its targets, its splits and new rows for predict.py."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from readers import table_leaks as leaks
from readers import table_targets
from readers.apart import were_trained_on
from readers.copies import first_of_each
from readers.data import Arrays, Data, Info, existing, value_info
from readers.holdout import Holdout
from readers.questions import Question
from readers.table_cells import Table, by_distinct, usual_spellings
from readers.table_columns import (
    Encoder,
    about_unread_numbers,
    describe_columns,
    fit_column,
    plan_column,
    read_column,
    row_keys,
    values_of,
    width,
)
from readers.table_dates import holds_dates, instants_of, seconds_of
from readers.table_file import find_column, find_columns, read_frame
from readers.table_layout import name_key
from utils.base.errors import UserError, require

log = logging.getLogger(__name__)
EXPANDED_AT_ONCE = 1 << 22  # inputs; a larger split is expanded batch by batch
Name = str | int  # of a column, which goes by its position in a file without a header
Names = Sequence[Name]


class _Roles(NamedTuple):
    """The columns by what they are for, spelt as in the file."""

    target: str
    inputs: list[str]
    categorical: list[str]
    kept: list[str]  # inputs, although they look like a row number or a copy of the target


def read(
    path: str,
    target: Name,
    holdout: Holdout,
    target_kind: str | None = "class",
    fitted: Info | None = None,
    ignore: Names = (),
    categorical: Names = (),
    missing: Sequence[str | float] = (),
    also_classes: Sequence[str] = (),
    val_path: str | None = None,
    test_path: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    quotes: bool | None = None,
    day_first: bool | None = None,
    group: Name | None = None,
    time: Name | None = None,
    keep: Names = (),
    real: Sequence[float] = (),
) -> Data:
    """configs/data/table.yaml explains the parameters after `fitted`, which are its keys."""
    require(target_kind != "token", "a table has no next token; use task=classify or task=regress")
    by_class = target_kind != "value"
    is_older = fitted is not None and "rules" not in fitted  # such a run keeps its rows and splits
    may_ask = {"group": group is None, "time": time is None}
    group, time = (None if str(name).lower() == "false" else name for name in (group, time))
    as_text = _text_columns(categorical, target if by_class else None, group, fitted)
    comma_is_usual = bool(fitted and fitted["decimal_comma"])
    layout = {"separator": separator, "header": header}
    tables = {}
    targets = {}
    questions: list[Question] = []
    for split, file in _files(path, val_path, test_path, holdout).items():
        cells = read_frame(
            file, [str(target)], as_text, decimal, missing, encoding, quotes, **layout
        )
        table = Table(file, cells, decimal, missing, comma_is_usual, also_classes, day_first)
        table = table if is_older else table_targets.without_a_total(table)
        name = find_column(cells.columns, target, f"data.target in {file}")
        own = table_targets.targets_of(table, name, by_class)
        if by_class and split == "train":
            questions += table_targets.about_gap_words(table, name, own)
        tables[split], targets[split] = table_targets.without_gaps(table, name, own)

    table = tables["train"]
    target = find_column(table.cells.columns, target, "data.target")
    is_declared = name_key(target) in map(name_key, categorical)
    answers = targets["train"]
    if by_class:
        answers = usual_spellings(answers, in_any_case=not (is_older or is_declared))
    strata = _ranks(answers) if by_class else np.zeros(len(answers))

    if fitted and not (is_older and holdout.copies_together and not holdout.whole):
        compared = fitted.get("compared", [])  # other data need not have the columns of the keys
    else:
        roles = _find_roles(table, target, ignore, categorical, keep, group, time)
        plans = [_plan(table, name, roles) for name in roles.inputs]
        telling = (p for p in plans if p["kind"] not in ("row number", "names", "constant"))
        compared = sorted(telling, key=_place)
    classes = {}
    if by_class and not fitted:
        classes = table_targets.fit_classes(table, target, answers, is_declared)
    keys = _keys(tables, compared, holdout)
    rows = {split: np.arange(len(values)) for split, values in targets.items()}
    rows |= _split(tables, strata, holdout, group, time, keys.get("train"), is_older)

    info = fitted
    if info is None:
        if by_class:
            info = classes
            questions += table_targets.about_lists(
                [] if is_declared else info["classes"], target, categorical
            )
        else:
            info = value_info(answers.to_numpy()[rows["train"]])
        columns = [fit_column(table, plan, rows["train"]) for plan in plans]
        describe_columns(columns, target, info)
        info |= _input_info(table, columns, rows["train"]) | {"compared": compared}
        require(info["columns"], f"{path} has no column to predict {target!r} from")
        if header is False:
            info["headerless"] = [len(table.cells.columns), target]

        distinct = first_of_each(keys["train"]) if keys else np.arange(len(answers))
        evidence = leaks.Evidence(
            table, strata if by_class else answers.to_numpy(), by_class, distinct
        )
        unsure = [plan for plan in plans if plan["name"] not in roles.kept]
        questions += leaks.about_copies(evidence, unsure, ignore, keep)
        questions += leaks.about_lost_columns(table, holdout.trained if keys else [])
        if holdout.cut and group is None and time is None:
            questions += _about_the_split(evidence, table, plans, target, **may_ask)
        numbers = plans if by_class else [*plans, {"name": target, "kind": "number"}]
        questions += leaks.about_gap_codes(table, numbers, real)
        questions += about_unread_numbers(table, plans, roles.categorical, ignore)
    splits = _encode_splits(tables, targets, rows, keys, info)
    return Data(splits["train"], splits["val"], splits["test"], info, questions=questions)


def _plan(table: Table, name: str, roles: _Roles) -> Info:
    return plan_column(table, name, name in roles.categorical, name in roles.kept)


def _about_the_split(
    evidence: leaks.Evidence, table: Table, inputs: list[Info], target: str, group: bool, time: bool
) -> list[Question]:
    """A column that is no input still ties rows together."""
    plans = list(inputs)
    for name in table.cells.columns.difference([target, *(plan["name"] for plan in inputs)]):
        with suppress(UserError):  # which may be why it is left out
            plan = plan_column(table, name, as_text=False, is_kept=False)
            read_column(table, plan)
            plans.append(plan)
    plans = [plan | {"kind": "categories"} if plan["kind"] == "names" else plan for plan in plans]
    return [
        *leaks.about_groups(evidence, plans if group else []),
        *leaks.about_time(evidence, plans if time else []),
    ]


def _keys(
    tables: dict[str, Table], compared: list[Info], holdout: Holdout
) -> dict[str, np.ndarray]:
    """By file, what its rows are told apart by. There are none where they are alike by chance."""
    table = tables["train"]
    if not compared or not holdout.compares:
        holdout.compares = False
        return {}
    keys = {split: row_keys(own, compared)[0] for split, own in tables.items() if split != "train"}
    keys["train"], made_up = row_keys(table, compared)
    has_words = any(plan["kind"] == "words" for plan in compared)  # which no chance repeats
    holdout.judge_the_copies(keys["train"], None if has_words else made_up)
    for entry in holdout.trained:  # an earlier run may have gone by other columns
        for split, own in tables.items() if entry["columns"] not in (None, compared) else ():
            with suppress(UserError):  # this file lacks some of them
                theirs = were_trained_on(row_keys(own, entry["columns"])[0], entry)
                holdout.note_trained(keys[split][theirs])
    return keys if holdout.compares else {}


def _text_columns(
    categorical: Names, class_column: Name | None, group: Name | None, fitted: Info | None
) -> list[Name]:
    """Those in which 007 is not 7."""
    named = [name for name in (class_column, group) if name is not None]
    return [*categorical, *named, *(_category_columns(fitted) if fitted else [])]


def _files(path: str, val: str | None, test: str | None, holdout: Holdout) -> dict[str, Path]:
    """By split, for the splits that have a file of their own."""
    files = {"train": existing(path)}
    for split, given in {"val": val, "test": test}.items():
        if given and not holdout.whole:
            key = f"data.{split}_path"
            files[split] = existing(given, key)
            require(not files[split].samefile(files["train"]), f"{key} is the training file")
    return files


def _find_roles(
    table: Table,
    target: str,
    ignore: Names,
    categorical: Names,
    keep: Names,
    group: Name | None,
    time: Name | None,
) -> _Roles:
    named = partial(find_columns, table.cells.columns)
    left_out = {target, *named(ignore, "data.ignore"), *named([group], "data.group")}
    inputs = [name for name in table.cells.columns if name not in left_out]
    kept = named(keep, "data.keep") + named([time], "data.time")
    kept += inputs if len(inputs) == 1 else []  # without it there would be nothing to learn from
    return _Roles(target, inputs, named(categorical, "data.categorical"), kept)


def _encode_splits(
    tables: dict[str, Table],
    targets: dict[str, pd.Series],
    rows: dict[str, np.ndarray],
    keys: dict[str, np.ndarray],
    info: Info,
) -> dict[str, Arrays]:
    """Each file is encoded once, and then cut into the splits that come from it."""
    encoder = Encoder(info["columns"])
    datasets = {}
    for source, table in tables.items():
        splits = [split for split in rows if source == (split if split in tables else "train")]
        order = np.concatenate([rows[split] for split in splits])
        sizes = [len(rows[split]) for split in splits]
        inputs = encoder.compact(table, order).split(sizes)
        answers = table_targets.encode_targets(table, targets[source], info)[order].split(sizes)
        for split, own_inputs, own_answers in zip(splits, inputs, answers, strict=True):
            datasets[split] = _dataset(encoder, own_inputs, own_answers)
            if keys:
                datasets[split].originals = keys[source][rows[split]]
    return datasets


def _dataset(encoder: Encoder, compact: Tensor, targets: Tensor) -> Arrays:
    if len(compact) * encoder.width > EXPANDED_AT_ONCE:
        return Arrays(compact, targets, encoder.expand)
    return Arrays(encoder.expand(compact), targets)


def _category_columns(info: Info) -> list[str]:
    return [column["name"] for column in info["columns"] if "mean" not in column]


def _ranks(labels: pd.Series) -> np.ndarray:
    """Each label's place in their sorted order."""
    return by_distinct(labels, lambda distinct: distinct.to_numpy().argsort().argsort()).to_numpy()


def _split(
    tables: dict[str, Table],
    strata: Any,
    holdout: Holdout,
    group: Any,
    time: Any,
    keys: Any,
    is_older: bool,
) -> dict[str, np.ndarray]:
    require(group is None or time is None, "give data.group or data.time, not both")
    table = tables["train"]
    given = tuple(tables)
    if holdout.whole or (group is None and time is None):
        return holdout.split(strata, given, keys)
    if group is not None:
        groups = {split: _groups(own, group) for split, own in tables.items()}
        for split in given[1:]:
            shared = sorted({*groups["train"].unique()} & {*groups[split].unique()})
            require(not shared, f"data.{split}_path shares groups with training: {shared[:5]}")
        return holdout.split_groups(strata, _ranks(groups["train"]), given)
    name = find_column(table.cells.columns, time, "data.time")
    read_dates = seconds_of if is_older else instants_of
    times = read_dates(table, name) if holds_dates(table, name) else table.numbers(name)
    _refuse_gaps(table, name, np.isnan(times))
    return holdout.split_by_time(times, given)


def _groups(table: Table, group: object) -> pd.Series:
    labels = table.labels(name := find_column(table.cells.columns, group, "data.group"))
    _refuse_gaps(table, name, labels == "")
    return usual_spellings(labels)


def _refuse_gaps(table: Table, name: str, is_gap: np.ndarray | pd.Series) -> None:
    rows = table.cells.index[is_gap][:5].tolist()
    require(
        not rows, f"{table.path}: the rows {rows} have no {name!r}; fill them in or delete them"
    )


def _input_info(table: Table, columns: list[Info], train: np.ndarray) -> Info:
    numbers = [column for column in columns if "mean" in column]
    ranges = {}
    for column in numbers:
        values = values_of(table, column)[train]
        ranges[column["name"]] = [float(np.nanmin(values)), float(np.nanmax(values))]
    marks = (table.decimal_mark(column["name"]) for column in numbers if "cycles" not in column)
    return {
        "input_kind": "table",
        "input_shape": [sum(map(width, columns))],
        "columns": sorted(filter(width, columns), key=_place),
        "missing": list(table.missing),
        "decimal_comma": "," in marks,
        "ranges": ranges,
        "read_inputs": "readers.table.read_inputs",
    }


def _place(column: Info) -> tuple[bool, str]:
    """By name, so that a file's order of columns does not matter. Free text comes last."""
    return "words" in column, name_key(column["name"])


def read_inputs(
    source: str,
    info: Info,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    missing: Sequence[str | float] = (),
    header: bool | None = None,
    quotes: bool | None = None,
    day_first: bool | None = None,
) -> Iterator[tuple[dict[str, object], Tensor]]:
    """The rows of a table that has the run's columns, in any order."""
    path = existing(source, "INPUT")
    missing = [*info["missing"], *missing]
    names = [column["name"] for column in info["columns"]]
    is_numbered = "headerless" in info
    header = not is_numbered if header is None else header
    as_text = None if is_numbered else _category_columns(info)
    layout = {"separator": separator, "header": header}
    cells = read_frame(path, names, as_text, decimal, missing, encoding, quotes, **layout)
    if is_numbered:
        cells.columns = pd.Index(_positions(path, len(cells.columns), *info["headerless"]))
    table = Table(path, cells, decimal, missing, info["decimal_comma"], day_first=day_first)
    encoder = Encoder(info["columns"])
    compact = encoder.compact(table)
    problems: dict[int, str] = {}
    for column in (column for column in info["columns"] if "words" not in column):
        problems |= _novelties(table, column, info.get("ranges", {}))
    for start in range(0, len(cells), 1024):
        rows = encoder.expand(compact[start : start + 1024])
        for number, features in zip(cells.index[start : start + 1024], rows, strict=True):
            problem = {"problem": problems[number]} if number in problems else {}
            yield {"row": number, **problem}, features


def _positions(path: Path, found: int, trained: int, target: str) -> list[str]:
    """Without its target, the columns after that have moved up."""
    wanted = f"{trained}, or {trained - 1} without the target"
    require(found in (trained, trained - 1), f"{path} has {found} columns; the run needs {wanted}")
    return [str(number) for number in range(trained) if found == trained or str(number) != target]


def _novelties(table: Table, column: Info, ranges: Info) -> dict[int, str]:
    """Warns of unseen values. Returns, by row, the gaps in a column that had none in training."""
    name = find_column(table.cells.columns, column["name"], "INPUT")
    values = values_of(table, column)
    if "categories" in column:
        is_gap = (values < 0) & (table.labels(name) == "")
        is_new = (values < 0) & ~is_gap
        how = "were unseen or rare in training"
    else:
        usual = column["mean"] - 3 * column["std"], column["mean"] + 3 * column["std"]
        low, high = ranges.get(column["name"], usual)
        is_gap = np.isnan(values) & (not column["has_gaps"])
        is_new = (values < 2 * low - high) | (values > 2 * high - low)  # further than it is wide
        span = "" if "cycles" in column else f" of {low:.4g} to {high:.4g}"
        how = f"lie far outside the training range{span}"
    if len(new := table.cells[name][is_new]):
        places = ", ".join(f"{str(cell)!r} in row {row}" for row, cell in new.head(3).items())
        log.warning(f"{column['name']!r} has {len(new)} value(s) that {how}, such as {places}")
    problem = f"{name!r} is missing, and the model has not learnt from such gaps"
    return dict.fromkeys(table.cells.index[is_gap], problem)
