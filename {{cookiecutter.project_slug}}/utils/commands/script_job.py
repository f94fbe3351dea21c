"""The job of `runs.py start`: running a script as if Python had started it."""

import builtins
import importlib
import io
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
import torch.multiprocessing
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import current
from ..base import signals
from ..base.errors import UserError, require
from ..base.files import ROOT
from ..launch.scripts import run_as_main
from ..records import logs
from ..records.inputs import as_stored, replayed_project
from ..records.own_files import OwnFiles
from ..records.settings import flatten
from ..records.written import announcing, in_the_project, read_in_project
from ..run import Run
from ..training import distributed
from .parsers import AfterImport, CommandLine, listening

log = logging.getLogger(__name__)
MOST_SETTINGS = 200  # a file with more values is taken for data
# By module, a function that writes a file from C, and which of its arguments names that.
UNSEEN_WRITERS = {
    "safetensors.torch": ("save_file", 1),
    "pyarrow.parquet": ("write_table", 1),
    "cv2": ("imwrite", 0),
}
TRAINERS = ("lightning.", "pytorch_lightning.", "transformers.trainer")
IN_A_TRAINER = (
    "a Trainer's loop is not one of ours, so this run stores its code and its log, but no "
    "checkpoint. To make it resumable, give the Trainer get_run().path as its folder and have it "
    'load its last checkpoint there. "Trainers and Accelerate" in docs/own-loop.md has the lines.'
)
SPAWNS = (
    "the processes that mp.spawn starts have no run, so this run stores its code and its log, but "
    "no checkpoint and no score. Have the script take its rank from the variable RANK, and start "
    "it with: torchrun --standalone --nproc-per-node={count} runs.py start {script}"
)


def run_script(cfg: DictConfig, run: Run) -> None:
    name = cfg.start.script
    script = ROOT / name
    require(script.is_file(), f"there is no script {name} in {ROOT}")
    signals.stop_at_once(True)  # there may never be a step between which ranks could agree
    line = CommandLine(cfg, run.folder)
    with ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        stack.callback(logs.enable_ours)
        stack.enter_context(patch.object(sys, "argv", [str(script), *line.words]))
        stack.enter_context(listening(line))
        stack.enter_context(_reading_stored_settings(run.folder.own))
        stack.enter_context(_telling_of_spawns(name))
        for module, (function, position) in UNSEEN_WRITERS.items():
            announce = partial(_announce_writes, function, position)
            stack.enter_context(AfterImport(module, announce).waiting())
        if distributed.is_dist_avail_and_initialized():
            stack.enter_context(_sharing_the_process_group())
        first_look = _FirstLook(run, line)
        stack.enter_context(register_optimizer_step_pre_hook(first_look))
        try:
            run_as_main(script, cfg.start.get("module"))
        except SystemExit as end:
            how = f" with status {end.code}" if isinstance(end.code, int) else f": {end.code}"
            require(not end.code, f"{name} exited{how}")
            first_look()
            raise  # the run takes this for a normal end, even from within a loop
        except HydraException as error:  # from a hydra.main of the script's own
            if "takes_overrides" in run.folder.attempt:  # its config was sound
                raise
            raise UserError(str(error).strip()) from error
        first_look()


def _announce_writes(function: str, position: int, module: Any) -> None:
    if hasattr(module, function):
        setattr(module, function, announcing(getattr(module, function), position))


class _FirstLook:
    """At the script's first optimizer step, or else at its end, its set-up is over."""

    def __init__(self, run: Run, line: CommandLine) -> None:
        self._run = run
        self._line = line
        self._is_due = True
        has_claims = signals.sweeps_process() and HydraConfig.get().launcher.gpus_per_job != 0
        self._claimed = os.environ.get("CUDA_VISIBLE_DEVICES") if has_claims else None

    def __call__(self, *_: object) -> None:
        if not self._is_due:
            return
        self._is_due = False
        self._run.folder.own.end_the_set_up()
        own_seed = self._run.lifetime.own_seed
        require(
            own_seed is None or not self._line.owes_the_seed,
            f"seed={self._line.seed} has no effect, since the script gives torch the seed "
            f"{own_seed} itself. Give the script's own flag for it, after the script's name.",
        )
        require(
            not self._claimed or self._claimed == os.environ.get("CUDA_VISIBLE_DEVICES"),
            f"the sweep gave this job GPU {self._claimed}, but the script sets "
            "CUDA_VISIBLE_DEVICES itself. Take that out, or give hydra.launcher.gpus_per_job=0.",
        )
        if "takes_overrides" not in self._run.folder.attempt:
            self._note_settings_files()
        modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
        if any(module.startswith(TRAINERS) for module in modules) and not current.was_asked_for():
            log.warning(IN_A_TRAINER)

    def _note_settings_files(self) -> None:
        """They show as args.file.lr and so on. JSON is as often data, so a flag must name it."""
        parsed = self._run.folder.attempt.get("parsed", {})
        named = {Path(str(word)).name for word in [*parsed.values(), *sys.argv]}
        values: dict[Any, Any] = {}
        for name in sorted(read_in_project & self._run.folder.stored):
            is_named_json = name.endswith(".json") and Path(name).name in named
            if name.endswith((".yaml", ".yml")) or is_named_json:
                values |= _settings_in(ROOT / name)
        if values:
            self._line.note_values({"file": values})


def _settings_in(file: Path) -> dict[Any, Any]:
    with suppress(Exception):  # the script has a reader of its own, and this is only for display
        values = OmegaConf.to_container(OmegaConf.load(file))
        if isinstance(values, dict) and len(flatten(values)) <= MOST_SETTINGS:  # type: ignore[arg-type]
            return values
    return {}


@contextmanager
def _reading_stored_settings(own: OwnFiles) -> Iterator[None]:
    """In a replay or a sweep, a settings file of the project is read from the snapshot."""

    def open_stored(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if isinstance(file, str | os.PathLike) and not set(mode) & set("wax+"):
            path = os.path.abspath(os.fsdecode(file))
            stored = as_stored(Path(in_the_project(path)))
            if stored.is_relative_to(ROOT) and own.name_of(path) not in own.notes:
                file = stored
        return open_plainly(file, mode, *args, **options)

    def open_path(path: Path, *args: Any, **options: Any) -> Any:
        return open_stored(path, *args, **options)

    open_plainly = io.open
    with ExitStack() as stack:
        if replayed_project():
            stack.enter_context(patch.object(builtins, "open", open_stored))
            stack.enter_context(patch.object(io, "open", open_stored))
            stack.enter_context(patch.object(Path, "open", open_path))  # for Python 3.10
        yield


@contextmanager
def _telling_of_spawns(script: str) -> Iterator[None]:
    module: Any = importlib.import_module("torch.multiprocessing.spawn")
    start = module.start_processes

    def tell_and_start(fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **options: Any) -> Any:
        log.warning(SPAWNS.format(count=nprocs, script=script))
        return start(fn, args, nprocs, *more, **options)

    with (
        patch.object(module, "start_processes", tell_and_start),
        patch.object(torch.multiprocessing, "start_processes", tell_and_start),
    ):
        yield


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
