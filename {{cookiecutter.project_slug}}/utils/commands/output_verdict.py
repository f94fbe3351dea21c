"""The verdict on a script that has no loop of ours, from what it printed, reported and wrote."""

import re
import sys
from itertools import zip_longest

from ..base.errors import UserError, require
from ..base.text import first_few, printable, short_path
from ..records import logs
from ..records.printed_lines import LineReader
from ..records.record import RunRecord
from ..records.score_names import is_usual
from .file_verdict import CLOCK, compared_files, describe_files, differing_files
from .verdict import differing_scores, usual_scores

NO_WEIGHTS = "no weights were compared, since the script has no loop of ours that saves them"
Pair = tuple[str, str]  # a line of the run, and the same line of its reproduction


def best_case(run: RunRecord, again: RunRecord) -> str:
    """What the verdict is called if `judge` finds no difference that counts."""
    return "same scores" if _differing_lines(run, again) else "same output"


def judge(run: RunRecord, again: RunRecord, known: dict[str, list[str]]) -> None:
    """`known` is what else differs between the two."""
    pairs = _differing_lines(run, again)
    has_scores = bool(usual_scores(run))
    real = [pair for pair in pairs if not (has_scores and _has_the_same_usual_scores(pair))]
    found = differing_files(run, again) + differing_scores(run, again)
    ending = [NO_WEIGHTS, f"the new run is in {short_path(again.path)}"]
    if again.status != "finished":
        cause = f"the new run did not finish: {again.data.get('error', again.status)}"
    elif found or real:
        cause = first_few(found, 3) if found else "in what it printed or reported"
    else:
        print(printable("\n  ".join([*_agreement(run, again, pairs), *ending])))
        return
    lines = [f"\nDIFFERENT: {cause}"]
    if real:
        lines += [f"then: {real[0][0]}", f"now:  {real[0][1]}"]
    lines += [f"{title}: {'; '.join(changes) or 'the same'}" for title, changes in known.items()]
    print(printable("\n  ".join([*lines, *ending])))
    sys.exit(1)


def _agreement(run: RunRecord, again: RunRecord, pairs: list[Pair]) -> list[str]:
    count = len(_output(run))
    nothing = f"no verdict: the script printed, reported and wrote nothing, and {NO_WEIGHTS}"
    require(count or compared_files(run), nothing)
    for pair in pairs:
        if names := _differing_names(pair):
            raise UserError(
                f"no verdict: the usual scores agree, but {names[0]} does not: {pair[0]!r}, then "
                f"{pair[1]!r}. If it is a score, the run does not repeat. If it is a timing, have "
                "the script print it with a unit, or with `time` in its name."
            )
    if pairs:
        lines = [f"\nSAME SCORES: other numbers differ in {len(pairs):,} of {count:,} line(s)"]
        lines += [f"the first of them: {pairs[0][0]!r}, then {pairs[0][1]!r}"]
    else:
        lines = [f"\nSAME OUTPUT: all {count:,} printed and reported line(s) agree but for times"]
    if scores := usual_scores(run):
        lines.append(f"these scores agree: {first_few(list(scores), 8)}")
    return [*lines, *describe_files(run, again), "its standard error was not compared"]


def _output(run: RunRecord) -> list[str]:
    """What it printed and reported, without the paths and times that differ between runs."""
    attempt = run.data["attempts"][-1] if run.status != "finished" else run.attempt
    lines = logs.printed(run.path / "train.log", attempt.get("log_start", 0))
    lines = [line.replace(attempt.get("folder", str(run.path)), "RUN") for line in lines]
    return [CLOCK.sub("*", line) for line in lines] + [f"reported {row}" for row in run.rows()]


def _differing_lines(run: RunRecord, again: RunRecord) -> list[Pair]:
    pairs = zip_longest(_output(run), _output(again), fillvalue="(no more lines)")
    return [(then, now) for then, now in pairs if then != now]


def _differing_names(pair: Pair) -> list[str]:
    """Of the numbers that would become curves."""
    then, now = (LineReader().read(line).scores for line in pair)
    return [name.own for name in then | now if repr(then.get(name)) != repr(now.get(name))]


def _has_the_same_usual_scores(pair: Pair) -> bool:
    """Two printed lines that differ in numbers alone, of which none is known for a score."""
    then, now = (re.sub(r"[\d\s.,]+", " ", line) for line in pair)
    is_printed = not then.startswith("reported ")
    return is_printed and then == now and not any(map(is_usual, _differing_names(pair)))
