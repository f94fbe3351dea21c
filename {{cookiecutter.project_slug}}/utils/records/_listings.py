"""inputs.json: the files of each folder that a run reads, so that a change can be named."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..base.errors import UserError
from ..base.files import write_json
from ..base.text import first_few
from .inputs import _without_locks, visible_files
from .record import read_json

FILE = "inputs.json"
MOST_FILES = 200_000  # a larger folder still has its fingerprint


def _listing(folder: Path) -> dict[str, list[int]]:
    """Each file's size, and the time of its last change."""
    found = {}
    files = _without_locks(visible_files(folder))
    for file in files if len(files) <= MOST_FILES else ():
        with suppress(OSError):
            facts = file.stat()
            found[file.relative_to(folder).as_posix()] = [facts.st_size, facts.st_mtime_ns]
    return found


def write_listings(run: Path, paths: Mapping[str, Path]) -> None:
    if listings := {key: _listing(path) for key, path in paths.items() if path.is_dir()}:
        write_json(run / FILE, listings)


def what_changed(run: Path, key: str, path: Path | None) -> str:
    """Such as "data.path: cat/7.png was added". It is only the key if no file can be named."""
    if path is None or not path.is_dir():
        return f"{key}: {path.name}" if path and path.name not in key else key
    with suppress(UserError, KeyError):
        then, now = read_json(run / FILE)[key], _listing(path)
        both = sorted(then.keys() & now.keys())
        resized = [name for name in both if then[name][0] != now[name][0]]
        found = [f"{name} was added" for name in sorted(now.keys() - then.keys())]
        found += [f"{name} is gone" for name in sorted(then.keys() - now.keys())]
        found += [f"{name} was edited" for name in resized]
        found = found or [f"{name} was edited" for name in both if then[name] != now[name]]
        if then and found:
            return f"{key}: {first_few(found, 3)}"
    return key
