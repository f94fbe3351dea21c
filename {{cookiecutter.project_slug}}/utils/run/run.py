"""`run`: all that a training script calls. The clock behind its loops is in clock.py."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
from omegaconf import DictConfig

from ..base.errors import UserError, require
from ..device import device_in_use, get_device
from ..records.live_folder import RunFolder
from ..records.record import Scores
from ..training import distributed
from .clock import Clock, Mode
from .data_info import earlier_info, record_info
from .journal import as_png
from .lifetime import Lifetime
from .loader import Loader
from .loops import Epochs, Source, each_epoch, each_step, numbered

log = logging.getLogger(__name__)
T = TypeVar("T")


class Run:
    """With several processes, all of them must make the same calls, `log` and `mark` aside."""

    def __init__(
        self, cfg: DictConfig, folder: RunFolder, show_bar: bool = True, is_foreign: bool = False
    ) -> None:
        """A foreign script was written for plain Python, and chooses its own card."""
        self.cfg = cfg
        self.folder = folder
        self.path = folder.path
        self._device = None if is_foreign and cfg.device == "auto" else get_device(cfg.device)
        self._clock = Clock(cfg, folder, show_bar)
        self._board = self._clock.board
        self._store = self._clock.store
        self.lifetime = Lifetime(folder, self._clock, cfg.seed, is_foreign)
        self.best = self._board.best
        self.resumed = self._clock.start > 0
        self.data_info = earlier_info(folder)  # what `record_data` was given at the first start
        self._kind = ""  # of the latest loop: steps or epochs
        self._loop: Epochs[Any] | None = None
        self._restored_step: int | None = None  # later scores belong to those weights

    @property
    def device(self) -> torch.device:
        self._device = self._device or get_device("auto")
        return self._device

    @property
    def step(self) -> int:
        """The step in progress, or else the latest. It counts from 1, over all loops."""
        done = self._clock.place.step
        return done + 1 if self._clock.mode is Mode.IN_A_STEP else done

    @property
    def total_steps(self) -> int:
        """The step at which the present loop will end, or 0 while that is unknown."""
        return self._clock.place.total_steps

    @property
    def is_logging(self) -> bool:
        """Whether the step in progress ends in a training row."""
        return self._clock.is_logging

    def steps(self, total: Any, **state: Any) -> Epochs[Any]:
        """The remaining steps of a loop, counted from 1.

        `total` may also be math.inf, any iterable, or a source such as train.py's batches.
        `state` is restored now if the run is being continued, and saved between steps.
        """
        if not isinstance(total, Source):
            total, length = numbered(total, "steps")
        else:
            length = total.total_steps
            if hasattr(total, "state_dict"):
                require("stream" not in state, "the data is saved as `stream`; choose another name")
                state["stream"] = total
                vars(total)["refuse"] = self.folder.refuse
        self._enter("steps", state, total, length)
        return self._keep(each_step(self._clock, total), length)

    def epochs(self, total: Any, /, **state: Any) -> Epochs[Any]:
        """Like `steps`, but each batch of a `run.loader` inside an epoch is a step."""
        labels, length = numbered(total, "epochs")
        self._enter("epochs", state, labels, length)
        return self._keep(each_epoch(self._clock, labels), length)

    def loader(self, loader: T) -> T:
        """The same batches, length and attributes as this DataLoader, resumable at any batch."""
        if type(loader) is Loader:
            return loader
        return cast(T, Loader(loader, self._clock, lambda: self._kind == "epochs"))

    def ignore(self, *names: str) -> None:
        """These variables need not survive a resume, so they are neither saved nor named."""
        example = 'as in run.ignore("cache")'
        require(all(type(name) is str for name in names), f"give variables by name, {example}")
        self._store.audit.ignored.update(names)

    def every(self, n: int | None) -> bool:
        """True at each nth step, and at the last of a loop."""
        step = self.step
        return step == self.total_steps or bool(n and step % n == 0)

    def end_step(self) -> None:
        """Say that this step's training is done, before something long such as a validation.

        The step gets a training row, and is saved if a stop or an error comes in what follows.
        """
        is_in_steps = self._kind == "steps" and self._store.is_in_a_loop
        require(is_in_steps, "run.end_step() belongs inside a loop over run.steps")
        with self._clock.breaking_off:
            self._clock.end_step_early()

    def get_step(self) -> int:
        """`step`, or after `restore_best` the step that those weights are from."""
        return self._restored_step or self.step

    def log(self, n: float | None = None, **values: Any) -> None:
        """Add to the next training row. A value is a mean over `n` items, or has one per item."""
        if "step" in values or "split" in values:
            raise UserError("each row has its own step and split; log under other names")
        if not self._clock.is_muted:
            self._board.meters.update(n, **values)

    def summarize_with(self, summarize: Callable[[Scores], Scores]) -> None:
        """In the next loop, this turns the logged means into each training row, as mse to rmse."""
        self._board.summarize = summarize

    def report(self, split: str, scores: Mapping[str, Any]) -> None:
        """Record the scores of any named split. Those of "val" choose best.pt by best.metric."""
        if self._clock.is_muted or scores == {}:
            return
        may_be_best = split == "val" and self.step > 0 and not self._restored_step
        best_before = self.best.scores
        row = self._board.report(split, self.get_step(), scores, may_be_best)
        if self.best.scores is not best_before:
            self._store.keep_the_best()
        if self._store.is_in_a_loop or not self._kind:  # the closing summary has the rest
            self._board.progress.show(row)
        self.mark(f"{split} {self.step}")

    def record_data(self, info: dict[str, Any]) -> None:
        """Keep what was fitted to the data, such as its classes, in data.json and checkpoints."""
        self.data_info = record_info(self.folder, info, self.data_info)
        self._store.extras["data"] = self.data_info
        self.mark("data")

    def save_image(self, name: str, images: Any) -> None:
        """One image, or a batch as a grid: to media/ and the tracker."""
        self._save(name, ".png", lambda: as_png(images) if distributed.is_main_process() else b"")

    def save_text(self, name: str, text: str) -> None:
        self._save(name, ".txt", lambda: str(text).encode(errors="replace"))

    def mark(self, label: str) -> None:
        """Label this moment in the memory record."""
        self.lifetime.mark(label)

    def restore_best(self) -> None:
        """After a loop: take its state back to the best checkpoint, if the run has chosen one."""
        is_inside = self._loop is not None and self._loop.is_in_use
        require(self._kind and not is_inside, "call run.restore_best() after a loop, not in it")
        self._clock.end_loop()
        if not self._clock.is_muted:
            self._store.settle_the_best()
        if self.best.step is not None:
            self._store.load_the_best(self.best.step)
            self._restored_step = self.best.step

    def _enter(self, kind: str, owners: dict[str, Any], items: Any, length: float) -> None:
        is_nested = self._loop is not None and self._loop.is_in_use
        require(
            not is_nested, "a run's loops come one after another; make the inner one a plain loop"
        )
        if not length:
            return
        device = self._device or device_in_use(owners.values())
        if not self._kind:
            self._check_max_steps(length)
            self.lifetime.begin_training(device)
        self._clock.enter_loop(owners, items, length, device)
        self._kind = self._store.audit.loop_call = kind
        self._restored_step = None
        begun = self._clock.place.epochs_begun
        require(
            begun <= length,
            f"the run would now end at {kind.removesuffix('s')} {length}, before {begun}; "
            "restore its data, or raise its length",
        )
        self.mark("model")

    def _check_max_steps(self, length: float) -> None:
        """A setting that changes nothing must not be on record as part of the experiment."""
        if self.cfg.max_steps not in (None, length):
            require(
                self.folder.attempt.get("declares_max_steps"),
                f"max_steps={self.cfg.max_steps} is not the length of this script's loop. Leave it "
                "out, or give stop_at_step to stop early. If the script does read max_steps, "
                "declare it in its own config or in @experiment(max_steps=...).",
            )

    def _keep(self, epochs: Iterator[T], length: float) -> Epochs[T]:
        self._loop = Epochs(self._clock, epochs, length)
        return self._loop

    def _save(self, name: str, suffix: str, content: Callable[[], bytes]) -> None:
        if not self._clock.is_muted:
            self._board.journal.add_file(name, self.step, suffix, content())

    def __enter__(self) -> "Run":
        self.lifetime.begin(self._device)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        return self.lifetime.end(error)
