"""A runnable copy of the project's code: reading it, storing it and checking it later."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..base.errors import UserError, require
from ..base.files import MANIFEST, project_of, temporary_name, writing
from . import provenance
from .code_files import all_files, code_files, may_hold_secrets
from .git import git_state
from .record import SPARE_MANIFEST, read_json, read_manifest
from .redact import scrub_yaml

MAX_TOTAL_BYTES = 200 << 20
EMPTY = hashlib.sha256().hexdigest()
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")


@dataclass
class Snapshot:
    files: dict[str, bytes] = field(default_factory=dict)
    executable: set[str] = field(default_factory=set)
    skipped: dict[str, str] = field(default_factory=dict)  # name -> reason
    git: dict[str, Any] | None = None
    lost: dict[str, str] = field(default_factory=dict)  # hashes of what a copy has dropped

    @cached_property
    def hashes(self) -> dict[str, str]:
        own = {name: hashlib.sha256(data).hexdigest() for name, data in self.files.items()}
        return own | self.lost

    @property
    def digest(self) -> str:
        return _digest(self.hashes)

    def write(self, folder: Path) -> None:
        staged = temporary_name(folder)
        manifest = {"files": self.hashes, "skipped": self.skipped, "git": self.git}
        with writing(folder):
            shutil.rmtree(staged, ignore_errors=True)
            try:
                lists = dict.fromkeys((MANIFEST, SPARE_MANIFEST), json.dumps(manifest).encode())
                for name, data in (self.files | lists).items():
                    (staged / name).parent.mkdir(parents=True, exist_ok=True)
                    (staged / name).write_bytes(data)
                    if name in self.executable:
                        (staged / name).chmod(0o755)
                shutil.rmtree(folder, ignore_errors=True)  # from an attempt killed just here
                staged.rename(folder)
            finally:
                shutil.rmtree(staged, ignore_errors=True)

    def store(self, folder: Path, attempts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Write into a run or sweep, unless an earlier attempt has the same code."""
        digest = self.digest
        stored = {attempt["source_digest"]: attempt["source"] for attempt in attempts}
        name = stored.get(digest) or (f"source_{len(attempts) + 1}" if attempts else "source")
        if digest not in stored:
            self.write(folder / name)
        code = _digest({file: value for file, value in self.hashes.items() if file.endswith(".py")})
        facts = {"source": name, "source_digest": digest, "code_digest": code}
        return facts | {"skipped": self.skipped, "git": self.git}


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
) -> Snapshot:
    """Read the project into memory. `leave_out` names the configured data paths.

    `configs` is the folder of the primary config, and `more_configs` those that Hydra searches
    after it. Wherever they are, the snapshot gets their files, so that it composes by itself.
    """
    snapshot = _read_project(root, leave_out)
    if configs is None:
        return snapshot
    place, project = place_of(configs), project_of(configs)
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


def _read_project(root: Path, leave_out: Iterable[Path]) -> Snapshot:
    if (root / MANIFEST).exists():  # a snapshot of a snapshot is the same snapshot
        manifest = read_json(root / MANIFEST)
        snapshot = Snapshot(skipped=manifest["skipped"], git=manifest["git"])
        for name, digest in manifest["files"].items():
            if (root / name).exists():
                _add(snapshot, root, name)
            else:
                snapshot.lost[name] = digest
        return snapshot
    snapshot, total = Snapshot(), 0
    for name in code_files(root, leave_out, snapshot.skipped):
        total += _add(snapshot, root, name)
        require(
            total <= MAX_TOTAL_BYTES,
            f"the code snapshot passes {MAX_TOTAL_BYTES >> 20} MiB at {name}; "
            "add what is not code to .gitignore",
        )
    snapshot.git = git_state(root, snapshot.files)
    return snapshot


def _add(snapshot: Snapshot, root: Path, name: str) -> int:
    try:
        data = stored_form(root / name)
    except OSError as error:
        raise UserError(
            f"the code snapshot failed at {root / name}: {error.strerror}. "
            "Make it readable, or add it to .gitignore."
        ) from error
    if _PRIVATE_KEY.search(data):
        snapshot.skipped[name] = "holds a private key"
        return 0
    snapshot.files[name] = data
    if os.access(root / name, os.X_OK):
        snapshot.executable.add(name)
    return len(data)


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
        hashes = read_manifest(folder)["files"]
    except (UserError, KeyError, TypeError):
        return [f"{MANIFEST} is missing or damaged"]
    changes = [] if _digest(hashes) == digest else [f"{MANIFEST} was edited"]
    for name, recorded in hashes.items():
        if not (folder / name).is_file():
            is_needed = name in used or name.endswith((".py", ".yaml"))
            changes += [f"{name} was deleted"] if is_needed and recorded != EMPTY else []
        elif hashlib.sha256((folder / name).read_bytes()).hexdigest() != recorded:
            changes.append(f"{name} was edited")
    names = (name for name in all_files(folder) if name.endswith((".py", ".yaml")))
    return changes + [f"{name} was added" for name in names if name not in hashes]
