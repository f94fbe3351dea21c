"""What eval.py and predict.py need from the script that made a run.

Training needs none of it. train.py imports all four functions from parts.py:

load_data(cfg, shares, fitted) -> Data
build_model(cfg, info, device) -> (model, task)       `info` is the data's, as it was saved
make_batches(cfg, data, task, device) -> {split: Batches}
evaluate(cfg, model, task, batches, device) -> {name: score}

The script must also have given that info to `run.record_data`, and tracked that model as `model`.
For predict.py, the task needs `predict(model, inputs)`, and the info needs `read_inputs`; or the
task needs `sample(model, count, device)`. `load_run` needs only `build_model`.
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from ..base.errors import require
from ..base.files import PACKAGE, ROOT
from ..records import RunRecord
from ..records.finding import split_off_module, weights_file
from ..records.migrate import import_model_tools
from ..records.record import script_of
from ..records.settings import key_with_role

NEEDS = {
    "eval.py": ("load_data", "build_model", "make_batches", "evaluate"),
    "predict.py": ("build_model",),
    "load_run": ("build_model",),
}


def import_script(run: RunRecord, command: str, root: Path = ROOT) -> ModuleType:
    """Call this only once the command runs from the snapshot: today's script may not even load."""
    name = Path(script_of(run.sound_attempt))
    require((root / name).is_file(), f"this run was made by {name}, which is not in {root}")

    def check(lacking: list[str]) -> None:
        require(
            not lacking,
            f"{command} cannot use this run: its script, {name}, has no {'(), '.join(lacking)}(). "
            f"{PACKAGE}/runbook/script.py says what is needed; checkpoints also open with "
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
