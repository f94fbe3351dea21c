"""The toolbox, to call as you like. The machinery is in run/, launch/ and records/."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from utils._current import get_run as get_run
    from utils._experiment import experiment as experiment
else:

    def __getattr__(name: str) -> object:
        """These are imported on demand, so that a script pays only for the one that it uses."""
        homes = {"experiment": "._experiment", "get_run": "._current"}
        if name not in homes:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name], __name__), name)


# Modules that were released under another name, and can still be imported by it.
MOVED = {
    "utils.attempts": "utils.run.attempts",
    "utils.best": "utils.run.best",
    "utils.code_files": "utils.records.code_files",
    "utils.config": "utils.launch.config",
    "utils.config_source": "utils.launch.config_source",
    "utils.divergence": "utils.run.divergence",
    "utils.git": "utils.records.git",
    "utils.heap": "utils.launch.heap",
    "utils.history": "utils.records.metrics_file",
    "utils.inputs": "utils.records.inputs",
    "utils.logs": "utils.records.logs",
    "utils.overrides": "utils.launch.overrides",
    "utils.profiling": "utils.run.profiling",
    "utils.progress": "utils.run.progress",
    "utils.provenance": "utils.records.provenance",
    "utils.redact": "utils.records.redact",
    "utils.replay": "utils.launch.replay",
    "utils.rundir": "utils.run.live_folder",
    "utils.saver": "utils.run.saver",
    "utils.snapshot": "utils.records.snapshot",
    "utils.state": "utils.run.tracked",
    "utils.stored": "utils.launch.restart",
    "utils.summary": "utils.records.summary",
    "utils.sweep": "utils.launch.sweep",
}


class _MovedModules:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None  # an empty one will do, since it is replaced at once

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


sys.meta_path.append(_MovedModules())
