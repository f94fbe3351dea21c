"""Running an entry script's Hydra function, and putting what goes wrong in plain words."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from ..base import signals
from ..base.errors import JobEnded, UserError, did_you_mean, plain_errors, require
from ..base.files import ROOT
from ..base.text import key_of
from . import config_source, halving, local, slurm, sweep
from .entry import fix_hash_seed, is_sweep
from .overrides import parse_override, prepare_arguments


def start_job(task: Callable[[Any], Any], config: Path) -> None:
    main = hydra.main(str(config.parent), config.name, version_base="1.3")(task)
    fix_hash_seed()  # for a script that leaves the import of `experiment` to another module
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors, not print them
    logging.raiseExceptions = False  # a full disk or a closed pipe is no reason for a traceback
    warnings.filterwarnings("error", module="hydra.*callbacks")  # which makes errors into warnings
    if sys.version_info >= (3, 14):
        argparse.ArgumentParser.add_argument = _add_argument
    with plain_errors():
        for place in (ROOT, Path.cwd()):
            require(
                "${" not in str(place),
                f"Hydra takes the ${{ in {place} for the start of a reference to a setting; "
                "rename that folder",
            )
        sys.argv[1:] = prepare_arguments(sys.argv[1:], is_sweep())
        is_asking = any(word.startswith(("--cfg", "--info")) for word in sys.argv)
        require(not (is_asking and is_sweep()), "--cfg and --info show one job; leave out -m")
        sweep.check_plugins(sys.argv)
        config_source.register()
        halving.register()
        local.register()
        folder = sweep.frozen_folder() if is_sweep() else None
        try:
            main()
        except (HydraException, OmegaConfBaseException) as error:
            raise _in_plain_words(error) from error
        except (Exception, SystemExit) as error:
            if isinstance(error, ValueError):
                _check_group_choices()
            if folder is None or not _ends_a_sweep(error, folder):
                raise
            sys.exit(sweep.conclude(folder) or 1)
        if folder is not None:
            sys.exit(sweep.conclude(folder))


def _in_plain_words(error: Exception) -> UserError:
    cause = error.__cause__
    if isinstance(cause, UserError):
        return cause
    if isinstance(cause, ConfigAttributeError | ConfigKeyError):
        key = str(cause.full_key)
        group = key.partition(".")[0]
        choices = ", ".join(config_source.choices(group))
        hint = f" Or choose another {group}= ({choices})." if choices else ""
        if hasattr(local.LocalConf, key):
            hint = f" The launcher's is hydra.launcher.{key}."
        return UserError(f"there is no setting {key!r}; see --help.{hint}")
    if isinstance(error, MissingConfigException) and error.options:
        missing = str(error.missing_cfg_file)
        hint = did_you_mean(missing.rpartition("/")[2], error.options)
        return UserError(
            f"Could not find {missing!r}{hint}; choose from {', '.join(error.options)}"
        )
    return UserError(str(error).strip())


def _check_group_choices() -> None:
    """Hydra meets a choice that is not a name with a bare ValueError."""
    for argument in sys.argv[1:]:
        group = key_of(argument)
        if "=" in argument and "," not in argument and (choices := config_source.choices(group)):
            require(
                isinstance(parse_override(argument)[1], str | list),
                f"{argument}: a config group cannot be null or a number; choose a file in its "
                f"folder, such as {group}={choices[0]}, or leave it out",
            )


def _ends_a_sweep(error: BaseException, folder: Path) -> bool:
    """Whether this is a job's failure or a stop, which the ranking covers, and not a bug."""
    if signals.received or isinstance(error, JobEnded) or slurm.left_no_result(error):
        return True
    return isinstance(error, ValueError) and sweep.all_failed(folder)  # Optuna has no best trial


def _add_argument(parser: argparse.ArgumentParser, *names: Any, **options: Any) -> Any:
    """Python 3.14 rejects the help of one of Hydra 1.3's flags, which is not a string."""
    if not isinstance(options.get("help") or "", str):
        options["help"] = "Install or uninstall shell completion"
    return super(argparse.ArgumentParser, parser).add_argument(*names, **options)
