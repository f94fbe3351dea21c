"""How a job ends: whatever happens, its status is true and its exit code says so."""

import bdb
import logging
import multiprocessing
import os
import re
import signal
import sys
import traceback
from collections import ChainMap
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from .base import signals
from .base.errors import HINTS, OUT_OF_MEMORY, JobEnded, UserError, advice
from .base.text import short_path
from .callbacks import opened_folder
from .current import as_current
from .device import allowing_tf32
from .launch import heap, slurm
from .launch.config import fill_in, resolve
from .launch.entry import STARTER, STARTS_AGAIN
from .launch.overrides import escape
from .launch.replay import resume_line, runs_line
from .records import logs
from .records.inputs import held_weights
from .records.live_folder import RunFolder
from .records.record import RUN_FILE
from .records.redact import blank
from .records.settings import absent, flatten, key_with_role, table
from .records.summary import describe_scores
from .run import Run
from .state.divergence import Diverged
from .training import distributed
from .training.seed import set_deterministic

log = logging.getLogger(__name__)
Train = Callable[[DictConfig, Run], None]


def execute(train: Train, cfg: DictConfig) -> Any:
    """Call `train` in this job's folder. Returns the best validation score, or None."""
    hydra = HydraConfig.get()
    rank = distributed.get_rank()
    in_sweep = hydra.mode == RunMode.MULTIRUN
    pool = multiprocessing.parent_process() if in_sweep else None
    if pool and pool.pid:
        signals.end_with(pool.pid)
    who = f"[rank {rank}] " if rank else ""
    folder: RunFolder | None = None
    with ExitStack() as stack:
        stack.enter_context(
            logs.to_screen(f"[job {hydra.sweep.subdir}] {who}" if in_sweep else who, rank)
        )
        try:
            folder = opened_folder()
            stack.callback(folder.close)
            if not folder.is_training:
                length = "max_steps" if cfg.get("max_steps") or "epochs" not in cfg else "epochs"
                more = "" if _is_foreign(folder) else f"; more {length} extend it"
                if folder.path == Path(hydra.runtime.output_dir):  # or else it is reused
                    log.info(f"{short_path(folder.path)} is finished already{more}")
                logs.release()
            else:
                stack.enter_context(logs.to_file(folder.path / "train.log", who, rank))
                logs.release()
                _run(
                    train, cfg, folder, show_bar=not (pool or _is_foreign(folder) or _is_debugged())
                )
            _summarize(folder)
            distributed.leave()
            return folder.score
        except signals.Stopped as stop:
            if folder is not None:
                folder.end("interrupted")
                if not stop.signum:
                    log.info(f"paused at step {folder.data['step']}")
                    return distributed.leave()
                name = signal.Signals(stop.signum).name
                step = folder.data["step"]
                if _is_foreign(folder) and not folder.has_loop:
                    log.warning(f"stopped by {name}. {STARTS_AGAIN}\nTo start it again:")
                else:
                    log.warning(f"stopped by {name} at step {step}. To continue:")
                log.info(resume_line(folder.path))
                folder.close()
            _stop(stop.signum, in_pool=bool(pool))
        except (KeyboardInterrupt, bdb.BdbQuit):
            _abandon(folder)
        except (Exception, SystemExit) as error:
            if folder is None and in_sweep:
                _log_in_unopened_job(stack, Path(hydra.runtime.output_dir))
            plain = isinstance(error, UserError)
            message = str(error) if plain else f"{type(error).__name__}: {error}"
            known = (entry.mistakes or {} for key, entry in table().items() if key in cfg)
            if mistake := advice(message, dict(ChainMap(*known))):
                plain = True
                message = f"{mistake} ({error})"
            log.error(message, exc_info=not plain)
            if hint := advice(message, HINTS):
                parts = key_with_role("parts of a batch")
                is_split = parts in cfg and hint == OUT_OF_MEMORY
                log.error(f"{hint}; a higher {parts} may be set on resume" if is_split else hint)
            if re.search("Connection (closed|reset) by peer", message) and "gloo" in message:
                message = "another rank failed or was killed; see train.log"
            if folder is not None:
                folder.end("failed", error=blank(message).partition("\n")[0])
                if isinstance(error, Diverged):
                    _suggest_a_lower_rate(folder)
            if _is_debugged() and not plain:
                raise  # for a post-mortem
    # Hydra keeps this and goes on to the next job. Raised in the `except`, it would keep the first
    # error's traceback too, and with it the model.
    raise JobEnded(message) if in_sweep else SystemExit(1)


