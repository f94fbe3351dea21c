"""`load_run`: a run's model in a notebook or another program, built by the run's own code."""

import random
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..base.errors import UserError, require
from ..base.files import ROOT
from ..records import Row, RunRecord, find_run
from ..records.changes import changed_outside_code, file_digest
from ..records.mending import trust_the_record
from ..records.provenance import changed_packages
from .script import import_script, trained_model


@dataclass
class LoadedRun:
    path: Path
    config: Any = field(repr=False)
    history: list[Row] = field(repr=False)  # the rows of metrics.jsonl
    checkpoint: dict[str, Any] = field(repr=False)
    _built: Any = field(repr=False)  # the model and the task, or why there are none

    @property
    def info(self) -> dict[str, Any]:
        """What was fitted to the data: classes, columns, statistics."""
        return self.checkpoint.get("data", {})

    @property
    def model(self) -> Any:
        return self._part(0)

    @property
    def task(self) -> Any:
        return self._part(1)

    def load_into(self, module: Any, name: str = "model") -> Any:
        """Give a module that you have built the weights that the run tracked under this name."""
        from ..checkpoint import restore_each
        from ..training.model import modules_in

        known = modules_in(self.checkpoint)
        require(name in self.checkpoint, f"the run tracked no {name}; it has {', '.join(known)}")
        restore_each(self.checkpoint, {name: module})
        return module

    def _part(self, index: int) -> Any:
        if isinstance(self._built, UserError):
            raise self._built
        return self._built[index]


def load_run(
    run: str | Path, checkpoint: str = "best", device: str = "cpu", current_code: bool = False
) -> LoadedRun:
    """The model in evaluation mode, with the config and the history. This runs the run's code."""
    import torch
    from omegaconf import OmegaConf

    from ..checkpoint import load_checkpoint
    from ..launch.replay import verified_source
    from ..launch.restart import checkpoint_file, stored_config

    record = find_run(run)
    trust_the_record(record)
    saved = load_checkpoint(checkpoint_file(record, checkpoint))
    source = ROOT if current_code else verified_source(record.path, record.sound_attempt)
    cfg = stored_config(record, [])
    with _generators_kept(), _imports_from(source):
        built: Any
        try:
            script = import_script(record, "load_run", source)
        except UserError as error:
            built = error
        else:
            built = trained_model(script, cfg, saved, saved["data"], torch.device(device))
            _warn_of_other_code(record, source, built[0].eval())
    return LoadedRun(record.path, OmegaConf.create(record.config), record.history(), saved, built)


@contextmanager
def _generators_kept() -> Iterator[None]:
    import numpy as np
    import torch

    python_state = random.getstate()
    numpy_state = np.random.get_state()
    cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(cards):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _imports_from(source: Path) -> Iterator[None]:
    """Inside, the project's module names mean those in `source`. None of them stays imported."""
    folders = (source, ROOT)
    names = {
        p.stem for f in folders for p in f.iterdir() if p.suffix == ".py" or any(p.glob("*.py"))
    }

    def take_out() -> dict[str, Any]:
        ours = [
            n for n, m in sys.modules.items() if n.split(".")[0] in names and _lies_in(m, folders)
        ]
        return {name: sys.modules.pop(name) for name in ours}

    modules = take_out()
    path = sys.path[:]
    finders = sys.meta_path[:]  # a snapshot may add an import hook
    dont_write_bytecode = sys.dont_write_bytecode
    sys.path[:] = [str(source), *(entry for entry in sys.path if Path(entry).resolve() != ROOT)]
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        take_out()
        sys.modules.update(modules)
        sys.path[:] = path
        sys.meta_path[:] = finders
        sys.dont_write_bytecode = dont_write_bytecode


def _lies_in(module: Any, folders: tuple[Path, ...]) -> bool:
    """A folder named datasets/ need not be the package of that name."""
    places = [getattr(module, "__file__", None) or "", *getattr(module, "__path__", ())]
    ours = (Path(place) for place in places if "-packages" not in place)
    return any(place.is_relative_to(folder) for place in ours for folder in folders)


def _warn_of_other_code(run: RunRecord, source: Path, model: Any) -> None:
    changes = changed_outside_code(run)
    if packages := changed_packages(run.path):
        changes.append(f"packages differ ({'; '.join(packages)})")
    files = {getattr(sys.modules.get(type(m).__module__), "__file__", "") for m in model.modules()}
    for file in (Path(file) for file in files if Path(file or "").is_relative_to(source)):
        for name in re.findall(r"^ +(?:from|import) ([\w.]+)", file.read_text("utf-8"), re.M):
            stem = name.replace(".", "/")
            for late in [*source.glob(f"{stem}.py"), *source.glob(f"{stem}/*.py")]:
                if file_digest(late) != file_digest(ROOT / late.relative_to(source)):
                    changes.append(f"{name} has changed, and {file.name} imports it only later")
    for change in changes:
        warnings.warn(f"since {run.path.name} was trained, {change}", stacklevel=3)
