"""How a snapshot's files lie on disk: read-only and shared between runs, or else private."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

from ..base.files import MANIFEST, PACKAGE
from .finding import default_outputs
from .redact import blank_source

WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def find_neighbour(source: Path) -> Path | None:
    """The newest snapshot beside this one's run, or else in outputs/."""
    for place, pattern in ((source.parent.parent, "*"), (default_outputs(), "*/*")):
        with suppress(OSError, ValueError):  # there is none, or it is being deleted
            return max(place.glob(f"{pattern}/source/{MANIFEST}"), key=os.path.getmtime).parent
    return None


def store_file(
    source: Path, name: str, data: bytes, is_executable: bool, neighbour: Path | None = None
) -> None:
    file = source / name
    file.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # the neighbour lacks the file, or the filesystem cannot link it
        if neighbour and _may_share(neighbour, name, data, is_executable):
            return os.link(neighbour / name, file)
    has_secret = blank_source(name, data) != data
    mode = 0o777 if is_executable else 0o666
    file.touch(mode & stat.S_IRWXU if has_secret else mode)
    file.write_bytes(data)
    if not has_secret and sys.platform != "win32":  # which would refuse to delete it
        with suppress(OSError):  # some filesystems have no modes
            file.chmod(file.stat().st_mode & ~WRITABLE)


def _may_share(neighbour: Path, name: str, data: bytes, is_executable: bool) -> bool:
    """An edit of a shared file would reach every run, so it must be read-only, and our own.

    Root can write to it all the same. It shares only the machinery, which nobody need edit there.
    """
    file = neighbour / name
    facts = file.lstat()
    if sys.platform == "win32" or facts.st_mode & WRITABLE or facts.st_uid != os.getuid():
        return False
    if os.access(file, os.W_OK) and not name.startswith(f"{PACKAGE}/"):
        return False
    is_alike = stat.S_ISREG(facts.st_mode) and bool(facts.st_mode & stat.S_IXUSR) == is_executable
    return is_alike and file.read_bytes() == data
