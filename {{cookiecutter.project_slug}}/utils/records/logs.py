"""Where log messages go: the screen and train.log."""

import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TextIO

from ..base.files import PACKAGE
from ..base.text import printable
from . import output
from .redact import blank

FILE_ONLY = {"file_only": True}  # as `extra`, for what the progress bar shows already
# Marks in train.log, each with a step. What lies between them is no part of a straight run.
SAVED_AT = "saving step "
BACK_AT = "back in step "
_held = BufferingHandler(sys.maxsize)
_logger: logging.Logger = logging.root  # the one that has our handlers


def say(text: str, is_error: bool = False, end: str = "\n") -> None:
    _write(sys.stderr if is_error else sys.stdout, text + end)  # looked up now: the bar swaps them


def _write(stream: TextIO, text: str) -> None:
    """A closed pipe, as `| tee` leaves after Ctrl-C, changes no exit status."""
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


class _Screen(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False):
            return
        is_error = record.levelno >= logging.WARNING
        if output.screens and _logger is not logging.root:  # a script's own sys.stdout is its own
            _write(output.screens[2 if is_error else 1], self.format(record) + "\n")
            return
        output.this_thread.is_logging = True  # train.log gets this line from its own handler
        try:
            say(self.format(record), is_error)
        finally:
            output.this_thread.is_logging = False


class _Format(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record.level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return printable(blank(super().format(record)))


@contextmanager
def held() -> Iterator[None]:
    """Keep messages for `release`: train.log may be opened only once the folder is ours."""
    others = logging.root.handlers
    logging.root.handlers = [_held]  # or Hydra's handler would show each message as well
    try:
        yield
    finally:
        logging.root.handlers = others


def release() -> None:
    while _held.buffer:
        _logger.handle(_held.buffer.pop(0))


@contextmanager
def _attached(handler: logging.Handler, pattern: str, rank: int) -> Iterator[None]:
    handler.setFormatter(_Format(pattern, "%Y-%m-%d %H:%M:%S"))
    handler.setLevel(logging.ERROR if rank else logging.NOTSET)
    # Libraries are heard only when they warn.
    handler.addFilter(lambda r: r.levelno >= logging.WARNING or "-packages" not in r.pathname)
    _logger.addHandler(handler)
    try:
        yield
    finally:
        _logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()


@contextmanager
def to_screen(prefix: str = "", rank: int = 0, only_ours: bool = False) -> Iterator[None]:
    """Ranks other than 0 report only errors. With `only_ours`, the root logger is as at a start."""
    global _logger
    logging.root.handlers.clear()  # Hydra has left its own there
    logging.root.setLevel(logging.WARNING)
    logging.getLogger(PACKAGE).propagate = not only_ours
    _logger = logging.getLogger(PACKAGE if only_ours else None)
    _logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        say("", end="")  # reconfigure() flushes, and would fail on a closed pipe
        sys.stdout.reconfigure(errors="backslashreplace")
    with _attached(_Screen(), f"{prefix}%(level)s%(message)s", rank):
        yield


@contextmanager
def to_file(path: Path, prefix: str = "", rank: int = 0) -> Iterator[None]:
    """It gets what the job prints as well."""
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace", delay=True)
    with (
        _attached(handler, f"[%(asctime)s] {prefix}%(level)s%(message)s", rank),
        output.copied_to(handler),
    ):
        yield


def enable_ours() -> None:
    """A script's logging.config.dictConfig() turns off all earlier loggers, unless told not to."""
    for name in logging.root.manager.loggerDict:
        if name.partition(".")[0] == PACKAGE:
            logging.getLogger(name).disabled = False


def printed(path: Path, start: int) -> list[str]:
    """What the first rank wrote to its standard output, from that byte of a train.log on."""
    text = path.read_bytes()[start:].decode(errors="replace") if path.exists() else ""
    return re.findall(rf"^\[[\d :-]+\] {re.escape(output.MARKS[1])}(.*?)\r?$", text, re.MULTILINE)
