"""Starting an attempt in a folder: whether it may, and what is recorded of it.

An attempt is one start of a run. A run that was stopped and resumed once has two.
"""

import logging
import os
import platform
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import yaml
from omegaconf import OmegaConf

from . import checkpoint
from .base.errors import CannotResume, UserError, require
from .base.files import CONFIGS, ROOT, link_or_copy, try_lock, write_json, write_text, writing
from .base.text import first_few, short_path
from .launch.entry import STARTER
from .launch.replay import runs_line, train_command, write_command
from .launch.sameness import check_same_experiment, fork_at, typed_since, with_ways_on
from .launch.sweep import frozen_folder
from .records import provenance
from .records.changes import (
    CURRENT_CODE,
    INEXACT,
    changed_data,
    changed_outside_code,
    changes_around,
    edited_files,
)
from .records.finding import default_outputs, host_of, is_sweep, note_start, run_folders
from .records.inputs import (
    NAMED_PATH,
    fingerprint,
    fingerprints,
    held_weights,
    input_paths,
    paths_among,
    texts_in,
    write_listings,
)
from .records.live_folder import RunFolder, wait_for_others
from .records.mending import mend, name_loose_checkpoints, trust_the_record
from .records.own_files import WORKS_APART, inherit
from .records.record import (
    FIRST_WEIGHTS,
    FORMAT,
    LOCK_FILE,
    OUR_FILES,
    REPRODUCTIONS,
    REUSED_FILE,
    RUN_FILE,
    Attempt,
    RunData,
    RunRecord,
    annotations,
    script_of,
)
from .records.redact import STAND_IN, scrub
from .records.settings import about, absent, flatten, key_with_role
from .records.signature import Signature, origin_of, rounding, signature
from .records.snapshot import Snapshot, changed_files, read_snapshot
from .records.template_files import own_among
from .records.written import FileWatch

log = logging.getLogger(__name__)


class Launch(NamedTuple):
    facts: dict[str, Any]  # for the attempt's record: its script, args, processes and so on
    hydra_files: dict[str, Any]
    configs: Path
    more_configs: Sequence[Path] = ()
    has_config_path: bool = False  # on the command line


def open_run(path: Path, settings: dict[str, Any], launch: Launch) -> RunFolder:
    """Start a run in `path`, or continue the one there. A refusal changes nothing.

    A finished run is returned as it is.
    """
    if not (path / RUN_FILE).exists():
        _check_is_free(path)
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        lock = try_lock(path / LOCK_FILE)
    if lock is None:
        raise UserError(f"{path} is in use by a running process; stop it or choose another folder")
    try:
        wait_for_others(path)
        attempt = cast(Attempt, provenance.describe_start() | scrub(launch.facts))
        start = Path(attempt["cwd"])
        attempt |= {"inputs": fingerprints(settings, start, path), "changes": []}
        paths = {k: v for k, v in input_paths(settings, start).items() if k in attempt["inputs"]}
        settings = scrub(settings)
        earlier = RunRecord.read(path) if (path / RUN_FILE).exists() else None
        if earlier and not earlier.never_trained:
            attempt["inputs"] |= _inputs_held_by(earlier, settings)
        if script_of(attempt) == STARTER:
            named = _named_by_script(settings, earlier, start, [*paths.values()])
            attempt["inputs"] |= {key: fingerprint(file) for key, file in named.items()}
            paths |= named
        may_reuse = earlier is None and settings.get("skip_finished") and frozen_folder()
        if may_reuse and (equal := reuse(path, settings, attempt, _todays_code(settings, launch))):
            lock.close()
            return RunFolder(equal.path, equal.data)
        if earlier is None or earlier.never_trained:
            run = RunFolder(path, _new_record(settings), lock, launch.configs)
            write_json(path / RUN_FILE, run.data)  # first, as it marks the folder as a run's
            attempt["start_step"] = 0
            (path / FIRST_WEIGHTS).unlink(missing_ok=True)  # from a start with other settings
            _choose_where_it_works(run)
        else:
            run = RunFolder(path, earlier.data, lock, launch.configs)
            trust_the_record(earlier)
            name_loose_checkpoints(earlier)
            goes_further, attempt["changes"], run.unless_longer = check_same_experiment(
                earlier, settings, attempt
            )
            if run.data["status"] == "finished" and not goes_further:
                mend(earlier)
                code = _todays_code(settings, launch, earlier.data["attempts"])
                _warn_of_changes_since_finishing(earlier, attempt, code)
                return run
            attempt["start_step"] = _newest_step(run)
            if fork := fork_at(earlier, settings, attempt):
                attempt["fork"] = fork
            if attempt["start_step"]:
                _check_code_and_data(earlier, attempt)
        if flatten(settings).get("checkpoint.trainable_only"):
            _hold_first_weights(run, paths, attempt)
        _record_attempt(run, settings, launch, attempt)
        note_start(path)
        run.files = FileWatch(paths)
    except BaseException:
        lock.close()
        raise
    return run


