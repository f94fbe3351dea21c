"""The verdict of `reproduce` on a run that had no loop of ours, and so has no checkpoint."""

import sys
from itertools import zip_longest

from ..base.errors import require
from ..base.text import printable, short_path
from ..records import RunRecord, logs

NO_WEIGHTS = "no weights were compared, since the script has no loop of ours that saves them"


def _output(run: RunRecord) -> list[str]:
    """What it printed and reported, without the paths that differ from one run to the next."""
    attempt = run.data["attempts"][-1] if run.status != "finished" else run.attempt
    lines = logs.printed(run.path / "train.log", attempt.get("log_start", 0))
    lines = [line.replace(attempt.get("folder", str(run.path)), "RUN") for line in lines]
    return lines + [f"reported {row}" for row in run.rows()]


def judge(run: RunRecord, again: RunRecord, known: dict[str, list[str]]) -> None:
    """Exits 0 only if the two gave the same output. `known` is what else differs, by title."""
    old = _output(run)
    new = _output(again)
    where = f"the new run is in {short_path(again.path)}"
    pair = next((pair for pair in zip_longest(old, new) if pair[0] != pair[1]), None)
    if pair is None and again.status == "finished":
        require(old, f"no verdict: the script printed and reported nothing, and {NO_WEIGHTS}")
        lines = [f"\nSAME OUTPUT: all {len(old):,} printed and reported line(s) agree"]
        print(printable("\n  ".join([*lines, NO_WEIGHTS, where])))
        return
    if again.status != "finished":
        lines = [
            f"\nDIFFERENT: the new run did not finish: {again.data.get('error', again.status)}"
        ]
    else:
        lines = ["\nDIFFERENT: in what it printed or reported; a time or a date is enough for that"]
    if pair:
        lines += [f"then: {pair[0] or '(no more lines)'}", f"now:  {pair[1] or '(no more lines)'}"]
    lines += [f"{title}: {'; '.join(found) or 'the same'}" for title, found in known.items()]
    print(printable("\n  ".join([*lines, NO_WEIGHTS, where])))
    sys.exit(1)
