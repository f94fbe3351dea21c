"""The grammar of `--filter`, such as `score>=95`, `name=pi*` or `started>2026-01-31`.

The report's page has the same grammar, and applies it to the same `fields_of` each run.
"""

import operator
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from ..base.errors import UserError, did_you_mean, require
from ..records.summary import Summary, format_settings

ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
TEST = re.compile(r"([^<>=!]+?)\s*(!=|<=|>=|=|<|>)\s*(.*)", re.DOTALL)
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
DATE = re.compile(r"\d{4}-\d\d(-\d\d([T ]\d\d(:\d\d){0,2})?)?")
Value = float | str | None


def as_value(value: Any) -> Value:
    """A number if it reads as one, so that 1e-3 equals 0.001; else text, or nothing."""
    if value is None or value == "null":
        return None
    text = format_settings({"": value})[1:] if isinstance(value, bool | list | dict) else str(value)
    return float(text) if NUMBER.fullmatch(text) else text


def fields_of(run: Summary) -> dict[str, list[Value]]:
    """All that a filter can ask about. Each key has one value, but `tag` and `note` any number."""
    facts = {k: v for k, v in run.public().items() if not isinstance(v, dict | list)}
    scores = {run.metric or "score": run.score, "val": run.score} | run.others
    single = run.settings | facts | scores | {"run": run.short_name, "inexact": bool(run.inexact)}
    fields = {key: [as_value(value)] for key, value in single.items()}
    return fields | {"tag": [*map(as_value, run.tags)], "note": [*map(as_value, run.notes)]}


def check_key(key: str, fields: Sequence[dict[str, list[Value]]]) -> None:
    known = {name for own in fields for name in own}
    require(key in known or not fields, f"no run has {key!r}{did_you_mean(key, known)}")


def matching(runs: Sequence[Summary], filters: Sequence[str]) -> list[Summary]:
    fields = [fields_of(run) for run in runs] if filters else []
    chosen = range(len(runs))
    for text in filters:
        if not (match := TEST.fullmatch(text)):
            raise UserError(f"cannot read the filter {text!r}; try model=cnn or 'score>95'")
        key, test, wanted = match.groups()
        check_key(key, fields)
        values = [own.get(key, [None]) for own in fields]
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
