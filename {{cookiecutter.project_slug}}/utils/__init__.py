"""The template's machinery. You need not open it, and `python runs.py update` replaces it.

meters, checkpoint, device and memory_recorder are helpers that work alone.
callbacks and job start and end a job, for _experiment and _current.

run/       a live run: its loop, its tracked state and its checkpoints
launch/    from a command line to a job
records/   the format of a run's folder
runbook/   the commands of runs.py, eval.py and predict.py
batching/  train.py's batches
training/  models, optimizers, seeds and several processes
base/      errors, files, text, signals and pictures
configs/   the settings that every script has, unless the project's configs/ has the same file
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._current import get_run as get_run
    from ._experiment import experiment as experiment
else:

    def __getattr__(name: str) -> object:
        """These are imported on demand, so that a script pays only for the one that it uses."""
        homes = {"experiment": "._experiment", "get_run": "._current"}
        if name not in homes:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name], __name__), name)
