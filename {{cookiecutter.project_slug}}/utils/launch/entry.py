"""The script that was started: where its config is, and what it does at its first import.

Every start loads this file before Hydra and torch, so it imports little.
"""

import os
import signal
import sys
import traceback
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NoReturn

from ..base import signals
from ..base.files import CONFIGS, PACKAGE, ROOT
from . import heap

INLINE = CONFIGS / "_inline"  # stands for the config of a script that has no YAML file
STARTER = "runs.py"  # the entry script of a job that `runs.py start` began
STARTS_ITS_OWN_JOB = "this script starts a job by itself; run it with `python`, not `runs.py start`"
THREE_LINES = f"""\
  from {PACKAGE} import get_run
  loader = get_run().loader(DataLoader(...))
  for epoch in get_run().epochs(range(epochs), model=model, optimizer=optimizer):"""
STARTS_AGAIN = (
    "This run has come to no loop of ours, so its script starts again from the beginning, unless "
    "it loads a checkpoint of its own. A script with these three lines goes on from where it was "
    f"stopped:\n{THREE_LINES}"
)
HASH_SEED = "PYTHONHASHSEED"


def started_script() -> Path:
    return Path(getattr(sys.modules["__main__"], "__file__", "")).resolve()


def name_in_project(script: Path) -> str:
    return script.relative_to(ROOT).as_posix() if script.is_relative_to(ROOT) else str(script)


def is_sweep() -> bool:
    return bool({"-m", "--multirun"} & {*sys.argv})


def config_called(name: str, script: Path) -> Path:
    """What `@experiment(name)` means: a YAML file beside the script, or else one in configs/."""
    name = name.removesuffix(".yaml")
    is_beside = (script.parent / f"{name}.yaml").is_file()
    return (script.parent if is_beside else ROOT / "configs") / name


def become(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Replace this process, so that signals and the exit status are the command's own."""
    sys.stdout.flush()
    if sys.platform == "win32":  # exec there returns to the shell while the command still runs
        import subprocess

        process = subprocess.Popen(command, env=env)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # it reaches the command too, which saves
        sys.exit(process.wait())
    os.execve(command[0], list(command), env)


def fix_hash_seed() -> None:
    """Make the order of a set of strings the same in every process.

    Python reads the variable only as it starts, so the command is started again with it.
    """
    if not os.environ.get(HASH_SEED) and _was_started_plainly():
        become([sys.executable, *sys.orig_argv[1:]], os.environ | {HASH_SEED: "0"})


def _was_started_plainly() -> bool:
    """A debugger, a profiler or a program that runs the script would be lost in a new start."""
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    outermost = next(f for f in reversed(frames) if f.f_globals.get("__name__") != "runpy")
    files = {Path(name).resolve() for name in (outermost.f_code.co_filename, sys.argv[0])}
    return files == {started_script()} and not (sys.gettrace() or sys.getprofile())


def recorded_hash_seed() -> dict[str, str | None]:
    """For the environment of a replay."""
    return {HASH_SEED: os.environ[HASH_SEED]} if os.environ.get(HASH_SEED) else {}


def is_imported_by_the_script() -> bool:
    """Whether the module that calls this is being imported by the script that was started."""
    callers = traceback.walk_stack(sys._getframe(2))
    modules = (frame.f_globals.get("__name__", "") for frame, _ in callers)
    importer = next((m for m in modules if m != PACKAGE and not m.startswith("importlib")), None)
    script = started_script()  # a notebook has none
    return importer == "__main__" and script.is_file() and script.is_relative_to(ROOT)


@cache
def start_early() -> None:
    """Only the first call counts, so a script that `runs.py start` runs cannot undo its job."""
    fix_hash_seed()
    signals.exit_at_once()
    main = sys.modules["__main__"]
    if not getattr(main, "__package__", None):  # a replay names the script by its file
        main.__package__ = ".".join(Path(name_in_project(started_script())).parts[:-1])
    if not is_sweep():
        heap.pause_collector()
