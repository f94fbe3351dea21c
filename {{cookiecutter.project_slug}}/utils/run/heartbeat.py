"""A sign of life, for filesystems whose locks are absent, or are seen only on one node."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..base.errors import UserError, require
from ..records.record import BEAT_SECONDS, LOCK_FILE, PROGRESS_FILE, RunRecord

log = logging.getLogger(__name__)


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
