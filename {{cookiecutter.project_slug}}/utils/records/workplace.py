"""A working folder of a run's own, in which the project's files appear as links.

A sweep's job, a fork and a reproduction work there, so that none of them writes over another's
files. A link gives way to the run's own file or folder just before it is written to.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path

from ..base.files import try_lock
from .finding import is_run_or_sweep
from .versions import detach

FOLDER = ".work"
LEVELS = 2  # above the working folder, so that ../../data is found too
MOST_LINKS = 5000  # in a folder that gives way; beyond these, its subfolders stay links


def top_of(start: Path) -> Path:
    return [start, *start.parents][: LEVELS + 1][-1]


def is_small(folder: str) -> bool:
    """Whether it can give way at little cost."""
    counts = (len(folders) + len(files) for _, folders, files in os.walk(folder))
    return all(total <= MOST_LINKS for total in accumulate(counts))


class Workplace:
    def __init__(self, run: Path, start: Path) -> None:
        """`start` is the folder that the command was given in."""
        self.top = run / FOLDER / "top"
        self.real_top = top_of(start)
        self.path = self.top / start.relative_to(self.real_top)
        self._lock = run / FOLDER / ".lock"

    def make(self) -> bool:
        """Returns False where links are not allowed."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with self._alone():
                self._fill(self.top)
        except OSError:
            return False
        return True

    def _fill(self, folder: Path) -> None:
        for entry in _entries(self.real_top / folder.relative_to(self.top)):
            own = folder / entry.name
            if not os.path.lexists(own):
                own.symlink_to(entry.path, entry.is_dir())
            elif entry.is_dir() and own.is_dir() and not own.is_symlink():
                self._fill(own)

    def holds(self, path: str) -> bool:
        return path.startswith(f"{self.top}{os.sep}")

    def give_way(self, path: str, keeps_contents: bool) -> None:
        """Before a write to `path`, so that it cannot reach the project."""
        own = [Path(path), *Path(path).parents][: len(Path(path).relative_to(self.top).parts)]
        if not any(map(self._is_a_link, own)):
            return
        with self._alone():
            for one in filter(self._is_a_link, reversed(own)):
                is_replaced = one == own[0] and not keeps_contents
                if not one.is_dir():
                    detach(str(one), keeps_contents and one.exists())
                elif not (is_replaced and one.readlink().is_symlink()):  # which is unlinked as one
                    self._open_up(one)

    def _is_a_link(self, path: Path) -> bool:
        """One of ours, and not one that the script has made."""
        return path.is_symlink() and os.path.isabs(to := os.readlink(path)) and not self.holds(to)

    def _open_up(self, link: Path) -> None:
        """Its subfolders become real too, since os.walk and rglob do not follow links."""
        waiting = [(link, os.readlink(link))]
        link.unlink()
        made = 0
        for folder, real in waiting:  # which grows on the way
            folder.mkdir()
            for entry in _entries(real):
                made += 1
                is_plain = entry.is_dir(follow_symlinks=False) and not is_run_or_sweep(Path(entry))
                if is_plain and made < MOST_LINKS:
                    waiting.append((folder / entry.name, entry.path))
                else:
                    (folder / entry.name).symlink_to(entry.path, entry.is_dir())

    def own_files(self) -> Iterator[str]:
        for parent, _, names in os.walk(self.top):
            paths = (Path(parent, name) for name in names)
            yield from (str(path) for path in paths if not self._is_a_link(path))

    def clear(self) -> None:
        """Take the links away, so that a copy of the run's folder does not follow them."""
        for parent, folders, names in os.walk(self.top, topdown=False):
            for path in filter(self._is_a_link, (Path(parent, name) for name in folders + names)):
                path.unlink()
            with suppress(OSError):
                os.rmdir(parent)
        self._lock.unlink(missing_ok=True)
        with suppress(OSError):
            self._lock.parent.rmdir()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Ranks and workers share the folder."""
        while (lock := try_lock(self._lock)) is None:
            time.sleep(0.01)
        with lock:
            yield


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with suppress(PermissionError, FileNotFoundError):
        return list(os.scandir(folder))
    return []
