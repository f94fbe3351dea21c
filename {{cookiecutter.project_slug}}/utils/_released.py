"""Keeps the import paths and names of earlier releases working. Today's code uses none of them."""

import importlib
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any


def _module(name: str) -> Any:
    return importlib.import_module(f".{name}", __package__)


def rank_runs(folders: Sequence[Path]) -> tuple[str, bool]:
    return _module("records.ranking").closing_table(folders)


class LossWatch:
    """`StepMeters` for a loss alone."""

    def __init__(self, steps_between_checks: int, device: Any) -> None:
        self._meters = _module("run.step_meters").StepMeters(device)

    def note(self, step: int, running_total: Any) -> None:
        self._meters.step = step
        self._meters.update(loss=running_total)

    def check(self) -> None:
        _module("run.divergence").check_loss(self._meters.take_non_finite().get("loss"))


def _harmless() -> set[str]:
    table = _module("records.settings").table()
    return {key.partition(".")[0] for key, entry in table.items() if entry.resume == "free"} - {
        "args",
        "start",
    }


# By module, the names that it no longer defines, and what makes each.
NAMES: dict[str, dict[str, Callable[[], Any]]] = {
    "records": {"HARMLESS": _harmless},
    "records.settings": {
        "HARMLESS": _harmless,
        "REPEATS": lambda: _module("records.settings").repeats(),
    },
    "records.summary": {"rank_runs": lambda: rank_runs},
    "run.divergence": {"LossWatch": lambda: LossWatch},
    "run.loop": {"Loop": lambda: _module("run.loop").Run},
}


def _released_name(module: str, name: str) -> Any:
    if name not in NAMES[module]:
        raise AttributeError(f"module '{__package__}.{module}' has no attribute {name!r}")
    return NAMES[module][name]()


class EarlierNames:
    """An import hook. It comes first, or a moved package's modules would be loaded twice."""

    def __init__(self, package: ModuleType, moved: dict[str, str]) -> None:
        self._package, self._moved = package, moved

    def find_spec(self, name: str, path: Any = None, _target: object = None) -> ModuleSpec | None:
        prefix = f"{self._package.__name__}."
        if sys.modules.get(prefix[:-1]) is not self._package:  # a run's snapshot is being loaded
            return None
        if name == "hydra_plugins":  # which exists only if a plugin is installed
            return PathFinder.find_spec(name) or ModuleSpec(name, None, is_package=True)
        is_ours = getattr(sys.modules.get("runbook"), "__name__", "") == f"{prefix}runbook"
        target = prefix + name if is_ours and name.startswith("runbook.") else self._moved.get(name)
        if target:
            return ModuleSpec(name, self, loader_state=target)  # type: ignore[arg-type]
        if name.startswith(prefix) and name.removeprefix(prefix) in NAMES:
            return _with_released_names(PathFinder.find_spec(name, path), name.removeprefix(prefix))
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None  # an empty one will do, since it is replaced at once

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def _with_released_names(spec: Any, name: str) -> ModuleSpec:
    def create_module(spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = partial(_released_name, name)
        return module

    spec.loader.create_module = create_module
    return spec
