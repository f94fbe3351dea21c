"""Earlier states of a script's files, kept in the run's folder so that they can be put back."""

import hashlib
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..base.files import size_of, temporary_name, writing

FOLDER = "file_versions"
MOST_BYTES = 1 << 30  # of copies; further files are kept as hard links
IS_A_FOLDER = "folder"
LINK = "link to "
UNCOPIED = "uncopied_"
Version = str | None  # one of those three, or a copy's digest, or None where there is no file


class Versions:
    def __init__(self, run: Path) -> None:
        self.folder = run / FOLDER
        self._used = size_of(self.folder)
        self._known: dict[str, tuple[object, str]] = {}  # by path: a file's facts, and its version

    def keep(self, path: str, is_open: bool = False) -> Version:
        """A file that is open may change in place, so a link would not keep it."""
        if os.path.islink(path) and self._is_kept_as_a_link(path):
            return LINK + os.readlink(path)
        if not os.path.isfile(path):
            return IS_A_FOLDER if os.path.isdir(path) else None
        stat = os.stat(path)
        facts = stat.st_ino, stat.st_size, stat.st_mtime_ns
        then, version = self._known.get(path, (None, ""))
        if then != facts or is_open:
            with writing(self.folder):
                self.folder.mkdir(exist_ok=True)
                has_room = is_open or self._used + stat.st_size <= MOST_BYTES
                version = self._copy(path) if has_room else self._link(path)
            self._known[path] = facts, version
        return version

    def _is_kept_as_a_link(self, link: str) -> bool:
        """A workplace's links out of the run stand for the project's files and folders."""
        target = Path(os.readlink(link))
        run = self.folder.parent
        stands_in = Path(link).is_relative_to(run) and not target.is_relative_to(run)
        return not target.is_absolute() or not (stands_in or target.is_file())

    def forget(self, path: str) -> None:
        """It is about to change, perhaps within the same tick of the clock."""
        self._known.pop(path, None)

    def _copy(self, path: str) -> str:
        version = digest_of(path)
        if not (self.folder / version).exists():
            staged = temporary_name(self.folder / str(os.getpid()))
            shutil.copy(path, staged)
            version = digest_of(staged)  # a thread may have written on
            self._used += size_of(staged)
            staged.replace(self.folder / version)
        return version

    def _link(self, path: str) -> str:
        version = _uncopied(path)
        with suppress(OSError):  # it is there already, or on another filesystem
            os.link(os.path.realpath(path), self.folder / version)
        return version

    def file_of(self, version: Version) -> Path | None:
        """None if it is gone, or if something has written to it."""
        file = self.folder / str(version)
        if not file.is_file():
            return None
        found = _uncopied(file) if str(version).startswith(UNCOPIED) else digest_of(file)
        return file if found == version else None

    def put_back(self, path: str, version: Version) -> bool:
        """Returns False if that version is lost. A folder that still holds something stays."""
        if self.keep(path) == version:
            return True
        is_a_file = version not in (None, IS_A_FOLDER) and not str(version).startswith(LINK)
        if is_a_file and not (file := self.file_of(version)):
            return False
        self.forget(path)
        with writing(Path(path)):
            if os.path.isdir(path) and not os.path.islink(path):
                with suppress(OSError):
                    os.rmdir(path)
            elif os.path.lexists(path) and (not is_a_file or is_shared(path)):
                os.remove(path)
            if version is not None:
                os.makedirs(
                    path if version == IS_A_FOLDER else os.path.dirname(path), exist_ok=True
                )
            if is_a_file:
                shutil.copy2(str(file), path)  # in place, since the script may have it open
            elif str(version).startswith(LINK):
                os.symlink(str(version).removeprefix(LINK), path)
        return True

    def unshare(self, path: str, keeps_contents: bool) -> None:
        """Just before a write, which would otherwise reach a version that is only a hard link."""
        if os.path.isfile(path) and (self.folder / _uncopied(path)).exists():
            detach(path, keeps_contents)

    def prune(self, needed: Collection[Version]) -> None:
        for file in self.folder.glob("*"):
            if not file.suffix and file.is_file() and file.name not in needed:
                file.unlink()
        self._known = {path: known for path, known in self._known.items() if known[1] in needed}
        self._used = size_of(self.folder)


def is_shared(path: str) -> bool:
    return os.path.islink(path) or os.stat(path).st_nlink > 1


def detach(path: str, keeps_contents: bool) -> None:
    """Put a file of its own in the place of a link."""
    staged = temporary_name(Path(path))
    if keeps_contents:
        shutil.copy2(path, staged)
    else:
        staged.touch()
    staged.replace(path)


def digest_of(path: str | Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()[:32]


def _uncopied(path: str | Path) -> str:
    stat = os.stat(path)
    return f"{UNCOPIED}{stat.st_size}_{stat.st_mtime_ns}"
