"""Whether a command continues the run in a folder, or is a different experiment."""

import logging
from typing import Any

from ..base._override import Override, key_of
from ..base.errors import UserError
from ..launch import _flags
from ..launch.entry import STARTER
from ..launch.overrides import as_override
from ..launch.replay import runs_line
from ..records import Attempt, RunRecord
from ..records.provenance import differences
from ..records.record import script_of
from ..records.settings import LENGTH, about, absent, flatten, identity, key_with_role, may_fork

log = logging.getLogger(__name__)


def check_same_experiment(
    run: RunRecord, settings: dict[str, Any], new: Attempt
) -> tuple[bool, list[str]]:
    """Refuse a different experiment. Returns whether the run now goes further, and what to say."""
    old = run.sound_attempt
    before, now = (flatten(side) | absent(side) for side in (run.config, settings))
    identities = identity(run.config, old), identity(settings, new)
    as_typed = differences(before, now)  # a file that changed where it lies is not among these
    deciding = differences(*identities)
    changed = {key: text for key, text in as_typed.items() if key in deciding}
    typed = {key for prefix, key, _ in map(Override.of, new["args"]) if prefix != "++"}
    gained = [key for key in changed if key not in before and key not in typed]
    raised = [key for key in changed if about(key).resume == "grows" and key not in gained]
    refused = [text for key, text in changed.items() if key not in gained + raised]
    if script_of(old) != script_of(new):
        refused.insert(0, f"script: {script_of(old)} -> {script_of(new)}")
    refused += [changed[key] for key in raised if _is_cut_short(run, key, before, now)]
    if old.get("fork", {}).get("is_pending") and script_of(old) == script_of(new):
        return True, []
    if refused:
        raise UserError(
            f"{run.path} holds a different experiment ({'; '.join(refused)}). Nothing was changed. "
            "Give the run's own settings, or choose another folder."
            + _fork_advice(run, new, {key: now.get(key) for key in changed if key not in gained})
        )
    same_length = _length(run, before) == _length(run, now)
    raised = [key for key in raised if key not in LENGTH or not same_length]
    limit = key_with_role("early stop")
    if raised and limit not in raised and _has_stopped_early(run) and run.config.get(limit):
        log.warning(f"this run stopped early, so it goes on only with a higher {limit}, or null")
        return False, []
    lengths = "; ".join(changed[key] for key in raised)
    notes = [f"the run's length changes ({lengths})"] if raised else []
    notes += [f"{key}={now[key]} is a setting that the run did not have" for key in gained]
    return bool(raised), notes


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
    before, now = flatten(run.config), flatten(settings)
    keys = differences(identity(run.config, run.sound_attempt), identity(settings, new))
    changed = {key: [before.get(key), now.get(key)] for key in keys}
    return {"parent": fork["parent"], "changed": {k: v for k, v in changed.items() if v[0] != v[1]}}


def _fork_advice(run: RunRecord, new: Attempt, changed: dict[str, Any]) -> str:
    is_same_script = script_of(run.sound_attempt) == script_of(new)
    if not run.checkpoint_steps() or not is_same_script or not all(map(may_fork, changed)):
        return ""
    typed = [arg for arg in new["args"] if arg not in run.sound_attempt["args"]]
    covered = tuple(f"{key_of(arg)}." for arg in typed)
    typed += [
        f"{k}={as_override(v)}" for k, v in changed.items() if not f"{k}.".startswith(covered)
    ]
    if script_of(new) == STARTER:  # its flags go as the script takes them
        words = _flags.as_typed([*typed, *(a for a in new["args"] if a.startswith("start."))])
        typed = [w for w in words[1:] if w != _flags.setting_in(new["args"], _flags.SCRIPT)]
    return (
        f" Or go on from its last checkpoint in a new run:\n{runs_line('fork', run.path, *typed)}"
    )


def _has_stopped_early(run: RunRecord) -> bool:
    is_short = run.data["step"] < run.data.get("total_steps", 0)
    return run.data["status"] == "finished" and is_short


def _length(run: RunRecord, settings: dict[str, Any]) -> int:
    return settings.get("max_steps") or settings.get("epochs", 0) * run.data.get(
        "steps_per_epoch", 1
    )


def _is_cut_short(run: RunRecord, key: str, before: dict[str, Any], now: dict[str, Any]) -> bool:
    if key.startswith("args."):  # a flag that was not given had the script's default
        parsed = run.sound_attempt.get("parsed", {}).get(key.removeprefix("args."))
        old, new = before.get(key, parsed), now.get(key)
        return not (type(old) is type(new) is int and new >= old)
    if key not in LENGTH:  # null is no limit
        return now[key] is not None and (before[key] is None or now[key] < before[key])
    attempts = list(run.sound_attempts) or [run.sound_attempt]
    first = _length(run, next((a for a in attempts if "fork" in a), attempts[-1])["settings"])
    old, new = _length(run, before), _length(run, now)
    # An extension can be taken back, as far as it has not been trained.
    counts_steps = now.get("max_steps") or "steps_per_epoch" in run.data
    trained = run.data.get("saved_step", 0) if counts_steps else 0
    return new < max(first, trained) or (run.data["status"] == "finished" and new < old)
