"""The data that a run reads: where it is, and fingerprints that show which file has changed."""

import ast
import glob
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..base.errors import UserError
from ..base.files import MANIFEST, PACKAGE, ROOT, digest_of_files, write_json
from ..base.text import first_few
from .finding import default_outputs, find_folder, split_off_module, weights_file
from .record import FIRST_WEIGHTS, RUN_FILE, SWEEP_FILE, RunRecord, read_json
from .settings import about, flatten, key_with_role

LITTER = ("__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "@eadir")
SHORT_NAME = re.compile(r"([bdfghjklmnprstvz][aeiou]){3}[bdfghjklmnprstvz]")  # a run's
_REWRITTEN_BY_READERS = ("lock.mdb", "-lock", "-shm")  # the locks of LMDB and of SQLite
NAMED_PATH = "path "  # starts the key of an input that a script names, and no setting does
SETTINGS_FILES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin", ".py")
FILE = "inputs.json"
MOST_FILES = 200_000  # a larger folder still has its fingerprint


def may_be_path(key: str, value: object) -> bool:
    """Whether a setting is named like a path, or written like one. It need not exist."""
    if not isinstance(value, str) or key.endswith("_") or about(key).is_text:
        return False
    if (
        re.search(r"(^|[._])(path|dir|root|file|folder)s?$", key)
        or about(key).role == "first weights"
    ):
        return True
    is_number = re.fullmatch(r"[\d.,eE+-]*", value)
    has_a_word = re.search(r"\w", value)  # "/" and "." alone are separators
    return bool(has_a_word and not is_number and re.search(r"[/\\]|[\w*]\.\w+$", value))


def is_path_key(key: str) -> bool:
    return may_be_path(key, "")


def _leaves(key: str, value: Any) -> Iterator[tuple[str, str, Any]]:
    """Each single value, with its own key and that of the setting that it belongs to."""
    if not isinstance(value, list):
        yield key, key, value
        return
    for index, item in enumerate(value):
        for inner, inner_value in flatten({f"{key}.{index}": item}).items():
            for leaf, setting, single in _leaves(inner, inner_value):
                yield leaf, key if setting == f"{key}.{index}" else setting, single


def path_in(key: str, value: object, start: Path = Path()) -> Path | None:
    """The file, folder or glob that a setting names, if there is one as seen from `start`."""
    if not isinstance(value, str) or not value or key.endswith("_") or about(key).is_text:
        return None
    if SHORT_NAME.fullmatch(value) and (find_folder(value) / RUN_FILE).exists():
        return find_folder(value)
    for text in (value, os.path.expandvars(value.removeprefix("file://"))):
        path = start / os.path.expanduser(text)
        if key.startswith("args."):
            path = as_stored(path)
        # A bare word is a folder's name by chance too often, unless it is about the data.
        is_data = key.startswith(("data", "args.data", "args.positional"))
        is_likely = may_be_path(key, text) or (is_data and text[0].isalpha())
        is_a_run = os.path.isfile(path / RUN_FILE)
        if os.path.isfile(path) or is_a_run or (is_likely and os.path.isdir(path)):
            return path
        if (
            may_be_path(key, text)
            and "*" in text
            and next(glob.iglob(str(path), recursive=True), 0)
        ):
            return path
    return None


@cache
def replayed_project() -> Path | None:
    """If this code is a snapshot, the working copy of the project that the job runs in."""
    folders = (Path.cwd(), *Path.cwd().parents) if (ROOT / MANIFEST).exists() else ()
    return next((folder for folder in folders if (folder / PACKAGE / "job.py").is_file()), None)


def as_stored(path: Path) -> Path:
    """In a replay, the snapshot's copy of a foreign script's settings file. Otherwise `path`."""
    project = replayed_project()
    whole = Path(os.path.abspath(path))
    if project and path.suffix in SETTINGS_FILES and whole.is_relative_to(project):
        stored = ROOT / whole.relative_to(project)
        return stored if stored.is_file() else path
    return path


def input_paths(settings: Mapping[str, Any], start: Path = Path()) -> dict[str, Path]:
    """The files and folders that the settings name, wherever they stand."""
    paths = {}
    for key, value in flatten(settings).items():
        if about(key).role == "first weights" and isinstance(value, str):
            with suppress(UserError):  # reported if and when the weights are needed
                named = value if value == "latest" else start / os.path.expanduser(value)
                paths[key] = weights_file(named)
        elif about(key).resume != "free":
            for leaf, setting, single in _leaves(key, value):
                if path := path_in(setting, single, start):
                    paths[leaf] = path
    return paths


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in LITTER


def visible_files(folder: Path) -> list[Path]:
    """Every file under `folder` that is not hidden, in an order that is the same everywhere."""
    found: list[Path] = []
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        if RUN_FILE in files or SWEEP_FILE in files:  # results, which may lie among the data
            subfolders.clear()
            continue
        real = Path(parent).resolve()
        subfolders[:] = [
            name
            for name in sorted(subfolders)
            if not is_hidden(name) and not real.is_relative_to((real / name).resolve())
        ]
        found += [Path(parent, name) for name in sorted(files) if not is_hidden(name)]
    return found


def _without_locks(files: list[Path]) -> list[Path]:
    return [file for file in files if not file.name.endswith(_REWRITTEN_BY_READERS)]


def fingerprint(path: Path) -> str:
    """Of a file, a folder, a glob or another run."""
    if not path.exists():  # a glob
        matches = sorted(glob.glob(str(path), recursive=True))
        parts = "".join(map(fingerprint, _without_locks([*map(Path, matches)])))
        return hashlib.sha256(parts.encode()).hexdigest()[:16]
    if (path / RUN_FILE).is_file():  # another run, which counts by its weights
        with suppress(UserError):
            run = RunRecord.read(path)
            parts = "".join(map(fingerprint, filter(None, map(run.checkpoint, ("best", "last")))))
            return hashlib.sha256(parts.encode()).hexdigest()[:16]
    return digest_of_files(path, _without_locks(visible_files(path)) if path.is_dir() else [path])


def fingerprints(
    settings: Mapping[str, Any], start: Path = Path(), own_folder: Path | None = None
) -> dict[str, str]:
    """What lies in the run's own folder is no input, apart from its snapshot's settings files."""
    return {
        key: fingerprint(path)
        for key, path in input_paths(settings, start).items()
        if not (own_folder and path.resolve().is_relative_to(own_folder.resolve()))
        or (replayed_project() and path.is_relative_to(ROOT))
    }


def held_weights(run: RunRecord) -> dict[str, str]:
    """The setting for its first weights, as it names the run's own link to them. Or else empty."""
    key = key_with_role("first weights")
    file = run.path / FIRST_WEIGHTS
    if not key or not file.is_file():
        return {}
    module = split_off_module(str(flatten(run.config).get(key)))[1]
    return {key: f"{file}:{module}" if module else str(file)}


def texts_in(script: Path) -> list[str]:
    with suppress(OSError, SyntaxError, ValueError):  # running it will say what is wrong
        nodes = ast.walk(ast.parse(script.read_bytes()))
        constants = (node.value for node in nodes if isinstance(node, ast.Constant))
        return [text for text in constants if isinstance(text, str)]
    return []


def paths_among(texts: Iterable[str], start: Path) -> dict[str, Path]:
    """Those that name data, by their key among a run's inputs. Code and results are none."""
    wide = [start, ROOT, default_outputs(), Path.home(), Path(tempfile.gettempdir())]
    paths = {}
    for text in texts:
        is_name = (
            len(text) < 1000
            and text.isprintable()
            and not re.search(r"\.py$|^/(proc|sys|dev)\b", text)
        )
        path = is_name and path_in("args.data" if "data" in text.lower() else "args.", text, start)
        is_code = path and os.path.isdir(path) and any(path.glob("*.py"))
        if path and not is_code and not any(f.is_relative_to(path.resolve()) for f in wide):
            paths[NAMED_PATH + text] = path
    return paths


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
        then = read_json(run / FILE)[key]
        now = _listing(path)
        both = sorted(then.keys() & now.keys())
        resized = [name for name in both if then[name][0] != now[name][0]]
        found = [f"{name} was added" for name in sorted(now.keys() - then.keys())]
        found += [f"{name} is gone" for name in sorted(then.keys() - now.keys())]
        found += [f"{name} was edited" for name in resized]
        found = found or [f"{name} was edited" for name in both if then[name] != now[name]]
        if then and found:
            return f"{key}: {first_few(found, 3)}"
    return key
