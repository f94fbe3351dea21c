"""A pass through a loader that gives the loader's own batches, and can be opened again half way.

For a plain DataLoader, the sampler draws again and the indices that are done are skipped. Each
worker sends the state of its generators with every batch, and gets it back on a resume.
Any other loader is read again from the start of the pass.
"""

import copy
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..training.seed import GLOBAL
from . import interpreter
from .draws import (
    MOST_BYTES,
    Generators,
    States,
    Surroundings,
    Trail,
    private_generators,
    set_states,
    states_of,
)

Saved = dict[str, Any]
_workers_generators: Generators = {}  # in a worker
_workers_batches = itertools.count()  # likewise


def is_plain(loader: Any) -> bool:
    """Whether its batches follow from its sampler's indices, in the way that torch documents."""
    methods = ("__iter__", "_get_iterator")
    if any(getattr(type(loader), name, None) is not getattr(DataLoader, name) for name in methods):
        return False
    return not isinstance(loader.dataset, IterableDataset) and isinstance(_sampler(loader), Sized)


def _sampler(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


class Pass:
    """What the script holds. A resume puts another `reading` into it."""

    def __init__(self, passes: "Passes", reading: "_Reading") -> None:
        self.passes = passes
        self.reading = reading

    def __iter__(self) -> "Pass":
        return self

    def __len__(self) -> int:
        return len(self.passes.loader)

    def __next__(self) -> Any:
        return self.reading.next_batch()


class _Reading:
    """The batches of one pass, and how far they have been taken."""

    trail: Trail

    def __init__(self) -> None:
        self.taken = 0
        self.is_over = False
        self.latest: Any = None

    def next_batch(self) -> Any:
        if self.is_over:
            raise StopIteration
        self.latest = None  # its memory may be needed for the next
        try:
            self.latest = self._fetch()
        except StopIteration:
            self.is_over = True
            raise
        finally:
            self.taken += not self.is_over  # a batch that failed is used up too
        return self.latest

    def _fetch(self) -> Any:
        raise NotImplementedError

    def obstacle(self) -> str:
        """Why it could not be opened again at this place, and what to do; or else no text."""
        if self.trail.is_whole:
            return ""
        return (
            "the loader and the steps keep drawing from one random generator. Give the loader "
            "workers, or give its sampler or stream a generator of its own"
        )

    def state(self) -> Saved:
        return {"taken": self.taken, "is_over": self.is_over, "trail": self.trail.state()}


class _ReadAgain(_Reading):
    def __init__(self, trail: Trail) -> None:
        super().__init__()
        self.trail = trail

    def _fetch(self) -> Any:
        return next(self.trail)

    def read_up_to(self, saved: Saved) -> None:
        with suppress(StopIteration):
            while self.taken < saved["taken"] or saved["is_over"]:
                self.next_batch()


class _Skipping(_Reading):
    def __init__(self, workers: "_Workers", saved: Saved | None) -> None:
        super().__init__()
        self._workers = workers
        order = workers.order
        order.is_held = bool(saved)
        self._batches = iter(workers.loader)
        if saved:
            self._go_to(saved)
        self.trail = order.trail

    def _go_to(self, saved: Saved) -> None:
        self.taken = saved["taken"]
        self.is_over = saved["is_over"]
        order = self._workers.order
        order.begin(saved["trail"], () if self.is_over else order.sampler)
        deque(itertools.islice(order.trail, self.taken), maxlen=0)
        if count := self._workers.loader.num_workers:  # batch k must still go to worker k % count
            interpreter.deal_indices_from(self._batches, self.taken % count)

    def _fetch(self) -> Any:
        if not self._workers.loader.num_workers:
            return interpreter.next_unlabelled(self._batches)
        batch, sent = next(self._batches)
        self._workers.states[sent.worker] = sent.states
        self._workers.have_made_a_generator |= sent.has_made_a_generator
        return batch

    def obstacle(self) -> str:
        if not self._workers.have_made_a_generator:
            return super().obstacle()
        return "each worker makes a random generator as it reads. Make that in a worker_init_fn"

    def drain(self) -> None:
        """Persistent workers make all batches that were asked for, which moves their state."""
        self._workers.order.is_held = True
        self.is_over = True
        with suppress(Exception):  # torch would drop these batches unseen, and their errors too
            while True:
                self._fetch()

    def state(self) -> Saved:
        workers = self._workers
        own = {"at_birth": workers.order.at_birth, "workers": dict(workers.states)}
        return super().state() | own


class _Workers:
    """A copy of the loader, with the same sampler and workers, which tells us what they draw."""

    def __init__(self, loader: Any, surroundings: Surroundings, saved: Saved | None) -> None:
        self.order = _Order(_sampler(loader), surroundings, saved["at_birth"] if saved else {})
        self.states: dict[int, States] = dict(saved["workers"]) if saved else {}
        self.have_made_a_generator = False
        self.loader = copy.copy(loader)
        parts = vars(self.loader)  # a DataLoader refuses to have these set in the usual way
        parts["sampler" if loader.batch_sampler is None else "batch_sampler"] = self.order
        parts.update(in_order=True, _iterator=None)
        if loader.num_workers:
            parts["collate_fn"] = partial(_collate_and_tell, loader.collate_fn)
            parts["worker_init_fn"] = partial(
                _start, loader.worker_init_fn, loader.collate_fn, dict(self.states)
            )


@dataclass
class _Sent:
    worker: int
    states: States
    has_made_a_generator: bool  # since its start, which is too late to be given a saved state


def _start(
    own_start: Callable[[int], None] | None, collate: Any, saved: dict[int, States], worker: int
) -> None:
    if own_start:
        own_start(worker)
    _workers_generators.update(_find_generators(collate))
    set_states(_workers_generators, saved.get(worker, {}))


def _find_generators(collate: Any) -> Generators:
    info: Any = get_worker_info()
    return GLOBAL | private_generators((info.dataset, collate))


def _collate_and_tell(collate: Callable[[Any], Any], items: Any) -> tuple[Any, _Sent]:
    batch = collate(items)
    is_first = next(_workers_batches) == 0
    has_made_one = is_first and _find_generators(collate) != _workers_generators
    info: Any = get_worker_info()
    return batch, _Sent(info.id, states_of(_workers_generators), has_made_one)


class _Order:
    """Stands in for the sampler. While it is held, it gives no index."""

    trail: Trail

    def __init__(self, sampler: Any, surroundings: Surroundings, at_birth: States) -> None:
        self.sampler = sampler
        self.is_held = False
        self.at_birth = at_birth  # the generators just before torch draws the workers' seed
        self._surroundings = surroundings
        generators = GLOBAL | surroundings.private
        self._of_torch = {n: g for n, g in generators.items() if isinstance(g, torch.Generator)}
        modules = (type(one).__module__ for one in surroundings.parts[1:])
        is_torchs = all(module.startswith("torch.") for module in modules)
        # To read a state takes time. torch's samplers draw only from torch's generators, and from
        # the global one only for their first index.
        self._watched = self._of_torch if is_torchs else generators
        has_own = any(getattr(one, "generator", None) for one in surroundings.parts[1:])
        self._watches_all = has_own or not is_torchs

    def __len__(self) -> int:
        return len(self.sampler)

    def begin(self, saved: Saved | None, sampler: Any) -> None:
        self.is_held = False
        self.trail = Trail(sampler, self._surroundings, self._watched, saved, MOST_BYTES)
        self.trail.watches_all = self._watches_all

    def __iter__(self) -> "_Order":
        if self.is_held:
            set_states(self._of_torch, self.at_birth)
        else:
            self.begin(None, self.sampler)
            # torch draws that seed once, right after its first call of this method.
            self.at_birth = self.at_birth or states_of(self._of_torch)
        return self

    def __next__(self) -> Any:
        if self.is_held:
            raise StopIteration
        return next(self.trail)


class Passes:
    """All passes through one loader. `number` is its name in checkpoints, if it can have one."""

    is_plain: bool

    def __init__(self, loader: Any, number: int | None) -> None:
        self.loader = loader
        self.number = number
        self.surroundings = Surroundings(loader)
        self.remembers = any(map(_remembers, self.surroundings.parts))
        self._earlier: list[Any] = []  # if it remembers: the readings that the next depends on
        self._owed: list[Saved] = []  # those of them that a resume has yet to go through again

    def begin(self) -> Pass:
        if self._owed:
            self.reopen(self._owed[-1])
        return Pass(self, self._start(None))

    def reopen(self, saved: Saved) -> _Reading:
        """The reading that was saved. The script's generators stay as they are."""
        before = self._owed[:-1]
        self._owed = []
        with self.surroundings.kept():
            return self._go_through(before, saved)

    def _start(self, saved: Saved | None) -> _Reading:
        raise NotImplementedError

    def _go_through(self, before: list[Saved], saved: Saved) -> _Reading:
        raise NotImplementedError

    def state(self) -> Saved:
        earlier = self._owed or [reading.state() for reading in self._earlier]
        return {"surroundings": self.surroundings.state(), "earlier": earlier}

    def load(self, saved: Saved) -> None:
        self.surroundings.load(saved["surroundings"])
        is_there_already = saved["earlier"] == [reading.state() for reading in self._earlier]
        self._owed = [] if is_there_already else saved["earlier"]


class _PlainPasses(Passes):
    """Persistent workers are all that one pass leaves to the next, so only the latest matters."""

    is_plain = True
    _workers: _Workers | None = None

    def _start(self, saved: Saved | None) -> _Skipping:
        if self._workers:
            self._earlier[-1].drain()
        workers = self._workers or _Workers(self.loader, self.surroundings, saved)
        reading = _Skipping(workers, saved)
        if self.remembers:
            self._workers = workers
            self._earlier = [reading]
        return reading

    def _go_through(self, before: list[Saved], saved: Saved) -> _Reading:
        self._workers = None
        return self._start(saved)


class _OtherPasses(Passes):
    """What such a loader remembers cannot be seen, so all of its passes matter."""

    is_plain = False

    def _start(self, saved: Saved | None) -> _ReadAgain:
        around = self.surroundings
        most = math.inf if self.remembers else MOST_BYTES
        trail = Trail(self.loader, around, around.generators, saved and saved["trail"], most)
        reading = _ReadAgain(trail)
        if self.remembers:
            self._earlier.append(reading)
        return reading

    def _go_through(self, before: list[Saved], saved: Saved) -> _Reading:
        for number, one in enumerate([*before, saved]):
            if number < len(self._earlier):  # the script's set-up has begun it again
                reading = self._earlier[number]
                reading.trail.follow(one["trail"])
            else:
                reading = self._start(one)
            reading.read_up_to(one)
        return reading


def passes_through(loader: Any, number: int | None) -> Passes:
    return _PlainPasses(loader, number) if is_plain(loader) else _OtherPasses(loader, number)


def _remembers(part: Any) -> bool:
    """Whether it keeps workers or an iterator from one pass to the next."""
    held = getattr(part, "__dict__", {})
    is_a_loader = isinstance(part, DataLoader)
    has_iterator = is_a_loader and any(isinstance(value, Iterator) for value in held.values())
    return has_iterator or bool(held.get("persistent_workers"))
