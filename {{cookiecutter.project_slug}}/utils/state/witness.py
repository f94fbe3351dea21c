"""The proof of a resume: its first step must do what the stopped attempt's did after its save."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import UserError
from ..base.files import write_json
from ..records.live_folder import RunFolder
from ..records.record import WITNESS_FILE, read_json
from ..training import distributed
from ..training.seed import generator_states
from ..training.tensors import checksum, map_tensors
from .circumstances import Circumstances
from .digests import digest

log = logging.getLogger(__name__)
GENERATORS = "the random generators"
BATCH = "the batch"
BATCH_FLOATS = "the batch's floats"
LATEST = 3  # steps whose notes stay although they follow no checkpoint, since one may be on its way


class Witness:
    """All ranks must call `after_step` alike."""

    def __init__(self, folder: RunFolder, circumstances: Circumstances) -> None:
        self._folder = folder
        self._circumstances = circumstances
        self._file = folder.path / WITNESS_FILE
        self.is_due = folder.attempt["start_step"] > 0
        self.batch: Any = None  # of the step in progress, while a note is due

    def after_step(self, step: int, learners: dict[str, Any], device: torch.device) -> None:
        """Compare this step with an earlier attempt's, if any, and write it down."""
        marks = distributed.gather(_marks(self.batch, learners))
        self.is_due = False
        self.batch = None
        note = {"marks": marks, "circumstances": self._circumstances.state(device)}
        if step == self._folder.attempt["start_step"] + 1 and step > 1:
            earlier = distributed.on_main(lambda: self._notes().get(str(step)))
            self._compare(step, earlier, marks, device)
        self._write(step, note)

    def _notes(self) -> dict[str, Any]:
        with suppress(UserError):
            return {step: note for step, note in read_json(self._file).items() if step.isdigit()}
        return {}

    def _write(self, step: int, note: dict[str, Any]) -> None:
        if not distributed.is_main_process():
            return
        notes = {int(key): old for key, old in self._notes().items() if int(key) < step}
        wanted = {*sorted(notes)[-LATEST:], *(s + 1 for s in self._folder.checkpoint_steps())}
        with suppress(UserError):  # a full disk shows at the next checkpoint
            write_json(self._file, {s: notes[s] for s in wanted & {*notes}} | {step: note})

    def _compare(self, step: int, earlier: Any, marks: list[Any], device: torch.device) -> None:
        attempt = self._folder.attempt
        attempt["checked"] = False
        if earlier is None:
            if "fork" not in attempt and not attempt["changes"]:
                log.info(f"the resume was not checked, since no attempt had taken step {step}")
            return
        differences = self._circumstances.since(earlier["circumstances"], device)
        if differences.by_the_user or differences.software:
            return
        differing = {
            name.replace(BATCH_FLOATS, BATCH): None
            for old, new in zip(earlier["marks"], marks, strict=True)
            for name in old
            if name in new and old[name] != new[name]
            if name in (GENERATORS, BATCH)
            or not differences.may_round
            or (name == BATCH_FLOATS and not differences.hardware)
        }
        attempt["checked"] = True
        if differing:
            self._folder.refuse(
                [
                    f"step {step} did not repeat what it did before the stop (in "
                    f"{', '.join(differing)}). Look for a random generator without a seed, the "
                    "time of day, data that has changed, or state that a library keeps to itself."
                ]
            )
        elif not attempt.get("inexact"):
            what = (
                "drew the same batch and numbers" if differences.may_round else "gave the same bits"
            )
            log.info(f"the resume is checked: step {step} {what} as before the stop")


def _marks(batch: Any, learners: dict[str, Any]) -> dict[str, Any]:
    _, structure, integers, floats = digest(batch, {})
    marks: dict[str, Any] = {GENERATORS: list(digest(generator_states(), {})[1:])}
    marks |= {BATCH: [structure, integers], BATCH_FLOATS: floats}
    return marks | {name: _total(_tensors_of(one)) for name, one in learners.items()}


def _tensors_of(learner: Any) -> list[Tensor]:
    if isinstance(learner, nn.Module):
        return list(learner.parameters())
    found: list[Tensor] = []
    if isinstance(learner, torch.optim.Optimizer):
        weights = (weight for group in learner.param_groups for weight in group["params"])
        for weight in weights:
            map_tensors(found.append, [weight, dict(sorted(learner.state.get(weight, {}).items()))])
    return [learner] if isinstance(learner, Tensor) else found


def _total(tensors: Iterable[Tensor]) -> int:
    """They are summed where they lie, so that each device is waited for once."""
    totals: dict[torch.device, Any] = {}
    for tensor in tensors:
        if not nn.parameter.is_lazy(tensor):
            totals[tensor.device] = 31 * totals.get(tensor.device, 0) + checksum(tensor)
    return sum(map(int, totals.values()))
