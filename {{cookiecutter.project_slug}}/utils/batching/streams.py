"""Batches from an IterableDataset: one stream, the same on any number of ranks and workers.

Every rank reads all of it and keeps its share. To find its place again, a run loads a recent
state_dict() of the stream and reads on from there. A checksum shows whether that gave the same
items as before; if not, or without a state_dict(), the stream is replayed from its start.
"""

import copy
import io
import logging
import pickle
import zlib
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import IterableDataset

from ..base.errors import CannotResume, UserError, require
from ..base.text import with_progress
from ..training import distributed
from ..training.seed import one_thread, seed_host
from ..training.tensors import as_bytes
from .batches import Batches, MicroBatch, stack_items, stop_if_asked

log = logging.getLogger(__name__)
ANCHOR_EVERY = 50  # steps between calls of state_dict(), which can be slow
MAX_SCORED_BATCHES = 100_000
# A place is its anchor's step, pass and state, and the checksum of what was read from there on.
CHANGED = (
    "the stream does not give the items that it gave before. Put its data back as it was, or give "
    "its random generator a seed."
)
START: dict[str, Any] = {"step": 0, "pass": 0, "state": None, "checksum": None}


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset)


def batches_for(dataset: Any) -> type[Batches]:
    return StreamBatches if is_stream(dataset) else Batches


def first_items(stream: Any, size: int) -> list[Any]:
    """A look at its start, after which it is wound back."""
    state = _state_of(stream)
    seed_host("look")
    items = list(islice(stream, size))
    _wind(stream, state)
    return items


def _state_of(stream: Any) -> Any:
    has_state = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
    return copy.deepcopy(stream.state_dict()) if has_state else None


def _wind(stream: Any, state: Any) -> None:
    if state is not None:
        stream.load_state_dict(copy.deepcopy(state))


class StreamBatches(Batches):
    """It has no epochs. A stream that ends is started again, after `set_epoch` if it has that."""

    def __post_init__(self) -> None:
        require(self.order is None, "a stream has an order of its own; leave out order=")
        super().__post_init__()
        self._first_state = _state_of(self.dataset)
        # By the steps done. A resume may take its last step again, so the one before is kept too.
        self._places = {0: START}

    def refuse(self, reasons: list[str]) -> None:
        """A run puts its own method here, which knows of --inexact."""
        if reasons:
            raise CannotResume(reasons)

    def __getstate__(self) -> dict[str, Any]:
        return {key: one for key, one in super().__getstate__().items() if key != "refuse"}

    def _measure(self) -> tuple[int, int]:
        return 0, 0

    def state_dict(self) -> dict[str, Any]:
        return {"places": self._places}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._places = state["places"]

    def _micro_batches(self, items: list[Any]) -> list[tuple[Any, bool]]:
        collate = self.collate or stack_items
        return self._share_out(len(items), lambda rows: collate([items[i] for i in rows.tolist()]))

    def _load(self, steps: range) -> Any:
        reader = _Reader(copy.copy(self), steps)
        return self._in_workers(reader, 1) if self.workers else reader

    def _take(self, loaded: Iterator[Any]) -> tuple[Any, list[int], int]:
        """The place moves on with each batch that is used, not with those that are read ahead."""
        news: dict[str, Any] = {}

        def unwrap(fetched: Any) -> Any:
            if isinstance(fetched, dict):
                self.refuse([] if fetched["is_the_same"] else [CHANGED])
                news.update(fetched["place"])
                return fetched["micro_batches"]
            return fetched

        taken = super()._take(map(unwrap, loaded))
        if not news:  # it is being scored
            return taken
        if "step" in news:
            require(
                len(set(distributed.gather(news["checksum"]))) == 1,
                "the ranks read different items. Give each the whole stream, unsharded and with "
                "the same seed; it is shared out for you.",
            )
        done = news.pop("done")
        before = self._places.get(done - 1, START)
        self._places = {done - 1: before, done: before | news}
        return taken

    def __iter__(self) -> Iterator[MicroBatch]:
        """One pass, for scoring."""
        _wind(self.dataset, self._first_state)
        items = iter(self.dataset)
        self.examples = 0
        for step in count():
            require(step < MAX_SCORED_BATCHES, "a stream to score seems endless; give it an end")
            with one_thread():
                seed_host(self.seed, "batch", step)
                batch = list(islice(items, self.batch_size))
                if not batch:
                    require(step, "a stream is empty; it must start again at each iter()")
                    return
                fetched = self._micro_batches(batch)
            self.examples += len(batch)
            stop_if_asked()
            yield from next(self._deliver([step], [fetched]))


class _Reader(IterableDataset):
    """Reads the training steps, in this process or in one worker."""

    def __init__(self, batches: StreamBatches, steps: range) -> None:
        self.batches = batches
        self.stream = batches.dataset
        self.steps = steps
        self.items: Iterator[Any] = iter(())
        self.passes = self.checksum = 0

    def __iter__(self) -> Iterator[Any]:
        torch.utils.data._utils.worker._worker_info = None  # or it might shard or seed itself
        try:
            is_the_same = self._find_place()
            for step in self.steps:
                place = {}
                if step % ANCHOR_EVERY == 0:
                    place = {"step": step, "pass": self.passes, "state": _state_of(self.stream)}
                with one_thread():
                    micro_batches = self.batches._micro_batches(self._read(step))
                place |= {"done": step + 1, "checksum": self.checksum}
                yield {"micro_batches": micro_batches, "place": place, "is_the_same": is_the_same}
        except UserError as error:  # raised in a worker, it would come back with a traceback
            yield error

    def _find_place(self) -> bool:
        """Returns whether the stream has given the items that it gave before."""
        start = self.steps.start
        place = self.batches._places.get(start, START)
        if start and place["state"] is not None:
            self._start_pass(place["pass"], place["state"])
            self._skip(range(place["step"], start))
            if self.checksum == place["checksum"]:
                return True
            log.info("the stream's state_dict() does not restore it exactly, so it is replayed")
        self._start_pass(0, self.batches._first_state)
        self._skip(range(start))
        return not start or place["checksum"] in (None, self.checksum)

    def _skip(self, steps: range) -> None:
        with one_thread():
            for step in with_progress(steps, "replaying the stream"):
                self._read(step)

    def _start_pass(self, number: int, state: Any = None) -> None:
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(number)
        _wind(self.stream, state)
        seed_host(self.batches.seed, "pass", number)
        self.passes = number
        self.items = iter(self.stream)

    def _read(self, step: int) -> list[Any]:
        size = self.batches.batch_size
        seed_host(self.batches.seed, "batch", step)
        for attempt in range(3):
            items = list(islice(self.items, size))
            if len(items) < size:  # a stream that stays at its end has to be wound back
                is_stuck = attempt > 0 and not items
                self._start_pass(self.passes + 1, self.batches._first_state if is_stuck else None)
            if len(items) == size or (items and not self.batches.drop_last):
                self.checksum = _checksum(items, self.checksum if step % ANCHOR_EVERY else 0)
                return items
        raise UserError(f"the stream ran out at step {step}; lower max_steps or batch_size")


class _ByValue(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (bytes, (as_bytes(value).tobytes(),)) if torch.is_tensor(value) else NotImplemented


def _checksum(items: list[Any], earlier: int) -> int:
    pickler = _ByValue(file := io.BytesIO(), protocol=4)
    pickler.fast = True  # equal values then give equal bytes, whether or not they are one object
    pickler.dump(items)
    return zlib.crc32(file.getbuffer(), earlier)
