"""`run.rounds`: the steps from one validation to the next, over the project's own batches."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from omegaconf import DictConfig

from ..base.errors import require
from ..base.files import write_json
from ..batching.batches import Batches, MicroBatch
from ..records.changes import check_holdout
from ..records.record import Scores
from ..training import distributed, schedules
from ._clock import Clock
from .live_folder import RunFolder

log = logging.getLogger(__name__)
Steps = Iterator[list[MicroBatch]]


def record_plan(
    folder: RunFolder, per_epoch: int, total: int, info: dict[str, Any], earlier: Any
) -> None:
    """`earlier` is the data's info at the first start, if this is a resume."""
    attempt, resumed = folder.attempt, folder.attempt["start_step"] > 0
    if earlier is not None:
        is_same_code = attempt["code_digest"] == folder.sound_attempt["code_digest"]
        check_holdout(folder, attempt["inputs"], earlier, info, is_same_code)
    folder.note_items(info.get("fingerprint"))
    if not resumed or "fork" in attempt:
        baselines = info.get("baselines", {})
        folder.update(steps_per_epoch=per_epoch, total_steps=total, baselines=baselines)
    if distributed.is_main_process() and not (resumed and (folder.path / "data.json").exists()):
        write_json(folder.path / "data.json", info)


def record_caveats(folder: RunFolder, caveats: list[str]) -> None:
    """What would make the run's scores mean less than they seem. Each is said only once."""
    known = folder.data.get("caveats", [])
    for caveat in caveats:
        if caveat not in known:
            log.info(f"caveat: {caveat}")
    if caveats != known:
        folder.update(caveats=caveats)


class Rounds:
    """To the clock, each round is an epoch."""

    def __init__(
        self, cfg: DictConfig, clock: Clock, batches: Batches, summarize: Callable[[Scores], Scores]
    ) -> None:
        self._clock, self._batches, self._cfg = clock, batches, cfg
        self._rates: Scores = {}
        board, per_epoch, began = clock.board, batches.per_epoch, clock.place.loop_began
        board.summarize = lambda means: summarize(means) | self._rates
        board.epoch_at = lambda step: -((began - step) // per_epoch) if per_epoch else None
        board.steps_per_epoch = per_epoch

    def __iter__(self) -> Iterator[Steps]:
        """A round has no steps if a stop had cut its validation short."""
        clock, place = self._clock, self._clock.place
        place.batches = 1  # its length counts steps
        if not clock.start_loop():
            return
        began, length = place.loop_began, int(place.length)
        every = self._cfg.get("eval_every") or self._batches.per_epoch or length
        fetched = self._batches.steps(place.step - began, length)
        steps = self._saving_on_error(clock.cleanup.enter_context(closing(fetched)))
        while place.epoch_began < place.total_steps and not self._stops_early():
            done = place.step - began
            is_owed = place.is_inside_an_epoch and done % every == 0
            end = began + (done if is_owed else min(length, (done // every + 1) * every))
            clock.begin_epoch()
            yield self._steps(islice(steps, end - began - done), end)
            require(place.step == end, "each round must go through all of its steps")
            clock.end_epoch()

    def _stops_early(self) -> bool:
        limit, best = self._clock.store.early_stop, self._clock.board.best
        if limit and best.stale >= limit:
            log.info(f"stopping early: no better {best.metric} in {limit} validations")
            return True
        return False

    def _saving_on_error(self, steps: Steps) -> Steps:
        """While a batch is fetched the state is whole, and all ranks fail together."""
        try:
            yield from steps
        except Exception:
            if self._clock.place.is_inside_an_epoch:  # or else the top may have changed it
                self._clock.store.hold()
            raise

    def _steps(self, steps: Steps, end: int) -> Steps:
        clock, place = self._clock, self._clock.place
        optimizer, scheduler = map(clock.store.state.owners.get, ("optimizer", "scheduler"))
        with clock.breaking_off:
            clock.begin_batches()
            place.batches = 1
            for micro_batches in clock.board.progress.timed(steps):
                clock.begin_step(is_last=place.step + 1 == end, seed=False)  # the batches seed it
                self._rates = schedules.rates_of(optimizer) if clock.is_logging else {}
                yield micro_batches
                clock.end_step()
                if place.step == clock.start + 1:
                    schedules.warn_if_meant_for_epochs(scheduler, place.step)
                if place.step < end:  # otherwise the validation comes first
                    clock.pause()
            clock.store.hold()  # a stop or an error in the validation saves this
        clock.reseed("scoring", end)
