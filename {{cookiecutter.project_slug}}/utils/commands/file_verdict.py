"""Whether the files that two runs' scripts wrote are the same, apart from readings of the clock."""

import csv
import re
import zipfile
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

from ..records.checkpoint_file import differing_entries, read_checkpoint
from ..records.own_files import latest_files
from ..records.record import RunRecord
from ..records.versions import digest_of

# These formats hold the time of writing, or addresses in memory.
NOT_COMPARED = re.compile(r"tfevents|\.(pdf|svg|gz|pkl|pickle|xlsx|h5)$|\.hydra/")
NUMBER = r"\d[\d.,]*(?:e[+-]?\d+)?"
TIME_WORDS = r"time|elapsed|took|duration|secs?\b|seconds|minutes|\beta\b|speed|throughput|/s\b|fps"
CLOCK = re.compile(
    rf"\d{{4}}-?\d\d-?\d\d(?:[ T_/-]?\d\d[:_-]?\d\d(?:[:_-]?\d\d)?(?:[.,]\d+)?)?"  # a date
    rf"|\d\d?[:-]\d\d[:-]\d\d(?:[.,]\d+)?|\b1\d{{9}}(?:\.\d+)?\b"  # a time of day, or since 1970
    rf"|{NUMBER} ?(?:[mµu]?s|secs?|seconds|min|\w+/s(?:ec)?)\b"
    rf"|(?:{TIME_WORDS})\w*\W{{1,4}}{NUMBER}",
    re.IGNORECASE,
)


def compared_files(run: RunRecord) -> dict[str, Path]:
    """By name, without any time stamp in it."""
    files = sorted(latest_files(run.path).items())
    named = ((CLOCK.sub("*", name), path) for name, path in files if not NOT_COMPARED.search(name))
    found: dict[str, Path] = {}
    for name, path in named:
        found[f"{name} ({len(found)})" if name in found else name] = path
    return found


def differing_files(run: RunRecord, again: RunRecord) -> list[str]:
    """Each in a few words."""
    old = compared_files(run)
    new = compared_files(again)
    found = [f"the new run has no file {name}" for name in old if name not in new]
    found += [f"only the new run has the file {name}" for name in new if name not in old]
    for name in sorted(old.keys() & new.keys()):
        if digest_of(old[name]) != digest_of(new[name]):
            found += _difference(name, (run, old[name]), (again, new[name]))
    return found


def _difference(name: str, *pair: tuple[RunRecord, Path]) -> list[str]:
    files = [file for _, file in pair]
    if all(map(zipfile.is_zipfile, files)):
        return [] if _are_equal_archives(*files) else [f"the file {name} differs"]
    try:
        texts = [_without_clocks(run, file) for run, file in pair]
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


def _without_clocks(run: RunRecord, file: Path) -> list[str]:
    text = file.read_text("utf-8")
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
