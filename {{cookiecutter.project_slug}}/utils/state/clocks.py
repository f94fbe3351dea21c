"""A script's readings of the clock, moved on so that the time between attempts does not count."""

import time
from datetime import datetime, timedelta
from typing import Any

from ..base.files import IMPORTED_AT

CLOCKS = (time.time, time.monotonic, time.perf_counter)
DEADLINE = 30 * 24 * 3600  # seconds that one may lie ahead


class Clocks:
    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self._saved = saved or {"readings": [], "seconds": 0.0}

    def state(self) -> dict[str, Any]:
        """`seconds` is the time that all attempts have taken so far."""
        seconds = self._saved["seconds"] + time.time() - IMPORTED_AT
        return {"readings": [clock() for clock in CLOCKS], "seconds": seconds}

    def moved_on(self, saved: Any, now: Any, may_be_ahead: bool) -> Any:
        """None unless `saved` is a reading. `now` is what this attempt holds in its place.

        A running sum may pass through the values of time.monotonic(), so there both must fit.
        """
        seconds = saved.timestamp() if isinstance(saved, datetime) else saved
        if type(seconds) is not float or seconds == round(seconds, 3):
            return None
        ahead = DEADLINE if may_be_ahead else 0
        age = time.time() - IMPORTED_AT
        for clock, at_the_save in zip(CLOCKS, self._saved["readings"], strict=False):
            was_one = -ahead <= at_the_save - seconds <= self._saved["seconds"]
            is_one = type(now) is float and now != saved and -ahead <= clock() - now <= age
            if was_one and (is_one or (clock is time.time and seconds <= at_the_save)):
                gap = clock() - at_the_save
                return saved + (timedelta(seconds=gap) if isinstance(saved, datetime) else gap)
        return None
