"""The job of `runs.py start`: running a script as if Python had started it."""

import argparse
import math
import runpy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from ..base import signals
from ..base.errors import UserError, require
from ..base.files import PACKAGE, ROOT
from ..launch import flags
from ..launch.config import resolve
from ..launch.entry import STARTS_ITS_OWN_JOB
from ..records.redact import scrub
from ..run import Run
from ..training import distributed

_before_any_script: set[str] = set()  # the names of modules


def run_script(cfg: DictConfig, run: Run) -> None:
    name = cfg.start.script
    args = resolve(cfg)["args"] or {}
    script = ROOT / name
    require(script.is_file(), f"there is no script {name} in {ROOT}")
    signals.stop_at_once(True)  # there may never be a step between which ranks could agree
    _forget_earlier_jobs()
    argv = [str(script), *flags.as_words(cfg.start.form, args, cfg.seed)]
    with ExitStack() as stack:
        stack.enter_context(patch.object(sys, "argv", argv))
        stack.enter_context(patch.object(sys, "path", [str(script.parent), *sys.path]))
        stack.enter_context(_noting_what_is_parsed(run, args))
        if distributed.is_dist_avail_and_initialized():
            stack.enter_context(_sharing_the_process_group())
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as end:
            if not end.code:
                raise  # the run takes this for a normal end, even from within a loop
            how = f" with status {end.code}" if isinstance(end.code, int) else f": {end.code}"
            raise UserError(f"{name} exited{how}") from end
        except ValueError as error:  # from a hydra.main of the script's own
            require("GlobalHydra is already initialized" not in str(error), STARTS_ITS_OWN_JOB)
            raise


def _forget_earlier_jobs() -> None:
    """In a sweep, the state of the project's modules must not pass from one job to the next."""
    if not _before_any_script:
        _before_any_script.update(sys.modules)
    for name in sys.modules.keys() - _before_any_script:
        spec = getattr(sys.modules[name], "__dict__", {}).get("__spec__")
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        is_own = any(Path(p).is_relative_to(ROOT) and "-packages" not in p for p in places if p)
        if is_own and name.partition(".")[0] != PACKAGE:
            del sys.modules[name]


@contextmanager
def _sharing_the_process_group() -> Iterator[None]:
    """The job has joined the other ranks already, and needs them until its run is closed."""
    destroy = dist.destroy_process_group

    def destroy_if_own(group: Any = None) -> None:
        if group not in (None, dist.group.WORLD):
            destroy(group)

    with patch.multiple(
        dist, init_process_group=lambda *_, **__: None, destroy_process_group=destroy_if_own
    ):
        yield


@contextmanager
def _noting_what_is_parsed(run: Run, args: dict[str, Any]) -> Iterator[None]:
    """Record the script's settings as argparse gives them to it, defaults included."""
    parse = argparse.ArgumentParser.parse_known_args
    seed = run.cfg.seed
    is_seed_given = any(word.startswith("seed=") for word in HydraConfig.get().overrides.task)
    unknown = dict(args)
    parsed: dict[str, Any] = {}
    depth = 0

    def parse_and_note(parser: argparse.ArgumentParser, *given: Any, **options: Any) -> Any:
        nonlocal depth
        for action in parser._actions:
            if is_seed_given and action.dest == "seed":  # or seed=0,1 would be one run twice
                action.default = str(seed) if isinstance(action.default, str) else seed
            for spelling in action.option_strings or [flags.NO_FLAG]:
                unknown.pop(flags.name_of(spelling), None)
        depth += 1  # a subcommand has a parser within the parser
        try:
            namespace, rest = parse(parser, *given, **options)
        finally:
            depth -= 1
        if not depth:
            parsed.update(_plain(vars(namespace)))
            if parsed.get("seed") == seed:
                del parsed["seed"]  # so that seeds are repeats of one setting
            run.folder.note_parsed(scrub({"args": unknown | parsed})["args"])
        return namespace, rest

    def fail(parser: argparse.ArgumentParser, message: str) -> None:
        parser.print_usage(sys.stderr)
        sys.exit(message)

    with patch.multiple(argparse.ArgumentParser, parse_known_args=parse_and_note, error=fail):
        yield


def _plain(value: Any) -> Any:
    """Fit for JSON, and the same in every process and snapshot."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if (
        value is None
        or type(value) in (bool, int)
        or (type(value) is float and math.isfinite(value))
    ):
        return value
    text = str(getattr(value, "__name__", value))
    return type(value).__name__ if " at 0x" in text else text.replace(str(ROOT), ".")
