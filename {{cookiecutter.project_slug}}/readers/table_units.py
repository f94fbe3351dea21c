"""Numbers that are written with a unit, such as 3750 g, USD 12 or 1:30:05."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

NUMBER = r"[-+]?[$€£¥]?\d[\d.,]*"
WORD = r"(?![eE][-+]?\d)/?[^\W\d_][\w/²³.]{0,9}(?: [a-z]{1,4}\.?)?"  # as kg, /month or sq ft
CURRENCY = r"USD|EUR|GBP|JPY|CNY|INR|CAD|AUD|CHF|BRL|Rs\.?|R\$|US\$|kr\.?|[₹₩₽₺]"
AMOUNT = re.compile(rf"{NUMBER} ?({WORD}|°[CF]?)|({CURRENCY}) ?{NUMBER}")
CLOCK = re.compile(r"(?:(\d+) days?,? )?(\d+(?::[0-5]\d){1,2}(?:\.\d+)?)")
CLOCK_UNIT = "clock time"
FEWEST_TIMES = 100  # different ones; fewer, such as the hours of a day, do better as categories


def units_in(cells: Iterable[str]) -> Counter[str]:
    """How many of the cells have each unit. A `day` among `days` counts as those."""
    found = Counter(match[1] or match[2] for match in map(AMOUNT.fullmatch, cells) if match)
    for singular in [unit for unit in found if len(unit) > 1 and f"{unit}s" in found]:
        found[f"{singular}s"] += found.pop(singular)
    return found


def shared_unit(distinct: Sequence[str]) -> str:
    """The one that most of these cells have, if none has another."""
    if sum(bool(CLOCK.fullmatch(cell)) for cell in distinct) > max(FEWEST_TIMES, len(distinct) / 2):
        return CLOCK_UNIT
    found = units_in(distinct)
    is_shared = len(found) == 1 and found.total() > max(5, len(distinct) / 2)
    return next(iter(found)) if is_shared else ""


def without_unit(cell: str, unit: str) -> str:
    """A time counts in its last field, so 1:30 is 90, whether that is minutes or seconds."""
    if unit == CLOCK_UNIT and (time := CLOCK.fullmatch(cell)):
        fields = enumerate(reversed(time[2].split(":")))
        total = 86_400 * int(time[1] or 0) + sum(float(field) * 60**n for n, field in fields)
        return f"{total:.6f}".removesuffix(".000000")
    singular = unit.removesuffix("s") if len(unit) > 2 else unit
    return cell.removeprefix(unit).removesuffix(unit).removesuffix(singular).strip()
