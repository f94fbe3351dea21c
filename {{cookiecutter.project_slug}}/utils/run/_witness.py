"""Checking a resume against the attempt that was stopped, which usually took a step more."""

import json
import logging
from contextlib import suppress

from ..base.errors import UserError
from ..base.files import write_json
from ..training import distributed
from .live_folder import RunFolder
from .tracked import TrackedState

log = logging.getLogger(__name__)
FILE = ".witness.json"  # checksums of the tracked tensors, one step after the newest checkpoint


class Witness:
    def __init__(self, folder: RunFolder, state: TrackedState) -> None:
        self._folder = folder
        self._state = state
        self.is_due = folder.attempt["start_step"] > 0 and "checked" not in folder.attempt

    def after_step(self, step: int) -> None:
        """Call this only if it `is_due`."""
        self.is_due = False
        if not distributed.is_main_process():
            return
        sums = self._state.checksums()

        def record() -> None:
            with suppress(UserError):  # a full disk shows at the next checkpoint
                numbers = {name: int(total) for name, total in sums.items()}
                write_json(self._folder.path / FILE, {"step": step, "sums": numbers})

        if step == self._folder.attempt["start_step"] + 1 and step > 1:
            self._compare(step, {name: int(total) for name, total in sums.items()})
            self._folder.update()
        self._state.saver.afterwards(record)  # so that training does not wait for the device

    def _compare(self, step: int, sums: dict[str, int]) -> None:
        attempt = self._folder.attempt
        seen = {}
        with suppress(OSError, ValueError):
            seen = json.loads((self._folder.path / FILE).read_bytes())
        attempt["checked"] = bool(sums) and seen.get("step") == step and not attempt["changes"]
        if not attempt["checked"]:
            if "fork" not in attempt and not attempt["changes"]:
                log.info(f"the resume was not checked, since no attempt had taken step {step}")
        elif differing := [name for name in sums if sums[name] != seen["sums"].get(name)]:
            text = f"step {step} left {', '.join(differing)} otherwise than before the stop."
            if not attempt.get("inexact"):
                text += (
                    " Look for state that is not tracked, a random generator without a fixed "
                    "seed, the time of day, or a kernel that is not deterministic."
                )
            attempt.setdefault("inexact", []).append(text)
            log.warning(f"this resume is not exact: {text}")
        elif not attempt.get("inexact"):
            log.info(f"the resume is checked: step {step} gave the same bits as before the stop")
