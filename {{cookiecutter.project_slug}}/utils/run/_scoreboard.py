"""A run's scores: the meters behind its training rows, its reports, and the best validation."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import torch
from omegaconf import DictConfig

from ..base.errors import UserError, require
from ..checkpoint import State
from ..records.metrics_file import finite
from ..records.record import Row, Scores
from ..training import distributed
from ._place import Place
from .best import Best, Reports, check_metric
from .divergence import ADVICE, Diverged
from .journal import Journal
from .live_folder import RunFolder
from .progress import Progress
from .step_meters import StepMeters

SHORT_LOOP_ROWS = 10  # about so many, for a loop that log_every would give only one


class Scoreboard:
    def __init__(
        self, cfg: DictConfig, folder: RunFolder, device: torch.device, place: Place, bar: bool
    ) -> None:
        self.place = place
        self.journal = Journal(cfg, folder)
        self.meters = StepMeters(device)
        self.best = Best(cfg.best.metric, cfg.best.mode)
        self.progress = Progress(place.step, 0, show_bar=False)
        self.summarize: Callable[[Scores], Scores] = dict  # from logged means to a training row
        self.epoch_at: Callable[[int], int | None] = lambda step: None
        self.steps_per_epoch = 0  # as a source of steps gives it
        self.examples_per_step = 0.0
        self.latest_loss: float | None = None
        self._reports = Reports()
        self._show_bar = bar and distributed.is_main_process()
        self._log_every = self._row_every = cfg.log_every

    def count_epochs(self, steps_per_epoch: int, examples_per_step: float) -> None:
        """Unless they are 0, each row names its epoch, and the speed is given in examples."""
        began = self.place.loop_began
        self.steps_per_epoch = steps_per_epoch
        self.examples_per_step = examples_per_step
        self.epoch_at = lambda step: (
            math.ceil((step - began) / steps_per_epoch) if steps_per_epoch else None
        )

    def start_loop(self) -> None:
        """Call this again whenever the loop's length becomes known."""
        place = self.place
        steps = place.total_steps - place.loop_began
        is_short = 0 < steps <= self._log_every and place.batches is None
        self._row_every = max(1, steps // SHORT_LOOP_ROWS) if is_short else self._log_every
        self.progress.close()
        self.progress = Progress(place.step, place.total_steps, self._show_bar)

    def end_loop(self) -> None:
        self.progress.close()
        self.summarize = dict
        if not self.steps_per_epoch:  # or else the test's row gets the best checkpoint's epoch
            self.epoch_at = lambda step: None

    def begin_step(self, step: int) -> bool:
        """Returns whether a training row is due at its end."""
        self.meters.step = step
        return step % self._row_every == 0

    def write_training_row(self, even_if_empty: bool = True) -> None:
        means = self.meters.averages()
        self.meters.meters.clear()
        if means or even_if_empty:
            scores = self.summarize(means) if means else {}
            row = self._row("train", self.place.step, scores)
            self.latest_loss = row.get("loss", self.latest_loss)
            if scores:
                self.journal.add_row(row)
            self.progress.show(row)

    def report(self, split: str, step: int, scores: Mapping[str, Any], may_be_best: bool) -> Row:
        numbers = _as_numbers(split, scores)
        if split == "val" and self.best.metric:  # all ranks must agree on when to save
            numbers = distributed.gather(numbers)[0]
        if may_be_best:
            self._validate(step, numbers)
        self._reports.latest[split] = step, numbers
        self._reports.keep(self.best)
        row = self._row(split, step, numbers)
        self.journal.add_row(row)
        return row

    def _validate(self, step: int, scores: Scores) -> None:
        check_metric(self.best.metric, scores)
        for name in ("loss", self.best.metric):
            if name in scores and not math.isfinite(scores[name]):
                problem = f"the validation {name} is non-finite at step {step}"
                require(
                    name == "loss" or "loss" not in scores,
                    f"the validation {name} is {scores[name]} at step {step}, although the loss is "
                    "finite. If the split lacks a class, give it examples of each, or else choose "
                    "another best.metric.",
                )
                raise Diverged(f"training diverged: {problem}. {ADVICE}")
        self.best.update(step, scores)

    def _row(self, split: str, step: int, scores: Scores) -> Row:
        epoch = self.epoch_at(step)
        row: Row = {"step": step} | ({} if epoch is None else {"epoch": epoch}) | {"split": split}
        return row | {name: float(value) for name, value in scores.items()}

    def outcome(self) -> dict[str, Any]:
        """The part of run.json that says how the run stands."""
        shown = self._reports.shown(self.best)
        return {
            "step": self.place.step,
            "best": {"metric": self.best.metric, "mode": self.best.mode, "step": self.best.step},
            "metrics": {split: finite(scores) for split, (_, scores) in shown.items()},
            "scored_at": {split: step for split, (step, _) in shown.items()},
        }

    def forget_the_scores(self) -> None:
        """A fork's parent earned its scores with other settings."""
        fresh = Best(self.best.metric, self.best.mode, latest_step=self.best.latest_step)
        self.best.load_state_dict(fresh.state_dict())
        self._reports = Reports()

    def state_dict(self) -> State:
        return {
            "meters": self.meters.state_dict(),
            "best": self.best.state_dict(),
            "reports": asdict(self._reports),
            "history": self.journal.history.state_dict(),
        }

    def load_state_dict(self, saved: State) -> None:
        self.meters.meters.clear()
        ranks = distributed.get_world_size()
        self.meters.load_state_dict(saved["meters"], distributed.get_rank(), ranks)
        self.best.load_state_dict(saved["best"])
        self._reports = Reports(**saved.get("reports", {}))
        self.journal.history.load_state_dict(saved["history"])


def _as_numbers(split: str, scores: Mapping[str, Any]) -> Scores:
    require(isinstance(scores, Mapping), f'run.report("{split}", ...) needs a dict of scores')
    require(not {"step", "split"} & {*scores}, "each row has its own step and split; rename those")
    try:
        return {name: float(v.item() if hasattr(v, "item") else v) for name, v in scores.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"each score of {split} must be one number ({error})") from error
