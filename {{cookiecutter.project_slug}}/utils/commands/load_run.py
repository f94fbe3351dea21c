"""`load_run`: a run's model, built by the run's own script. eval.py and predict.py use that too.

Training needs nothing of this. Those three need these functions in the script, and train.py imports
them all from parts.py:

load_data(cfg, shares, fitted) -> Data
build_model(cfg, info, device) -> (model, task)       `info` is the data's, as it was saved
make_batches(cfg, data, task, device) -> {split: Batches}
evaluate(cfg, model, task, batches, device) -> {name: score}

The script must also have given that info to `run.record_data`, and tracked that model as `model`.
For predict.py, the task needs `predict(model, inputs)`, and the info needs `read_inputs`; or the
task needs `sample(model, count, device)`. `load_run` needs only `build_model`.
"""

import importlib
import random
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from ..base.errors import UserError, require
from ..base.files import PACKAGE, ROOT
from ..records.changes import changed_outside_code, file_digest
from ..records.curves import curves_of
from ..records.finding import find_run, split_off_module, weights_file
from ..records.mending import trust_the_record
from ..records.migrate import import_model_tools
from ..records.provenance import changed_packages
from ..records.record import Row, RunRecord, script_of
from ..records.settings import key_with_role

NEEDS = {
    "eval.py": ("load_data", "build_model", "make_batches", "evaluate"),
    "predict.py": ("build_model",),
    "load_run": ("build_model",),
}


BUILD_IT_YOURSELF = (
    "this run's script has no build_model(), so build the model as the script does, and give it "
    "the run's weights: model = load_run(RUN).load_into(MyModel())"
)


def import_script(run: RunRecord, command: str, root: Path = ROOT) -> ModuleType:
    """Call this only once the command runs from the snapshot: today's script may not even load."""
    name = Path(script_of(run.sound_attempt))
    require((root / name).is_file(), f"this run was made by {name}, which is not in {root}")

    def check(lacking: list[str]) -> None:
        require(
            not lacking,
            f"{command} cannot use this run: its script, {name}, has no {'(), '.join(lacking)}(). "
            f"{PACKAGE}/commands/load_run.py says what is needed; checkpoints also open with "
            "torch.load.",
        )

    # First by its text, since importing a script that was not written for this may start training.
    text = (root / name).read_bytes()
    check([one for one in NEEDS[command] if one.encode() not in text and b"import *" not in text])
    sys.path.insert(0, str((root / name).parent))  # as when it was started
    script = importlib.import_module(".".join(name.with_suffix("").parts))
    check([one for one in NEEDS[command] if not hasattr(script, one)])
    check([] if run.has_data_info else ["run.record_data"])
    return script


def trained_model(
    script: ModuleType, cfg: Any, saved: dict[str, Any], info: dict[str, Any], device: Any
) -> tuple[Any, Any]:
    """The model with a checkpoint's weights, and its task."""
    from ..checkpoint import load_checkpoint, restore

    model, task = script.build_model(cfg, info | {"get_step": lambda: saved["step"]}, device)
    first = cfg.get(key_with_role("first weights"))
    if first and saved.get("run.frozen", {}).get("model"):  # the checkpoint leaves these out
        module = split_off_module(first)[1]
        named: dict[str, Any] = {"module": module} if module else {}
        named |= {"data_info": info} if "names" in info else {}
        tools = import_model_tools()
        tools.load_matching_weights(model, load_checkpoint(weights_file(first)), **named)
    restore(saved, model=model)
    return model, task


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
    def curves(self) -> dict[str, dict[float, float]]:
        """Each score's values by step, also those that the script only printed."""
        found = curves_of(RunRecord.read(self.path))
        return {one.name: dict(zip(one.steps, one.values, strict=True)) for one in found}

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
    if not record.has_loop:
        lack = UserError("this run has no weights, since its script has no loop of ours")
        return LoadedRun(record.path, OmegaConf.create(record.config), record.history(), {}, lack)
    saved = load_checkpoint(checkpoint_file(record, checkpoint))
    source = ROOT if current_code else verified_source(record.path, record.sound_attempt)
    cfg = stored_config(record, [])
    with _generators_kept(), _imports_from(source):
        built: Any
        try:
            script = import_script(record, "load_run", source)
        except UserError as error:
            built = error if record.has_data_info else UserError(BUILD_IT_YOURSELF)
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
