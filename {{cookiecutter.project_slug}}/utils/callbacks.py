"""Hydra callbacks that fill each output directory.

Hydra turns an exception in a callback into a warning, so errors here either exit or are handed
to the job. torch is imported late, since the process that freezes a sweep does not need it.
"""

import copy
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from .base import signals
from .base.errors import plain_errors, require
from .base.files import writing
from .launch import sweep
from .launch.config import (
    check_config,
    check_nothing_is_ignored,
    config_folder,
    declared_in,
    more_config_folders,
)
from .launch.config_source import inline_overrides
from .launch.entry import name_in_project, recorded_hash_seed, started_script
from .launch.overrides import escape, pinned, search_path
from .launch.own_code import keep_the_runs_code, keep_the_sweeps_code
from .records import logs
from .records.finding import check_place, claim_stamped_folder
from .records.snapshot import place_of
from .records.written import check_names_are_free, note_new_files

if TYPE_CHECKING:
    from .records.live_folder import RunFolder

_opened: "list[RunFolder | BaseException]" = []


def opened_folder() -> "RunFolder":
    """The folder that `RecordRun` opened for this job, or the reason why it did not."""
    require(_opened, "the RecordRun callback did not run; put `base` in the config's defaults")
    outcome = _opened.pop()
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _own_folder(node: DictConfig) -> Path:
    """A name made from the time gets a folder to itself. Any other names one exact folder."""
    unresolved: Any = OmegaConf.to_container(node)
    path = Path(str(node.dir)).absolute()
    if "${now:" in str(unresolved["dir"]):
        return claim_stamped_folder(path)
    check_place(str(node.dir))
    check_names_are_free(path)
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
    return path


class FreezeSweep(Callback):
    """Restarts a sweep from a snapshot, so that later edits reach none of its jobs."""

    def __init__(self) -> None:
        self.directory = os.getcwd()

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with plain_errors():
            if sweep.frozen_folder() is None:
                sweep.check_launch()
                keep_the_sweeps_code(Path(str(config.hydra.sweep.dir)).absolute())
                check_nothing_is_ignored(config)
                sweep.freeze(_own_folder(config.hydra.sweep), config)
            sweep.prepare(config)

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        if config.hydra.mode == RunMode.MULTIRUN:  # under Slurm
            os.chdir(self.directory)  # relative paths mean what they did on the command line
            with read_write(config.hydra):
                config.hydra.runtime.cwd = self.directory  # as does to_absolute_path()
                if "halving" in config.hydra.sweeper._target_:  # launchers number each round anew
                    job = config.hydra.job
                    number = int(config.hydra.sweep.subdir)
                    if job.id == str(job.num):
                        job.id = str(number)
                    job.num = number
            HydraConfig.instance().set_config(config)


class RecordRun(Callback):
    """Checks the config, then writes source/, command.sh, requirements.txt and run.json."""

    def __init__(self) -> None:
        # These are read here, since a Slurm job has another __main__ and command line.
        self.script = started_script()
        self.has_config_name = any(word.startswith(("-cn", "--config-n")) for word in sys.argv)
        self.has_config_path = any(word.startswith(("-cp", "--config-p")) for word in sys.argv)

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        from .training import distributed

        with plain_errors():
            HydraConfig.instance().set_config(copy.deepcopy(config))  # for ${hydra:...} in settings
            if "${now:" not in str(OmegaConf.to_container(config.hydra.run)):
                folder = Path(str(config.hydra.run.dir)).absolute()
                keep_the_runs_code(folder, config.hydra.overrides.task)
            if pid := signals.sweeps_process():  # which has chosen the folder; refusals go there
                signals.end_with(pid)
                return
            launch = config.hydra.runtime.choices.get("launch")
            require(launch is None, f"launch={launch} is for sweeps; add -m")
            check_config(config)
            store = distributed.join()

            def choose_folder() -> str:
                if store is not None and store.check(["folder"]):  # torchrun restarted us
                    return store.get("folder").decode()
                folder = str(_own_folder(config.hydra.run))
                if store is not None:
                    store.set("folder", folder)
                return folder

            config.hydra.run.dir = escape(distributed.on_main(choose_folder))

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        from .state.interpreter import announce_torch_saves
        from .training import distributed

        signals.catch()
        try:
            distributed.join()
            if signals.received and distributed.get_world_size() == 1:
                raise signals.Stopped(signals.pending())
            with logs.held():
                folder = distributed.on_main(lambda: self._open(config))
            announce_torch_saves()
            note_new_files(folder.path if folder.is_training else None)
            _opened.append(folder)
        except (Exception, signals.Stopped) as error:
            _opened.append(error)

    def _open(self, config: DictConfig) -> "RunFolder":
        from .attempts import Launch, open_run
        from .training import distributed

        path = Path(config.hydra.runtime.output_dir)
        sweep.check_job(config, path)
        settings = check_config(config)
        whole: Any = OmegaConf.to_container(config)
        overrides = whole["hydra"]["overrides"]["task"]
        groups = whole["hydra"]["runtime"]["choices"]
        name = config.hydra.job.config_name
        configs = config_folder(config)
        args = [f"--config-name={name}"] if self.has_config_name else []
        args += [override for override in overrides if not override.startswith("launch=")]
        facts = {
            "cwd": config.hydra.runtime.cwd,
            "script": name_in_project(self.script),
            "config": (place_of(configs) / name).as_posix(),
            "folder": str(path),
            "args": args,
            "pinned": pinned(whole, settings, str(path)),
            "defaults": inline_overrides(),
            "declares_max_steps": "max_steps" in declared_in(configs / name, without=["base"]),
            "environment": search_path() | recorded_hash_seed(),
            "choices": {group: choice for group, choice in groups.items() if group in config},
            "processes": distributed.get_world_size(),
            "nodes": distributed.count_nodes(),
        }
        # Hydra would write these three before anyone could refuse a wrong folder.
        files = {"hydra.yaml": {"hydra": whole.pop("hydra")}, "overrides.yaml": overrides}
        files["config.yaml"] = whole
        launch = Launch(facts, files, configs, more_config_folders(config), self.has_config_path)
        return open_run(path, settings, launch)