def _choose_where_it_works(run: RunFolder) -> None:
    repeated = os.environ.get(WORKS_APART)
    if repeated or is_sweep(run.path.parent):
        run.data["works_apart"] = True
    if repeated:
        inherit(Path(repeated), run.path, steps=())


def _check_code_and_data(run: RunRecord, new: Attempt) -> None:
    """Each change must have been asked for, and then marks the run."""
    edited = edited_files(run.path, run.attempt)
    if script_of(new) != STARTER:  # its settings have been compared one by one
        edited = [name for name in edited if not name.endswith(".yaml")]
    code = [f"{first_few(edited, 5)} was edited"] if edited else []
    code += changed_outside_code(run)
    is_inexact_allowed = os.environ.get(INEXACT)
    if code and not (os.environ.get(CURRENT_CODE) or is_inexact_allowed):
        line = runs_line("resume", run.path, *typed_since(run, new), "--current-code")
        raise UserError(
            f"the code has changed ({'; '.join(code)}). Nothing was changed. Put it back as it "
            f"was, or take the edit, which marks the run as inexact:\n{line}"
        )
    data = changed_data(run, new["inputs"], new.get("fork", {}).get("changed", ()))
    if data and not is_inexact_allowed:
        error = CannotResume([f"{data}. Put it back as it was, or start a new run."])
        raise UserError(with_ways_on(error, run, new))
    if code or data:
        new["is_edited"] = True
    if code and "fork" not in new:
        new["inexact"] = [f"the code has changed ({'; '.join(code)})"]
    if data:
        new["inexact"] = [*new.get("inexact", ()), data]


def _check_is_free(path: Path) -> None:
    """A sweep names its jobs' folders itself, so they have not been checked yet."""
    host = host_of(path)
    require(
        not host or is_sweep(host), f"{path} would lie inside the run {host}; choose another folder"
    )
    taken = [name for name in OUR_FILES if (path / name).exists()]
    require(
        not taken,
        f"{path} is not a run folder, but holds {', '.join(taken)}; choose another folder",
    )


def _inputs_held_by(run: RunRecord, settings: dict[str, Any]) -> dict[str, str]:
    """Its own link counts in place of the run that the setting names, which may have moved on."""
    return {
        key: fingerprint(run.path / FIRST_WEIGHTS)
        for key in held_weights(run)
        if flatten(settings).get(key) == flatten(run.config).get(key)
    }


def _hold_first_weights(run: RunFolder, paths: dict[str, Path], attempt: Attempt) -> None:
    """Checkpoints without frozen weights need those again, and another run may prune its file."""
    key = key_with_role("first weights")
    held = run.path / FIRST_WEIGHTS
    if key not in paths or held.exists() or not host_of(paths[key]):
        return
    first_attempt = [attempt, *run.sound_attempts][-1]
    if first_attempt["inputs"].get(key) == attempt["inputs"][key]:
        with writing(held):
            held.parent.mkdir(exist_ok=True)
            link_or_copy(paths[key].resolve(), held)


def _named_by_script(
    settings: dict[str, Any], earlier: RunRecord | None, start: Path, known: list[Path]
) -> dict[str, Path]:
    """The paths in a foreign script's text, and those that its parser gave an earlier attempt."""
    script = ROOT / settings["start"]["script"]
    keys = [key for a in earlier.data["attempts"] for key in a["inputs"]] if earlier else []
    texts = [key.removeprefix(NAMED_PATH) for key in keys if key.startswith(NAMED_PATH)]
    named = paths_among([*texts_in(script), *texts], start)
    return {key: path for key, path in named.items() if path not in known}


def _todays_code(
    settings: dict[str, Any], launch: Launch, attempts: Sequence[Attempt] = ()
) -> Snapshot:
    """Only once run.json is there: it keeps the snapshot out of the folder, and off its lock."""
    data = [path for key, path in input_paths(settings).items() if key.startswith(("data", "init"))]
    used = [name for attempt in attempts for name in attempt.get("late", ())]
    return read_snapshot(ROOT, data, launch.configs, launch.more_configs, used)


def _new_record(settings: dict[str, Any]) -> RunData:
    return {
        "format": FORMAT,
        "status": "failed",  # until an attempt is on record
        "id": uuid.uuid4().hex[:12],
        "step": 0,
        "best": {"metric": None, "mode": None} | settings.get("best", {}),
        "metrics": {},
        "attempts": [],
    }


def _newest_step(run: RunFolder) -> int:
    newest = checkpoint.load_newest(run.path / "checkpoints")
    require(
        newest is not None or not run.data.get("saved_step"),
        f"the checkpoints of {run.path} are gone, so it cannot continue. Nothing was changed. "
        "Restore them, or choose another folder.",
    )
    return newest["step"] if newest else 0


def _warn_of_changes_since_finishing(run: RunRecord, new: Attempt, snapshot: Snapshot) -> None:
    changes = changes_around(run, new["inputs"])
    if snapshot.digest != run.sound_attempt["source_digest"]:
        changes.append("the code has changed; the scores are those of its snapshot")
    kept = "best" if run.data["best"].get("step") else "last"
    try:
        if run.data.get("saved_step"):
            checkpoint.load_checkpoint(run.checkpoint(kept) or run.path / f"checkpoints/{kept}.pt")
    except UserError as error:
        changes.append(f"{error}; `runs.py reproduce` makes it again")
    for change in changes:
        log.warning(f"since this run finished, {change}")


