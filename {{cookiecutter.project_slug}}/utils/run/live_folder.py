"""The folder of a run in progress, and its record."""

import logging
import os
import re
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from utils.errors import UserError
from utils.files import IMPORTED_AT, ROOT, write_json
from utils.launch import config_source
from utils.records import RUN_FILE, RunRecord

log = logging.getLogger(__name__)
MAY_DIFFER = "from here the run may not match a straight one bit for bit"


@dataclass
class RunFolder(RunRecord):
    """The record of a run in progress. Only the copy that holds the lock writes."""

    lock: BinaryIO | None = None
    configs: Path = ROOT / "configs"
    opened: float = field(default_factory=time.time)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"lock": None}  # for the other ranks

    def update(self, **fields: Any) -> None:
        self.data |= fields
        self.attempt["seconds"] = round(time.time() - self.opened, 3)
        if self.lock:
            write_json(self.path / RUN_FILE, self.data)

    def end(self, status: str, **fields: Any) -> None:
        """Record a bad end, even on a full disk: overwriting in place needs no room."""
        self.attempt["false_start"] = (
            status == "failed" and self.data["step"] == self.attempt["start_step"]
        )
        try:
            self.update(status=status, **fields)
        except UserError:
            with suppress(OSError), (self.path / RUN_FILE).open("rb+") as file:
                head = file.read(64).replace(b'"running"', b'"failed" ')
                file.seek(0)
                file.write(head)

    def note_devices(self, devices: list[str]) -> None:
        """Record the attempt's devices, and say what sets it apart from the one before."""
        earlier = [attempt["devices"] for attempt in self.data["attempts"] if attempt["devices"]]
        kinds = [
            {re.sub(r":\d+", "", name) for name in names} for names in (*earlier[-1:], devices)
        ]
        if kinds[0] != kinds[-1]:
            self.attempt["changes"].append(
                f"devices: {', '.join(kinds[0])} -> {', '.join(kinds[1])}"
            )
        self.attempt["devices"] = devices
        self.update()
        for change in self.attempt["changes"]:
            log.warning(f"{change}; {MAY_DIFFER}")

    def note_items(self, fingerprint: str | None) -> None:
        """Record the fingerprint of a user's own dataset, and say if it is not the earlier one."""
        if fingerprint is None:
            return
        earlier = (a["inputs"]["items"] for a in self.sound_attempts if "items" in a["inputs"])
        if next(earlier, fingerprint) != fingerprint:
            self.attempt["changes"].append(change := "the data has changed (its items differ)")
            log.warning(f"{change}; {MAY_DIFFER}")
        self.attempt["inputs"]["items"] = fingerprint

    def warn_of_gaps(self) -> None:
        """Name any code or config in use that the snapshot does not have as it is now."""
        if not self.lock:
            return
        source = self.path / self.attempt["source"]
        modules = (vars(module).get("__file__") for module in list(sys.modules.values()) if module)
        inside = (Path(str(file)) for file in modules if str(file).startswith(f"{ROOT}{os.sep}"))
        files = {f: f.relative_to(ROOT) for f in inside if "site-packages" not in f.parts}
        for file in config_source.files_read:
            is_ours = file.is_relative_to(self.configs)
            files[file] = Path("configs", file.relative_to(self.configs)) if is_ours else file
        for file, name in sorted(files.items()):
            if name.is_absolute() or not (source / name).exists():
                reason = "it is outside the project" if name.is_absolute() else "see .gitignore"
                log.warning(
                    f"{name} is in use but not in the snapshot; {reason}. Evaluating, sweeping "
                    "and reproducing all run the snapshot."
                )
            elif file.exists() and IMPORTED_AT < file.stat().st_mtime < time.time():
                log.warning(f"{name} was edited during start-up; the snapshot may not match")

    def close(self) -> None:
        if self.lock:
            self.lock.close()
