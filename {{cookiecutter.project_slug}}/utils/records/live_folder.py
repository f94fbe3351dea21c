"""The folder of a run in progress: its record, and the heartbeat that shows it to be live."""

import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, cast

from ..base.errors import CannotResume, UserError, require
from ..base.files import CONFIGS, write_json, write_text
from .changes import INEXACT
from .inputs import fingerprint, paths_among
from .own_files import OwnFiles
from .record import (
    BEAT_SECONDS,
    LOCK_FILE,
    PROGRESS_FILE,
    RUN_FILE,
    SPARE_RUN_FILE,
    Attempt,
    RunRecord,
    describe_fork,
)
from .written import FileWatch, hub_revisions, read_in_project

log = logging.getLogger(__name__)
MAY_DIFFER = "from here the run may not match a straight one bit for bit"
_writing = threading.RLock()  # the saver's thread updates the record too


@dataclass
class RunFolder(RunRecord):
    """The record of a run in progress. Only the copy that holds the lock writes."""

    lock: BinaryIO | None = None
    configs: Path = CONFIGS
    opened: float = field(default_factory=time.time)
    is_training: bool = False  # or else the run was finished already
    unwritten: dict[str, str] = field(default_factory=dict)  # config.yaml and Hydra's files
    files: FileWatch | None = None
    stored: frozenset[str] = frozenset()  # the files of its snapshot
    used: set[str] = field(default_factory=set)  # those of the project's that it has imported
    unless_longer: str = ""  # the refusal of a new setting, unless that lengthens the loop

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"lock": None, "files": None}  # for the other ranks

    @property
    def attempt(self) -> Attempt:
        return self.data["attempts"][-1]

    @cached_property
    def own(self) -> OwnFiles:
        start = Path.cwd()
        is_in_the_run = start.is_relative_to(self.path)  # as with hydra.job.chdir
        return OwnFiles(self.path, start, bool(self.data.get("works_apart")) and not is_in_the_run)

    @property
    def may_be_inexact(self) -> bool:
        return bool(os.environ.get(INEXACT))

    def refuse(self, reasons: list[str]) -> None:
        """Stop a resume for these, if any. Under --inexact it goes on, and the run is marked."""
        if reasons and not self.may_be_inexact:
            raise CannotResume(reasons)
        for reason in reasons:
            if reason not in self.attempt.get("inexact", ()):
                self.attempt.setdefault("inexact", []).append(reason)
                log.warning(f"this resume is not exact: {reason}")

    def refuse_other_data(self, change: str) -> None:
        """A run that starts from its first step has nothing to keep to."""
        if self.attempt["start_step"]:
            self.refuse([f"{change}. Put it back as it was, or start a new run."])
            self.attempt["is_edited"] = True

    def add_attempt(self, attempt: Attempt, files: dict[str, str]) -> None:
        """Until `adopt`, it is a false start, and leaves what earlier attempts made as it is."""
        self.data["attempts"].append(attempt | {"false_start": True})
        self.is_training = True
        self.unwritten = files
        if any(self.sound_attempts):
            self.update()
        else:
            self._take_over()

    def adopt(self) -> None:
        if self.data["status"] == "finished":
            self._note_the_end()
        for earlier in self.data["attempts"][:-1]:
            earlier.pop("config_yaml", None)
        self.attempt["false_start"] = False
        self.attempt["inputs"] |= self.files.prepared() if self.files else {}
        self._take_over()

    def _note_the_end(self) -> None:
        """So that a ranking can still count the run at the length that it had."""
        data: Any = self.data
        before = {key: deepcopy(data[key]) for key in ("step", "best", "metrics")}
        before |= {"total_steps": data.get("total_steps"), "log_size": self.attempt["log_start"]}
        end = {"attempts": len(data["attempts"]) - 1, "data": before}
        end["config_yaml"] = (self.path / "config.yaml").read_text("utf-8")
        self.data.setdefault("earlier_ends", []).append(end)

    def _take_over(self) -> None:
        self.data.pop("error", None)
        self.data["metrics"].pop("test", None)
        if len(self.data["attempts"]) > 1:  # an extension must be on record before config.yaml
            self.update(status="running", step=self.attempt["start_step"])
        while self.unwritten and self.lock:
            name, text = self.unwritten.popitem()
            write_text(self.path / name, text)
        self.update(status="running")

    def update(self, **fields: Any) -> None:
        with _writing:
            cast(dict[str, Any], self.data).update(fields)
            self.attempt["seconds"] = round(time.time() - self.opened, 3)
            for key in self.files.outputs() if self.files else ():
                self.attempt["inputs"].pop(key, None)
            if self.files:
                self.attempt["unread"] = self.files.unread_folders()
            if self.lock and self.stored:
                self.attempt["used"] = sorted(self.stored & (self.used | read_in_project))
            if self.lock:
                write_json(self.path / RUN_FILE, self.data)
            if self.lock and "status" in fields:
                write_json(self.path / SPARE_RUN_FILE, self.data)

    def note_step(self, step: int) -> None:
        """For the next write."""
        if not self.attempt["false_start"]:
            self.data["step"] = step

    def end(self, status: str, **fields: Any) -> None:
        """Record a bad end, even on a full disk: overwriting in place needs no room."""
        self.attempt["ended"] = status
        if "error" in fields:
            self.attempt["error"] = fields["error"]
        is_spared = self.attempt["false_start"] and any(self.sound_attempts)
        try:
            self.update(**{} if is_spared else {"status": status, **fields})
        except UserError:
            with suppress(OSError), (self.path / RUN_FILE).open("rb+") as file:
                head = file.read(64).replace(b'"running"', b'"failed" ')
                file.seek(0)
                file.write(head)

    def say_what_has_changed(self) -> None:
        """Since the attempt before, as far as is known before the script starts."""
        if "fork" in self.attempt:
            log.info(describe_fork(self.attempt))
        for change in self.attempt["changes"]:
            log.warning(f"{change}; {MAY_DIFFER}")

    def note_devices(self, devices: list[str]) -> None:
        before = next((attempt["devices"] for attempt in self.sound_attempts), devices)
        old, new = ({re.sub(r":\d+", "", name) for name in names} for names in (before, devices))
        if old and old != new:
            self.note_change(f"devices: {', '.join(old)} -> {', '.join(new)}")
        self.attempt["devices"] = devices
        self.update()

    def note_items(self, fingerprint: str | None) -> None:
        """Record the fingerprint of a user's own dataset, and say if it is not the earlier one."""
        if fingerprint is None:
            return
        earlier = (a["inputs"]["items"] for a in self.sound_attempts if "items" in a["inputs"])
        is_asked_for = self.attempt.get("is_edited") or self.attempt.get("fork", {}).get("changed")
        if next(earlier, fingerprint) != fingerprint and not is_asked_for:
            self.refuse_other_data("the data has changed (its items differ)")
        self.attempt["inputs"]["items"] = fingerprint

    def note_hub_revisions(self) -> None:
        earlier = next((a["hub"] for a in self.sound_attempts if "hub" in a), {})
        for name, revision in hub_revisions.items():
            if earlier.get(name, revision) != revision:
                self.refuse_other_data(f"{name} is at revision {revision}, not {earlier[name]}")
        if hub_revisions:
            self.attempt["hub"] = dict(hub_revisions)

    def note_parsed(self, values: dict[str, Any]) -> None:
        """Record what a script's own parser gave it. A default there may name data too."""
        self.attempt["parsed"] = values
        texts = [value for value in values.values() if isinstance(value, str)]
        for key, path in paths_among(texts, Path(self.attempt["cwd"])).items():
            if self.files and not self.files.has(path):
                self.files.add(key, path)
                self.attempt["inputs"][key] = fingerprint(path)
        self.update()

    def note_change(self, change: str) -> None:
        self.attempt["changes"].append(change)
        log.warning(f"{change}; {MAY_DIFFER}")

    def note_outside(self, module: str, entry: dict[str, str]) -> None:
        """For the next write, which comes no later than the next checkpoint."""
        with _writing:
            self.attempt.setdefault("outside", {})[module] = entry

    def note_strayed(self, name: str) -> None:
        with _writing:
            self.attempt.setdefault("strayed", []).append(name)
        self.note_change(
            f"{name} was edited before it was imported, so the snapshot is not what ran"
        )
        self.update()

    def note_late(self, name: str, digests: dict[str, str]) -> None:
        """The snapshot has gained this file."""
        with _writing:
            self.stored |= {name}
            self.attempt.setdefault("late", []).append(name)
            self.attempt.update(cast(Attempt, digests))
        self.update()

    def close(self) -> None:
        if self.lock:
            self.lock.close()


