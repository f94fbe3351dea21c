"""The three-way merge of a resume.

A variable has a value from when the loop first began (then), one from this attempt's set-up (now),
and, if the loop changed it, one from the save. Where then and now are equal, the saved value is
put back. This file decides the cases in which they differ:

                           the loop changed it      it did not
    the user changed       stop and name it         keep now
    nothing was changed    take the saved value     take then if it is small, or else stop
"""

import math
import os
import re
import zlib
from collections.abc import Callable
from datetime import datetime
from pathlib import PurePath
from typing import Any

import numpy as np

from ..records.own_files import OwnFiles
from . import kinds
from .baseline import Baseline, Node, Within, is_same_constant
from .circumstances import Differences
from .clocks import Clocks
from .digests import Digest
from .kinds import CONTENTS, Absent, Key, Kind, kind_of
from .packing import Lost

Place = tuple[str, Key]  # a node's name, and one of its parts
Problem = tuple[str, str]  # a label, and a key of WORDS in audit.py
NUMBERS = (int, float, np.integer, np.floating, datetime)


def describe_set_up(baseline: Baseline, files: OwnFiles) -> dict[str, Any]:
    """A text may be a secret, so it is stored only if one of the run's files is named by it."""
    digests = {}
    values = {}
    for name, node in baseline.nodes.items():
        if Within.REMADE in node.within:
            continue
        if node.digest:
            digests[name] = tuple(node.digest)
        for key, value in node.parts.items():
            if issubclass(type(value), NUMBERS) and type(value) is not bool and key != kinds.HOOKS:
                values[name, key] = value
            elif issubclass(type(value), str | PurePath) and _names_a_file(str(value), files):
                values[name, key] = files.portable(str(value))
    return {"digests": digests, "values": values}


def _names_a_file(text: str, files: OwnFiles) -> bool:
    return len(text) < 1000 and bool(re.search(r"[/\\]|\d.*\d", text)) and files.are_named_by(text)


def mark_before(baseline: Baseline, node: Node, key: Key) -> int:
    """Of what a part was before the loop. Of an array only the shape counts, as with weights."""
    old = node.value if key == CONTENTS else node.parts.get(key, Absent)
    known = baseline.nodes.get(baseline.names.get(id(old), ""))
    if known is None or known.digest is None:
        facts: Any = old if kind_of(old) is Kind.CONSTANT else None
    elif kind_of(old) is Kind.ARRAY and math.prod(known.digest.shape or ()) > 1:
        facts = known.digest.shape
    else:
        is_a_batch = kind_of(old) is Kind.CONTAINER and known.keys is None
        facts = known.digest[:3] if is_a_batch else known.digest
    return 1 + zlib.crc32(ascii(facts).encode())


