"""What a run writes down as it goes: rows, images and text, to its folder and its tracker."""

import re
from functools import partial
from pathlib import Path

from omegaconf import DictConfig

from ..base.files import atomic_open, writing
from ..records import Row
from ..records.metrics_file import History
from ..training import distributed
from ..training.build import build
from ..training.trackers import Guarded
from .live_folder import RunFolder


class Journal:
    """Changes nothing in the folder until it is opened, by the attempt's first step or entry."""

    def __init__(self, cfg: DictConfig, folder: RunFolder) -> None:
        self._cfg = cfg
        self._folder = folder
        self._is_main = distributed.is_main_process()
        self.history = History(folder.path / "metrics.jsonl" if self._is_main else None)
        self.is_open = False
        self._tracker = Guarded()

    def open(self) -> None:
        """Make the attempt the run's own, and drop what was written after its checkpoint."""
        if self.is_open:
            return
        self.is_open = True
        start = self._folder.attempt["start_step"]
        self._folder.adopt()
        self.history.rewind()
        if not self._is_main:
            return
        for file in (self._folder.path / "media").glob("*"):
            step = re.search(r"_(\d{8,})\.(png|txt)(\.tmp)?$", file.name)
            if step and (int(step[1]) > start or not start or step[3]):
                with writing(file):
                    file.unlink()
        if self._cfg.get("tracker"):
            known = {"folder": self._folder.path, "run_id": self._folder.data["id"]}
            known |= {"start_step": start, "settings": self._folder.config}
            self._tracker = Guarded(partial(build, self._cfg, "tracker", **known))

    def add_row(self, row: Row) -> None:
        self.open()
        self.history.append(row)
        self._tracker.log(row)

    def add_file(self, name: str, step: int, suffix: str, content: bytes) -> None:
        self.open()
        if self._is_main:
            safe = re.sub(r"[^\w -]", lambda match: f"%{ord(match[0]):02X}", name)
            path = Path(self._folder.path, "media", f"{safe}_{step:08d}{suffix}")
            with atomic_open(path) as file:
                file.write(content)
            self._tracker.log_file(step, name, path)

    def close(self, succeeded: bool, was_stopped: bool = False) -> None:
        self._tracker.close(succeeded, was_stopped)
