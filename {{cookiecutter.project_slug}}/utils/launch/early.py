"""What an entry script does at its first import, before it has spent seconds on loading torch."""

import sys
import traceback
from functools import cache
from pathlib import Path

from ..base import signals
from ..base.files import PACKAGE, ROOT
from . import _hash_seed, heap
from .entry import is_sweep, name_in_project, started_script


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
    _hash_seed.fix()
    signals.exit_at_once()
    main = sys.modules["__main__"]
    if not getattr(main, "__package__", None):  # a replay names the script by its file
        main.__package__ = ".".join(Path(name_in_project(started_script())).parts[:-1])
    if not is_sweep():
        heap.pause_collector()