def _suggest_a_lower_rate(run: RunFolder) -> None:
    if steps := run.checkpoint_steps():
        settings = flatten(run.config).items()
        rates = {k: v for k, v in settings if re.search(r"(^|[._])lr(_|$)", k) and type(v) is float}
        lower = [f"{key}={rate / 3:.2g}" for key, rate in rates.items()] or ["KEY=VALUE"]
        line = runs_line("fork", run.path, "--step", str(steps[-1]), *lower)
        log.warning(f"to go on from the last checkpoint with a lower rate:\n{line}")


def _is_foreign(folder: RunFolder) -> bool:
    """A script that `runs.py start` runs has a display of its own, and may have no loop of ours."""
    return folder.attempt.get("script") == STARTER


def _is_debugged() -> bool:
    callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    return "bdb" in callers or "pydevd" in sys.modules


def _run(train: Train, cfg: DictConfig, folder: RunFolder, show_bar: bool) -> None:
    fill_in(cfg, absent(resolve(cfg)))
    fill_in(cfg, {key: escape(file) for key, file in held_weights(folder).items()})
    import_module("torch._dynamo")  # as any optimizer will; the heap is readied after big imports
    set_deterministic(cfg.deterministic)
    heap.prepare_for_job()
    with allowing_tf32(cfg.tf32), Run(cfg, folder, show_bar) as run, as_current(run):
        signals.stop_at_once(distributed.get_world_size() == 1)  # several must stop together
        train(cfg, run)


def _log_in_unopened_job(stack: ExitStack, path: Path) -> None:
    if not (path / RUN_FILE).exists() and distributed.is_main_process():
        stack.enter_context(logs.to_file(path / "train.log"))


def _summarize(folder: RunFolder) -> None:
    best = folder.data["best"]
    step = folder.data["step"]
    if best.get("step"):
        by = f"{'highest' if best['mode'] == 'max' else 'lowest'} {best['metric']}"
        log.info(f"best checkpoint: step {best['step']} of {step}, by {by}")
    else:
        log.info(f"finished at step {step}" if folder.has_loop else "finished")
    for split, scores in describe_scores(folder).items():
        log.info(f"  {split:5} {scores}")
    guess = folder.data.get("baselines", {}).get("val", {}).get(best["metric"])
    sign = 1 if best["mode"] == "max" else -1
    if guess is not None and folder.score is not None and sign * folder.score <= sign * guess:
        log.info("the model does no better than a constant guess")
    if count := len(folder.data.get("caveats", ())):
        log.info(f"the scores come with {count} caveat(s): {runs_line('show', folder.path)}")
    log.info(f"results in {short_path(folder.path)}")
    kept = "checkpoints/best.pt" if best.get("step") else "checkpoints/last.pt"
    names = [kept, "metrics.jsonl", "media/", "curves.png", "memory.png", "train.log", "source/"]
    log.info("  " + "  ".join(name for name in names if (folder.path / name).exists()))


def _stop(signum: int, in_pool: bool) -> NoReturn:
    try:
        if signum == signal.SIGTERM and distributed.is_main_process():
            slurm.requeue_if_preempted()
        signals.hand_on(signum)
    finally:
        with suppress(RuntimeError):  # the scheduler may have ended the other ranks by now
            distributed.leave()  # no rank exits before rank 0 has saved and requeued
    if in_pool:
        raise JobEnded("interrupted")  # an exit would make the pool kill workers as they save
    sys.exit(128 + signum)


def _abandon(folder: RunFolder | None) -> NoReturn:
    """A second Ctrl-C waits for nothing. The last whole checkpoint stands."""
    if folder is not None:
        folder.end("interrupted")
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(128 + signal.SIGINT)
