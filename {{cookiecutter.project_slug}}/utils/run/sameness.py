"""Whether a command continues the run in a folder, or is a different experiment."""

from typing import Any

from utils.errors import require
from utils.records import Attempt, RunRecord
from utils.records.provenance import differences
from utils.records.record import script_of
from utils.records.settings import LENGTH, about, absent, flatten, identity


def check_same_experiment(
    run: RunRecord, settings: dict[str, Any], new: Attempt
) -> tuple[bool, list[str]]:
    """Refuse a different experiment. Returns whether the run now goes further, and what to say."""
    old = run.sound_attempt
    before, now = (flatten(side) | absent(side) for side in (run.config, settings))
    identities = identity(run.config, old), identity(settings, new)
    as_typed = differences(before, now)  # a file that changed where it lies is not among these
    changed = {key: as_typed[key] for key in differences(*identities) if key in as_typed}
    typed = {arg.partition("=")[0].removeprefix("+") for arg in new["args"]}
    gained = [key for key in changed if key not in before and key not in typed]
    raised = [key for key in changed if about(key).resume == "grows" and key not in gained]
    refused = [text for key, text in changed.items() if key not in gained + raised]
    if script_of(old) != script_of(new):
        refused.insert(0, f"script: {script_of(old)} -> {script_of(new)}")
    refused += [changed[key] for key in raised if _is_cut_short(run, key, before, now)]
    require(
        not refused,
        f"{run.path} holds a different experiment ({'; '.join(refused)}). Nothing was changed. "
        "Give the run's own settings, or choose another folder.",
    )
    same_length = _length(run, before) == _length(run, now)
    raised = [key for key in raised if key not in LENGTH or not same_length]
    notes = [f"the run's length changes ({'; '.join(changed[key] for key in raised)})"] * bool(
        raised
    )
    notes += [f"{key}={now[key]} is a setting that the run did not have" for key in gained]
    return bool(raised), notes


def _length(run: RunRecord, settings: dict[str, Any]) -> int:
    return settings.get("max_steps") or settings.get("epochs", 0) * run.data.get(
        "steps_per_epoch", 1
    )


def _is_cut_short(run: RunRecord, key: str, before: dict[str, Any], now: dict[str, Any]) -> bool:
    if key not in LENGTH:  # null is no limit
        return now[key] is not None and (before[key] is None or now[key] < before[key])
    first = _length(run, (list(run.sound_attempts) or [run.sound_attempt])[-1]["settings"])
    old, new = _length(run, before), _length(run, now)
    # An extension can be taken back, as far as it has not been trained.
    counts_steps = now.get("max_steps") or "steps_per_epoch" in run.data
    trained = run.data.get("saved_step", 0) if counts_steps else 0
    return new < max(first, trained) or (run.data["status"] == "finished" and new < old)
