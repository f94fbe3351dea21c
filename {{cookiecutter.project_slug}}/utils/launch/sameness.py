"""Whether a command continues the run in a folder, or is a different experiment."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..base.errors import CannotResume, UserError, require
from ..base.text import Override, key_of
from ..records.changes import CURRENT_CODE
from ..records.provenance import differences
from ..records.record import Attempt, RunRecord, script_of
from ..records.settings import LENGTH, about, absent, flatten, key_with_role, may_fork, table
from ..records.signature import signature
from . import flags
from .entry import STARTER
from .overrides import as_override
from .replay import runs_line

log = logging.getLogger(__name__)


@dataclass
class Change:
    """A setting of the signature that a command gives another value than its run has."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {self.old} -> {self.new}"


class Continuation(NamedTuple):
    goes_further: bool
    notes: list[str]
    unless_longer: str = ""  # a refusal, which the script's loop lifts if it has become longer


def _values(config: dict[str, Any]) -> dict[str, Any]:
    return flatten(config) | absent(config)


def _changes(run: RunRecord, settings: dict[str, Any], new: Attempt) -> list[Change]:
    """A file that has only moved is no change, and nor is one that was edited where it lies."""
    before = _values(run.config)
    now = _values(settings)
    deciding = differences(
        signature(run.config, run.attempt).settings, signature(settings, new).settings
    )
    keys = (key for key in differences(before, now) if key in deciding)
    parsed = flatten(run.sound_attempt.get("parsed", {}), "args.")  # with the script's defaults
    return [Change(key, before.get(key, parsed.get(key)), now.get(key)) for key in keys]


def check_same_experiment(run: RunRecord, settings: dict[str, Any], new: Attempt) -> Continuation:
    """Refuse a different experiment."""
    if script_of(run.attempt) != script_of(new):
        raise UserError(_refusal(run, [Change("script", script_of(run.attempt), script_of(new))]))
    if run.attempt.get("fork", {}).get("is_pending"):
        return Continuation(True, [])  # a fork may change anything, until it has taken a step

    before = _values(run.config)
    now = _values(settings)
    typed = {key for prefix, key, _ in map(Override.of, new["args"]) if prefix != "++"}
    notes = []
    raised = []
    refused = []
    for change in _changes(run, settings, new):
        key = change.key
        if key not in before and key not in typed:
            notes.append(f"{key}={change.new} is a setting that the run did not have")
        elif about(key).resume == "grows" and not _is_cut_short(run, change, before, now):
            raised.append(change)
        else:
            refused.append(change)
    if refused:
        refusal = _refusal(run, refused) + _fork_advice(run, new, refused + raised)
        require(len(refused) == 1 and not raised and _may_lengthen(run, refused[0]), refusal)
        return Continuation(True, [f"a count is raised ({refused[0]})", *notes], refusal)

    if _length(run, before) == _length(run, now):  # such as more epochs under the same max_steps
        raised = [change for change in raised if change.key not in LENGTH]
    if not raised:
        return Continuation(False, notes)
    limit = key_with_role("early stop")
    if _has_stopped_early(run) and run.config.get(limit) and all(c.key != limit for c in raised):
        log.warning(f"this run stopped early, so it goes on only with a higher {limit}, or null")
        return Continuation(False, [])
    return Continuation(True, [f"the run's length changes ({'; '.join(map(str, raised))})", *notes])


def _may_lengthen(run: RunRecord, change: Change) -> bool:
    """A count of any name may, in a script whose settings the project's table does not know."""
    counts = [n for n in (change.old, change.new) if type(n) in (int, float) and n % 1 == 0]
    is_raised = len(counts) == 2 and change.new > change.old
    is_unknown = change.key not in table() and not run.has_data_info
    return is_raised and is_unknown and bool(run.checkpoint_steps())


def _refusal(run: RunRecord, changes: list[Change]) -> str:
    return (
        f"{run.path} holds a different experiment ({'; '.join(map(str, changes))}). "
        "Nothing was changed. Give the run's own settings, or choose another folder."
    )


def fork_at(run: RunRecord, settings: dict[str, Any], new: Attempt) -> dict[str, Any] | None:
    """If the attempt starts where the run was forked: from which parent, and with what changed."""
    forks = (
        a["fork"]
        for a in run.sound_attempts
        if "fork" in a and a["start_step"] == new["start_step"]
    )
    fork = next(forks, None)
    if not fork or not fork.get("is_pending"):
        return fork
    changed = {change.key: [change.old, change.new] for change in _changes(run, settings, new)}
    return {"parent": fork["parent"], "changed": changed}


def _fork_advice(run: RunRecord, new: Attempt, changes: list[Change]) -> str:
    if not run.checkpoint_steps() or not all(may_fork(change.key) for change in changes):
        return ""
    line = runs_line("fork", run.path, *typed_since(run, new, changes))
    return f" Or go on from its last checkpoint in a new run:\n{line}"


def typed_since(run: RunRecord, new: Attempt, changes: Sequence[Change] = ()) -> list[str]:
    """The words that `resume` or `fork` would need to give the run this attempt's settings."""
    typed = [arg for arg in new["args"] if arg not in run.sound_attempt["args"]]
    covered = tuple(f"{key_of(arg)}." for arg in typed)
    typed += [
        f"{c.key}={as_override(c.new)}" for c in changes if not f"{c.key}.".startswith(covered)
    ]
    if script_of(new) != STARTER:
        return typed
    words = flags.as_typed([*typed, *(a for a in new["args"] if a.startswith("start."))])
    script = flags.setting_in(new["args"], flags.SCRIPT)
    return [word for word in words[1:] if word != script]  # its flags go as the script takes them


def with_ways_on(error: CannotResume, run: RunRecord, new: Attempt) -> str:
    typed = typed_since(run, new)
    code = ["--current-code"] if os.environ.get(CURRENT_CODE) else []
    ways = {"To go on with a script that you have mended": ["--current-code"]}
    if error.may_go_on:
        ways["To go on all the same"] = [*code, "--inexact"]
    lines = [
        f"{way}:\n{runs_line('resume', run.path, *typed, *more)}" for way, more in ways.items()
    ]
    return "\n".join(
        [str(error), "No checkpoint was changed. Going on marks the run as inexact.", *lines]
    )


def _has_stopped_early(run: RunRecord) -> bool:
    is_short = run.data["step"] < run.data.get("total_steps", 0)
    return run.data["status"] == "finished" and is_short


def _length(run: RunRecord, settings: dict[str, Any]) -> int:
    steps_per_epoch = run.data.get("steps_per_epoch", 1)
    return settings.get("max_steps") or settings.get("epochs", 0) * steps_per_epoch


def _is_cut_short(
    run: RunRecord, change: Change, before: dict[str, Any], now: dict[str, Any]
) -> bool:
    key = change.key
    if key.startswith("args."):
        return not (type(change.old) is type(change.new) is int and change.new >= change.old)
    if key not in LENGTH:  # null is no limit
        return now[key] is not None and (before[key] is None or now[key] < before[key])
    attempts = list(run.sound_attempts) or [run.sound_attempt]
    first = _length(run, next((a for a in attempts if "fork" in a), attempts[-1])["settings"])
    old = _length(run, before)
    new = _length(run, now)
    # An extension can be taken back, as far as it has not been trained.
    counts_steps = now.get("max_steps") or "steps_per_epoch" in run.data
    trained = run.data.get("saved_step", 0) if counts_steps else 0
    return new < max(first, trained) or (run.data["status"] == "finished" and new < old)
