"""Epochs and long validations, as a thin layer over the core loop."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from omegaconf import DictConfig

from utils import distributed, schedules, signals
from utils.batches import Batches, MicroBatch
from utils.checkpoint import State
from utils.errors import require
from utils.files import write_json
from utils.records.changes import check_holdout
from utils.records.mending import fitted_info
from utils.records.record import Row, Scores
from utils.run.live_folder import RunFolder
from utils.run.loop import Loop
from utils.run.tracked import TrackedState

log = logging.getLogger(__name__)
Steps = Iterator[list[MicroBatch]]


class Run(Loop):
    """In place of `steps`, a loop may call `plan`, `track` and `rounds`, in that order.

    Within a round, `step` is the number of steps that are done.
    """

    def __init__(self, cfg: DictConfig, folder: RunFolder, show_bar: bool = True) -> None:
        super().__init__(cfg, folder, show_bar)
        # What was fitted to the data at the first start holds for the whole run.
        has_fitted = self.resumed and "steps_per_epoch" in folder.data
        self.data_info = fitted_info(folder, self.step) if has_fitted else None
        self._batches: Batches | None = None
        self._summarize: Callable[[Scores], Scores] = dict
        self._rates: Scores = {}

    def plan(self, batches: Batches, data_info: dict[str, Any]) -> int:
        """Returns the length of the run in steps."""
        if self.data_info is not None:
            attempt, own = self.folder.attempt, self.folder.sound_attempt
            is_same_code = attempt["code_digest"] == own["code_digest"]
            check_holdout(self.folder, attempt["inputs"], self.data_info, data_info, is_same_code)
        require(self.cfg.max_steps or batches.per_epoch, "a stream has no epochs; set max_steps")
        self._set_length(self.cfg.max_steps or self.cfg.epochs * batches.per_epoch)
        self._batches, self.data_info = batches, data_info
        self.folder.note_items(data_info.get("fingerprint"))
        if not self.resumed or "fork" in self.folder.attempt:
            self.folder.update(
                steps_per_epoch=batches.per_epoch,
                total_steps=self.total_steps,
                baselines=data_info.get("baselines", {}),
            )
        if not self._rank and not (self.resumed and (self.path / "data.json").exists()):
            write_json(self.path / "data.json", data_info)
        self.mark("data")
        return self.total_steps

    def track(self, **owners: Any) -> None:
        """Save these in every checkpoint, as `steps` would; restore them now if resuming."""
        if self._is_streaming:
            require("stream" not in owners, "the data is saved as `stream`; choose another name")
            owners["stream"] = self._batches
        self._track(owners)

    @property
    def _is_streaming(self) -> bool:
        return hasattr(self._batches, "state_dict")

    def rounds(self, summarize: Callable[[Scores], Scores]) -> Iterator[Steps]:
        """Each round is the steps up to the next validation; none, if a stop cut that short."""
        assert self._state and self._batches, "call run.plan() and run.track() first"
        if self._was_left:
            return
        self._summarize = summarize
        batches = self._batches
        every = self.cfg.get("eval_every") or batches.per_epoch or self.total_steps
        fetched = self._cleanup.enter_context(closing(batches.steps(self.step, self.total_steps)))
        steps = self._start_loop(self._saving_on_error(fetched), batches.per_epoch)
        while self.best.latest_step < self.total_steps and not self._is_out_of_patience():
            is_under_way = self.best.latest_step < self.step
            owed = is_under_way and self.step % every == 0
            end = self.step if owed else min(self.total_steps, (self.step // every + 1) * every)
            self._journal.is_muted = is_under_way
            self._reseed("round", self.best.latest_step)
            yield self._steps(islice(steps, end - self.step), end, is_under_way)
            require(self.step == end, "each round must go through all of its steps")
            if self.best.latest_step < end:  # there was no validation
                self.best.latest_step, self._unsaved = end, True
            self._between_steps(save=self.best.step == self.step)
        self._is_looping = False
        self._end_loop()

    def _load_best(self, state: TrackedState, step: int) -> None:
        if self._batches and "model" in state.owners:
            state.load_model(step)
        else:
            state.load_all(step)

    def _is_out_of_patience(self) -> bool:
        patience = self.cfg.get("patience")
        if patience and self.best.stale >= patience:
            log.info(f"stopping early: no better {self.best.metric} in {patience} validations")
            return True
        return False

    def _saving_on_error(self, steps: Steps) -> Steps:
        """While a batch is fetched the state is whole, and all ranks fail together."""
        try:
            yield from steps
        except Exception:
            if self.best.latest_step < self.step:  # or else the top of a round may have changed it
                self._hold()
            raise

    def _steps(self, steps: Steps, end: int, is_under_way: bool) -> Steps:
        assert self._state
        if is_under_way:  # the code at the top of this round has now run twice, so undo that
            self._restore()
            self._journal.is_muted = False
        optimizer, scheduler = (self._state.owners.get(name) for name in ("optimizer", "scheduler"))
        for micro_batches in self._progress.timed(steps):
            self.meters.step = self.step + 1
            self.is_logging = self.meters.step % self._log_every == 0 or self.meters.step == end
            self._rates = schedules.rates_of(optimizer) if self.is_logging else {}
            yield micro_batches
            self.step += 1
            self._end_step(self.is_logging)
            if self.step == self.folder.attempt["start_step"] + 1:
                schedules.warn_if_meant_for_epochs(scheduler, self.step)
            if self.step < end:  # otherwise validation comes first
                self._between_steps()
        self._hold()  # what a stop or an error in the validation will save
        self._reseed("scoring", end)

    def watch(self, batches: Batches) -> Iterator[MicroBatch]:
        """Pass on an evaluation's batches, so that a stop need not wait for its end."""
        for number, micro_batch in enumerate(batches):
            (signum,) = distributed.reduce([signals.pending()], "MAX")
            if signum and not self._in_step:
                raise signals.Stopped(signum)
            done = number // batches.accumulate + 1
            self._progress.status(f"scoring {done}/{batches.per_epoch or '?'}")
            yield micro_batch

    def _training_scores(self, means: Scores) -> Scores:
        return self._summarize(means) | self._rates

    def _row(self, split: str, step: int, scores: Scores) -> Row:
        per_epoch = self._batches.per_epoch if self._batches else 0
        epoch = {"epoch": -(-step // per_epoch)} if per_epoch else {}
        return {"step": step} | epoch | super()._row(split, step, scores)

    def _own_state(self) -> State:
        return super()._own_state() | ({"data": self.data_info} if self._batches else {})

    def _log_speed(self) -> None:
        batches = self._batches
        if batches and batches.per_epoch:
            self._progress.log_speed(batches.examples / batches.per_epoch)
        else:
            self._progress.log_speed(batches.batch_size if batches else 0)
