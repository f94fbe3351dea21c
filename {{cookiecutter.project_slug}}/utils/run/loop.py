"""`run`: all that a training script calls. The clock behind its loops is in _clock.py."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from weakref import WeakSet

from omegaconf import DictConfig, OmegaConf

from ..base import signals
from ..base.errors import UserError, require
from ..batching.batches import Batches, MicroBatch
from ..device import get_device
from ..records.mending import fitted_info
from ..records.record import Scores
from ..training import distributed
from . import _frames
from ._clock import Clock, Mode
from ._lifetime import Lifetime
from ._loader import Loader
from ._loops import Epochs, each_epoch, each_step, numbered
from ._rounds import Rounds, Steps, record_caveats, record_plan
from .live_folder import RunFolder
from .media import as_png

log = logging.getLogger(__name__)
T = TypeVar("T")


class Run:
    """With several processes, all of them must make the same calls, `log` and `mark` aside."""

    def __init__(self, cfg: DictConfig, folder: RunFolder, show_bar: bool = True) -> None:
        self.cfg, self.folder, self.path = cfg, folder, folder.path
        self.device = get_device(cfg.device)
        self._rank = distributed.get_rank()
        self._clock = clock = Clock(cfg, folder, self.device, show_bar)
        self._lifetime = Lifetime(folder, self.device, clock, cfg.seed)
        self.meters, self.best = clock.board.meters, clock.board.best
        self.resumed = clock.start > 0
        # What was fitted to the data at the first start holds for the whole run.
        has_fitted = self.resumed and "steps_per_epoch" in folder.data
        self.data_info = fitted_info(folder, clock.start) if has_fitted else None
        self._kind = ""  # of the latest loop: steps, epochs or rounds
        self._loop: Epochs[Any] | None = None
        self._loaders: WeakSet[Loader] = WeakSet()
        self._plan: tuple[Batches, int] | None = None
        self._restored_step: int | None = None  # later scores belong to those weights

    @property
    def step(self) -> int:
        """The step in progress, counted over all loops. In `rounds`, the steps that are done."""
        is_in_a_step = self._clock.mode is Mode.IN_A_STEP and self._kind != "rounds"
        return self._clock.place.step + is_in_a_step

    @property
    def total_steps(self) -> int:
        """The step at which the present loop will end, or 0 while that is unknown."""
        return self._clock.place.total_steps or (self._plan[1] if self._plan else 0)

    @property
    def is_logging(self) -> bool:
        """Whether the step in progress ends in a training row."""
        return self._clock.is_logging

    def steps(self, total: Any, **state: Any) -> Epochs[Any]:
        """The remaining steps of a loop, counted from 1. `total` may also be a range, or math.inf.

        `state` is restored now if the run is being continued, and saved between steps.
        """
        labels, length = numbered(total, "steps")
        self._enter("steps", state, length)
        return self._keep(each_step(self._clock, labels), length)

    def epochs(self, total: Any, /, **state: Any) -> Epochs[Any]:
        """Like `steps`, but each batch of a `run.loader` inside an epoch is a step."""
        labels, length = numbered(total, "epochs")
        self._enter("epochs", state, length)
        return self._keep(each_epoch(self._clock, labels, self._loaders), length)

    def loader(self, loader: T) -> T:
        """The same batches, length and attributes as this DataLoader, resumable at any batch."""
        if type(loader) is not Loader:
            own = Loader(loader, self._clock, self.cfg.seed, lambda: self._kind == "epochs")
            self._loaders.add(own)
            return own  # type: ignore[return-value]
        return loader

    def ignore(self, *names: str) -> None:
        """These variables need not survive a resume, so they are neither saved nor named."""
        example = 'as in run.ignore("cache")'
        require(all(type(name) is str for name in names), f"give variables by name, {example}")
        self._clock.store.audit.ignored.update(names)

    def every(self, n: int | None) -> bool:
        """True at each nth step, and at the last of a loop."""
        return self.step == self.total_steps or bool(n and self.step % n == 0)

    def get_step(self) -> int:
        """`step`, or after `restore_best` the step that those weights are from."""
        return self._restored_step or self.step

    def log(self, n: float | None = None, **values: Any) -> None:
        """Add to the next training row. A value is a mean over `n` items, or has one per item."""
        if "step" in values or "split" in values:
            raise UserError("each row has its own step and split; log under other names")
        if not self._clock.is_muted:
            self.meters.update(n, **values)

    def report(self, split: str, scores: Mapping[str, Any]) -> None:
        """Record the scores of any named split. Those of "val" choose best.pt by best.metric."""
        clock = self._clock
        if clock.is_muted or scores == {}:
            return
        may_be_best, before = (
            split == "val" and self.step and not self._restored_step,
            self.best.scores,
        )
        row = clock.board.report(split, self.get_step(), scores, bool(may_be_best))
        if self.best.scores is not before:
            clock.store.keep_the_best()
        if clock.store.is_in_a_loop or not self._kind:  # the closing summary has the rest
            clock.board.progress.show(row)
        self.mark(f"{split} {self.step}")

    def save_image(self, name: str, images: Any) -> None:
        """One image, or a batch as a grid: to media/ and the tracker."""
        self._save(name, ".png", lambda: b"" if self._rank else as_png(images))

    def save_text(self, name: str, text: str) -> None:
        self._save(name, ".txt", lambda: str(text).encode(errors="replace"))

    def mark(self, label: str) -> None:
        """Label this moment in the memory record."""
        self._lifetime.mark(label)

    def check_metric(self, scores: Scores) -> None:
        self._clock.board.check_metric(scores)

    def restore_best(self) -> None:
        """After a loop: go back to the best checkpoint, if the run has chosen one."""
        is_inside = self._loop is not None and self._loop.is_in_use
        require(self._kind and not is_inside, "call run.restore_best() after a loop, not in it")
        clock, best = self._clock, self.best
        clock.end_loop()
        if clock.place.was_left:
            clock.reseed_the_end()
        state, is_final = clock.store.state, not clock.is_muted
        if is_final and best.step is not None and not state.confirm_best(best.step, True):
            best.step = None
        if is_final and best.step is None and best.metric and best.latest_scores:  # it was lost
            best.step, best.scores = self.step, best.latest_scores
            state.confirm_best(self.step)
        if best.step is not None:
            if self._kind == "rounds" and "model" in state.owners:
                state.load_model(best.step)
            else:
                state.load_all(best.step, only_weights=best.step <= clock.place.loop_began)
            self._restored_step = best.step

    def plan(self, batches: Batches, data_info: dict[str, Any]) -> int:
        """The first of `plan`, `track` and `rounds`. Returns the loop's length in steps."""
        require(self.cfg.max_steps or batches.per_epoch, "a stream has no epochs; set max_steps")
        total = self.cfg.max_steps or self.cfg.epochs * batches.per_epoch
        signals.stop_at_once(False)
        data_info = dict(data_info)
        caveats = list(data_info.pop("caveats", ()))
        record_plan(self.folder, batches.per_epoch, total, data_info, self.data_info)
        record_caveats(self.folder, caveats)
        self._plan, self.data_info = (batches, total), data_info
        self.mark("data")
        return total

    def track(self, **owners: Any) -> None:
        """Save these in every checkpoint, as `steps` would; restore them now if resuming."""
        if self._plan is None:
            raise UserError("call run.plan() first, or give the state to run.steps or run.epochs")
        batches, total = self._plan
        if hasattr(batches, "state_dict"):
            require("stream" not in owners, "the data is saved as `stream`; choose another name")
            owners["stream"] = batches
        self._enter("rounds", owners, total)

    def rounds(self, summarize: Callable[[Scores], Scores]) -> Epochs[Steps]:
        """Each round is the steps up to the next validation."""
        if self._plan is None or self._kind != "rounds":
            raise UserError("call run.plan() and run.track() before run.rounds()")
        batches = self._plan[0]
        size = batches.examples / batches.per_epoch if batches.per_epoch else batches.batch_size
        self._lifetime.examples_per_step = size
        return self._keep(iter(Rounds(self.cfg, self._clock, batches, summarize)), float("inf"))

    def watch(self, batches: Batches) -> Iterator[MicroBatch]:
        """Pass on an evaluation's batches, so that a stop need not wait for its end."""
        clock = self._clock
        is_held = self._kind == "rounds" or not clock.store.is_in_a_loop
        for number, micro_batch in enumerate(batches):
            (signum,) = distributed.reduce([signals.pending()], "MAX")
            if signum and is_held and clock.mode is not Mode.IN_A_STEP:
                clock.break_off(signals.Stopped(signum))
                clock.raise_if_broken()
            done = number // batches.accumulate + 1
            clock.board.progress.status(f"scoring {done}/{batches.per_epoch or '?'}")
            yield micro_batch

    def _enter(self, kind: str, owners: dict[str, Any], length: float) -> None:
        is_nested = self._loop is not None and self._loop.is_in_use
        require(
            not is_nested, "a run's loops come one after another; make the inner one a plain loop"
        )
        if not length:
            return
        if kind != "rounds" and not self._kind:
            self._check_max_steps(length)
        self._clock.enter_loop(owners, length)
        self._kind, self._restored_step = kind, None
        self._clock.store.audit.loop_call = "track" if kind == "rounds" else kind
        place, board = self._clock.place, self._clock.board
        done = place.step - place.loop_began if kind == "rounds" else place.epoch
        unit, fix = "epoch" if kind == "epochs" else "step", "restore its data, or raise its length"
        require(done <= length, f"the run would now end at {unit} {length}, before {done}; {fix}")
        board.epoch_at, board.steps_per_epoch = lambda step: None, 0
        if self.data_info is not None:
            self._clock.store.extras["data"] = self.data_info
        self.mark("model")

    def _check_max_steps(self, length: float) -> None:
        """A setting that changes nothing must not be on record as part of the experiment."""
        if self.cfg.max_steps not in (None, length):
            require(
                "max_steps}" in OmegaConf.to_yaml(self.cfg) or _frames.mentions("max_steps"),
                f"max_steps={self.cfg.max_steps} would do nothing, since the script never reads "
                "it. Leave it out, or write run.steps(cfg.max_steps). To stop a run early, give "
                "stop_at_step.",
            )

    def _keep(self, epochs: Iterator[T], length: float) -> Epochs[T]:
        self._loop = Epochs(self._clock, epochs, length)
        return self._loop

    def _save(self, name: str, suffix: str, content: Callable[[], bytes]) -> None:
        if not self._clock.is_muted:
            self._clock.board.journal.add_file(name, self.step, suffix, content())

    def __enter__(self) -> "Run":
        self._lifetime.begin()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        return self._lifetime.end(error)
