"""What a run was made from besides its settings: the code that it imported, and its data.

Runs are repeats of each other only if this agrees, over every attempt whose steps survive.
"""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from ._pristine import own_files
from .record import Attempt, RunRecord, script_of
from .settings import table


@dataclass
class Origin:
    used: frozenset[str]  # the project's files that it imported or read
    stretches: list[tuple[dict[str, str], str]]  # each attempt's files, and all else about it

    def versions(self, relevant: Iterable[str]) -> list[str]:
        """One, unless something changed on the way. Other files than these make no difference."""
        names = sorted(relevant)
        texts = (repr(([files.get(n) for n in names], rest)) for files, rest in self.stretches)
        return [text for text, _ in groupby(texts)]

    def digest(self, relevant: Iterable[str]) -> str:
        return f"{zlib.crc32(repr(self.versions(relevant)).encode()):08x}"


def origin_of(run: RunRecord) -> Origin:
    attempts = run.surviving_attempts or [run.attempt]
    snapshots = [own_files(run.path, attempt) for attempt in attempts]
    used = {script_of(run.attempt)}
    for attempt, files in zip(attempts, snapshots, strict=True):
        everything = [name for name in files if name.endswith(".py")]  # if it is not on record
        used.update(name for name in attempt.get("used", everything) if name[-5:] != ".yaml")
    outside = {n: e["digest"] for a in attempts for n, e in a.get("outside", {}).items()}
    around = sorted(outside.values()) + sorted(run.attempt.get("hub", {}).values())
    rests = [repr((sorted(a["inputs"].items()), bits_of(a), around)) for a in attempts]
    return Origin(frozenset(used), list(zip(snapshots, rests, strict=True)))


def bits_of(attempt: Attempt) -> dict[str, Any]:
    """The settings that may change on a resume and yet decide the bits, if they are not usual."""
    deciding = {key: entry.before for key, entry in table().items() if entry.changes_bits}
    given = attempt["settings"] | {"processes": attempt["processes"]}
    usual = deciding | {"processes": 1}
    return {key: given[key] for key in sorted(usual) if given.get(key, usual[key]) != usual[key]}
