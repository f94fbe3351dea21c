"""A table's columns as a model's inputs: numbers standardised, text one-hot encoded."""

import logging
import re

import numpy as np
import torch
from torch import Tensor

from readers.data import Info, varies
from readers.table_cells import Table, label_numbers, usual_spellings
from readers.table_file import find_column
from utils.text import format_table

log = logging.getLogger(__name__)
MAX_CATEGORIES = 100  # in a column; rarer and unseen ones are all encoded as "none of these"


def fit_column(table: Table, name: str, train: np.ndarray, as_text: bool) -> Info:
    """How to encode a column, from the training rows alone."""
    column: Info = {"name": name}
    if not as_text and table.number_share(name) > 0.5:
        values = table.numbers(name)[train]
        known = values[~np.isnan(values)]
        has_gaps = len(known) < len(values)
        if not len(known) or not (has_gaps or varies(known)):  # every row is the same
            return column | {"categories": []}
        column |= {"mean": float(known.mean()), "std": float(known.std()) if varies(known) else 1.0}
        column["has_gaps"] = has_gaps
        unique = len(known) >= 20 and len(set(known)) > 0.95 * len(known)
        unique = unique and not (known % 1).any() and float(np.ptp(known)) < 2 * len(table.cells)
    else:
        labels = usual_spellings(table.labels(name)).iloc[train]
        filled = labels[labels != ""]
        counts = labels.value_counts(sort=False)  # in order of appearance, whatever the spelling
        common = counts[counts > 1].nlargest(MAX_CATEGORIES).index if len(filled) else ()
        column["categories"] = [label for label in counts.index if label in common]
        amounts = filled[filled.str.match(r"\W?\d")].unique()
        if len(amounts) > 20 and not as_text:
            log.warning(
                f"{name!r} is read as categories, although it has values such as {amounts[0]!r}. "
                "Make them plain numbers, list its words for a gap in data.missing=[...], or "
                "list it in data.categorical=[...]."
            )
        unique = len(filled) >= 20 and filled.nunique() > 0.5 * len(filled)
    if unique or re.search(r"(?i:(^|[\W_])(id|uuid|index)$)|[a-z]I[dD]$", name):
        log.warning(f"{name!r} looks like an ID, which can leak the answer; see data.ignore=[...]")
    return column


def width(column: Info) -> int:
    return len(column["categories"]) if "categories" in column else 1 + column["has_gaps"]


def describe_columns(columns: list[Info], target: str, about: Info) -> None:
    def some(labels: list[str]) -> str:
        shown = [label[:24] or "(missing)" for label in labels[:4]]
        return f"{len(labels)}: {', '.join(shown)}{', ...' * (len(labels) > 4)}"

    kind = f"classes, {some(about['classes'])}" if "classes" in about else "number"
    lines = [(f"  {target}", f"target: {kind}")]
    for column in columns:
        if "mean" in column:
            gaps = ", some missing" * column["has_gaps"]
            kind = f"number, mean {column['mean']:.4g}, deviation {column['std']:.4g}{gaps}"
        elif column["categories"]:
            kind = f"categories, {some(column['categories'])}"
        else:
            kind = "left out: it is constant, or no value occurs twice"
        lines.append((f"  {column['name']}", kind))
    log.info(f"columns:\n{format_table(lines)}")


def encode_columns(table: Table, info: Info) -> Tensor:
    parts = []
    for column in info["columns"]:
        name = find_column(list(table.cells.columns), column["name"], str(table.path))
        if "categories" in column:
            codes = label_numbers(table.labels(name), column["categories"])
            parts.append(codes[:, None] == np.arange(width(column)))
        else:
            values = (table.numbers(name)[:, None] - column["mean"]) / column["std"]
            parts += [np.nan_to_num(values), np.isnan(values)][: width(column)]
    return torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32))
