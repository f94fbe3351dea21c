"""A table with one column to predict: its targets, its splits and new rows for predict.py."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from readers import table_columns
from readers.data import Arrays, Data, Info, class_info, existing, value_info
from readers.holdout import Holdout
from readers.names import in_order
from readers.table_cells import Table, by_distinct, counted, label_numbers, usual_spellings
from readers.table_columns import Encoder, describe_columns, fit_column, values_of, width
from readers.table_dates import holds_dates, seconds_of
from readers.table_file import find_column, read_frame
from readers.table_layout import name_key
from utils.base.errors import require
from utils.base.text import first_few

log = logging.getLogger(__name__)
EXPANDED_AT_ONCE = 1 << 22  # inputs; a larger split is expanded batch by batch
SHUFFLED_DATES = (
    "{!r} holds dates, but rows are split at random, so the model also learns from later ones. "
    "If it is to predict the future, set data.time to that column."
)
Name = str | int  # of a column, which goes by its position in a file without a header
Names = Sequence[Name]


class _Roles(NamedTuple):
    """The columns by what they are for, spelt as in the file."""

    target: str
    inputs: list[str]
    categorical: list[str]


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
) -> Data:
    """configs/data/table.yaml explains the parameters after `fitted`, which are its keys."""
    require(target_kind != "token", "a table has no next token; use task=classify or task=regress")
    by_class = target_kind != "value"
    as_text = _text_columns(categorical, target if by_class else None, group, fitted)
    comma_is_usual = bool(fitted and fitted["decimal_comma"])
    layout = {"separator": separator, "header": header}
    tables = {}
    targets = {}
    for split, file in _files(path, val_path, test_path, holdout).items():
        cells = read_frame(
            file, [str(target)], as_text, decimal, missing, encoding, quotes, **layout
        )
        table = Table(file, cells, decimal, missing, comma_is_usual, also_classes, day_first)
        tables[split], targets[split] = _split_off_target(table, target, by_class)

    table = tables["train"]
    target = find_column(table.cells.columns, target, "data.target")
    answers = usual_spellings(targets["train"]) if by_class else targets["train"]
    joins_copies = holdout.copies_together and not holdout.whole
    if fitted and not joins_copies:  # other data need not have the columns that the keys name
        roles = _Roles(target, inputs=[], categorical=[])
    else:
        roles = _find_roles(table, target, ignore, categorical, group)
    classes = _fit_classes(table, answers, roles) if by_class and not fitted else None

    strata = _ranks(answers) if by_class else np.zeros(len(answers))
    originals = _as_inputs(table, roles) if joins_copies else None
    rows = {split: np.arange(len(values)) for split, values in targets.items()}
    rows |= _split(tables, strata, holdout, group, time, originals)

    info = fitted
    if info is None:
        info = classes or value_info(answers.to_numpy()[rows["train"]])
        columns = _fit_columns(table, roles, rows["train"])
        describe_columns(columns, target, info)
        info |= _input_info(table, columns, rows["train"])
        require(info["columns"], f"{path} has no column to predict {target!r} from")
        if header is False:
            info["headerless"] = [len(table.cells.columns), target]
    splits = _encode_splits(tables, targets, rows, info)
    caveats = _shuffled_dates(table, holdout)
    return Data(splits["train"], splits["val"], splits["test"], info, caveats=caveats)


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
    table: Table, target: str, ignore: Names, categorical: Names, group: Name | None
) -> _Roles:
    column = partial(find_column, table.cells.columns)
    labels = [column(name, "data.categorical") for name in categorical]
    left_out = {target, *(column(name, "data.ignore") for name in ignore)}
    if group is not None:
        left_out.add(column(group, "data.group"))
    return _Roles(target, [name for name in table.cells.columns if name not in left_out], labels)


def _fit_columns(table: Table, roles: _Roles, rows: np.ndarray) -> list[Info]:
    return [fit_column(table, name, rows, name in roles.categorical) for name in roles.inputs]


def _encode_splits(
    tables: dict[str, Table], targets: dict[str, pd.Series], rows: dict[str, np.ndarray], info: Info
) -> dict[str, Arrays]:
    """Each file is encoded once, and then cut into the splits that come from it."""
    encoder = Encoder(info["columns"])
    datasets = {}
    for source, table in tables.items():
        splits = [split for split in rows if source == (split if split in tables else "train")]
        order = np.concatenate([rows[split] for split in splits])
        sizes = [len(rows[split]) for split in splits]
        inputs = encoder.compact(table, order).split(sizes)
        answers = _encode_targets(table, targets[source], info)[order].split(sizes)
        for split, own_inputs, own_answers in zip(splits, inputs, answers, strict=True):
            datasets[split] = _dataset(encoder, own_inputs, own_answers)
    return datasets


def _shuffled_dates(table: Table, holdout: Holdout) -> list[str]:
    """A caveat for the first column whose dates differ, if the rows were split at random."""
    if holdout.cut and (holdout.drawn or holdout.has_joined_copies):
        for name in table.cells.columns:
            cells = table.cells[name]
            if holds_dates(table, name) and (cells != cells.iloc[0]).any():
                return [SHUFFLED_DATES.format(name)]
    return []


def _dataset(encoder: Encoder, compact: Tensor, targets: Tensor) -> Arrays:
    if len(compact) * len(encoder.codes) > EXPANDED_AT_ONCE:
        return Arrays(compact, targets, encoder.expand)
    return Arrays(encoder.expand(compact), targets, originals=compact)


def _category_columns(info: Info) -> list[str]:
    return [column["name"] for column in info["columns"] if "categories" in column]


def _ranks(labels: pd.Series) -> np.ndarray:
    """Each label's place in their sorted order."""
    return by_distinct(labels, lambda distinct: distinct.to_numpy().argsort().argsort()).to_numpy()


