"""The code that a run really imports, early or late, held against its snapshot or added to it."""

import logging
import os
import sys
import time
from pathlib import Path

from ..base.files import IMPORTED_AT, ROOT, project_of
from ..records.changes import file_digest, outside_code
from ..records.code_files import configs_read, may_hold_secrets
from ..records.live_folder import RunFolder
from ..records.snapshot import add_late

log = logging.getLogger(__name__)
GENERATED = ("torch.", "triton", "_remote_module", "__m")  # by torch, or else __main__ again


class CodeWatch:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._count = 0
        self._names: set[str] = set()
        self._seen: set[str] = set()

    def look(self) -> None:
        """Cheap enough for every step, unless there are new modules."""
        if len(sys.modules) == self._count or not self._folder.lock:
            return
        modules = dict(sys.modules)
        new = modules.keys() - self._names
        self._count = len(modules)
        self._names = set(modules)
        files = {name: str(getattr(modules[name], "__dict__", {}).get("__file__")) for name in new}
        files |= {str(file): str(file) for file in configs_read}
        for name, file in sorted(files.items()):
            if file not in self._seen and os.path.isabs(file) and not is_installed(file):
                self._seen.add(file)
                self._check(name, Path(os.path.normpath(file)))

    def _check(self, module: str, file: Path) -> None:
        if file.is_relative_to(ROOT) and project_of(file.parent) in (ROOT, None):
            self._check_own(file, file.relative_to(ROOT))
        elif file.suffix != ".yaml" and not module.startswith(GENERATED):
            self._record_outside(module, file)

    def _check_own(self, file: Path, name: Path) -> None:
        self._folder.used.add(name.as_posix())
        source = self._folder.path / self._folder.attempt["source"]
        stored = source / name
        if may_hold_secrets(name.as_posix()):
            log.warning(f"{name} is named like a file of secrets, so a replay will not find it")
        elif not stored.exists():
            if file.is_file():
                self._folder.note_late(name.as_posix(), add_late(source, name.as_posix(), file))
        elif file.suffix == ".py" and file_digest(file) != file_digest(stored):
            self._folder.note_strayed(name.as_posix())
        elif file != stored and file.exists() and IMPORTED_AT < file.stat().st_mtime < time.time():
            log.warning(f"{name} was edited during start-up; the snapshot may not match")

    def _record_outside(self, module: str, file: Path) -> None:
        if (digest := file_digest(file)) is None:
            return
        earlier = outside_code(self._folder).get(module, {"digest": digest, "file": file})
        if earlier["digest"] != digest and earlier["file"] != str(file):  # else it has been said
            self._folder.note_change(f"{module} now comes from {file}, which differs")
        self._folder.note_outside(module, {"file": str(file), "digest": digest})


def is_installed(file: str) -> bool:
    if "-packages" in file:
        return True
    standard_library = os.path.dirname(os.__file__)
    programs = (os.path.dirname(sys.executable), os.path.join(sys.base_prefix, "DLLs"))
    is_ours = file.startswith(str(ROOT))
    return not is_ours and file.startswith((standard_library, *programs))
