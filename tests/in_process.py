"""Runs a script's text on the real core, without Hydra, a snapshot or a process of its own.

The script sees `run`, `cfg` and `reach`. An attempt ends early at `stop_at_step`, or at the nth
call of `reach()`, where it is "killed": nothing is saved, as after SIGKILL.
test_generated_loops.py holds these stand-ins against real processes and signals.
"""

import gc
import io
import json
import logging
import os
import re
import shutil
import signal
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from omegaconf import OmegaConf
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from utils import checkpoint
from utils.base import signals
from utils.base.errors import UserError
from utils.base.files import ROOT, try_lock
from utils.records.checkpoint_file import differing_entries, read_checkpoint
from utils.records.live_folder import RunFolder
from utils.run import Run
from utils.state.interpreter import announce_torch_saves

BASE = OmegaConf.load(ROOT / "utils/configs/base.yaml")
del BASE["hydra"], BASE["defaults"]
SETTINGS = {"device": "cpu", "log_every": 3, "best": {"metric": None, "mode": "min"}}


@dataclass
class Outcome:
    folder: Path
    status: str = "finished"
    said: list[str] = field(default_factory=list)  # every line of the log
    warnings: list[str] = field(default_factory=list)
    variables: dict = field(default_factory=dict)  # the script's globals at its end
    reached: int = 0
    printed: str = ""

    @property
    def cwd(self):
        return self.folder.with_name(f"{self.folder.name}_cwd")

    @property
    def record(self):
        return json.loads((self.folder / "run.json").read_text())

    @property
    def rows(self):
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    @property
    def start_step(self):
        return self.record["attempts"][-1]["start_step"]

    def load(self, name="last"):
        return checkpoint.load_checkpoint(self.folder / "checkpoints" / f"{name}.pt")


class _Heard(logging.Handler):
    def __init__(self, outcome):
        super().__init__()
        self.outcome = outcome

    def emit(self, record):
        self.outcome.said.append(record.getMessage())
        if record.levelno >= logging.WARNING:
            self.outcome.warnings.append(record.getMessage())


def _open(path, fork):
    path.mkdir(parents=True, exist_ok=True)
    data = {"format": 1, "status": "failed", "id": "0", "step": 0, "metrics": {}, "attempts": []}
    data |= {"best": {"metric": None, "mode": None}}
    if (path / "run.json").exists():
        data = json.loads((path / "run.json").read_text())
    folder = RunFolder(path, data, try_lock(path / ".lock"))
    start = max([0, *folder.checkpoint_steps()])
    facts = {"start_step": start, "changes": [], "inputs": {}, "devices": [], "log_start": 0}
    (path / "config.yaml").write_text("{}")
    folder.add_attempt(facts | ({"fork": {"parent": "", "changed": fork}} if fork else {}), {})
    return folder


def attempt(text, path, kill_at=None, signal_at=None, fork=None, **settings):
    """Errors other than a stop or the kill come through. `fork` has what a fork changes."""
    outcome = Outcome(path)
    folder = _open(path, fork)
    outcome.cwd.mkdir(exist_ok=True)
    start = os.getcwd()
    os.chdir(outcome.cwd)
    printed = io.StringIO()
    cfg = OmegaConf.merge(BASE, SETTINGS, settings)
    announce_torch_saves()
    run = Run(cfg, folder, show_bar=False)

    def reach():
        outcome.reached += 1
        if outcome.reached == signal_at:
            signals.received.append(signal.SIGTERM)
        if outcome.reached == kill_at:
            raise KeyboardInterrupt  # on which a run saves nothing

    heard = _Heard(outcome)
    level = logging.root.level
    script = path.with_suffix(".py")
    script.write_text(text)
    gc.freeze()  # as a job does with its imports
    logging.root.addHandler(heard)
    logging.root.setLevel(logging.INFO)
    variables = {"__name__": "__main__", "run": run, "cfg": cfg, "reach": _Hidden(reach)}
    outcome.variables = variables
    try:
        with (
            mock.patch("utils.run.lifetime.Lifetime._draw"),
            mock.patch("utils.run.lifetime.MemoryRecorder"),
            mock.patch("utils.state.code_watch.CodeWatch.look", lambda self: None),
            mock.patch("os.fsync"),
            torch.enable_grad(),
            redirect_stdout(printed),
        ):
            _execute(run, compile(text, str(script), "exec"), variables)
    except (signals.Stopped, KeyboardInterrupt):
        outcome.status = "interrupted"
        folder.end("interrupted")
    except UserError:
        folder.end("failed")
        raise
    finally:
        run._clock.store.state.saver._thread.shutdown()
        logging.root.removeHandler(heard)
        logging.root.setLevel(level)
        signals.received.clear()
        _end_workers()
        gc.unfreeze()
        folder.close()
        os.chdir(start)
        outcome.printed = printed.getvalue()
    return outcome


def _end_workers():
    """As the end of a process would. Left to the collector, each would be waited for for 5 s."""
    for one in gc.get_objects():
        if type(one) is _MultiProcessingDataLoaderIter:
            one._shutdown_workers()


def _execute(run, code, variables):
    with run:
        exec(code, variables)


class _Hidden(logging.Filter):
    """A run passes over what belongs to logging, and so does not save the count of calls."""

    def __init__(self, function):
        self.function = function

    def __call__(self):
        self.function()


def differences(first, second):
    """Between two finished runs: their rows, media, and best and last checkpoints."""
    assert first.rows, "there is nothing to compare"
    found = [] if first.rows == second.rows else ["metrics.jsonl"]
    media = ({f.name: f.read_bytes() for f in x.folder.glob("media/*")} for x in (first, second))
    found += [] if next(media) == next(media) else ["media"]
    for name in ("last", "best") if first.record["best"].get("step") else ("last",):
        states = (read_checkpoint(x.folder / f"checkpoints/{name}.pt") for x in (first, second))
        found += [f"{name}.pt: {entry}" for entry in differing_entries(*states)]
    return found


def copy_as_a_fork(parent, path):
    """As `runs.py fork` leaves it. The new run works in a folder of its own."""
    shutil.copytree(parent.folder, path, symlinks=True)
    (path / "run.json").write_text(json.dumps(parent.record | {"works_apart": True}))


def files_of(outcome):
    """What the script has left in its working folder, by names without their time stamps."""
    top = outcome.folder / "files" if outcome.record.get("works_apart") else outcome.cwd
    files = sorted(file for file in top.rglob("*") if file.is_file())
    return [
        (
            re.sub(r"\d{12,}", "STAMP", file.relative_to(top).as_posix()),
            repr(read_checkpoint(file)) if file.suffix == ".pt" else file.read_bytes(),
        )
        for file in files
    ]
