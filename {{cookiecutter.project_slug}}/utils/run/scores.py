"""A run's scores: the meters behind its training rows, its reports, and the best validation."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor

from ..base.errors import UserError, did_you_mean, require
from ..checkpoint import State
from ..meters import MetricLogger, SmoothedValue, total_and_count
from ..records.live_folder import RunFolder
from ..records.metrics_file import finite
from ..records.record import Row, Scores
from ..state.divergence import ADVICE, Diverged
from ..state.place import Place
from ..training import distributed
from .journal import Journal
from .progress import Progress

SLOTS = 2048  # values between two reads, at most


SHORT_LOOP_ROWS = 10  # about so many, for a loop that log_every would give only one


def check_metric(metric: str | None, names: Collection[str]) -> None:
    if metric:
        hint = did_you_mean(metric, names)
        require(metric in names, f"best.metric={metric} is not one of {', '.join(names)}{hint}")


@dataclass
class Best:
    metric: str | None  # without one, no validation is the best
    mode: str | None
    step: int | None = None
    scores: dict[str, float] = field(default_factory=dict)
    stale: int = 0  # validations since the metric last improved
    latest_step: int = 0
    latest_scores: dict[str, float] = field(default_factory=dict)

    def update(self, step: int, scores: dict[str, float]) -> None:
        """A tie goes to the lower loss, since a small split soon scores 100%, then to the first."""
        self.latest_step = step
        self.latest_scores = scores
        if self.metric is None:
            return
        new = self._merit(scores)
        old = None if self.step is None else self._merit(self.scores)
        self.stale = 0 if old is None or new[0] > old[0] else self.stale + 1
        if old is None or new > old:
            self.step = step
            self.scores = scores

    def _merit(self, scores: dict[str, float]) -> tuple[float, float]:
        return scores[str(self.metric)] * (1 if self.mode == "max" else -1), -scores.get("loss", 0)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


@dataclass
class Reports:
    """Each split's (step, scores): those reported at the best step, or else the latest."""

    latest: dict[str, tuple[int, dict[str, float]]] = field(default_factory=dict)
    at_best: dict[str, tuple[int, dict[str, float]]] = field(default_factory=dict)

    def shown(self, best: Best) -> dict[str, tuple[int, dict[str, float]]]:
        if best.step is None:
            return self.latest
        return {"val": (0, {})} | self.latest | self.at_best | {"val": (best.step, best.scores)}

    def keep(self, best: Best) -> None:
        """Call before a later report can replace those of the best step."""
        candidates = [*self.at_best.items(), *self.latest.items()]
        self.at_best = {split: entry for split, entry in candidates if entry[0] == best.step}


class StepMeters(MetricLogger):
    """Sums each tensor into a slot of one buffer, and reads the buffer when the meters are read.

    Keeping the tensors themselves would fragment the CPU's heap.
    """

    def __init__(self) -> None:
        super().__init__(window_size=1)
        self._unread: list[tuple[int, str, float | None, float, float]] = []
        self._non_finite: dict[str, int] = {}
        self.step = 0  # the one in progress
        self.sum_on(torch.device("cpu"))

    def sum_on(self, device: torch.device) -> None:
        """A tensor from any other device is read at once, which makes the step wait for it."""
        self._read()
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self._buffer = torch.zeros(SLOTS, dtype=dtype, device=device)
        self._slots = self._buffer.unbind()

    def update(self, n: float | None = None, **values: Any) -> None:
        for name, value in values.items():
            if value is not None:
                self._add(name, value, n)

    def _add(self, name: str, value: Any, n: float | None) -> None:
        if len(self._unread) == SLOTS:
            self._read()
        if isinstance(value, Tensor) and value.device == self._buffer.device:
            slot = self._slots[len(self._unread)]
            size = value.numel()
            torch.sum(value.detach(), None, dtype=slot.dtype, out=slot)
            count = size if n is None else n
            self._unread.append((self.step, name, None, count if size == 1 else 1, count))
        else:
            total, count = total_and_count(value, n)
            self._unread.append((self.step, name, float(total), 1, count))

    def _read(self) -> None:
        unread = self._unread
        self._unread = []
        sums = self._buffer[: len(unread)].tolist() if unread else []
        for (step, name, number, factor, count), summed in zip(unread, sums, strict=True):
            total = (summed if number is None else number) * factor
            self._meters[name].add(total, count)
            if count and not math.isfinite(total):
                self._non_finite.setdefault(name, step)

    @property
    def meters(self) -> dict[str, SmoothedValue]:
        self._read()
        return self._meters

    @meters.setter
    def meters(self, meters: dict[str, SmoothedValue]) -> None:
        self._meters = meters

    def take_non_finite(self) -> dict[str, int]:
        """The first step at which each name was not finite, since the last call."""
        self._read()
        found = self._non_finite
        self._non_finite = {}
        return found


class Scoreboard:
    def __init__(self, cfg: DictConfig, folder: RunFolder, place: Place, bar: bool) -> None:
        self.place = place
        self.journal = Journal(cfg, folder)
        self.meters = StepMeters()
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
