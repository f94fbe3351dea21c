"""Writes and links that are whole or absent, and locks that die with their process."""

import errno
import hashlib
import json
import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

from .errors import UserError, require

log = logging.getLogger(__name__)
ROOT = Path(__file__).resolve().parents[2]  # the working copy, or a snapshot of it
PACKAGE = __name__.partition(".")[0]  # utils, or runkit in a repository that it was installed in
OUR_CONFIGS = ROOT / PACKAGE / "configs"
CONFIGS = ROOT / "configs" if PACKAGE == "utils" else OUR_CONFIGS  # a host's are not for us
MANIFEST = ".snapshot.json"  # the file that marks a snapshot
HASHED_FILES = 10_000
HASHED_BYTES = 1 << 30
IMPORTED_AT = time.time()
# Closing any descriptor of a file drops this process's lock on it, so these must not be reopened.
_locks: WeakValueDictionary[Path, BinaryIO] = WeakValueDictionary()
_in_vain: set[Path] = set()  # those of them that the filesystem would not lock


def project_of(path: Path) -> Path | None:
    """The snapshot or the working copy that `path` lies in, if any."""
    path = path.resolve()
    return next((p for p in (path, *path.parents) if p == ROOT or (p / MANIFEST).exists()), None)


def digest_of_files(top: Path, files: list[Path]) -> str:
    """Hashes every name and size, and the contents as far as HASHED_FILES and HASHED_BYTES go."""
    stride = 1 + len(files) // HASHED_FILES
    allowance = HASHED_BYTES // max(1, len(files) // stride)
    digest = hashlib.sha256()
    for index, file in enumerate(files):
        with suppress(OSError):  # the reader will say what is wrong with it
            digest.update(ascii((file.relative_to(top).parts, file.stat().st_size)).encode())
            if index % stride == 0 and file.is_file():
                with file.open("rb") as stream:
                    while chunk := stream.read(min(1 << 20, allowance - stream.tell())):
                        digest.update(chunk)
    return digest.hexdigest()[:16]


def checkpoint_path(directory: str | Path, step: int, kind: str = "step") -> Path:
    """Of the kind `scored`, it holds only the weights that earned that step's best score."""
    return Path(directory) / f"{kind}_{step:08d}.pt"


def size_of(path: str | Path) -> int:
    """Of a file, or of all in a folder. No link is followed."""
    with suppress(OSError):
        if os.path.islink(path) or not os.path.isdir(path):
            return os.lstat(path).st_size
        return sum(
            size_of(entry.path) if entry.is_dir() else entry.stat(follow_symlinks=False).st_size
            for entry in os.scandir(path)
        )
    return 0


def checkpoint_steps(directory: str | Path) -> list[int]:
    """Those that have a file, in order."""
    names = (path.name for path in Path(directory).glob("step_*.pt"))
    return sorted(int(name[5:-3]) for name in names if re.fullmatch(r"step_\d{8,}\.pt", name))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full disk or a missing permission as what it is."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"could not write {path}: {error.strerror or error}. Files written earlier are whole. "
            "Make room or allow writing there, then try again."
        ) from error


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.tmp")  # a rename is atomic only within one filesystem


@contextmanager
def atomic_open(path: Path) -> Iterator[BinaryIO]:
    """The file gets its name only once all of it is on disk."""
    require(not os.path.isdir(path), f"could not write {path}: it is a folder; name a file")
    temporary = temporary_name(path)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _replace(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def _replace(source: Path, target: Path) -> None:
    for _ in range(20 if sys.platform == "win32" else 0):  # which refuses while anyone reads it
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.1)
    os.replace(source, target)


def flush_to_disk(path: Path) -> None:
    """Make a file's text, or a folder's renames, outlast a power cut where the system can."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomic_open(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def make_symlink(src: str | Path, dst: str | Path, overwrite: bool = False) -> None:
    """Make `dst` a relative link to `src`, atomically. A real file is never replaced."""
    src = Path(src)
    dst = Path(dst)
    target = os.path.relpath(src.parent.resolve() / src.name, dst.parent.resolve())
    if dst.is_symlink() and dst.resolve() == src.resolve():
        return
    if os.path.lexists(dst) and not (overwrite and dst.is_symlink()):
        kind = "a link; pass overwrite=True" if dst.is_symlink() else "not a link"
        raise FileExistsError(f"{dst} exists and is {kind}")
    temporary = temporary_name(dst)
    temporary.unlink(missing_ok=True)
    temporary.symlink_to(target, target_is_directory=src.is_dir())
    temporary.replace(dst)


def stale_mark(link: Path) -> Path:
    """It exists while `link` is out of date, since Windows replaces no file that is open."""
    return link.with_name(f".{link.name}.stale")


def point_at(path: Path, name: str) -> None:
    """A symbolic link; where those are not allowed, a hard link or a copy."""
    link = path.with_name(name)
    staged = temporary_name(path.with_name(name))
    with writing(link):
        try:
            if not (link.exists() and link.samefile(path)):
                staged.unlink(missing_ok=True)
                _link_somehow(path, staged)
                _replace(staged, link)
            stale_mark(link).unlink(missing_ok=True)
        except PermissionError:
            stale_mark(link).touch()
            log.warning(f"{link} is open in another program, so it is not yet {path.name}")
            with suppress(PermissionError):
                staged.unlink(missing_ok=True)


def _link_somehow(path: Path, link: Path) -> None:
    try:
        make_symlink(path, link)
    except OSError:
        link_or_copy(path, link)


def link_or_copy(path: Path, link: Path) -> None:
    """A checkpoint is never written in place, so a hard link is as good as a copy."""
    try:
        os.link(path, link)
    except OSError:
        with path.open("rb") as source, atomic_open(link) as copy:
            shutil.copyfileobj(source, copy)


def claim_folder(wanted: Path) -> Path:
    """Create `wanted`, or `wanted_2`, ... if another process was first."""
    folder = wanted
    number = 1
    with writing(wanted):
        wanted.parent.mkdir(parents=True, exist_ok=True)
        while True:
            try:
                folder.mkdir()
                return folder
            except FileExistsError:
                number += 1
                folder = wanted.with_name(f"{wanted.name}_{number}")


def try_lock(path: Path) -> BinaryIO | None:
    """Lock `path` until the returned file is closed; None if it is held already."""
    if _is_held_here(path):
        return None
    file = path.open("ab")
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(0)  # the lock starts where the file stands
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            # Not flock: forked loader workers would keep that one after their parent is killed.
            os.lockf(file.fileno(), os.F_TLOCK, 0)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            file.close()
            return None
        _in_vain.add(path.resolve())
    _locks[path.resolve()] = file
    return file


def _is_held_here(path: Path) -> bool:
    file = _locks.get(path.resolve())
    return file is not None and not file.closed


def is_locked(path: Path) -> bool:
    """Whether any process holds the lock. Writes nothing."""
    return _is_held_here(path) or _probe(path) in (errno.EACCES, errno.EAGAIN)


def lacks_locks(path: Path) -> bool:
    """Whether this file's filesystem has none."""
    if _is_held_here(path):
        return path.resolve() in _in_vain
    return _probe(path) not in (None, errno.EACCES, errno.EAGAIN)


def _probe(path: Path) -> int | None:
    """The error that taking its lock gives, if any."""
    try:
        file = path.open("rb", buffering=0)
    except OSError:
        return None
    with file:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
                msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
            else:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno
    return None