def _describe_changes(run: RunRecord, new: Attempt) -> list[str]:
    """What makes this attempt differ from a run that was never stopped."""
    old = run.sound_attempt
    changes = changes_around(run, new["inputs"])
    if new["source_digest"] != old["source_digest"]:
        files = ", ".join(changed_files(run.path / old["source"], run.path / new["source"])[:5])
        changes.append(f"the code has changed ({files}; this attempt's is in {new['source']}/)")
    changes += provenance.differences(_deciding_bits(old), _deciding_bits(new)).values()
    return changes


def _deciding_bits(attempt: Attempt) -> dict[str, Any]:
    return rounding(attempt) | {"threads": attempt["threads"], "cpu": attempt["cpu"]}


def _record_attempt(
    run: RunFolder, settings: dict[str, Any], launch: Launch, attempt: Attempt
) -> None:
    attempts = run.data["attempts"]
    code = _todays_code(settings, launch, attempts)
    attempt |= cast(Attempt, code.store(run.path, attempts))
    # The machinery is left out of the record, unless it has been edited.
    run.stored = frozenset(own_among(code.hashes))
    attempt |= {
        "settings": {
            key: value
            for key, value in (flatten(settings) | absent(settings)).items()
            if about(key).resume == "grows" or about(key).changes_bits or key == "log_every"
        },
        "log_start": sum(file.stat().st_size for file in run.path.glob("train.log")),
        "devices": [],
        "threads": torch.get_num_threads(),
        "cpu": provenance.processor_name(),
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "system": sys.platform,
        },
    }
    if any(run.sound_attempts):
        attempt["changes"] += _describe_changes(run, attempt)
    else:
        _describe_origin(run.path, launch, attempt)
        write_listings(run.path, input_paths(settings, Path(attempt["cwd"])))
        _say_what_is_withheld(settings)
    files = {f".hydra/{n}": OmegaConf.to_yaml(scrub(c)) for n, c in launch.hydra_files.items()}
    attempt["config_yaml"] = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    files["config.yaml"] = attempt["config_yaml"]
    run.add_attempt(attempt, files)


def _say_what_is_withheld(settings: dict[str, Any]) -> None:
    for key, value in flatten(settings).items():
        if STAND_IN.search(str(value)):
            log.info(
                f"{key} is taken for a secret, so it is stored as {value}. If it is a setting, "
                f"write `{key}: {{is_secret: false}}` in {CONFIGS.relative_to(ROOT)}/keys.yaml."
            )


def _describe_origin(folder: Path, launch: Launch, attempt: Attempt) -> None:
    """command.sh and requirements.txt"""
    script = ROOT / script_of(attempt)
    needs_path = launch.has_config_path and script_of(attempt) != STARTER
    flags = [f"--config-path={launch.configs}"] if needs_path else []
    flags += [f"--config-dir={more}" for more in launch.more_configs[:1]]
    command = train_command(script, [*flags, *attempt["args"]], attempt["processes"])
    write_command(folder, command, attempt["cwd"])
    write_text(folder / "requirements.txt", provenance.requirements(str(torch.__version__)))


def reuse(job: Path, settings: dict[str, Any], new: Attempt, code: Snapshot) -> RunRecord | None:
    """Equal as a ranking's repeats are, and with the same seed and name too."""
    wanted = signature(settings, new)
    files = own_among(code.hashes)
    for folder in dict.fromkeys([*run_folders(default_outputs()), *run_folders(job.parents[1])]):
        with suppress(UserError, KeyError):  # a damaged one
            run = RunRecord.read(folder)
            if _is_sound(run) and _is_equal(run, wanted, new, files):
                write_json(job / REUSED_FILE, {"run": os.path.relpath(folder, job)})
                log.info(f"this job is equal to {short_path(folder)}, so that run is reused")
                return run
    (job / REUSED_FILE).unlink(missing_ok=True)
    return None


def _is_sound(run: RunRecord) -> bool:
    """It is what its settings alone would give: not forked, extended or resumed inexactly."""
    if run.data["status"] != "finished" or run.path.parent.name == REPRODUCTIONS:
        return False
    is_straight = not any("fork" in a or a["changes"] for a in run.surviving_attempts)
    verdicts = [entry["verdict"] for entry in annotations(run.path)["verdicts"]]
    return is_straight and not run.inexact_joins and verdicts[-1:] != ["different"]


def _is_equal(run: RunRecord, wanted: Signature, new: Attempt, files: dict[str, str]) -> bool:
    is_same_data = all(new["inputs"].get(k, v) == v for k, v in run.attempt["inputs"].items())
    return (
        signature(run.config, run.attempt) == wanted
        and is_same_data
        and origin_of(run).has_code(files)
        and not changed_outside_code(run)
    )
