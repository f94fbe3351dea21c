"""Where log messages go: the screen and train.log."""

import io
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, TextIO

from ..base.text import printable
from .redact import blank

FILE_ONLY = {"file_only": True}  # as `extra`, for what the progress bar shows already
_held = BufferingHandler(sys.maxsize)
_OUT = "| "  # in train.log, before what the job has printed
_ERR = "! "  # the same for its standard error
_ESCAPE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b]*(?:\a|\x1b\\))"
_DRAWN_OVER = re.compile(rf"^[^\n]*\n(?=(?:\r|{_ESCAPE})*?\x1b\[\d*A)", re.MULTILINE)
_this_thread = threading.local()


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
            _this_thread.is_logging = True  # train.log gets this line from its own handler
            try:
                say(self.format(record), is_error=record.levelno >= logging.WARNING)
            finally:
                _this_thread.is_logging = False


class _Copied:
    """A stream whose lines also go to a log, less any that a progress bar draws over."""

    def __init__(self, stream: TextIO, handler: logging.Handler, mark: str) -> None:
        self._stream = stream
        self._handler = handler
        self._mark = mark
        self._rest = ""  # a line is copied only when it is whole, so no secret is cut in two
        self._is_copying = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        count = self._stream.write(text)
        if self._is_copying and not getattr(_this_thread, "is_logging", False):
            self._copy(text)
        return count

    def _copy(self, text: str) -> None:
        *lines, rest = _DRAWN_OVER.sub("", self._rest + text).split("\n")
        self._rest = "" if "\r" in rest or "\x1b[?25l" in rest else rest  # the cursor is hidden
        for line in lines:
            if line := re.sub(_ESCAPE, "", line).rstrip().rpartition("\r")[2]:
                fields = {"msg": self._mark + line, "levelno": logging.INFO}
                self._handler.handle(logging.makeLogRecord(fields))

    def stop_copying(self) -> None:
        """The script's own loggers may keep this stream for longer than the job lasts."""
        self._copy("\n")
        self._is_copying = False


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
    """It gets what the job prints as well."""
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace", delay=True)
    out = _Copied(sys.stdout, handler, _OUT)
    err = _Copied(sys.stderr, handler, _ERR)
    with _attached(handler, f"[%(asctime)s] {prefix}%(level)s%(message)s", rank):
        try:
            with redirect_stdout(out), redirect_stderr(err):
                yield
        finally:
            out.stop_copying()
            err.stop_copying()


def printed(path: Path, start: int) -> list[str]:
    """What the first rank wrote to its standard output, from that byte of a train.log on."""
    text = path.read_bytes()[start:].decode(errors="replace") if path.exists() else ""
    return re.findall(rf"^\[[\d :-]+\] {re.escape(_OUT)}(.*?)\r?$", text, re.MULTILINE)
