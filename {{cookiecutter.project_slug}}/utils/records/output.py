"""Copying all that a job prints into its log, while the screen gets it as before.

What Python prints goes to both at once. C code and subprocesses write to descriptors 1 and 2
themselves, so a small process of ours stands behind those and passes each byte on. As a process,
it still delivers a job's last words when the job itself has crashed.
"""

import codecs
import ctypes
import gc
import logging
import os
import re
import select
import signal
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, NamedTuple, TextIO

from ..base.signals import STOP_SIGNALS

MARKS = {1: "| ", 2: "! "}  # in train.log, before a line of standard output or of standard error
_ESCAPE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b]*(?:\a|\x1b\\))"
_DRAWN_OVER = re.compile(rf"^[^\n]*\n(?=(?:\r|{_ESCAPE})*?\x1b\[\d*A)", re.MULTILINE)
_WILL_BE_DRAWN_OVER = re.compile(r"\x1b\[(\?25l|\d*A|2K)")  # hide the cursor, go up, or erase
LONGEST_LINE = 1 << 20
screens: dict[int, TextIO] = {}  # by descriptor, streams whose text does not go into the log
this_thread = threading.local()  # its `is_logging` is set while it prints what the log has already


class _Lines:
    """Logs whole lines, so that no secret is cut in two, and none that a bar draws over."""

    def __init__(self, handler: logging.Handler, mark: str) -> None:
        self._handler = handler
        self._mark = mark
        self._rest = ""

    def add(self, text: str) -> None:
        *lines, rest = _DRAWN_OVER.sub("", self._rest + text).split("\n")
        latest = rest[rest.rstrip("\r").rfind("\r") + 1 :]  # a bar is logged once, as it ends
        self._rest = (
            "" if _WILL_BE_DRAWN_OVER.search(rest) or len(latest) > LONGEST_LINE else latest
        )
        for line in lines:
            if line := re.sub(_ESCAPE, "", line).rstrip().rpartition("\r")[2]:
                fields = {"msg": self._mark + line, "levelno": logging.INFO}
                self._handler.handle(logging.makeLogRecord(fields))


class _Copied:
    """Takes the place of sys.stdout or sys.stderr."""

    def __init__(self, original: TextIO, screen: TextIO, lines: _Lines) -> None:
        self._original = original
        self._screen = screen
        self._lines: _Lines | None = lines

    def __getattr__(self, name: str) -> Any:
        """Bytes, and subprocesses that are given this stream, go through the descriptor."""
        return getattr(self._original if name in ("buffer", "fileno") else self._screen, name)

    def write(self, text: str) -> int:
        count = self._screen.write(text)
        if self._lines and not getattr(this_thread, "is_logging", False):
            self._lines.add(text)
        return count

    def writelines(self, texts: Iterable[str]) -> None:
        self.write("".join(texts))

    def flush(self) -> None:
        self._screen.flush()
        self._original.flush()

    def stop_copying(self) -> None:
        """The script's own loggers may keep this stream for longer than the job lasts."""
        if self._lines:
            self._lines.add("\n")
        self._lines = None
        with suppress(OSError, ValueError):  # a closed pipe, or a stream that the script closed
            self.flush()


@contextmanager
def copied_to(handler: logging.Handler) -> Iterator[None]:
    with ExitStack() as stack:
        outlets = stack.enter_context(_diverted(handler)) if hasattr(os, "fork") else {}
        stack.callback(screens.clear)
        streams = ((1, sys.stdout, redirect_stdout), (2, sys.stderr, redirect_stderr))
        for number, stream, redirect in streams:
            screens[number] = _reopened(stream, number, outlets[number]) if outlets else stream
            copied = _Copied(stream, screens[number], _Lines(handler, MARKS[number]))
            stack.callback(copied.stop_copying)
            stack.enter_context(redirect(copied))
        yield


def _reopened(stream: Any, number: int, screen: int) -> Any:
    """A stream like this one that leads to the screen. One that is not on `number` still does."""
    with suppress(OSError):
        if stream.fileno() == number:
            buffering = 1 if stream.line_buffering or stream.write_through else -1
            return open(screen, "w", buffering, stream.encoding, stream.errors, closefd=False)
    return stream


class _Channel(NamedTuple):
    number: int  # 1 or 2
    screen: int  # where that descriptor led
    source: int  # where its bytes now arrive


@contextmanager
def _diverted(handler: logging.Handler) -> Iterator[dict[int, int]]:
    """Yields, for descriptors 1 and 2, another that leads to where they led."""
    _flush()
    channels = [_divert(number) for number in MARKS]
    has_ended, is_running = os.pipe()
    _start_copier(channels, handler, is_running)
    for descriptor in (is_running, *(channel.source for channel in channels)):
        os.close(descriptor)
    try:
        yield {channel.number: channel.screen for channel in channels}
    finally:
        _flush()
        for channel in channels:
            os.dup2(channel.screen, channel.number)
        select.select([has_ended], [], [], 0.1)  # it goes on while any child has the descriptors
        os.close(has_ended)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    ctypes.CDLL(None).fflush(None)


def _divert(number: int) -> _Channel:
    """A terminal is replaced by another, so that programs still draw their bars and colours."""
    import tty  # not on Windows

    screen = os.dup(number)
    source, sink = os.openpty() if os.isatty(screen) else os.pipe()
    channel = _Channel(number, screen, source)
    if os.isatty(sink):
        tty.setraw(sink)
        _match_sizes([channel])
    os.dup2(sink, number)
    os.close(sink)
    return channel


def _match_sizes(channels: list[_Channel]) -> None:
    import fcntl
    import termios

    for channel in channels:
        with suppress(OSError):  # a pipe has no size
            size = fcntl.ioctl(channel.screen, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(channel.source, termios.TIOCSWINSZ, size)


def _start_copier(channels: list[_Channel], handler: logging.Handler, is_running: int) -> None:
    """As a grandchild, so that a script which waits for its children does not wait for it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # it needs nothing of other threads
        if child := os.fork():
            os.waitpid(child, 0)
            return
    try:
        for signum in STOP_SIGNALS:
            signal.signal(signum, signal.SIG_IGN)
        if not os.fork():
            _close_all_but({is_running, *(one for channel in channels for one in channel[1:])})
            _copy(channels, handler)
    finally:
        os._exit(0)


def _close_all_but(kept: set[int]) -> None:
    """Other ranks notice a job's death by its sockets, so the copier must not hold those open."""
    gc.disable()  # or a file object that is freed might close a descriptor that has been reused
    for descriptor in {*map(int, os.listdir("/dev/fd"))} - kept:
        with suppress(OSError):
            os.close(descriptor)


def _copy(channels: list[_Channel], handler: logging.Handler) -> None:
    signal.signal(signal.SIGWINCH, lambda *_: _match_sizes(channels))
    threads = [threading.Thread(target=_pass_on, args=(one, handler)) for one in channels]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _pass_on(channel: _Channel, handler: logging.Handler) -> None:
    lines = _Lines(handler, MARKS[channel.number])
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with suppress(OSError):  # a terminal ends with an error, and a pipe with no bytes
        while data := os.read(channel.source, 1 << 16):
            lines.add(decoder.decode(data))
            with suppress(OSError):  # without a screen, the log still gets it
                while data:
                    data = data[os.write(channel.screen, data) :]
    lines.add("\n")
