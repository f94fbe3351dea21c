"""A run's workers must outlast a stop signal, and must not outlast the run.

Terminals and schedulers signal every process of a job, but the step in progress needs its workers.
So a worker obeys SIGTERM only if the run itself has sent it, as `Pool.terminate()` does.
"""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from multiprocessing import forkserver, resource_tracker, spawn
from typing import Any

from . import signals

HAS_MASKS = sys.platform != "win32"


@cache
def _terminated() -> Any:
    """Shared memory with the ids of the processes that this one has lately sent a SIGTERM."""
    pids = multiprocessing.RawArray("q", 4096)
    turns = itertools.count()

    def note_kill(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.kill" and arguments[1] == signal.SIGTERM:
            pids[next(turns) % len(pids)] = arguments[0]

    sys.addaudithook(note_kill)
    return pids


def _obey_only_the_run(terminated: Any) -> None:
    def on_signal(signum: int, _frame: object) -> None:
        if signum == signal.SIGTERM and os.getpid() in terminated:
            signal.signal(signum, signal.SIG_DFL)
            signal.raise_signal(signum)

    for signum in signals.STOP_SIGNALS:
        signal.signal(signum, on_signal)


@cache
def shield_children() -> None:
    """For all that the script forks, and for the fork server."""
    if not hasattr(os, "fork"):
        return
    terminated = _terminated()

    def after_fork() -> None:
        if signal.getsignal(signal.SIGTERM) is signals.note:  # or else the script has its own
            _obey_only_the_run(terminated)

    os.register_at_fork(after_in_child=after_fork)
    _shield_the_fork_server()


@contextmanager
def shielded(loader: Any) -> Iterator[None]:
    """Around the call that starts a DataLoader's workers."""
    own_start = loader.worker_init_fn
    loader.worker_init_fn = partial(_start_worker, _terminated(), os.getpid(), own_start)
    if (loader.multiprocessing_context or multiprocessing).get_start_method() != "fork":
        _start_resource_tracker()
    try:
        with _signals_held_back(), _deaths_noticed_late():
            yield
    finally:
        loader.worker_init_fn = own_start


def _start_worker(
    terminated: Any, run_pid: int, own_start: Callable[[int], None] | None, worker: int
) -> None:
    _obey_only_the_run(terminated)
    if HAS_MASKS:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
    signals.end_with(run_pid)  # torch's own watch misses a fork server's child, and a full pipe
    if own_start:
        own_start(worker)


@contextmanager
def _signals_held_back() -> Iterator[None]:
    """A process that is started inside this block gets no stop signal until it asks for them."""
    if not HAS_MASKS:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _deaths_noticed_late() -> Iterator[None]:
    """torch would raise in the middle of a step. Without its handler, the next fetch does."""
    is_ours = HAS_MASKS and threading.current_thread() is threading.main_thread()
    previous = signal.getsignal(signal.SIGCHLD) if is_ours else None
    yield
    if previous is not None:
        signal.signal(signal.SIGCHLD, previous)


def _start_resource_tracker() -> None:
    """In a block of its own, since Python lets SIGINT and SIGTERM through as it starts one."""
    if HAS_MASKS:
        with _signals_held_back():
            resource_tracker.ensure_running()


def _shield_the_fork_server() -> None:
    """From Python 3.14 on, workers come from that server, and end when it does.

    It is made deaf to stop signals. Each of its children gets the signal mask of whoever asked
    for it, as a forked process would, so that a Pool can still terminate its own.
    """
    start_server = forkserver.ForkServer.ensure_running
    describe_parent = spawn.get_preparation_data

    def start_deaf(server: forkserver.ForkServer) -> None:
        _start_resource_tracker()
        with _signals_held_back():
            start_server(server)

    def describe_with_mask(name: str) -> dict[str, Any]:
        return describe_parent(name) | {"signal_mask": _MaskOnArrival()}

    forkserver.ForkServer.ensure_running = start_deaf  # type: ignore[method-assign, assignment]
    spawn.get_preparation_data = describe_with_mask


class _MaskOnArrival:
    """The process that unpickles this takes on the signal mask of the one that pickled it."""

    def __reduce__(self) -> tuple[Any, ...]:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        return signal.pthread_sigmask, (signal.SIG_SETMASK, mask)
