"""`run.loader`: an unmodified DataLoader whose batches follow from the seed and the place alone.

Each pass goes through a copy of the loader, with an order of ours in place of its sampler. That
order skips the indices that a resume does not need, and seeds the generators for each fetch.
"""

import copy
import gc
import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from ..base import signals
from ..base.errors import require
from ..state import interpreter, marks
from ..training import distributed
from ..training.seed import (
    derive_seed,
    draws_on_its_own,
    generator_state,
    generators_kept,
    is_private,
    one_thread,
    reseed,
    seed_host,
    set_generator_state,
)
from .clock import Clock, Mode

log = logging.getLogger(__name__)
DRAWN_AT_ONCE = 256  # batches of indices; to seed the sampler for each would show in a step
_hides_a_position: dict[object, bool] = {}  # for each `for` of the script, since looking is slow


class Loader:
    __wrapped__: Any = None

    def __init__(
        self, loader: Any, clock: Clock, seed: int, is_in_epochs: Callable[[], bool]
    ) -> None:
        given = type(loader).__name__
        require(isinstance(loader, DataLoader), f"run.loader needs a DataLoader, not a {given}")
        own = {"_clock": clock, "_seed": seed, "_is_in_epochs": is_in_epochs, "_copy": None}
        vars(self).update(own, __wrapped__=loader, _order=_Order(loader), _passes=(None, 0))
        vars(self)["_has_generator"] = draws_on_its_own(loader.dataset, loader.num_workers)
        if not getattr(loader, "in_order", True):
            log.info("run.loader keeps the batches in order, since in_order=False cannot resume")
        if clock.store.is_in_a_loop and (epoch := clock.board.epoch_at(clock.place.step)):
            self.set_epoch(epoch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)
        vars(self)["_copy"] = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)  # for the script's isinstance()

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def set_epoch(self, epoch: int) -> None:
        """This comes before the top of each epoch, so that the script's own call wins."""
        loader = self.__wrapped__
        stream: Any = loader.dataset if isinstance(loader.dataset, IterableDataset) else None
        for source in (*_samplers(loader), stream):
            if hasattr(source, "set_epoch"):
                source.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        """In an epoch its batches are steps, except under no_grad() or inside another pass."""
        clock = self._clock
        other = self._clock.latest_pass()
        is_nested = other is not None and not other.is_over
        is_in_an_epoch = self._is_in_epochs() and clock.store.is_in_a_loop
        if is_in_an_epoch and torch.is_grad_enabled() and not is_nested:
            steps = _Steps(self, clock, interpreter.is_a_bare_for(sys._getframe(1)))
            clock.latest_pass = weakref.ref(steps)
            return steps
        return self._aside((self._seed, "aside", int(torch.randint(2**31, ()))))

    def _aside(self, key: tuple[object, ...]) -> Iterator[Any]:
        """The step's own draws must not depend on whether workers make these batches."""
        with generators_kept():
            batches = self._batches(key, 0, is_shared=False)
        yield from _each_within(generators_kept, batches)

    def _batches(self, key: tuple[object, ...], skip: int, is_shared: bool = True) -> Iterator[Any]:
        """A shared copy of the loader keeps its persistent workers from one epoch to the next."""
        loader = self.__wrapped__
        is_stream = isinstance(loader.dataset, IterableDataset)
        order = self._order if is_shared else _Order(loader)
        order.key = key
        order.skip = 0 if is_stream else skip
        if type(loader) is DataLoader and not (
            loader.num_workers or loader.pin_memory or is_stream
        ):
            return _fetch_here(loader, order)
        # A stream's workers, or a dataset's own generator, would carry state into the next epoch.
        persists = (
            is_shared and loader.persistent_workers and not (is_stream or self._has_generator)
        )
        own = (
            self._copy if persists and self._copy is not None else _copy_of(loader, order, persists)
        )
        vars(self)["_copy"] = own if persists else self._copy
        own.generator.manual_seed(derive_seed(*key, "workers", distributed.get_rank()))
        seed_host(*key, "start")
        with signals.dead_workers_noticed_late() if loader.num_workers else nullcontext():
            batches = iter(own)
        if not loader.num_workers:
            batches = _on_one_thread(batches)
        return islice(batches, skip, None) if is_stream and skip else batches


