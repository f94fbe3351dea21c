"""`run.loader`: the script's own loader with its own batches, each of which is a step of the run.

state/passes.py has the means by which a pass is opened again on a resume.
"""

import gc
import logging
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from itertools import islice
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader, DistributedSampler

from ..base import workers
from ..base.errors import require
from ..state import interpreter
from ..state.digests import digest
from ..state.passes import Pass, Passes
from .clock import Clock, Mode

log = logging.getLogger(__name__)
_hides_a_position: dict[object, bool] = {}  # for each `for` of the script, since looking is slow
READS_ALL_AGAIN = (
    "this loader keeps its workers or an iterator from one epoch to the next, and the run cannot "
    "see into it, so a resume reads all earlier epochs again. Without persistent_workers, it reads "
    "only the last."
)
SAME_ORDER = (
    "the DistributedSampler gives this epoch the order of the one before. Call "
    "loader.sampler.set_epoch(epoch) at the top of each epoch."
)


@contextmanager
def watching_every_loader(clock: Clock) -> Iterator[None]:
    """Even without `run.loader`, workers must survive a stop, and persistent ones have a state."""
    loaders = clock.store.randomness.loaders
    make = DataLoader.__init__
    start = DataLoader.__iter__

    @wraps(make)
    def make_and_note(loader: DataLoader[Any], *args: Any, **options: Any) -> None:
        make(loader, *args, **options)
        if not sys._getframe(1).f_code.co_filename.startswith(interpreter.MACHINERY):
            loaders.note(loader, clock.store.is_in_a_loop)

    @wraps(start)
    def start_shielded(loader: DataLoader[Any]) -> Iterator[Any]:
        if not loader.num_workers:
            return start(loader)
        if loaders.has(loader):
            return loaders.begin(loaders.passes_of(loader))
        with workers.shielded(loader):
            return start(loader)

    with patch.multiple(DataLoader, __init__=make_and_note, __iter__=start_shielded):
        yield


