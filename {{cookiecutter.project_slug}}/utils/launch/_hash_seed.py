"""Makes the order of a set of strings the same in every process."""

import os
import sys
import traceback
from pathlib import Path

from ._become import become
from .entry import started_script

VARIABLE = "PYTHONHASHSEED"


def fix() -> None:
    """Python reads the variable only as it starts, so the command is started again with it."""
    if not os.environ.get(VARIABLE) and _was_started_plainly():
        become([sys.executable, *sys.orig_argv[1:]], os.environ | {VARIABLE: "0"})


def _was_started_plainly() -> bool:
    """A debugger, a profiler or a program that runs the script would be lost in a new start."""
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    outermost = next(f for f in reversed(frames) if f.f_globals.get("__name__") != "runpy")
    files = {Path(name).resolve() for name in (outermost.f_code.co_filename, sys.argv[0])}
    return files == {started_script()} and not (sys.gettrace() or sys.getprofile())


def recorded() -> dict[str, str | None]:
    """For the environment of a replay."""
    return {VARIABLE: os.environ[VARIABLE]} if os.environ.get(VARIABLE) else {}