def _fetch_here(loader: DataLoader[Any], order: "_Order") -> Iterator[Any]:
    """As the loader would, less its bookkeeping, which pays for most of ours."""
    dataset = loader.dataset
    collate = loader.collate_fn
    if loader.batch_sampler is None:
        batches = (collate(dataset[index]) for index in order)
    elif read := getattr(dataset, "__getitems__", None):
        batches = (collate(read(indices)) for indices in order)
    else:
        batches = (collate([dataset[index] for index in indices]) for indices in order)
    return _on_one_thread(batches)


def _on_one_thread(batches: Iterator[Any]) -> Iterator[Any]:
    yield from batches if torch.get_num_threads() == 1 else _each_within(one_thread, batches)


def _each_within(context: Callable[[], Any], batches: Iterator[Any]) -> Iterator[Any]:
    """Each batch is made inside the context, and the script's step runs outside it."""
    while True:
        with context():
            batch = next(batches, batches)
        if batch is batches:
            return
        yield batch


def _copy_of(loader: DataLoader[Any], order: "_Order", persists: bool) -> Any:
    own = copy.copy(loader)
    vars(own).update(  # a DataLoader refuses to have these set in the usual way
        {"sampler" if loader.batch_sampler is None else "batch_sampler": order},
        generator=torch.Generator(),
        persistent_workers=persists,
        in_order=True,
        worker_init_fn=partial(_start_worker, signals.workers_needed(), loader.worker_init_fn),
        _iterator=None,
    )
    return own


def _start_worker(is_needed: Any, own_start: Callable[[int], None] | None, worker: int) -> None:
    signals.shield_worker(is_needed, worker)
    if own_start:
        own_start(worker)


def _samplers(loader: DataLoader[Any]) -> list[Any]:
    found = [loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None), loader.sampler]
    return list({id(one): one for one in found if one is not None}.values())


