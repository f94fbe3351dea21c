"""The names of a model's inputs and outputs, by which `init_from` matches another run's weights."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

WIDTHS = {"hour": 4, "weekday": 7, "season": 4}  # the inputs that a date's cycles take


def in_order(classes: Iterable[str]) -> list[str]:
    """Alphabetical, unless they are numbered: 2 comes before 10, and run_2 before run_10."""
    names = sorted(classes)
    for start in (0, len(os.path.commonprefix(names).rstrip("0123456789"))):
        with suppress(ValueError):
            return [name for _, name in sorted((float(name[start:]), name) for name in names)]
    return names


def inputs_of(column: Mapping[str, Any]) -> list[str]:
    """What each input that is made from a table's column stands for."""
    if "categories" in column:
        return [f"is {category}" for category in column["categories"]]
    if "words" in column:
        return [f"has {word}" for word in column["words"]]
    cycles = column.get("cycles", ())
    parts = [f"{cycle} {n + 1}" for cycle in cycles for n in range(WIDTHS[cycle])]
    return ["value", "gap", *parts] if column["has_gaps"] else ["value", *parts]


def names_in(info: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The inputs and the outputs. Either is empty if they have no names."""
    inputs = [
        f"{' '.join(column['name'].replace('_', ' ').casefold().split())} {part}"
        for column in (info.get("columns", ()) if info.get("input_kind") == "table" else ())
        for part in inputs_of(column)
    ]
    return inputs, list(info.get("classes", ()))
