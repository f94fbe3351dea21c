"""Whether the files that two runs' scripts wrote are the same, apart from readings of the clock."""

import csv
import re
import zipfile
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

from ..base.text import first_few
from ..records.checkpoint_file import differing_entries, read_checkpoint
from ..records.own_files import latest_files
from ..records.record import RunRecord
from ..records.versions import digest_of

NOT_RESULTS = re.compile(r"tfevents|\.hydra/")  # these are compared as curves and as settings
# These formats may hold the time of writing, or addresses in memory, so other bytes prove nothing.
UNSTEADY = re.compile(r"\.(pdf|svg|gz|pkl|pickle|xlsx|h5)$")
STAMP = re.compile(r"[0-9a-f]*\d[0-9a-f]{2,}(?:[-_:.T][0-9a-f]{2,})*|[0-9a-f]{6,}")
NUMBER = r"\d[\d.,]*(?:e[+-]?\d+)?"
TIME_WORDS = r"time|elapsed|took|duration|secs?\b|seconds|minutes|\beta\b|speed|throughput|/s\b|fps"
CLOCK = re.compile(  # a date; a time of day, or since 1970; a duration; a number after a time word
    rf"(?<![\d.])\d{{4}}-?\d\d-?\d\d(?:[ T_/-]?\d\d[:_-]?\d\d(?:[:_-]?\d\d)?(?:[.,]\d+)?)?"
    rf"|\d\d?[:-]\d\d[:-]\d\d(?:[.,]\d+)?|\b1\d{{9}}(?:\.\d+)?\b"
    rf"|{NUMBER} ?(?:[mµu]?s|secs?|seconds|min|\w+/s(?:ec)?)\b"
    rf"|(?:{TIME_WORDS})\w*\W{{1,4}}{NUMBER}",
    re.IGNORECASE,
)


def compared_files(run: RunRecord) -> dict[str, Path]:
    """By name, in the order in which the script first wrote them."""
    files = latest_files(run.path).items()
    return {n: path for n, path in files if not (NOT_RESULTS.search(n) or UNSTEADY.search(n))}


def _unsteady_digests(run: RunRecord) -> dict[str, object]:
    files = latest_files(run.path).items()
    return {name: digest_of(path) for name, path in files if UNSTEADY.search(name)}


def describe_files(run: RunRecord, again: RunRecord) -> list[str]:
    """For two runs in which `differing_files` finds nothing."""
    if run.status != "finished":
        return []
    old = _unsteady_digests(run)
    new = set(_unsteady_digests(again).values())
    agreed = [*compared_files(run), *(name for name in old if old[name] in new)]
    unjudged = [name for name in old if name not in agreed]
    kinds = {
        "the script's own files agree, apart from times": agreed,
        "not compared, since their format may hold the time, and their bytes differ": unjudged,
    }
    return [f"{title}: {first_few(names, 5)}" for title, names in kinds.items() if names]


def differing_files(run: RunRecord, again: RunRecord) -> list[str]:
    """Each in a few words."""
    old = compared_files(run)
    new = compared_files(again)
    stamps = _stamps([name for name in old if name not in new], [n for n in new if n not in old])
    old = {_restamped(name, stamps): path for name, path in old.items()}
    found = [f"the new run has no file {name}" for name in old if name not in new]
    found += [f"only the new run has the file {name}" for name in new if name not in old]
    for name in sorted(old.keys() & new.keys()):
        if digest_of(old[name]) != digest_of(new[name]):
            found += _difference(name, stamps, (run, old[name]), (again, new[name]))
    return found


def _stamps(old: list[str], new: list[str]) -> dict[str, str]:
    """The parts of names that each run makes up, such as a time, a process id or a UUID."""
    stamps = {}
    for names in zip(old, new, strict=False):
        for then, now in zip(*(name.split("/") for name in names), strict=False):
            if then != now and STAMP.sub("", then) == STAMP.sub("", now):
                stamps[then] = now
    return stamps


def _restamped(text: str, stamps: dict[str, str]) -> str:
    for then, now in stamps.items():
        text = text.replace(then, now)
    return text


def _difference(name: str, stamps: dict[str, str], *pair: tuple[RunRecord, Path]) -> list[str]:
    files = [file for _, file in pair]
    if all(map(zipfile.is_zipfile, files)):
        return [] if _are_equal_archives(*files) else [f"the file {name} differs"]
    try:
        texts = [_without_clocks(run, file, stamps) for run, file in pair]
    except (UnicodeDecodeError, csv.Error):
        return [f"the file {name} differs"]
    for number, (then, now) in enumerate(zip_longest(*texts, fillvalue="(no line)"), start=1):
        if then != now:
            return [f"the file {name} differs at line {number}: {then[:80]!r}, then {now[:80]!r}"]
    return []


def _are_equal_archives(*files: Path) -> bool:
    """After a resume, torch.save gives equal values other bytes."""
    with suppress(Exception):  # it is no checkpoint, or holds whole objects
        first, second = map(read_checkpoint, files)
        return not any(differing_entries(first, second, "file"))
    sums = []
    for file in files:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
        sums.append([m.CRC for m in members if not m.filename.endswith((".pkl", "_id"))])
    return sums[0] == sums[1]


def _without_clocks(run: RunRecord, file: Path, stamps: dict[str, str]) -> list[str]:
    text = _restamped(file.read_text("utf-8"), stamps)
    for attempt in run.data["attempts"]:
        folder = re.escape(attempt.get("folder", str(run.path)))
        text = re.sub(
            rf"{folder}/\.work/\S*?{re.escape(Path(attempt['cwd']).name)}",
            attempt["cwd"].replace("\\", "/"),
            text,
        )
        text = re.sub(folder, "RUN", text)
    lines = text.splitlines()
    if file.suffix in (".csv", ".tsv") and lines:
        rows = list(csv.reader(lines, delimiter="\t" if "\t" in lines[0] else ","))
        timed = {n for n, title in enumerate(rows[0]) if re.search(TIME_WORDS, title, re.I)}
        lines = [", ".join("*" if n in timed else c for n, c in enumerate(row)) for row in rows]
    return [CLOCK.sub("*", line) for line in lines]