class _Order(Sampler[Any]):
    """The indices of one pass. The ranks draw alike, and their samplers share that out."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._rank = distributed.get_rank()
        self._source: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.key: tuple[object, ...] = ()
        self.skip = 0

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        key = (*self.key, self._rank)
        loader = self._loader
        drawn = islice(enumerate(self._draw(self.key)), self.skip, None)
        for number, indices in drawn:
            if not loader.num_workers:
                yield _seeded((*key, number), indices)  # the fetch comes right after this
            elif isinstance(loader.dataset, IterableDataset):
                yield indices  # each worker reads on from the seed that it started with
            else:
                yield _SeededOnArrival((*key, number), indices)

    def _draw(self, key: tuple[object, ...]) -> Iterator[Any]:
        indices = None
        for turn in count():
            with self._seeded_sampler(*key, "order", turn):
                indices = indices or iter(self._source)
                drawn = list(islice(indices, DRAWN_AT_ONCE))
            yield from drawn
            if len(drawn) < DRAWN_AT_ONCE:
                return

    @contextmanager
    def _seeded_sampler(self, *key: object) -> Iterator[None]:
        """Its own generators are seeded too, and left as they were, so none has to be saved."""
        held = (
            value
            for one in _samplers(self._loader)
            for value in getattr(one, "__dict__", {}).values()
        )
        own = {id(g): g for g in held if is_private(g)}.values()
        states = [generator_state(generator) for generator in own]
        seed_host(*key)
        for generator in own:
            reseed(generator, *key)
        try:
            yield
        finally:
            for generator, state in zip(own, states, strict=True):
                set_generator_state(generator, state)


def _seeded(key: tuple[object, ...], indices: Any) -> Any:
    seed_host(*key)
    return indices


class _SeededOnArrival:
    """A worker unpickles this just before it fetches the batch, and gets the plain indices."""

    def __init__(self, key: tuple[object, ...], indices: Any) -> None:
        self._arguments = key, indices

    def __reduce__(self) -> tuple[Any, ...]:
        return _seeded, self._arguments


class _Steps:
    """One pass through a loader in which each batch is a step of the run."""

    def __init__(self, loader: Loader, clock: Clock, is_bare: bool) -> None:
        self._loader = loader
        self._clock = clock
        self._is_bare = is_bare
        self._batches: Iterator[Any] | None = None
        self._is_counting = self._has_given = self.is_over = False
        self._taken = self._length = 0

    def __iter__(self) -> "_Steps":
        return self

    def __next__(self) -> Any:
        if self._is_counting:
            return None
        if self.is_over:
            raise StopIteration
        clock = self._clock
        if self._batches is None:
            self._batches = clock.board.progress.timed(self._start())
        with clock.breaking_off:
            if clock.mode is Mode.IN_A_STEP:
                clock.end_step()
        # The last batch is followed by no save, since the code after the batches needs one.
        batch = next(self._batches, self)
        with clock.breaking_off:
            if batch is self:
                self.is_over = True
                self._batches = None
                clock.end_batches()
                raise StopIteration
            if self._has_given:
                clock.pause()
        self._taken = self._taken + 1
        self._has_given = True
        clock.begin_step(is_last=self._taken == self._length)
        return batch

    def _start(self) -> Iterator[Any]:
        clock = self._clock
        place = self._clock.place
        loader = self._loader.__wrapped__
        is_resuming = clock.mode is Mode.REPLAYING
        is_first = is_resuming or not clock.has_had_batches
        if clock.mode is Mode.IN_A_STEP and clock.has_had_batches:  # the script left a pass early
            clock.end_step()
        clock.begin_batches()
        self._taken = place.step - place.epoch_began if is_resuming else 0
        is_stream = isinstance(loader.dataset, IterableDataset)
        is_sized = isinstance(loader.dataset if is_stream else self._loader._order._source, Sized)
        self._length = len(loader) if is_sized and not is_stream else 0
        if is_first:
            clock.set_batches(
                len(loader) if is_sized else 0, loader.num_workers if is_stream else None
            )
        reason = (
            self._hidden_position()
            if is_first
            else "the epoch has more than one pass. Make each pass an epoch"
        )
        if self._loader._has_generator:
            reason = "the dataset has a random generator of its own. Draw from the global ones"
        clock.store.audit.obstacle = _watching_the_order(loader, reason)
        return self._loader._batches(
            (self._loader._seed, "batches", place.step - self._taken), self._taken
        )

    def _hidden_position(self) -> str:
        """What else counts the batches. A plain enumerate() is no matter, as it can be wound on."""
        reader = interpreter.Reader()
        if self._taken or reader.place not in _hides_a_position:
            found = [] if self._is_bare else interpreter.wrappers(self)
            counters = [
                w
                for w in found
                if type(w) is enumerate and any(r is self for r in gc.get_referents(w))
            ]
            _hides_a_position[reader.place] = len(found) > len(counters)
            self._is_counting = True
            for counter in counters:
                next(islice(counter, self._taken, self._taken), None)
            self._is_counting = False
        if reader.is_a_for and not reader.is_a_generator and not _hides_a_position[reader.place]:
            return ""
        return (
            "something between the loader and the `for` keeps a position of its own. Write `for "
            "batch in loader`, `enumerate(loader)` or `tqdm(enumerate(loader))`"
        )


def _watching_the_order(loader: DataLoader[Any], reason: str) -> Callable[[], str]:
    """A sampler that changes as it draws would give a resume inside the epoch another order."""
    own = [one for one in _samplers(loader) if not type(one).__module__.startswith("torch.")]
    before = [*marks.deep_mark(own, room=200_000)]
    changed = "the sampler changes as it draws. Let it shuffle a copy of its indices"
    return lambda: reason or ("" if before == [*marks.deep_mark(own, room=200_000)] else changed)
