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
import sys
from typing import TYPE_CHECKING

from ._released import EarlierNames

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


# Modules that were released at another path, and can still be imported by it.
_HOMES = {
    "base": "errors files gpu_monitor hints plots signals text",
    "batching": "batches orders streams",
    "launch": "config config_source heap overrides replay sweep",
    "records": "code_files git inputs logs provenance redact snapshot summary",
    "run": "attempts best divergence profiling progress saver",
    "training": "build distributed frozen model muon parallel schedules seed tensors trackers",
}
MOVED = {
    f"{__name__}.{name}": f"{__name__}.{home}.{name}"
    for home, names in _HOMES.items()
    for name in names.split()
} | {
    f"{__name__}.history": f"{__name__}.records.metrics_file",
    f"{__name__}.run.rounds": f"{__name__}.run.loop",
    f"{__name__}.rundir": f"{__name__}.run.live_folder",
    f"{__name__}.state": f"{__name__}.run.tracked",
    f"{__name__}.stored": f"{__name__}.launch.restart",
    "hydra_plugins.halving": f"{__name__}.launch.halving",
}

sys.meta_path.insert(0, EarlierNames(sys.modules[__name__], MOVED))  # type: ignore[arg-type]
