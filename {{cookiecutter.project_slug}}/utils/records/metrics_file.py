"""metrics.jsonl, which a resume winds back to where its checkpoint stood."""

import json
import logging
import math
from pathlib import Path
from typing import Any

from ..base.files import writing
from .record import Row

log = logging.getLogger(__name__)


def finite(values: Row) -> Row:
    """Strict JSON has no NaN or infinity."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()
    }


class History:
    """Rows hold no timings, so the file is the same to the byte however the run was cut up."""

    def __init__(self, path: Path | None) -> None:
        self.path = path  # None on the ranks that do not write
        self._size = 0
        self._last = ""

    def append(self, row: Row) -> None:
        self._last = json.dumps(finite(row)) + "\n"
        if self.path:
            with writing(self.path), self.path.open("ab") as file:
                file.write(self._last.encode())
                self._size = file.tell()

    def state_dict(self) -> dict[str, Any]:
        return {"size": self._size, "last": self._last}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._size = state["size"]
        self._last = state["last"]

    def rewind(self) -> None:
        """Drop what came after the checkpoint, and write its last row again in case it is torn."""
        if not self.path:
            return
        with writing(self.path), self.path.open("ab+") as file:
            start = self._size - len(self._last)
            if file.tell() < start:  # someone has cut it further back: keep its whole lines
                log.warning(f"{self.path} was cut short, so it lacks rows from before the resume")
                file.seek(0)
                start = file.read().rfind(b"\n") + 1
            file.truncate(start)
            file.write(self._last.encode())
        self._size = start + len(self._last)