class Merge:
    def __init__(
        self,
        baseline: Baseline,
        files: OwnFiles,
        differences: Differences,
        settings: dict[str, Any],
        in_doubt: Callable[[str], Lost] | None,
    ) -> None:
        """`in_doubt` gives a stand-in for a variable that the script may yet set anew."""
        self.decided: dict[Place, Any] = {}
        self.left_alone: set[Place] = set()
        self._baseline = baseline
        self._files = files
        self._differences = differences
        self._new_texts = [str(settings.get(key)) for key in differences.settings]
        self._in_doubt = in_doubt
        self._doubts: dict[Place, Lost] = {}

    def compare(
        self,
        set_up: dict[str, Any],
        changes: dict[Place, tuple[str, int | None]],
        saved: dict[Place, Any],
        clocks: Clocks,
    ) -> list[Problem]:
        """`changes` has the label of each, and its `mark_before` unless it was born in the loop."""
        nodes = self._baseline.nodes
        problems = []
        for place, (label, mark) in changes.items():
            if mark and (why := self._judge_a_change(place, label, mark, saved[place], clocks)):
                problems.append((label, why))
        for (name, key), then in set_up["values"].items():
            if (name, key) not in changes and name in nodes and key in nodes[name].parts:
                self._choose(nodes[name], key, then, clocks)
        for name, then in set_up["digests"].items():
            is_unchanged = name in nodes and (name, CONTENTS) not in changes
            if is_unchanged and not self._repeats(nodes[name], Digest(*then)):
                problems.append((nodes[name].label_of(CONTENTS), "set-up"))
        return problems

    def _judge_a_change(
        self, place: Place, label: str, mark: int, saved: Any, clocks: Clocks
    ) -> str:
        name, key = place
        node = self._baseline.nodes.get(name)
        is_a_variable = key[0] == "variable"
        if node is None or (is_a_variable and key not in node.parts):
            return "missing" if self._differences.code or not is_a_variable else ""
        has_a_rule = node.within_at(key) & (Within.SCHEDULE | Within.PRIVATE | Within.CACHE)
        is_as_then = mark == mark_before(self._baseline, node, key)
        if is_as_then or has_a_rule or not self._differences.by_the_user:
            return ""
        old = node.value if key == CONTENTS else node.parts.get(key)
        if kind_of(old) is Kind.GENERATOR:
            if any("seed" in setting.lower() for setting in self._differences.settings):
                self.left_alone.add(place)
            return ""
        is_no_value = not old.is_in_doubt if type(old) is Lost else kinds.is_an_iterator(old)
        if is_no_value or clocks.moved_on(saved, old, may_be_ahead=False):
            return ""
        is_loaded = node.within & (Within.TRACKED | Within.OWN_STATE)
        if key in (CONTENTS, kinds.ORDER) or is_loaded or self._in_doubt is None:
            return "" if key == kinds.ORDER else "conflict"
        self._doubts[place] = self.decided[place] = self._in_doubt(label)
        return ""

    def leave_the_doubts(self) -> None:
        """Call this once their stand-ins are in place."""
        for place in self._doubts:
            self.decided.pop(place, None)
            self.left_alone.add(place)

    def unsettled(self) -> list[Problem]:
        """After the first step: the variables in doubt that the script has not set anew."""
        self._baseline.scopes()
        places = [
            (self._baseline.nodes[name], key, lost) for (name, key), lost in self._doubts.items()
        ]
        found = [
            n.label_of(k) for n, k, lost in places if self._baseline.parts_of(n).get(k) is lost
        ]
        self._baseline.release()
        self._doubts = {}
        return [(label, "conflict") for label in found]

    def _choose(self, node: Node, key: Key, then: Any, clocks: Clocks) -> None:
        """Between two small values that the loop has not changed."""
        now = node.parts[key]
        if isinstance(then, str):
            if not issubclass(type(now), str | PurePath):
                return
            then = type(now)(self._files.local(then))
        if kind_of(now) is not Kind.CONSTANT or is_same_constant(then, now):
            return
        if issubclass(type(now), str | PurePath):
            is_asked_for = any(text in str(now) and text not in str(then) for text in self._paths())
            chosen = now if is_asked_for else then
            self._files.new_stamps += [] if is_asked_for else [str(now)]
        else:
            chosen = clocks.moved_on(then, now, may_be_ahead=True) or self._number(node, key, then)
        self.decided[node.name, key] = node.parts[key] = chosen

    def _paths(self) -> list[str]:
        return [text for text in self._new_texts if re.search(r"[^\d.e+-]", text)]

    def _number(self, node: Node, key: Key, then: Any) -> Any:
        now = node.parts[key]
        is_this_process = type(now) is int and now in (os.getpid(), os.getppid())
        is_given = isinstance(node.value, kinds.DictConfig) or Within.PRIVATE in node.within_at(key)
        is_explained = self._differences.by_the_user or self._differences.machine
        return now if is_this_process or is_given or is_explained else then

    def _repeats(self, node: Node, then: Digest) -> bool:
        """Floats may follow a new setting or other hardware. Integers are splits and labels."""
        now = node.digest
        kind = kind_of(node.value)
        is_excused = node.within & (Within.PRIVATE | Within.CACHE | Within.SCHEDULE)
        is_split = node.keys is not None  # and so its items have been compared
        differences = self._differences
        if not now or is_excused or is_split or kind is Kind.GENERATOR or differences.processes:
            return True
        if kinds.is_an_iterator(node.value):
            return True
        is_readable = kind is Kind.CONTAINER or isinstance(node.value, str | bytes)
        is_exact = now.integers == then.integers and now.shape == then.shape
        is_exact = is_exact and (now.structure == then.structure or not is_readable)
        if differences.by_the_user:
            is_the_same_data = differences.only_longer and Within.DATA in node.within
            return is_exact or (now.shape != then.shape and not is_the_same_data)
        return is_exact and (now.floats == then.floats or differences.may_round)
