"""A table with one column to predict: its targets, its splits and new rows for predict.py."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from readers import table_columns
from readers.data import Arrays, Data, Holdout, Info, class_info, existing, value_info
from readers.names import in_order
from readers.table_cells import Table, by_distinct, counted, label_numbers, usual_spellings
from readers.table_columns import Encoder, describe_columns, fit_column, values_of, width
from readers.table_dates import holds_dates, seconds_of
from readers.table_file import find_column, name_key, read_frame
from utils.base.errors import require
from utils.base.text import first_few

log = logging.getLogger(__name__)
EXPANDED_AT_ONCE = 1 << 22  # inputs; a larger split is expanded batch by batch
SHUFFLED_DATES = (
    "{!r} holds dates, but rows are split at random, so the model also learns from later ones. "
    "If it is to predict the future, set data.time to that column."
)
Names = Sequence[str | int]


def read(
    path: str,
    target: str | int,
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
    group: str | int | None = None,
    time: str | int | None = None,
) -> Data:
    require(target_kind != "token", "a table has no next token; use task=classify or task=regress")
    by_class = target_kind != "value"
    as_text = [*categorical, *[target] * by_class, *([] if group is None else [group])]
    as_text += _category_columns(fitted) if fitted else []
    own = {} if holdout.whole else {"val": val_path, "test": test_path}
    tables, targets, layout = {}, {}, {"separator": separator, "header": header}
    for split, file in ({"train": path} | {k: v for k, v in own.items() if v}).items():
        found = existing(file, "data.path" if split == "train" else f"data.{split}_path")
        is_apart = split == "train" or not found.samefile(existing(path))
        require(is_apart, f"data.{split}_path is the training file")
        cells = read_frame(
            found, [str(target)], as_text, decimal, missing, encoding, quotes, **layout
        )
        comma_is_usual = bool(fitted and fitted["decimal_comma"])
        table = Table(found, cells, decimal, missing, comma_is_usual, also_classes, day_first)
        tables[split], targets[split] = _split_off_target(table, target, by_class)
    table = tables["train"]
    everything = usual_spellings(targets["train"]) if by_class else targets["train"]
    column = partial(find_column, table.cells.columns)
    target = column(target, "data.target")
    joins_copies = holdout.copies_together and not holdout.whole
    fits = joins_copies or not fitted  # other data need not have the columns that the keys name
    labels = [column(name, "data.categorical") for name in categorical if fits]
    classes = _fit_classes(table, target, everything, labels) if by_class and not fitted else None
    rows = {split: np.arange(len(values)) for split, values in targets.items()}
    strata = _ranks(everything) if by_class else np.zeros(len(everything))
    left_out = {target, *(column(name, "data.ignore") for name in ignore if fits)}
    left_out |= set() if group is None or not fits else {column(group, "data.group")}
    names = [name for name in table.cells.columns if name not in left_out]
    originals = _as_inputs(table, names, labels) if joins_copies else None
    rows |= _split(tables, strata, holdout, group, time, originals)
    if (info := fitted) is None:
        info = classes or value_info(everything.to_numpy()[rows["train"]])
        columns = [fit_column(table, name, rows["train"], name in labels) for name in names]
        describe_columns(columns, target, info)
        info |= _input_info(table, columns, rows["train"])
        info |= {"headerless": [len(table.cells.columns), target]} if header is False else {}
        require(info["columns"], f"{path} has no column to predict {target!r} from")
    encoder, splits = Encoder(info["columns"]), dict[str, Arrays]()
    for split, source in tables.items():
        mine = [name for name in rows if (name if name in tables else "train") == split]
        order, sizes = np.concatenate([rows[name] for name in mine]), [len(rows[n]) for n in mine]
        inputs = encoder.compact(source, order).split(sizes)
        answers = _encode_targets(source, targets[split], info)[order].split(sizes)
        splits |= dict(zip(mine, map(partial(_dataset, encoder), inputs, answers), strict=True))
    is_shuffled = (holdout.drawn or holdout.has_joined_copies) and holdout.cut
    dated = (table.cells[n] for n in table.cells.columns if is_shuffled and holds_dates(table, n))
    caveats = [SHUFFLED_DATES.format(own.name) for own in dated if (own != own.iloc[0]).any()][:1]
    return Data(splits["train"], splits["val"], splits["test"], info, caveats=caveats)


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
    table, given = tables["train"], tuple(tables)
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


def _as_inputs(table: Table, names: list[str], as_text: list[str]) -> Tensor | None:
    """The rows as the model would get them, had it trained on all. Only the real fit warns."""
    table_columns.log.disabled, rows = True, np.arange(len(table.cells))
    try:
        columns = [*filter(width, (fit_column(table, n, rows, n in as_text) for n in names))]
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
    numbers, ranges = [column for column in columns if "mean" in column], {}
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


def _split_off_target(table: Table, target: str | int, by_class: bool) -> tuple[Table, pd.Series]:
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


def _fit_classes(table: Table, target: str, labels: pd.Series, as_text: list[str]) -> Info:
    counts = counted(labels)
    classes = in_order(counts)
    if target not in as_text and table.number_share(target) > 0.5:
        are_whole = all(name.lstrip("+-").isdigit() for name in classes)
        require(
            len(classes) <= (max(20, len(labels) / 10) if are_whole else 10),
            f"{target!r} has {len(classes)} different numbers, so it looks like a quantity: use "
            "task=regress. If they are classes, list the column in data.categorical=[...].",
        )
    if len({name.casefold() for name in classes}) < len(classes):
        log.warning(f"some classes of {target!r} differ only in letter case: {classes[:20]}")
    singles = [name for name in counts if counts[name] == 1 and target not in as_text]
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
    path, missing = existing(source, "INPUT"), [*info["missing"], *missing]
    names, is_numbered = [column["name"] for column in info["columns"]], "headerless" in info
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
        is_new, how = (values < 0) & ~is_gap, "were unseen or rare in training"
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
