"""The curves in what a script has printed, read from its train.log."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from .curve import Curve
from .logs import BACK_AT, SAVED_AT
from .printed_lines import Count, Line, LineReader, Name
from .score_names import SPLITS, is_usual, split_and_metric, words_of

ENTRY = re.compile(
    rf"\[[\d :-]+\] (?:[|!] (?P<printed>.*)|{SAVED_AT}(?P<saved>\d+)|(?P<began>run )"
    rf"|(?:continuing from step |{BACK_AT})(?P<resumed>\d+))"
)
ORDINAL = "count"  # the axis of a score that no counter goes with
Position = dict[str, Count]


class Printed(NamedTuple):
    text: str
    line: Line


class Point(NamedTuple):
    value: float
    is_whole: bool
    own: Position  # the counters of its line
    before: Position  # the latest of each counter so far
    place: int  # of its line


class Series(NamedTuple):
    """The lines that give a score in one way."""

    name: str
    context: str
    counters: tuple[str, ...]


def printed_curves(log: Iterable[str]) -> list[Curve]:
    lines = _as_in_a_straight_run(log)
    found = {key: own for key, own in _series(lines).items() if _is_a_score(key, own)}
    has_epoch_0 = any(one.line.counters.get("epoch", (1,))[0] == 0 for one in lines)
    curves = []
    for name, points in zip(_names([*found]), found.values(), strict=True):
        axis, steps = _axis(points, lines, first_epoch=0 if has_epoch_0 else 1)
        curve = Curve(name, lines[points[-1].place].text, axis)
        curve.steps.extend(steps)
        curve.values.extend(point.value for point in points)
        curves.append(curve)
    return curves


def _as_in_a_straight_run(log: Iterable[str]) -> list[Printed]:
    """Less what was printed after the save that a resume began at, and on its way there."""
    reader = LineReader()
    lines: list[Printed] = []
    saves: dict[str, int] = {}  # by step, the number of lines until then
    earlier: list[Printed] = []  # those before this attempt
    may_repeat = False
    for entry in filter(None, map(ENTRY.match, log)):
        if text := entry["printed"]:
            line = reader.read(text)
            if may_repeat and line.scores:
                del lines[_first_repeated(line, earlier) : len(earlier)]
                may_repeat = False
            if line.scores or line.counters or _section(text):
                lines.append(Printed(text, line))
        elif entry["saved"]:
            saves[entry["saved"]] = len(lines)
        elif entry["began"]:
            earlier = list(lines)
            may_repeat = True
        elif entry["resumed"]:
            lines = earlier[: saves.get(entry["resumed"])]
            may_repeat = entry["resumed"] not in saves
    return lines


def _first_repeated(line: Line, earlier: list[Printed]) -> int:
    """For a log with no mark of the save: where an attempt that begins with this line goes on."""
    scored = [(index, one.line) for index, one in enumerate(earlier) if one.line.scores]
    same = [index for index, old in scored if old == line]
    starts_anew = scored and line.counters and scored[0][1].counters == line.counters
    return same[-1] if same else scored[0][0] if starts_anew else len(earlier)


def _section(text: str) -> str:
    """The split that a short line such as `Validation:` announces."""
    words = words_of(text)
    return next((word for word in words if word in SPLITS), "") if len(words) < 4 else ""


def _series(lines: Sequence[Printed]) -> dict[Series, list[Point]]:
    repeats = Counter(one.text for one in lines if not one.line.scores)
    series = defaultdict(list)
    position: Position = {}
    section = ""
    for index, (text, line) in enumerate(lines):
        if line.counters:
            position = position | line.counters
            section = ""
        elif not line.scores and repeats[text] > 1:
            section = _section(text)
        for name, value in line.scores.items():
            key = Series(_in_section(name, section), name.context, tuple(line.counters))
            series[key].append(Point(value, name.is_whole, line.counters, position, index))
    return series


def _in_section(name: Name, section: str) -> str:
    is_within = section and not split_and_metric(name.own)[0]
    return f"{section}_{name.own}" if is_within else name.own


def _is_a_score(series: Series, points: list[Point]) -> bool:
    """Counts and settings are none."""
    if all(point.is_whole for point in points):
        return is_usual(series.name) and len(points) > 1
    is_a_result = re.search(r"final|best|result|test|val", f"{series.name} {series.context}")
    has_changed = any(point.value != points[0].value for point in points)
    return has_changed or is_usual(series.name) or bool(is_a_result)


def _names(every: list[Series]) -> list[str]:
    """Namesakes are told apart by other words of their lines, or else by their counters."""
    metrics = Counter(split_and_metric(series.name)[1] for series in every)
    names = [
        f"{context}_{name}" if context in SPLITS and metrics[name] > 1 else name
        for name, context, _ in every
    ]
    contexts = [series.context for series in every]
    for prefixes in (contexts, [_finest(series, every) for series in every]):
        uses = Counter(names)
        sharing = Counter(zip(names, prefixes, strict=True))
        names = [
            f"{prefix}_{name}" if prefix and sharing[name, prefix] < uses[name] else name
            for name, prefix in zip(names, prefixes, strict=True)
        ]
    return [
        f"{name}_{names[:place].count(name) + 1}" if name in names[:place] else name
        for place, name in enumerate(names)
    ]


def _finest(series: Series, every: list[Series]) -> str:
    """Of namesakes, the one that is printed once an epoch keeps the plain name."""
    is_plain = series.counters == ("epoch",) or not series.counters
    has_a_plainer = any(one.name == series.name and one.counters == ("epoch",) for one in every)
    if not series.counters and has_a_plainer:
        return "final"
    return "" if is_plain else next(name for name in series.counters[::-1] if name != "epoch")


def _axis(
    points: list[Point], lines: Sequence[Printed], first_epoch: int
) -> tuple[str, Iterable[float]]:
    """The first counter that rises with each point: its line's own, or else a nearby line's."""
    own = points[0].own
    for name in own:
        if _rise(steps := [point.own[name].value for point in points]):
            return name, steps
    inner = next((name for name in own if name not in ("epoch", "fold")), None)
    is_within_epochs = inner and len({point.own[inner] for point in points}) > 1
    if inner and is_within_epochs and _rise(steps := [*_epochs(points, inner, first_epoch)]):
        return "epoch", steps
    nearby = [point.before for point in points]
    if not nearby[0].keys() - own.keys():  # it is printed before its counter, or before the loop
        nearby = [_next_counters(point, lines) for point in points]
        if not nearby[-1]:
            nearby = [point.before for point in points]
    for name in sorted(nearby[-1], key=lambda name: name != "epoch"):
        start = Count(first_epoch - 1 if name == "epoch" else 0, None)
        if _rise(steps := [position.get(name, start).value for position in nearby]):
            return name, steps
    return ORDINAL, range(1, len(points) + 1)


def _rise(steps: list[float]) -> bool:
    return all(earlier < later for earlier, later in pairwise(steps))


def _next_counters(point: Point, lines: Sequence[Printed]) -> Position:
    later = (lines[index].line.counters for index in range(point.place + 1, len(lines))[:50])
    return next((counters for counters in later if counters.keys() - point.own.keys()), {})


def _epochs(points: list[Point], inner: str, first_epoch: int) -> Iterator[float]:
    """Batch 20 of 40 in the second epoch is at 1.5."""
    longest = max(point.own[inner].value for point in points)
    longest += any(point.own[inner].value == 0 for point in points)
    epoch = points[0].before.get("epoch", Count(first_epoch, None)).value - first_epoch
    latest = -1.0
    for point in points:
        batch, total = point.own[inner]
        if "epoch" in point.own:
            epoch = point.own["epoch"].value - first_epoch
        elif batch <= latest:
            epoch += 1
        latest = batch
        yield epoch + batch / (total or longest)
