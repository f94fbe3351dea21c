"""Putting back what a copy or a slip has cost a run's folder, from what is left in it."""

import logging
from contextlib import suppress

import yaml

from ..base.errors import UserError
from ..base.files import link_or_copy, point_at, write_json
from .checkpoint_file import read_checkpoint
from .record import RunRecord, parse_config, read_json

log = logging.getLogger(__name__)


def config_was_edited(run: RunRecord) -> bool:
    file = run.path / "config.yaml"
    recorded = run.sound_attempt.get("config_yaml")
    with suppress(OSError, yaml.YAMLError):
        return recorded is not None and yaml.safe_dump(yaml.safe_load(file.read_bytes())) != (
            yaml.safe_dump(yaml.safe_load(recorded))
        )
    return recorded is not None


def trust_the_record(run: RunRecord) -> None:
    """From here on, `run.config` is what the run had."""
    if config_was_edited(run):
        log.warning(
            f"{run.path / 'config.yaml'} is not what the run had, so it is passed over. "
            "To change a setting, give key=value."
        )
        run.config = parse_config(run.sound_attempt["config_yaml"])


def mend(run: RunRecord) -> None:
    """The links and data.json, which the snapshot of an earlier release cannot do without."""
    if run.status == "running":
        return
    name_loose_checkpoints(run)
    if not run.checkpoint_steps():
        return
    with suppress(UserError):  # someone else's folder, say
        for which in ("best", "last"):
            file = run.checkpoint(which)
            if file and file.name != f"{which}.pt":
                point_at(file, f"{which}.pt")
        if run.has_data_info and not _has_data_json(run):
            write_json(run.path / "data.json", fitted_info(run, run.checkpoint_steps()[-1]))


def name_loose_checkpoints(run: RunRecord) -> None:
    """A copy may have only best.pt and last.pt, as real files. Give them their steps' names."""
    if run.checkpoint_steps():
        return
    for link in (run.path / "checkpoints" / name for name in ("best.pt", "last.pt")):
        with suppress(UserError, OSError, KeyError):
            saved = read_checkpoint(link, hash_tensors=False)
            is_whole = "history" in saved or "run.history" in saved
            named = run.step_file(saved["step"], "step" if is_whole else "scored")
            if not named.exists():
                link_or_copy(link, named)


def _has_data_json(run: RunRecord) -> bool:
    with suppress(UserError):
        return isinstance(read_json(run.path / "data.json"), dict)
    return False


def fitted_info(run: RunRecord, step: int) -> dict[str, object]:
    state = read_checkpoint(run.step_file(step), hash_tensors=False)
    return state.get("run.data", state["data"])