def _split(
    tables: dict[str, Table], strata: Any, holdout: Holdout, group: Any, time: Any, inputs: Any
) -> dict[str, np.ndarray]:
    require(group is None or time is None, "give data.group or data.time, not both")
    table = tables["train"]
    given = tuple(tables)
    if holdout.whole or (group is None and time is None):
        return holdout.split(strata, given, inputs)
    if group is not None:
        groups = {split: _groups(own, group) for split, own in tables.items()}
        for split in given[1:]:
            shared = sorted({*groups["train"].unique()} & {*groups[split].unique()})
            require(not shared, f"data.{split}_path shares groups with training: {shared[:5]}")
        return holdout.split_groups(strata, _ranks(groups["train"]), given)
    name = find_column(table.cells.columns, time, "data.time")
    times = seconds_of(table, name) if holds_dates(table, name) else table.numbers(name)
    _refuse_gaps(table, name, np.isnan(times))
    return holdout.split_by_time(times, given)


def _as_inputs(table: Table, roles: _Roles) -> Tensor | None:
    """The rows as the model would get them, had it trained on all. Only the real fit warns."""
    table_columns.log.disabled = True
    try:
        columns = list(filter(width, _fit_columns(table, roles, np.arange(len(table.cells)))))
    finally:
        table_columns.log.disabled = False
    return Encoder(columns).compact(table) if columns else None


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
        "columns": sorted(filter(width, columns), key=lambda column: name_key(column["name"])),
        "missing": list(table.missing),
        "decimal_comma": "," in marks,
        "ranges": ranges,
        "read_inputs": "readers.table.read_inputs",
    }


def _split_off_target(table: Table, target: Name, by_class: bool) -> tuple[Table, pd.Series]:
    """The rows that have a target, and their targets."""
    column = find_column(table.cells.columns, target, f"data.target in {table.path}")
    is_empty = not table.is_parsed(column) and (table.text(column, by_class) == "").all()
    require(not is_empty, f"the column {column!r} of {table.path} is empty")
    if by_class:
        targets = table.labels(column, is_label=True)
        absent = targets == ""
    else:
        require(table.number_share(column) > 0.5, f"{column!r} holds text; use task=classify")
        targets = pd.Series(table.numbers(column), table.cells.index)
        absent = targets.isna()
    if absent.any():
        numbers = first_few(absent[absent].index.tolist(), 5)
        words = ",".join(sorted(set(table.cells[column][absent]) - {""})[:3]) if by_class else ""
        problem = f"{table.path}: leaving out {absent.sum()} row(s) with no {column!r}: {numbers}"
        fix = f". If {words} names a class, set data.also_classes=[{words}]." if words else ""
        log.warning(problem + fix)
        table = replace(table, cells=table.cells[~absent])
    return table, targets[~absent]


def _fit_classes(table: Table, labels: pd.Series, roles: _Roles) -> Info:
    target = roles.target
    is_declared = target in roles.categorical
    counts = counted(labels)
    classes = in_order(counts)
    if not is_declared and table.number_share(target) > 0.5:
        are_whole = all(name.lstrip("+-").isdigit() for name in classes)
        require(
            len(classes) <= (max(20, len(labels) / 10) if are_whole else 10),
            f"{target!r} has {len(classes)} different numbers, so it looks like a quantity: use "
            "task=regress. If they are classes, list the column in data.categorical=[...].",
        )
    if len({name.casefold() for name in classes}) < len(classes):
        log.warning(f"some classes of {target!r} differ only in letter case: {classes[:20]}")
    singles = [name for name in counts if counts[name] == 1 and not is_declared]
    if len(alone := labels[labels.isin(singles)]):
        places = ", ".join(f"{label!r} in row {row}" for row, label in alone.head().items())
        log.warning(
            f"{table.path}: {len(alone)} class(es) have one example: {places}. "
            "If that is a total, a footnote or a slip, delete it or list it in data.missing=[...]."
        )
    return class_info(classes)


def _encode_targets(table: Table, targets: pd.Series, info: Info) -> Tensor:
    if "classes" not in info:
        return torch.tensor(targets.to_numpy())  # float64, or a timestamp would lose its seconds
    numbers = label_numbers(targets, info["classes"])
    unknown = sorted(set(targets[numbers < 0].tolist()))[:9]
    require(not unknown, f"{table.path} has classes that are not in the training data: {unknown}")
    return torch.tensor(numbers)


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
    for column in info["columns"]:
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
