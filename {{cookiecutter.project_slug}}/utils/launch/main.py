"""Starting train.py. Import this first: its last lines act before the slow imports."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from utils import signals
from utils.errors import JobEnded, UserError, plain_errors
from utils.files import ROOT
from utils.launch import config_source, heap, sweep
from utils.launch.overrides import prepare_arguments


def _is_sweep() -> bool:
    return bool({"-m", "--multirun"} & {*sys.argv})


def _ends_a_sweep(error: BaseException) -> bool:
    """Whether this is a job's failure or a stop, which the ranking covers, and not a bug."""
    if type(error).__name__ == "TerminatedWorkerError" and not signals.received:
        print("error: a job was killed (out of memory?), so joblib ended the rest", file=sys.stderr)
        return True
    no_result = isinstance(error, JobEnded) or "No trials are completed" in str(error)
    return no_result or bool(signals.received)


def _add_argument(parser: argparse.ArgumentParser, *names: Any, **options: Any) -> Any:
    """Python 3.14 rejects the help of one of Hydra 1.3's flags, which is not a string."""
    if not isinstance(options.get("help") or "", str):
        options["help"] = "Install or uninstall shell completion"
    return super(argparse.ArgumentParser, parser).add_argument(*names, **options)


def launch(main: Callable[[], object]) -> None:
    """Run a `hydra.main` function, with values quoted for it and its errors in plain words."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors, not print them
    logging.raiseExceptions = False  # a full disk or a closed pipe is no reason for a traceback
    warnings.filterwarnings("error", "Callback .* raised")
    if sys.version_info >= (3, 14):
        argparse.ArgumentParser.add_argument = _add_argument
    with plain_errors():
        sys.argv[1:] = prepare_arguments(sys.argv[1:], _is_sweep())
        sweep.check_plugins(sys.argv)
        config_source.register()
        folder = sweep.frozen_folder()
        try:
            main()
        except (HydraException, OmegaConfBaseException) as error:
            message = str(error).partition("\nConfig search path")[0].strip()
            if "To append to your config" in message:
                message = message.splitlines()[0] + " There is no such setting; see --help."
                message += " Choose a reader with data=NAME." * ("'data." in message)
            cause = error.__cause__ if isinstance(error.__cause__, UserError) else None
            raise cause or UserError(message) from error
        except (Exception, SystemExit) as error:
            if "Config group override must be" in str(error):
                fix = "choose a file in its folder, such as scheduler=constant, or leave it out"
                raise UserError(f"a config group cannot be null or a number; {fix}") from error
            if folder is None or not _ends_a_sweep(error):
                raise
            sys.exit(sweep.conclude(folder) or 1)
        if folder is not None:
            sys.exit(sweep.conclude(folder))


_script = getattr(sys.modules["__main__"], "__file__", None)
if _script and Path(_script).resolve() == ROOT / "train.py":
    signals.exit_at_once()
    if not _is_sweep():
        heap.pause_collector()
    elif sweep.frozen_folder() is None:
        # Hydra gets only as far as the FreezeSweep callback, which restarts from the snapshot.
        launch(hydra.main(str(ROOT / "configs"), "train", version_base="1.3")(lambda cfg: None))