@contextmanager
def beating(folder: Path, progress: Callable[[], object] = dict) -> Iterator[None]:
    """It also writes down the run's `progress`, for `runs.py list`."""
    ended = threading.Event()

    def beat() -> None:
        while not ended.is_set():
            with suppress(OSError):
                os.utime(folder / LOCK_FILE)  # opening it would drop the lock
                (folder / PROGRESS_FILE).write_text(json.dumps(progress()))
            ended.wait(BEAT_SECONDS / 5)

    thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        with suppress(OSError):
            (folder / PROGRESS_FILE).unlink()


def wait_for_others(folder: Path) -> None:
    """Where the lock proves nothing: refuse if the run's heart beats, and go on once it stops."""
    try:
        run = RunRecord.read(folder)
    except UserError:
        return
    if not run.may_be_live_elsewhere:
        return
    host = run.data["attempts"][-1]["host"]
    beat = (folder / LOCK_FILE).stat().st_mtime_ns
    log.warning(f"waiting to see whether this run is still going on {host}")
    while RunRecord.read(folder).may_be_live_elsewhere:
        time.sleep(0.2)
        is_still = (folder / LOCK_FILE).stat().st_mtime_ns == beat
        require(is_still, f"{folder} is in use on {host}; stop that or choose another folder")
