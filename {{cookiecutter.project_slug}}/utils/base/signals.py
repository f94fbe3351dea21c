"""Stop requests. In training a handler only takes note; the run acts on it between steps."""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import psutil

NAMES = ("SIGHUP", "SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2")
STOP_SIGNALS = [
    getattr(signal, name)
    for name in NAMES
    if hasattr(signal, name)
    if name != "SIGHUP" or signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # as under nohup
]
KILL_AT = "KILL_AT_STEP"  # environment variable: `runs.py check` kills a run after that step
SWEEP_PID = "SWEEP_PID"  # environment variable: the process of the sweep that started this job
REPEAT_SECONDS = 0.2  # a signal that follows another so soon was only passed on by a launcher
received: list[int] = []
has_unsaved_work = False  # while it has none, a run may stop in the middle of an evaluation
_previous: dict[int, Any] = {}
_is_urgent = False


class Stopped(BaseException):
    """Not an Exception, so that no `except Exception` in a training loop swallows it.

    With `signum` 0 it is a pause: the job ends, and its sweep goes on.
    """

    def __init__(self, signum: int, cause: str = "") -> None:
        super().__init__(signum, cause)
        self.signum = signum
        self.cause = cause  # the setting that has stopped the run as that signal would


def _exit(signum: int, _frame: object) -> None:
    os._exit(128 + signum)


def exit_at_once() -> None:
    """For start-up, when there is nothing to save yet."""
    for signum in STOP_SIGNALS:
        signal.signal(signum, _exit)


def note(signum: int, _frame: object = None) -> None:
    # Schedulers repeat themselves; people mean it.
    if signum == signal.SIGINT and signum in received:
        signal.signal(signum, signal.SIG_IGN)  # a third must not break into the way out
        raise KeyboardInterrupt
    received.append(signum)
    stop_at_once(_is_urgent)


def stop_at_once(urgent: bool) -> None:
    """On while a run has nothing to save, so that a stop does not wait for its data to load."""
    global _is_urgent
    _is_urgent = urgent and not received
    if urgent and received:
        raise Stopped(pending())


@contextmanager
def stopping_within(seconds: float) -> Iterator[None]:
    """The run has saved, and takes one more step. A further signal or the deadline ends that."""
    is_over = threading.Event()

    def watch() -> None:
        global _is_urgent
        if not is_over.wait(REPEAT_SECONDS):
            _is_urgent = True
        if not is_over.wait(seconds) and signal.getsignal(signal.SIGTERM) is note:
            if sys.platform == "win32":
                signal.raise_signal(signal.SIGTERM)
            else:
                os.kill(os.getpid(), signal.SIGTERM)  # which also ends a sleep

    thread = threading.Thread(target=watch, name="deadline", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
        stop_at_once(False)


def catch() -> None:
    for signum in STOP_SIGNALS:
        if (previous := signal.signal(signum, note)) is not note:
            _previous[signum] = previous
            # Python drops its handlers as it exits. srun and torchrun send SIGTERM just then,
            # once the first rank has gone, and that must not replace this one's exit status.
            atexit.register(signal.signal, signum, signal.SIG_IGN)


def pending() -> int:
    """The signal to stop for, or 0. SIGUSR2 comes first: to submitit it means "requeue"."""
    return next((s for s in reversed(STOP_SIGNALS) if s in received), 0) if received else 0


def hand_on(signum: int) -> None:
    """Call the handler that `catch` displaced. This is how submitit requeues a saved job."""
    handler = _previous.get(signum)
    if callable(handler) and handler not in (_exit, signal.default_int_handler):
        handler(signum, None)


def kill_this_process() -> None:
    """With SIGKILL, and with its workers, as a scheduler would."""
    process = psutil.Process()
    for one in [*process.children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            one.kill()


@cache
def sweeps_process() -> int | None:
    """The variable is taken away, since whatever this job starts is no job of that sweep."""
    return int(os.environ.pop(SWEEP_PID, 0)) or None


@cache
def end_with(parent_pid: int) -> None:
    """For a job or a worker, which would outlive a killed parent and keep its GPU and its lock."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="parent", daemon=True).start()
