"""Where log messages go: the screen and train.log."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler
from pathlib import Path

from utils.records.redact import scrub
from utils.text import printable

FILE_ONLY = {"file_only": True}  # as `extra`, for what the progress bar shows already
_held = BufferingHandler(sys.maxsize)


def say(text: str, is_error: bool = False, end: str = "\n") -> None:
    """Print a line. A closed pipe, as `| tee` leaves after Ctrl-C, changes no exit status."""
    stream = sys.stderr if is_error else sys.stdout  # looked up now: the bar swaps them
    try:
        stream.write(text + end)
        stream.flush()
    except OSError:
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


class _Screen(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "file_only", False):
            say(self.format(record), is_error=record.levelno >= logging.WARNING)


class _Format(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record.level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return printable(scrub(super().format(record), shortest=4))


@contextmanager
def held() -> Iterator[None]:
    """Keep messages for `release`: train.log may be opened only once the folder is ours."""
    logging.root.addHandler(_held)
    try:
        yield
    finally:
        logging.root.removeHandler(_held)


def release() -> None:
    while _held.buffer:
        logging.root.handle(_held.buffer.pop(0))


@contextmanager
def _attached(handler: logging.Handler, pattern: str, rank: int) -> Iterator[None]:
    handler.setFormatter(_Format(pattern, "%Y-%m-%d %H:%M:%S"))
    handler.setLevel(logging.ERROR if rank else logging.NOTSET)
    # Libraries are heard only when they warn.
    handler.addFilter(lambda r: r.levelno >= logging.WARNING or "-packages" not in r.pathname)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        with suppress(OSError):
            handler.close()


@contextmanager
def to_screen(prefix: str = "", rank: int = 0) -> Iterator[None]:
    """Ranks other than 0 report only errors."""
    logging.root.setLevel(min(logging.root.level or logging.INFO, logging.INFO))
    logging.root.handlers.clear()  # a sweep leaves Hydra's own behind
    if isinstance(sys.stdout, io.TextIOWrapper):
        say("", end="")  # reconfigure() flushes, and would fail on a closed pipe
        sys.stdout.reconfigure(errors="backslashreplace")
    with _attached(_Screen(), f"{prefix}%(level)s%(message)s", rank):
        yield


@contextmanager
def to_file(path: Path, prefix: str = "", rank: int = 0) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace", delay=True)
    with _attached(handler, f"[%(asctime)s] {prefix}%(level)s%(message)s", rank):
        yield
