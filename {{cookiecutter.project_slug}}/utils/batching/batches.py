"""Batches as a pure function of (seed, step), however many processes and workers make them."""

import copy
import math
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from ..base import signals
from ..base.errors import UserError, require
from ..base.text import with_progress
from ..device import move_to_device
from ..training import distributed
from ..training.seed import (
    derive_seed,
    one_thread,
    own_generators,
    seed_everything,
    seed_for_an_item,
    seed_host,
)
from ..training.tensors import map_tensors


def draw_batches(
    sampler: Any, batch_size: int, drop_last: bool, seed: int, epoch: int
) -> list[Tensor]:
    """One epoch of a torch-style sampler, which yields indices or whole batches of them."""
    seed_host(seed, "order", epoch)
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    drawn = list(sampler)
    if not drawn or np.ndim(drawn[0]):
        return [torch.as_tensor(batch) for batch in drawn]
    batches = torch.as_tensor(drawn).split(batch_size)
    return [batch for batch in batches if len(batch) == batch_size or not drop_last]


def shuffled(places: Tensor, size: int, *key: object) -> Tensor:
    """Those entries of a permutation of `size` numbers, without making the others.

    A Feistel network permutes the numbers of some even length in bits. One that lands past
    `size` is permuted again, until it is inside.
    """
    half = np.uint64((size.bit_length() + 1) // 2)
    mask = np.uint64(2 ** int(half) - 1)
    salts = [np.uint64(derive_seed(*key, turn)) for turn in range(6)]
    numbers = places.numpy().astype(np.uint64)
    pending = np.ones(len(numbers), bool)
    while pending.any():
        left = numbers[pending] >> half
        right = numbers[pending] & mask
        for salt in salts:
            left, right = right, left ^ (_scramble(right + salt) & mask)
        numbers[pending] = left << half | right
        pending = numbers >= size
    return torch.from_numpy(numbers.astype(np.int64))


def _scramble(numbers: np.ndarray) -> np.ndarray:
    for _ in range(2):
        numbers = numbers * np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
        numbers ^= numbers >> np.uint64(32)
    return numbers


class MicroBatch(NamedTuple):
    batch: Any  # on the device
    targets: int  # 0 for a filler, which only keeps this rank in step with the others
    weight: float  # summed losses times this give the gradient of the whole step's mean loss


Steps = Generator[list[MicroBatch], None, None]


@dataclass
class Batches:
    """One split. A step takes `batch_size` examples, shared out over ranks and micro-batches.

    A dataset with `get_batch(indices)` is indexed a batch at a time; any other, item by item.
    One with `is_huge = True` is shuffled without a list of all its indices.
    """

    dataset: Any
    count_targets: Callable[[Any], int]
    device: torch.device
    batch_size: int
    accumulate: int = 1
    workers: int = 0
    seed: int = 0
    shuffle: bool = False
    drop_last: bool = False
    collate: Callable[[list[Any]], Any] | None = None
    order: Any = None  # a sampler, in place of the shuffle
    overfit: bool = False  # every training step gets the first one's batch
    epochs: int = 1  # how long `run.steps` goes on with it,
    max_steps: int | None = None  # unless this is given

    def __post_init__(self) -> None:
        self.ranks = distributed.get_world_size()
        self.rank = distributed.get_rank() % self.ranks
        self._order: tuple[int, Any] = (-1, None)  # an epoch, and its order
        self._epoch_loader: Any = None
        self.examples, self.per_epoch = self._measure()
        self._generators = own_generators(self.dataset)

    @property
    def total_steps(self) -> int:
        require(self.max_steps or self.per_epoch, "a stream has no epochs; set max_steps")
        return self.max_steps or self.epochs * self.per_epoch

    @property
    def examples_per_step(self) -> float:
        return self.examples / self.per_epoch if self.per_epoch else self.batch_size

    def _measure(self) -> tuple[int, int]:
        """The examples and the steps of an epoch."""
        size = len(self.dataset)
        steps = size // self.batch_size if self.drop_last else -(-size // self.batch_size)
        if self.order is not None:
            first = self._draw(0)
            again = self._draw(0)
            require(
                len(first) == len(again) and all(map(torch.equal, first, again)),
                "the order has a generator of its own, which a resume would lose. Draw from the "
                "global ones, or seed it in set_epoch(epoch).",
            )
            size = sum(map(len, first))
            steps = len(first)
        require(steps, f"{size} examples fill no batch; lower batch_size")
        return size, steps

    def _draw(self, epoch: int) -> list[Tensor]:
        return draw_batches(self.order, self.batch_size, self.drop_last, self.seed, epoch)

    def indices(self, step: int) -> Tensor:
        """The examples of a step, counted from 0."""
        epoch, position = divmod(step, self.per_epoch)
        start = position * self.batch_size
        end = (position + 1) * self.batch_size
        if self.order is not None:
            if self._order[0] != epoch:
                self._order = epoch, self._draw(epoch)
            found = len(self._order[1])
            problem = f"the order gives {found} batches in epoch {epoch + 1}, not {self.per_epoch}"
            require(found == self.per_epoch, f"{problem}; make its epochs equally long")
            return self._order[1][position]
        if not self.shuffle or getattr(self.dataset, "is_huge", False):
            places = torch.arange(start, min(end, self.examples))
            return shuffled(places, self.examples, self.seed, epoch) if self.shuffle else places
        if self._order[0] != epoch:
            generator = torch.Generator().manual_seed(derive_seed(self.seed, "order", epoch))
            self._order = epoch, torch.randperm(self.examples, generator=generator)
        return self._order[1][start:end]

    def __getitem__(self, step: int) -> list[tuple[Any, bool]] | UserError:
        """This rank's micro-batches, each with whether it is real. May run in a worker."""
        try:
            with one_thread():
                return self._fetch(step)
        except UserError as error:  # raised in a worker, it would come back with a traceback
            return error

    def _fetch(self, step: int) -> list[tuple[Any, bool]]:
        indices = self.indices(step)
        if not hasattr(self.dataset, "get_batch"):
            epoch = step // self.per_epoch
            # An order may take an example twice, and each time it is augmented anew.
            moment = epoch if self.order is None else (epoch, step)
            return self._share_out(len(indices), lambda rows: self._collate(indices[rows], moment))
        if getattr(self.dataset, "is_random", True):
            seed_for_an_item(self._generators, self.seed, "batch", step)
        whole = self.dataset.get_batch(indices)
        if self.ranks == self.accumulate == 1:
            return [(whole, True)]
        return self._share_out(len(indices), lambda rows: map_tensors(lambda t: t[rows], whole))

    def _share_out(self, size: int, make: Callable[[Tensor], Any]) -> list[tuple[Any, bool]]:
        """`make` turns some rows of the step's batch into a micro-batch."""
        parts = self.ranks * min(self.accumulate, math.ceil(size / self.ranks))
        shares = torch.arange(size).tensor_split(parts)[self.rank :: self.ranks]
        # Ranks must make equally many passes, so one that is left without examples gets a filler.
        filler = torch.arange(min(2, size))
        return [(make(rows if len(rows) else filler), len(rows) > 0) for rows in shares]

    def _collate(self, indices: Tensor, moment: object) -> Any:
        items = []
        for index in indices.tolist():
            seed_for_an_item(self._generators, self.seed, "item", moment, index)
            items.append(self.dataset[index])
        return (self.collate or stack_items)(items)

    def _load(self, steps: range) -> Any:
        if not self.workers:
            return (self[step] for step in steps)
        # A copy: caught in a cycle, the loader would wait 5 s for each worker to end.
        return self._in_workers(copy.copy(self), self.workers, sampler=steps)

    def _in_workers(self, source: Any, workers: int, sampler: range | None = None) -> Any:
        return DataLoader(
            source,
            batch_size=None,
            sampler=sampler,
            collate_fn=_Parcel,
            num_workers=workers,
            persistent_workers=True,
            pin_memory=self.device.type == "cuda",
            multiprocessing_context="fork" if sys.platform == "linux" else "spawn",
            generator=torch.Generator(),  # or starting it would draw from the global one
        )

    def __getstate__(self) -> dict[str, Any]:
        # For the workers' copy. The task may hold tensors on a device, which it could not share.
        return self.__dict__ | {"_epoch_loader": None, "count_targets": None}

    def _deliver(self, steps: Iterable[int], loader: Any) -> Steps:
        loaded = map(_unwrap, loader)
        for step in steps:
            fetched, counts, total = self._take(loaded)
            weight = self.ranks / max(total, 1)  # the ranks' gradients are averaged
            batches = [batch for batch, _ in fetched]
            if self.device.type == "cuda":  # only a copy from pinned memory runs in the background
                batches = _Parcel(batches).pin_memory().content
            if self.device.type != "cpu":
                batches = move_to_device(batches, self.device)
            seed_everything(self.device, self.seed, "model", step, self.rank)  # for dropout
            pairs = zip(batches, counts, strict=True)
            yield [MicroBatch(batch, count, weight if count else 0.0) for batch, count in pairs]

    def _take(self, loaded: Iterator[Any]) -> tuple[Any, list[int], int]:
        """If any rank fails to load its share then all fail, so that they can save together."""
        try:
            if isinstance(fetched := next(loaded), UserError):
                raise fetched
            counts = [self.count_targets(batch) if real else 0 for batch, real in fetched]
        except Exception:
            distributed.reduce([0, 1], "SUM")
            raise
        if self.ranks == 1:
            return fetched, counts, sum(counts)
        total, failures = distributed.reduce([sum(counts), 0], "SUM")
        require(not failures, "another rank failed to load its batch; see train.log")
        return fetched, counts, total

    def starting_at(self, step: int) -> Steps:
        """Each remaining step's micro-batches, across epochs, from one set of workers."""
        steps = range(step, self.total_steps)
        if self.overfit:
            first = next(iter(self._load(range(1))))
            return self._deliver(steps, (copy.deepcopy(first) for _ in steps))
        return self._deliver(steps, self._load(steps))

    def __iter__(self) -> Iterator[MicroBatch]:
        """Every example once."""
        epoch = range(self.per_epoch)
        if self._epoch_loader is None or not self.workers:
            self._epoch_loader = self._load(epoch)
        delivered = self._deliver(epoch, self._epoch_loader)
        for micro_batches in with_progress(delivered, "scoring", self.per_epoch):
            stop_if_asked()
            yield from micro_batches


def stop_if_asked() -> None:
    """For an evaluation, so that a stop need not wait for its end. All ranks stop together."""
    if not signals.has_unsaved_work:
        (signum,) = distributed.reduce([signals.pending()], "MAX")
        if signum:
            raise signals.Stopped(signum)


def stack_items(items: list[Any]) -> Any:
    try:
        return default_collate(items)
    except (RuntimeError, TypeError) as error:
        raise UserError(
            f"the items do not stack ({error}); give the dataset a collate_fn"
        ) from error


@dataclass
class _Parcel:
    """Keeps a DataLoader from rebuilding a batch: torch 2.6 would turn its tuples into lists."""

    content: Any

    def pin_memory(self) -> "_Parcel":
        return _Parcel(map_tensors(_pinned, self.content))


def _pinned(tensor: Tensor) -> Tensor:
    """Pinning keeps the strides, which fails for an expanded tensor. A clone has sound ones."""
    if not tensor.is_cpu:
        return tensor
    is_plain = tensor.layout != torch.strided or tensor.is_contiguous() or tensor.is_pinned()
    return (tensor if is_plain else tensor.clone()).pin_memory()


def _unwrap(loaded: Any) -> Any:
    return loaded.content if isinstance(loaded, _Parcel) else loaded
