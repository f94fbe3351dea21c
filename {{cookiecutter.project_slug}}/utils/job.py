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
from .base.errors import HINTS, OUT_OF_MEMORY, CannotResume, JobEnded, UserError, advice
from .base.text import format_value, short_path
from .callbacks import opened_folder
from .current import as_current
from .device import allowing_tf32
from .launch import heap, slurm
from .launch.config import fill_in, resolve
from .launch.entry import STARTS_AGAIN
from .launch.overrides import escape
from .launch.replay import resume_line, runs_line
from .launch.sameness import with_ways_on
from .records import logs
from .records.curves import curves_of, named, own_choice, score_of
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


def execute(train: Train, cfg: DictConfig, is_foreign: bool = False) -> Any:
    """Call `train` in this job's folder. Returns the best validation score, or None.

    A foreign script is one that `runs.py start` runs. It has a display and a logging of its own,
    and may have no loop of ours.
    """
    hydra = HydraConfig.get()
    rank = distributed.get_rank()
    is_a_slurm_job = hydra.mode == RunMode.MULTIRUN  # Hydra itself runs it, and takes its result
    in_sweep = is_a_slurm_job or signals.sweeps_process() is not None
    who = f"[rank {rank}] " if rank else ""
    job = f"[job {hydra.sweep.subdir}] " if in_sweep else ""
    folder: RunFolder | None = None
    with ExitStack() as stack:
        stack.enter_context(logs.to_screen(job + who, rank, only_ours=is_foreign))
        try:
            folder = opened_folder()
            stack.callback(folder.close)
            if not folder.is_training:
                length = "max_steps" if cfg.get("max_steps") or "epochs" not in cfg else "epochs"
                more = "" if is_foreign else f"; more {length} extend it"
                if folder.path == Path(hydra.runtime.output_dir):  # or else it is reused
                    log.info(f"{short_path(folder.path)} is finished already{more}")
                logs.release()
            else:
                stack.enter_context(logs.to_file(folder.path / "train.log", who, rank))
                logs.release()
                is_side_by_side = in_sweep and hydra.launcher.get("n_jobs", 1) > 1
                show_bar = not (is_side_by_side or is_foreign or _is_debugged())
                _run(train, cfg, folder, show_bar, is_foreign)
            _summarize(folder)
            distributed.leave()
            return score_of(folder)
        except signals.Stopped as stop:
            if folder is not None:
                folder.end("interrupted")
                if not stop.signum:
                    log.info(f"paused at step {folder.data['step']}")
                    return distributed.leave()
                name = stop.cause or signal.Signals(stop.signum).name
                _say_how_to_go_on(folder, name, is_foreign)
                folder.close()
            _stop(stop.signum)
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
            if isinstance(error, CannotResume) and folder is not None:
                message = with_ways_on(error, folder, folder.attempt)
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
    raise JobEnded(message) if is_a_slurm_job else SystemExit(1)


def _say_how_to_go_on(folder: RunFolder, signal_name: str, is_foreign: bool) -> None:
    stopped = f"stopped by {signal_name} at step {folder.data['step']}"
    if signals.sweeps_process():  # which ends with the command for all of its jobs
        log.warning(stopped)
        return
    if is_foreign and not folder.has_loop:
        log.warning(f"stopped by {signal_name}. {STARTS_AGAIN}\nTo start it again:")
    else:
        log.warning(f"{stopped}. To continue:")
    log.info(resume_line(folder.path))


def _suggest_a_lower_rate(run: RunFolder) -> None:
    if steps := run.checkpoint_steps():
        settings = flatten(run.config).items()
        rates = {k: v for k, v in settings if re.search(r"(^|[._])lr(_|$)", k) and type(v) is float}
        lower = [f"{key}={rate / 3:.2g}" for key, rate in rates.items()] or ["KEY=VALUE"]
        line = runs_line("fork", run.path, "--step", str(steps[-1]), *lower)
        log.warning(f"to go on from the last checkpoint with a lower rate:\n{line}")


def _is_debugged() -> bool:
    callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    return "bdb" in callers or "pydevd" in sys.modules


def _run(
    train: Train, cfg: DictConfig, folder: RunFolder, show_bar: bool, is_foreign: bool
) -> None:
    fill_in(cfg, absent(resolve(cfg)))
    fill_in(cfg, {key: escape(file) for key, file in held_weights(folder).items()})
    import_module("torch._dynamo")  # as any optimizer will; the heap is readied after big imports
    set_deterministic(cfg.deterministic)
    heap.prepare_for_job()
    with allowing_tf32(cfg.tf32), Run(cfg, folder, show_bar, is_foreign) as run, as_current(run):
        signals.stop_at_once(distributed.get_world_size() == 1)  # several must stop together
        try:
            train(cfg, run)
        finally:
            heap.pause_collector()  # a loader that it found would wait 5 s for each worker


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
    if (choice := own_choice(folder)) and distributed.is_main_process():
        curves = curves_of(folder)
        if curve := named(curves, choice.name):
            log.info(f"  last {curve.name} {format_value(curve.last)}")
        else:
            found = ", ".join(curve.name for curve in curves) or "none"
            log.warning(f"best.metric={choice.name} is not among the scores found: {found}")
    guess = folder.data.get("baselines", {}).get("val", {}).get(best["metric"])
    sign = 1 if best["mode"] == "max" else -1
    if guess is not None and folder.score is not None and sign * folder.score <= sign * guess:
        log.info("the model does no better than a constant guess")
    log.info(f"results in {short_path(folder.path)}")
    kept = "checkpoints/best.pt" if best.get("step") else "checkpoints/last.pt"
    names = [kept, "metrics.jsonl", "media/", "curves.png", "memory.png", "train.log", "source/"]
    names.append("files/")
    log.info("  " + "  ".join(name for name in names if (folder.path / name).exists()))


def _stop(signum: int) -> NoReturn:
    try:
        if signum == signal.SIGTERM and distributed.is_main_process():
            slurm.requeue_if_preempted()
        signals.hand_on(signum)
    finally:
        with suppress(RuntimeError):  # the scheduler may have ended the other ranks by now
            distributed.leave()  # no rank exits before rank 0 has saved and requeued
    sys.exit(128 + signum)


def _abandon(folder: RunFolder | None) -> NoReturn:
    """A second Ctrl-C waits for nothing. The last whole checkpoint stands."""
    if folder is not None:
        folder.end("interrupted")
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(128 + signal.SIGINT)
