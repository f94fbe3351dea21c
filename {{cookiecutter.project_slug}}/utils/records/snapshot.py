"""A runnable copy of the project's code: reading it, storing it and checking it later.

Its files are read-only, so that runs can share the ones that are equal.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import stat
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..base.errors import UserError, require
from ..base.files import MANIFEST, PACKAGE, project_of, temporary_name, write_text, writing
from . import provenance
from .code_files import (
    TOO_LARGE,
    TOO_MANY,
    all_files,
    code_files,
    may_hold_secrets,
    modules_named_in,
)
from .finding import default_outputs
from .provenance import git_state
from .record import SPARE_MANIFEST, read_json, read_manifest
from .redact import BLANK, blank_source, scrub_yaml
from .template_files import RECORD, edited_among, known_marks

log = logging.getLogger(__name__)
MAX_TOTAL_BYTES = 200 << 20
EMPTY = hashlib.sha256().hexdigest()
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")


WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


@dataclass
class Snapshot:
    files: dict[str, bytes] = field(default_factory=dict)
    executable: set[str] = field(default_factory=set)
    skipped: dict[str, str] = field(default_factory=dict)  # name -> reason
    git: dict[str, Any] | None = None
    lost: dict[str, str] = field(default_factory=dict)  # hashes of what a copy has dropped
    blanked: dict[str, str] = field(default_factory=dict)  # the texts that export took secrets from
    original: Path | None = None  # the stored snapshot that this one was read from

    @cached_property
    def hashes(self) -> dict[str, str]:
        own = {name: hashlib.sha256(data).hexdigest() for name, data in self.files.items()}
        return own | self.lost

    @property
    def digest(self) -> str:
        return _digest(self.hashes)

    @property
    def manifests(self) -> dict[str, bytes]:
        manifest: dict[str, Any] = {"files": self.hashes, "skipped": self.skipped, "git": self.git}
        if self.blanked:
            manifest["blanked"] = self.blanked
        return dict.fromkeys((MANIFEST, SPARE_MANIFEST), json.dumps(manifest).encode())

    def _note_secrets(self) -> set[str]:
        """Lets the log know the secrets in the user's files. Returns the files that hold one."""
        own = sorted(edited_among(self.hashes).keys() & self.files.keys())
        return {name for name in own if blank_source(name, self.files[name]) != self.files[name]}

    def write(self, folder: Path) -> None:
        private = self._note_secrets()
        staged = temporary_name(folder)
        neighbour = self.original or find_neighbour(folder)
        with writing(folder):
            shutil.rmtree(staged, ignore_errors=True)
            try:
                staged.mkdir(parents=True)
                for name, data in self.files.items():
                    is_executable = name in self.executable
                    store_file(staged, name, data, is_executable, name in private, neighbour)
                for name, data in self.manifests.items():
                    (staged / name).write_bytes(data)
                shutil.rmtree(folder, ignore_errors=True)  # from an attempt killed just here
                staged.rename(folder)
            finally:
                shutil.rmtree(staged, ignore_errors=True)

    def facts(self, attempts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """For the record of the attempt after these. Attempts with the same code share a folder."""
        stored = {attempt["source_digest"]: attempt["source"] for attempt in attempts}
        new = f"source_{len(attempts) + 1}" if attempts else "source"
        source = {"source": stored.get(self.digest, new)}
        return source | _digests(self.hashes) | {"skipped": self.skipped, "git": self.git}

    def store(self, folder: Path, attempts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Write into a run or sweep, unless an earlier attempt has the same code."""
        facts = self.facts(attempts)
        if all(facts["source"] != attempt["source"] for attempt in attempts):
            self.write(folder / facts["source"])
        else:
            self._note_secrets()
        if self.original is None:
            self._say_what_is_too_much(attempts[-1]["skipped"] if attempts else {})
        for name in self.blanked:
            if BLANK.encode() in self.files.get(name, b""):
                log.warning(f"export took a secret out of {name}; put yours in place of {BLANK}")
        return facts

    def _say_what_is_too_much(self, said: Collection[str]) -> None:
        new = [
            f"{name} ({reason})"
            for name, reason in self.skipped.items()
            if reason in (TOO_LARGE, TOO_MANY) and name not in said
        ]
        if new:
            more = f", and {len(new) - 5} more" if len(new) > 5 else ""
            log.info(f"the code snapshot leaves out {', '.join(new[:5])}{more}")


def add_late(folder: Path, name: str, file: Path) -> dict[str, str]:
    """Add a file that a run turns out to use to its stored snapshot. Returns the new digests."""
    manifest = read_manifest(folder)
    data = stored_form(file)
    manifest["files"][name] = hashlib.sha256(data).hexdigest()
    manifest["late"] = [*manifest.get("late", ()), name]
    manifest["skipped"].pop(name, None)
    for copy in (MANIFEST, SPARE_MANIFEST):
        write_text(folder / copy, json.dumps(manifest))
    has_secret = blank_source(name, data) != data
    with writing(folder / name):
        store_file(folder, name, data, os.access(file, os.X_OK), has_secret)
    return _digests(manifest["files"])


def _digests(hashes: dict[str, str]) -> dict[str, str]:
    code = {name: digest for name, digest in hashes.items() if name.endswith(".py")}
    return {"source_digest": _digest(hashes), "code_digest": _digest(code)}


def _digest(hashes: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()


def place_of(configs: Path) -> Path:
    """Where a config folder lies in a snapshot. One from outside takes the place of configs/."""
    project = project_of(configs)
    return configs.resolve().relative_to(project) if project else Path("configs")


def read_snapshot(
    root: Path,
    leave_out: Iterable[Path] = (),
    configs: Path | None = None,
    more_configs: Sequence[Path] = (),
    used: Iterable[str] = (),
) -> Snapshot:
    """Read the project into memory. `leave_out` names the configured data paths.

    `configs` is the folder of the primary config, and `more_configs` those that Hydra searches
    after it. Wherever they are, the snapshot gets their files, so that it composes by itself.
    `used` names the files that earlier attempts have used, which it holds in any case.
    """
    is_stored = (root / MANIFEST).exists()
    snapshot = _read_stored(root) if is_stored else _read_project(root, leave_out, used)
    if configs is None:
        return snapshot
    place = place_of(configs)
    project = project_of(configs)
    if project != root:
        snapshot.files |= _yaml_files(project / "configs", Path("configs")) if project else {}
        snapshot.files |= _yaml_files(configs, place)
    for folder in more_configs:
        snapshot.files = _yaml_files(folder, place) | snapshot.files
    return snapshot


def _yaml_files(folder: Path, place: Path) -> dict[str, bytes]:
    names = (name for name in all_files(folder) if name.endswith(".yaml"))
    return {
        (place / name).as_posix(): stored_form(folder / name)
        for name in names
        if not may_hold_secrets(name)
    }


def stored_form(file: Path) -> bytes:
    """A file's bytes, less any secret that is written into a config."""
    data = file.read_bytes()
    if file.suffix != ".yaml":
        return data
    return scrub_yaml(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _read_stored(root: Path) -> Snapshot:
    """A snapshot of a snapshot is the same snapshot."""
    manifest = read_json(root / MANIFEST)
    snapshot = Snapshot(skipped=manifest["skipped"], git=manifest["git"], original=root)
    snapshot.blanked = manifest.get("blanked", {})
    for name, digest in manifest["files"].items():
        if (root / name).exists():
            _add(snapshot, root, name)
        else:
            snapshot.lost[name] = digest
    return snapshot


def _read_project(root: Path, leave_out: Iterable[Path], used: Iterable[str]) -> Snapshot:
    snapshot = Snapshot()
    total = 0
    for name in code_files(root, leave_out, snapshot.skipped):
        total += len(data := _add(snapshot, root, name))
        require(
            total <= MAX_TOTAL_BYTES,
            f"the code snapshot passes {MAX_TOTAL_BYTES >> 20} MiB at {name}; "
            "add what is not code to .gitignore",
        )
        if _PRIVATE_KEY.search(data) and not name.endswith(".py"):
            del snapshot.files[name]
            snapshot.skipped[name] = "holds a private key"
    _add_what_a_replay_needs(snapshot, root, used)
    snapshot.git = git_state(root, snapshot.files)
    return snapshot


def _add_what_a_replay_needs(snapshot: Snapshot, root: Path, used: Iterable[str]) -> None:
    """The machinery, the configs and the modules that are imported, whatever .gitignore says."""
    configs = all_files(root / "configs", "configs/")
    names = [*snapshot.files, *used, *(name for name in configs if name.endswith(".yaml"))]
    if (root / PACKAGE / RECORD).exists():
        names += [name for name in known_marks(root) if name.startswith(f"{PACKAGE}/")]
        names.append(f"{PACKAGE}/{RECORD}")
    names += modules_named_in(root, "", " ".join(sys.argv))
    seen = set()
    for name in names:  # which grows on the way
        if name in seen or not (root / name).is_file() or may_hold_secrets(name):
            continue
        seen.add(name)
        if name not in snapshot.files:
            _add(snapshot, root, name)
            snapshot.skipped.pop(name, None)
        if name.endswith((".py", ".yaml")) and not name.startswith(f"{PACKAGE}/"):
            names += modules_named_in(root, name, snapshot.files[name].decode(errors="replace"))


def _add(snapshot: Snapshot, root: Path, name: str) -> bytes:
    try:
        snapshot.files[name] = stored_form(root / name)
    except OSError as error:
        raise UserError(
            f"the code snapshot failed at {root / name}: {error.strerror}. "
            "Make it readable, or add it to .gitignore."
        ) from error
    if os.access(root / name, os.X_OK):
        snapshot.executable.add(name)
    return snapshot.files[name]


def changed_files(first: Path, second: Path) -> list[str]:
    """The names in which two stored snapshots differ."""
    try:
        return list(provenance.differences(*(read_manifest(f)["files"] for f in (first, second))))
    except UserError:
        return [f"{first.name}/ is gone"]


def put_back_what_is_known(folder: Path) -> None:
    """Some ways to copy a folder drop its dotfiles, or its empty files."""
    with suppress(OSError, UserError, KeyError):
        manifest = read_manifest(folder)
        if not (folder / MANIFEST).exists():
            shutil.copyfile(folder / SPARE_MANIFEST, folder / MANIFEST)
        for name in (name for name, digest in manifest["files"].items() if digest == EMPTY):
            if not (folder / name).exists() and ".." not in Path(name).parts and name[0] != "/":
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).touch()


def tampering(folder: Path, digest: str, used: Collection[str] = ()) -> list[str]:
    """How a stored snapshot differs from what was recorded. Empty if a replay has all it needs."""
    try:
        manifest = read_manifest(folder)
        hashes = dict(manifest["files"])
    except (UserError, KeyError, TypeError):
        return [f"{MANIFEST} is missing or damaged"]
    for name in reversed(manifest.get("late", ())):
        if _digest(hashes) != digest:  # this digest was taken before that file was added
            hashes.pop(name, None)
    changes = [] if _digest(hashes) == digest else [f"{MANIFEST} was edited"]
    for name, recorded in hashes.items():
        file = folder / name
        if not file.is_file():
            if recorded != EMPTY and (name in used or name.endswith((".py", ".yaml"))):
                changes.append(f"{name} was deleted")
        elif hashlib.sha256(file.read_bytes()).hexdigest() != recorded:
            blanked = manifest.get("blanked", {}).get(name)
            if not (blanked and _is_filled_in(file, blanked)):
                changes.append(f"{name} was edited")
    names = (name for name in all_files(folder) if name.endswith((".py", ".yaml")))
    return changes + [f"{name} was added" for name in names if name not in manifest["files"]]


def _is_filled_in(file: Path, blanked: str) -> bool:
    """Whether the only edit to an exported file is that its secrets are there again."""
    pattern = r"""[^\s"']*""".join(map(re.escape, blanked.split(BLANK)))
    return bool(re.fullmatch(pattern, file.read_bytes().decode(errors="surrogateescape")))


def find_neighbour(source: Path) -> Path | None:
    """The newest snapshot beside this one's run, or else in outputs/."""
    for place, pattern in ((source.parent.parent, "*"), (default_outputs(), "*/*")):
        with suppress(OSError, ValueError):  # there is none, or it is being deleted
            return max(place.glob(f"{pattern}/source/{MANIFEST}"), key=os.path.getmtime).parent
    return None


def store_file(
    source: Path,
    name: str,
    data: bytes,
    is_executable: bool,
    has_secret: bool,
    neighbour: Path | None = None,
) -> None:
    file = source / name
    file.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # the neighbour lacks the file, or the filesystem cannot link it
        if neighbour and not has_secret and _may_share(neighbour, name, data, is_executable):
            return os.link(neighbour / name, file)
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
