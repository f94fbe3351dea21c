"""The template's machinery. You need not open it, and `python runs.py update` replaces it.

meters, checkpoint, device and memory_recorder are helpers that work alone.

A script gets its run from decorator (`@experiment`) or from current (`get_run()`). Around it,
callbacks and attempts start the job, and job records how it ended.

run/       what a script calls: the run, its clock, loops, loader, scores and progress
state/     what a checkpoint holds, and the checks of a resume
launch/    from a command line to a process: settings, scripts, sweeps and Slurm
records/   the format of a run's folder
commands/  the commands of runs.py, eval.py and predict.py
batching/  train.py's batches
training/  models, optimizers, seeds and several processes
base/      errors, files, text, signals and pictures
configs/   the settings that every script has, unless the project's configs/ has the same file
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .current import get_run as get_run
    from .decorator import experiment as experiment
else:

    def __getattr__(name: str) -> object:
        """These are imported on demand, so that a script pays only for the one that it uses."""
        homes = {"experiment": ".decorator", "get_run": ".current"}
        if name not in homes:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name], __name__), name)
