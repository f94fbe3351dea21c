"""Dates in a table: reading them, and the trend and cycles that a model gets of them."""

import re
import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from readers.table_cells import Table, by_distinct
from utils.base.errors import UserError, require

DAY = 86_400
YEAR = 365.2425 * 86_400
TIME = r"(?:,?[ T]+\d\d?(?::\d\d|\.\d\d\.\d\d).*)?"
NTH = r"\d\d?(?:st|nd|rd|th)?"
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
# Day and month in either order. 1.2.10 is a version.
EITHER = r"(?!\d\.\d+\.\d\d$|\d+\.\d\.\d\d$)(\d\d?)[-/.](\d\d?)[-/.](?:\d{4}|\d\d)"
FORMS = [
    r"(?:1[6-9]|2[01])\d\d(?:[-/.]\d\d?[-/.]\d\d?|-0\d|-1[0-2])",
    EITHER,
    rf"(?:[a-z]+,? )?(?:{NTH}[- ])?{MONTH},?[- ](?:{NTH},? )?\d{{2,4}}",
]
DATE = re.compile(rf"(?:{'|'.join(FORMS)}){TIME}", re.IGNORECASE)
DOTTED_TIME = re.compile(r"(?<=[ T])(\d\d?)\.(\d\d)\.(\d\d)$")
ZONE = re.compile(r"(?<=:\d\d)(\.\d+)? ?(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)$")


def holds_dates(table: Table, name: str) -> bool:
    if table.is_parsed(name):
        return table.cells[name].dtype.kind == "M"
    first = [cell for cell in table.text(name).cat.categories[:200] if cell]
    if any(re.fullmatch(r"00\.\d\d\.\d\d|\d\d\.00\.\d\d", cell) for cell in first):  # times of day
        return False
    return sum(bool(DATE.fullmatch(cell)) for cell in first) > 0.8 * len(first)


def is_day_first(table: Table, name: str, usual: bool | None = None) -> bool | None:
    """None where the spelling leaves no choice. `usual` is how the run's own file had it."""
    cells = [] if table.is_parsed(name) else table.text(name).cat.categories.tolist()
    if not any(re.match(EITHER, cell) for cell in cells[:200] + cells[-200:]):
        return None
    found = [match for match in map(re.compile(EITHER).match, cells) if match]
    shown = {int(m[1]) > 12: m[0] for m in found if max(int(m[1]), int(m[2])) > 12}
    where = f"{table.path}, column {name!r}"
    require(len(shown) < 2, f"{where} has both {' and '.join(shown.values())}; write them one way")
    if table.day_first is not None:
        wrong = shown.get(not table.day_first)
        require(not wrong, f"{where} has {wrong}, which does not fit data.day_first")
        return table.day_first
    unclear = next((match[0] for match in found if int(match[1]) != int(match[2])), None)
    require(
        shown or usual is not None or not unclear,
        f"{where}: in {unclear} the day could be first or second; set data.day_first=true or "
        "false. If these are not dates, list the column in data.categorical=[...].",
    )
    return next(iter(shown), usual)


def seconds_of(table: Table, name: str, usual: bool | None = None) -> np.ndarray:
    """Since 1970, by the clock as it is written. NaN for gaps; any other word is an error."""
    if table.cells[name].dtype.kind == "M":
        return (table.cells[name] - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    if name not in table.seconds:
        table.seconds[name] = _parse_dates(table, name, is_day_first(table, name, usual))
    return table.seconds[name]


def instants_of(table: Table, name: str) -> np.ndarray:
    """Like `seconds_of`, but with the time zones. A column that arrives parsed has only one."""
    if table.is_parsed(name):
        return seconds_of(table, name)
    return _parse_dates(table, name, is_day_first(table, name), keeps_zones=True)


def _parse_dates(
    table: Table, name: str, day_first: bool | None, keeps_zones: bool = False
) -> np.ndarray:
    def parse(cells: pd.Series) -> np.ndarray:
        cells = cells.str.replace(DOTTED_TIME, r"\1:\2:\3", regex=True)
        cells = cells if keeps_zones else cells.str.replace(ZONE, r"\1", regex=True)
        seconds = np.full(len(cells), np.nan)
        usual = guess_datetime_format(next(filter(None, cells), ""), dayfirst=bool(day_first))
        for form in filter(None, ("ISO8601" if day_first is None else usual, usual, "mixed")):
            left = np.isnan(seconds)
            if form == "mixed":  # slow, and it would take nearly anything
                left[left] = [bool(DATE.fullmatch(cell)) for cell in cells[left]]
            times = pd.to_datetime(cells[left], "coerce", bool(day_first), utc=True, format=form)
            seconds[left] = (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
        return seconds

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of guesses that `is_day_first` has settled
        seconds = by_distinct(table.text(name), parse)
    if len(strays := table.text(name)[seconds.isna() & (table.text(name) != "")]):
        problem = f"{strays.iloc[0]!r} in the date column {name!r} is not a date"
        fix = "Correct it, list it in data.missing=[...], or its column in data.categorical=[...]"
        raise UserError(f"{table.path}, row {strays.index[0]}: {problem}. {fix}.")
    return seconds.to_numpy()


def cycles_in(seconds: np.ndarray) -> list[str]:
    """Those that the dates go through; a part of one would only repeat the trend."""
    span = np.ptp(seconds)
    days = np.sort(pd.unique(seconds // DAY))
    shown = {
        "hour": np.ptp(seconds % DAY) > 0 and span >= DAY,
        "weekday": span >= 7 * DAY and np.diff(days).min() < 7,
        "season": span >= 0.9 * YEAR and np.diff(days).min() < 300,
    }
    return [cycle for cycle, is_shown in shown.items() if is_shown]


def waves(seconds: np.ndarray, cycle: str) -> list[np.ndarray]:
    """Two harmonics, so that a day can have a morning peak and an evening one."""
    angle = 2 * np.pi * (seconds / {"hour": DAY, "season": YEAR}[cycle] % 1)
    return [wave(turns * angle) for turns in (1, 2) for wave in (np.sin, np.cos)]


def weekdays(seconds: np.ndarray) -> np.ndarray:
    return (seconds // DAY + 3) % 7  # 1970 began on a Thursday
