"""The code that a run really imports, early or late, held against its snapshot."""

import logging
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from utils.files import IMPORTED_AT, ROOT, project_of
from utils.launch import config_source

if TYPE_CHECKING:
    from utils.run.live_folder import RunFolder

log = logging.getLogger(__name__)


class CodeWatch:
    def __init__(self, folder: "RunFolder") -> None:
        self._folder = folder
        self._modules = 0
        self._seen: set[str] = set()

    def look(self) -> None:
        """Cheap enough for every step, unless there are new modules."""
        if len(sys.modules) == self._modules or not self._folder.lock:
            return
        self._modules = len(sys.modules)
        modules = (module for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
        names = {str(vars(module).get("__file__")) for module in modules}
        names |= {str(file) for file in config_source.files_read}
        for name in sorted(names - self._seen):
            if name.startswith(str(ROOT)) and "site-packages" not in name:
                self._check(Path(name))
        self._seen |= names

    def _check(self, file: Path) -> None:
        if not file.is_relative_to(ROOT) or project_of(file) != ROOT:
            return
        name, source = file.relative_to(ROOT), self._folder.path / self._folder.attempt["source"]
        if not (source / name).exists():
            log.warning(
                f"{name} is in use but not in the snapshot; see .gitignore. Evaluating, sweeping "
                "and reproducing all run the snapshot."
            )
        elif file.exists() and IMPORTED_AT < file.stat().st_mtime < time.time():
            log.warning(f"{name} was edited during start-up; the snapshot may not match")
