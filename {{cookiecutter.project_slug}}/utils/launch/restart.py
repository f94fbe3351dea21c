"""For eval.py and predict.py: a stored run's own code, config and checkpoint."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ..base.errors import UserError, did_you_mean, require
from ..base.files import ROOT
from ..base.text import Override
from ..records.finding import find_run, split_off_module
from ..records.inputs import held_weights, input_paths
from ..records.mending import mend, trust_the_record
from ..records.record import RunRecord, config_of
from ..records.redact import scrub
from ..records.settings import about, flatten, key_with_role
from . import replay
from .config import check_values, fill_in, gained_since
from .config_source import TextConfigSource
from .entry import become
from .overrides import escape, parse_override

CHOSEN_RUN = "STORED_RUN"  # environment variable: tells the snapshot which run `latest` was


def run_parser(description: str | None) -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        description=description, epilog=replay.TRUST, formatter_class=layout
    )
    parser.add_argument("run", metavar="RUN", help="a run's folder or short name, or latest")
    parser.add_argument("--checkpoint", choices=("best", "last"), default="best")
    parser.add_argument("--current-code", action="store_true", help="today's code, not the run's")
    return parser


def enter_run(args: argparse.Namespace, script: str) -> RunRecord:
    """Find the run, and restart this command from its snapshot unless that is where we are."""
    if chosen := os.environ.pop(CHOSEN_RUN, None):
        run = find_run(chosen)
        trust_the_record(run)
        return run
    run = find_run(args.run)
    mend(run)
    source = ROOT if args.current_code else replay.verified_source(run.path, run.sound_attempt)
    require((source / script).exists(), f"the run's snapshot has no {script}; add --current-code")
    command = [sys.executable, str(source / script), *sys.argv[1:]]
    become(command, replay.environment(run.sound_attempt) | {CHOSEN_RUN: str(run.path)})


def stored_config(run: RunRecord, overrides: list[str]) -> DictConfig:
    """The run's config.yaml, for one process, with `key=value` changes."""
    attempt = run.sound_attempt
    cfg = OmegaConf.create(run.config)
    for key, value in flatten(run.config).items():
        if isinstance(value, str) and "${oc.env:" not in value:
            OmegaConf.update(cfg, key, escape(value))
    for key, path in input_paths(run.config, replay.working_directory(attempt)).items():
        module = split_off_module(str(flatten(run.config).get(key)))[1]
        OmegaConf.update(cfg, key, escape(f"{path}:{module}" if module else str(path)))
    fill_in(cfg, {key: escape(file) for key, file in held_weights(run).items()})
    fill_in(cfg, gained_since(run.config, ROOT / config_of(attempt)))
    scrub(overrides)  # notes any secret among them, for the log
    cfg.device = "cpu" if attempt["devices"][:1] == ["cpu"] else "auto"
    if (parts := key_with_role("parts of a batch")) in cfg:
        cfg[parts] *= attempt["processes"]  # the same micro-batches, and so the same bits
    groups = TextConfigSource("main", f"text://{ROOT / 'configs'}")
    for key, value in map(parse_override, overrides):
        if groups.is_config(f"{key}/{value}") and key == "data":
            cfg.data = groups.load_config(f"data/{value}").config
            continue
        known: Any = flatten(OmegaConf.to_container(cfg))  # type: ignore[arg-type]
        is_new = any(Override.of(override)[:2] == ("+", key) for override in overrides)
        require(key in known or is_new, f"the run has no setting {key}{did_you_mean(key, known)}")
        require(not about(key).is_fitted, f"{key} was settled in training, and cannot change")
        OmegaConf.update(cfg, key, value)
    unresolved: Any = OmegaConf.to_container(cfg)  # a secret is asked for only where it is used
    check_values(unresolved)
    return cfg


def checkpoint_file(run: RunRecord, which: str) -> Path:
    """A run that picks no best checkpoint has its last in that place."""
    which = which if run.data["best"].get("step") else "last"
    file = run.checkpoint(which)
    if file is None:
        raise UserError(f"{run.path} has no {which} checkpoint; the run is {run.status}")
    return file
