"""Batches as a pure function of (seed, step), however many processes and workers make them."""

import copy
import math
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from utils import distributed, signals
from utils.device import move_to_device
from utils.errors import UserError, require
from utils.seed import derive_seed, seed_everything, seed_host
from utils.tensors import map_tensors


class MicroBatch(NamedTuple):
    batch: Any  # on the device
    targets: int  # 0 for a filler, which only keeps this rank in step with the others
    weight: float  # summed losses times this give the gradient of the whole step's mean loss


@dataclass
class Batches:
    """One split. A step takes `batch_size` examples, shared out over ranks and micro-batches.

    A dataset with `get_batch(indices)` is indexed a batch at a time; any other, item by item.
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

    def __post_init__(self) -> None:
        size = len(self.dataset)
        self.per_epoch = size // self.batch_size if self.drop_last else -(-size // self.batch_size)
        require(self.per_epoch, f"{size} examples fill no batch; lower batch_size")
        self.ranks = distributed.get_world_size()
        self.rank = distributed.get_rank() % self.ranks
        self._order = (-1, torch.empty(0))
        self._epoch_loader: Any = None

    def indices(self, step: int) -> Tensor:
        """The examples of a step, counted from 0."""
        epoch, position = divmod(step, self.per_epoch)
        if self._order[0] != epoch:
            size = len(self.dataset)
            generator = torch.Generator().manual_seed(derive_seed(self.seed, "order", epoch))
            order = (
                torch.randperm(size, generator=generator) if self.shuffle else torch.arange(size)
            )
            self._order = (epoch, order)
        return self._order[1][position * self.batch_size : (position + 1) * self.batch_size]

    def __getitem__(self, step: int) -> list[tuple[Any, bool]] | UserError:
        """This rank's micro-batches, each with whether it is real. May run in a worker."""
        threads = torch.get_num_threads()
        if threads > 1:  # a worker has one thread, and more would round a large sum differently
            torch.set_num_threads(1)
        try:
            return self._fetch(step)
        except UserError as error:  # raised in a worker, it would come back with a traceback
            return error
        finally:
            if threads > 1:
                torch.set_num_threads(threads)

    def _fetch(self, step: int) -> list[tuple[Any, bool]]:
        indices = self.indices(step)
        size, whole = len(indices), None
        if hasattr(self.dataset, "get_batch"):
            if getattr(self.dataset, "is_random", True):
                seed_host(self.seed, "batch", step)
            whole = self.dataset.get_batch(indices)
            if self.ranks == self.accumulate == 1:
                return [(whole, True)]
        # Ranks must make equally many passes, so one that is left without examples gets a filler.
        parts = self.ranks * min(self.accumulate, math.ceil(size / self.ranks))
        shares = torch.arange(size).tensor_split(parts)[self.rank :: self.ranks]
        fetched = []
        for share in shares:
            rows = share if len(share) else torch.arange(min(2, size))
            if whole is None:
                batch = self._collate(indices[rows].tolist(), step // self.per_epoch)
            else:
                batch = map_tensors(partial(torch.index_select, dim=0, index=rows), whole)
            fetched.append((batch, len(share) > 0))
        return fetched

    def _collate(self, indices: list[int], epoch: int) -> Any:
        items = []
        for index in indices:
            seed_host(self.seed, "item", epoch, index)
            items.append(self.dataset[index])
        return (self.collate or stack_items)(items)

    def _load(self, steps: range) -> Any:
        if not self.workers:
            return (self[step] for step in steps)
        return DataLoader(
            # A copy: caught in a cycle, the loader would wait 5 s for each worker to end.
            copy.copy(self),  # type: ignore[arg-type]
            batch_size=None,
            sampler=steps,
            collate_fn=_unchanged,
            num_workers=self.workers,
            persistent_workers=True,
            pin_memory=self.device.type == "cuda",
            worker_init_fn=partial(signals.shield_worker, signals.workers_needed()),
            multiprocessing_context="fork" if sys.platform == "linux" else "spawn",
            generator=torch.Generator(),  # or starting it would draw from the global one
        )

    def __getstate__(self) -> dict[str, Any]:
        # For the workers' copy. The task may hold tensors on a device, which it could not share.
        return self.__dict__ | {"_epoch_loader": None, "count_targets": None}

    def _deliver(self, steps: range, loader: Any) -> Generator[list[MicroBatch], None, None]:
        with signals.dead_workers_noticed_late() if self.workers else nullcontext():
            loaded = iter(loader)
        for step in steps:
            fetched, counts, total = self._take(loaded)
            weight = self.ranks / max(total, 1)  # the ranks' gradients are averaged
            batches = [batch for batch, _ in fetched]
            if self.device.type == "cuda":  # only a copy from pinned memory runs in the background
                batches = map_tensors(Tensor.pin_memory, batches)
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
        total, failures = distributed.reduce([sum(counts), 0], "SUM")
        require(not failures, "another rank failed to load its batch; see train.log")
        return fetched, counts, total

    def steps(self, start: int, stop: int) -> Generator[list[MicroBatch], None, None]:
        """Each step's micro-batches, across epochs, from one set of workers."""
        return self._deliver(range(start, stop), self._load(range(start, stop)))

    def __iter__(self) -> Iterator[MicroBatch]:
        """Every example once."""
        epoch = range(self.per_epoch)
        if self._epoch_loader is None or not self.workers:
            self._epoch_loader = self._load(epoch)
        for micro_batches in self._deliver(epoch, self._epoch_loader):
            yield from micro_batches


def stack_items(items: list[Any]) -> Any:
    try:
        return default_collate(items)
    except (RuntimeError, TypeError) as error:
        raise UserError(
            f"the items do not stack ({error}); give the dataset a collate_fn"
        ) from error


def _unchanged(value: Any) -> Any:
    return value
