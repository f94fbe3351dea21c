"""A table with one column to predict: its targets, its splits and new rows for predict.py."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from readers.data import Arrays, Data, Holdout, Info, class_info, existing, value_info
from readers.table_cells import Table, label_numbers, usual_spellings
from readers.table_columns import describe_columns, encode_columns, fit_column, width
from readers.table_file import find_column, name_key, read_cells
from utils.errors import require

log = logging.getLogger(__name__)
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
) -> Data:
    require(target_kind != "token", "a table has no next token; use task=classify or task=regress")
    by_class, tables, targets = target_kind != "value", {}, {}
    own = {} if holdout.whole else {"val": val_path, "test": test_path}
    for split, file in ({"train": path} | {k: v for k, v in own.items() if v}).items():
        found = existing(file, "data.path" if split == "train" else f"data.{split}_path")
        require(
            split == "train" or not found.samefile(existing(path)),
            f"data.{split}_path is the training file",
        )
        cells = read_cells(found, [str(target)], separator, encoding)
        comma_is_usual = bool(fitted and fitted["decimal_comma"])
        table = Table(found, cells, decimal, missing, comma_is_usual, also_classes)
        tables[split], targets[split] = _split_off_target(table, target, by_class)
    table = tables["train"]
    everything = usual_spellings(targets["train"]) if by_class else targets["train"]
    names = list(table.cells.columns)
    target = find_column(names, target, "data.target")
    as_text = [] if fitted else [find_column(names, n, "data.categorical") for n in categorical]
    classes = _fit_classes(table, target, everything, as_text) if by_class and not fitted else None
    rows = {split: np.arange(len(values)) for split, values in targets.items()}
    strata = everything.to_numpy(str) if by_class else np.zeros(len(everything))
    rows |= holdout.split(strata, tuple(tables))
    if (info := fitted) is None:
        left_out = {target, *(find_column(names, name, "data.ignore") for name in ignore)}
        columns = [
            fit_column(table, n, rows["train"], n in as_text) for n in names if n not in left_out
        ]
        info = (classes or value_info(everything.to_numpy()[rows["train"]])) | {
            "input_kind": "table",
            "input_shape": [sum(map(width, columns))],
            "columns": sorted(filter(width, columns), key=lambda c: name_key(c["name"])),
            "missing": list(missing),
            "decimal_comma": any(
                table.decimal_mark(c["name"]) == "," for c in columns if "mean" in c
            ),
            "read_inputs": "readers.table.read_inputs",
        }
        describe_columns(columns, target, info)
        require(info["columns"], f"{path} has no column to predict {target!r} from")
    encoded = {
        s: (encode_columns(t, info), _encode_targets(t, targets[s], info))
        for s, t in tables.items()
    }
    splits = {}
    for split, indices in rows.items():
        inputs, answers = encoded.get(split, encoded["train"])
        splits[split] = Arrays(inputs[indices], answers[indices])
    return Data(splits["train"], splits["val"], splits["test"], info)


def _split_off_target(table: Table, target: str | int, by_class: bool) -> tuple[Table, pd.Series]:
    """The rows that have a target, and their targets."""
    column = find_column(list(table.cells.columns), target, f"data.target in {table.path}")
    is_empty = (table.text(column, is_label=by_class) == "").all()
    require(not is_empty, f"the column {column!r} of {table.path} is empty")
    if by_class:
        targets = table.labels(column, is_label=True)
        absent = targets == ""
    else:
        require(table.number_share(column) > 0.5, f"{column!r} holds text; use task=classify")
        targets = pd.Series(table.numbers(column), table.cells.index)
        absent = targets.isna()
    if absent.any():
        numbers = ", ".join(map(str, absent[absent].index[:5])) + ", ..." * bool(absent.sum() > 5)
        words = ",".join(sorted(set(table.cells[column][absent]) - {""})[:3]) if by_class else ""
        log.warning(
            f"{table.path}: leaving out {absent.sum()} row(s) with no {column!r}: {numbers}"
            + f". If {words} names a class, set data.also_classes=[{words}]." * bool(words)
        )
        table = replace(table, cells=table.cells[~absent])
    return table, targets[~absent]


def _fit_classes(table: Table, target: str, labels: pd.Series, as_text: list[str]) -> Info:
    classes = sorted(set(labels.tolist()))
    if target not in as_text and table.number_share(target) > 0.5:
        repeated = len(classes) <= max(20, len(labels) / 10)
        require(
            (repeated and all(name.lstrip("+-").isdigit() for name in classes))
            or len(classes) <= 10,
            f"{target!r} has {len(classes)} different numbers, so it looks like a quantity: use "
            "task=regress. If they are classes, list the column in data.categorical=[...].",
        )
    if len({name.casefold() for name in classes}) < len(classes):
        log.warning(f"some classes of {target!r} differ only in letter case: {classes[:20]}")
    if len(alone := labels.drop_duplicates(keep=False)):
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
) -> Iterator[tuple[dict[str, object], Tensor]]:
    """The rows of a table that has the run's columns, in any order."""
    path = existing(source, "INPUT")
    cells = read_cells(path, [column["name"] for column in info["columns"]], separator, encoding)
    table = Table(path, cells, decimal, [*info["missing"], *missing], info["decimal_comma"])
    inputs = encode_columns(table, info)
    for column in (column for column in info["columns"] if "categories" in column):
        labels = table.labels(find_column(list(cells.columns), column["name"], source))
        if len(unseen := labels[label_numbers(labels, column["categories"]) < 0]):
            log.warning(
                f"{column['name']!r} has {len(unseen)} value(s) that were unseen or rare in "
                f"training, such as {unseen.iloc[0]!r} in row {unseen.index[0]}"
            )
    for number, features in zip(cells.index, inputs, strict=True):
        yield {"row": number}, features