class Loader:
    __wrapped__: Any = None

    def __init__(self, loader: Any, clock: Clock, is_in_epochs: Callable[[], bool]) -> None:
        require(
            isinstance(loader, Iterable) and not isinstance(loader, Iterator),
            f"run.loader needs a DataLoader, or else something that can be gone through again and "
            f"again, and not a {type(loader).__name__}",
        )
        randomness = clock.store.randomness
        passes = randomness.loaders.passes_of(loader, clock.store.is_in_a_loop)
        randomness.note_workers(loader)
        vars(self).update(__wrapped__=loader, _clock=clock, _passes=passes)
        vars(self).update(_is_in_epochs=is_in_epochs, _sampler_epochs=[])
        if passes.is_plain and not getattr(loader, "in_order", True):
            log.info("run.loader keeps the batches in order, since in_order=False cannot resume")
        if passes.remembers and not passes.is_plain:
            log.info(READS_ALL_AGAIN)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)
        setattr(self._passes.loader, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.__wrapped__.__class__  # for the script's isinstance()

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __iter__(self) -> Iterator[Any]:
        """In an epoch its batches are steps, except under no_grad() or inside another pass."""
        clock = self._clock
        other = clock.latest_pass()
        is_nested = other is not None and not other.is_over
        is_in_an_epoch = self._is_in_epochs() and clock.store.is_in_a_loop
        if not is_in_an_epoch or not torch.is_grad_enabled() or is_nested:
            return clock.store.randomness.loaders.begin(self._passes)
        self._check_the_sampler()
        steps = _Steps(self._passes, clock, interpreter.is_a_bare_for(sys._getframe(1)))
        clock.latest_pass = weakref.ref(steps)
        return steps

    def _check_the_sampler(self) -> None:
        sampler = getattr(self.__wrapped__, "sampler", None)
        seen = self._sampler_epochs
        if isinstance(sampler, DistributedSampler) and sampler.shuffle and len(seen) < 2:
            if seen and seen[0] == (self._clock.place.epoch - 1, sampler.epoch):
                log.warning(SAME_ORDER)
            seen.append((self._clock.place.epoch, sampler.epoch))


class _Steps:
    """One pass through a loader in which each batch is a step of the run.

    The last batch is followed by no save, since the code after the batches needs one. Where the
    number of batches is not certain, the next is therefore fetched before the save.
    """

    def __init__(self, passes: Passes, clock: Clock, is_bare: bool) -> None:
        self._passes = passes
        self._clock = clock
        self._is_bare = is_bare
        self._is_resuming = clock.mode is Mode.REPLAYING
        self._is_counting = self._has_given = self.is_over = False
        self._length = len(passes.loader) if passes.is_plain else 0
        self._taken = 0
        self._batches: Iterator[Any] | None = None
        if not self._is_resuming:  # iter() draws at once, as the loader's own would
            self._has_sampler_changed = _watching_the_sampler(passes)
            self._pass = passes.begin()

    def _reopen(self) -> None:
        """Call this once the state is loaded, since new workers take a copy of the dataset."""
        clock = self._clock
        saved = clock.store.randomness.saved
        require(
            "pass" in saved,
            "an earlier version of the template saved this run inside an epoch, in an order that "
            "today's code cannot draw again. Leave out --current-code.",
        )
        self._pass = Pass(self._passes, self._passes.reopen(saved["pass"]))
        self._taken = clock.place.step - clock.place.epoch_began
        clock.store.put_back_variables()  # reading again may have changed some
        self._has_sampler_changed = _watching_the_sampler(self._passes)

    def __iter__(self) -> "_Steps":
        return self

    def __len__(self) -> int:
        return len(self._passes.loader)

    def __next__(self) -> Any:
        if self._is_counting:  # an enumerate() is being wound on, and needs no real batch
            return None
        if self.is_over:
            raise StopIteration
        clock = self._clock
        if self._batches is None:
            self._start()
            self._batches = clock.board.progress.timed(_from(self._pass, self._taken))
        with clock.breaking_off:
            if clock.mode is Mode.IN_A_STEP:
                clock.end_step()
            if self._has_given and self._taken < self._length:
                clock.pause()
        batch = next(self._batches, self)
        with clock.breaking_off:
            if batch is self:
                self.is_over = True
                clock.end_batches()
                raise StopIteration
            if self._has_given and not self._length:
                clock.pause()
        self._taken += 1
        self._has_given = True
        clock.begin_step(is_last=self._taken == self._length, batch=batch)
        return batch

    def _start(self) -> None:
        clock = self._clock
        is_first = self._is_resuming or not clock.has_had_batches
        if clock.mode is Mode.IN_A_STEP and clock.has_had_batches:  # the script left a pass early
            clock.end_step()
        clock.begin_batches()
        if self._is_resuming:
            self._reopen()
        clock.store.randomness.stepping = self._pass
        reason = "the epoch has more than one pass. Make each pass an epoch"
        if is_first:
            clock.set_batches(_length_of(self._passes.loader))
            reason = self._hidden_position()
        clock.store.audit.obstacle = partial(
            _obstacle, reason, self._pass, self._has_sampler_changed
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


def _from(batches: Pass, taken: int) -> Iterator[Any]:
    if batches.reading.taken > taken:  # one batch was fetched before the save
        yield batches.reading.latest
    yield from batches


def _length_of(loader: Any) -> int:
    """Or 0 if it has none. A DataLoader has a __len__ even where its data has none."""
    try:
        return len(loader)
    except TypeError:
        return 0


def _watching_the_sampler(passes: Passes) -> Callable[[], bool]:
    """A sampler that changes as it draws would give a resume inside the epoch another order."""
    around = passes.surroundings
    own = [one for one in around.parts[1:] if not isinstance(one, DataLoader)]
    data = [getattr(part, "dataset", None) for part in around.parts]
    others = dict.fromkeys(map(id, [*around.private.values(), *data]), "")
    before = digest(own, others)
    return lambda: before != digest(own, others)


def _obstacle(reason: str, batches: Pass, has_sampler_changed: Callable[[], bool]) -> str:
    if reason := reason or batches.reading.obstacle():
        return reason
    if has_sampler_changed():
        return (
            "the sampler changes within an epoch. Let it shuffle a copy of its indices, and give "
            "it new weights only at the top of an epoch"
        )
    return ""
