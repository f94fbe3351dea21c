"""`runs.py fork`: a new run that goes on from a checkpoint, with other settings."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from ..base.errors import did_you_mean, require
from ..base.files import ROOT, temporary_name, writing
from ..base.text import key_of, short_path
from ..launch import replay
from ..records.finding import check_place, claim_stamped_folder, default_outputs
from ..records.mending import trust_the_record
from ..records.migrate import is_of_first_release
from ..records.record import RunRecord
from ..records.settings import absent, flatten, may_fork
from .branching import announce_fork, attempts_until, copy_until
from .resume import as_overrides_for, resume
from .show import readable_run


def fork(
    name: str,
    overrides: list[str],
    step: int | None,
    current_code: bool,
    processes: int | None,
    flags: Sequence[str] = (),
    inexact: bool = False,
) -> None:
    """Go on from a checkpoint in a new run, with other settings. The parent stays as it is."""
    from ..launch.overrides import parse_override

    parent = readable_run(name)
    trust_the_record(parent)
    steps = parent.checkpoint_steps()
    require(steps, f"{parent.path} has no checkpoint to go on from")
    step = steps[-1] if step is None else step
    require(step in steps, f"there is no checkpoint of step {step}; choose from {steps}")
    attempt = attempts_until(parent, step)[-1]
    overrides = as_overrides_for(attempt, overrides, flags)
    values = dict(map(parse_override, overrides))
    wanted = values.pop("hydra.run.dir", None)
    overrides = [text for text in overrides if not text.startswith("hydra.run.dir=")]
    source = replay.verified_source(parent.path, attempt)
    _check(parent, step, values, overrides, ROOT if current_code else source)

    stamp = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    usual = default_outputs() / str(values.get("name", parent.config["name"])) / stamp
    if wanted is not None:
        check_place(str(wanted))
    folder = claim_stamped_folder(usual) if wanted is None else Path(str(wanted)).absolute()
    is_free = not os.path.lexists(folder) or (folder.is_dir() and not any(folder.iterdir()))
    require(is_free, f"{wanted} exists; choose a new folder")
    staged = temporary_name(folder)  # so that a kill leaves the whole fork, or none of it
    with writing(folder):
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
    run = copy_until(parent, step, staged)
    args = [arg for arg in attempt["args"] if not arg.startswith("stop_at_step=")]
    pinned = [arg for arg in attempt.get("pinned", []) if key_of(arg) not in values]
    announce_fork(run, short_path(parent.path), replay.overridden(args, overrides), pinned)
    options = ["--step", str(step), *(["--current-code"] if current_code else [])]
    options += ["--inexact"] if inexact else []
    again = ["fork", str(parent.path), *options, *overrides]
    replay.write_command(staged, replay.train_command(ROOT / "runs.py", again))
    with writing(folder):
        with suppress(FileNotFoundError):
            folder.rmdir()
        staged.rename(folder)
    resume(str(folder), [], current_code, processes, inexact=inexact)


def _check(
    parent: RunRecord, step: int, values: dict[str, Any], overrides: list[str], code: Path
) -> None:
    """Before there is a folder to leave behind."""
    from ..launch.config import check_values
    from ..launch.config_source import config_groups

    known = flatten(parent.config) | absent(parent.config)
    groups = config_groups(code)
    added = [key_of(text) for text in overrides if text[0] == "+"]
    for key in values:
        is_known = key in [*known, *groups, *added] or key.startswith("hydra.")
        require(is_known, f"the run has no setting {key}{did_you_mean(key, known)}")
        require(may_fork(key), f"{key} was settled when the run began; start a new one for that")
    settings = known | {key: value for key, value in values.items() if key in known}
    check_values(settings)
    per_epoch = parent.data.get("steps_per_epoch", 0) * ("batch_size" not in values)
    length = settings["max_steps"] or per_epoch * settings.get("epochs", 0)
    require(
        not length or step < length or (step == length and not values),
        f"the fork would end at step {length}, with nothing to train after step {step}; "
        "make it longer, or give an earlier --step",
    )
    require(
        not values or not is_of_first_release(code),
        "this run's snapshot is too old to take other settings; add --current-code",
    )
