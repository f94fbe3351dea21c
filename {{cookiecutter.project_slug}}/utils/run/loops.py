"""`run.steps` and `run.epochs`, and noticing how the script leaves a loop."""

import math
import operator
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import count, islice
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

from ..base.errors import UserError, require
from ..state import interpreter
from .clock import Clock, Mode

T = TypeVar("T")


@runtime_checkable
class Source(Protocol):
    """Data for `run.steps` that can start at any step, and seeds the generators for each."""

    per_epoch: int  # steps, or 0 if it has no epochs
    examples_per_step: float

    @property
    def total_steps(self) -> int: ...

    def starting_at(self, step: int) -> Generator[Any, None, None]:
        """The items of the remaining steps. If one rank fails to make an item, then all do."""


def numbered(total: Any, call: str) -> tuple[Iterable[Any], float]:
    """What a loop yields, and how many of those there are."""
    if isinstance(total, float) and total == math.inf:
        return count(1), math.inf
    is_scalar = isinstance(total, str) or getattr(total, "shape", None) == ()
    if isinstance(total, Iterable) and not is_scalar:
        return total, _length_of(total)
    least = 1 if call == "steps" else 0
    is_count = hasattr(total, "__index__") and total >= least
    fix = "set max_steps" if call == "steps" else "give a whole number or a range"
    require(is_count, f"run.{call}() needs a number of {call}, not {total}; {fix}")
    return range(1, operator.index(total) + 1), operator.index(total)


def _length_of(items: Any) -> float:
    try:
        return len(items)
    except TypeError:  # also from a DataLoader over a stream, although it has a __len__
        return math.inf


def each_step(clock: Clock, items: Iterable[Any] | Source) -> Iterator[Any]:
    place = clock.place
    if isinstance(items, Source):
        clock.board.count_epochs(items.per_epoch, items.examples_per_step)
        remaining = _from_source(clock, items)
    else:
        remaining = iter(items)
    done = 0 if isinstance(items, Source) else place.epoch
    if not clock.start_loop(partial(_skip, remaining, done)):
        return
    for item in clock.board.progress.timed(remaining):
        if clock.mode is not Mode.REPLAYING:
            clock.begin_step(is_last=place.step + 1 == place.total_steps, batch=item)
        yield item
        clock.end_epoch()


def _skip(items: Iterator[Any], done: int) -> None:
    next(islice(items, done, done), None)


def _from_source(clock: Clock, source: Source) -> Iterator[Any]:
    try:
        yield from clock.cleanup.enter_context(closing(source.starting_at(clock.place.epoch)))
    except Exception:
        clock.store.hold()  # the state is whole between two steps, so the error loses no training
        raise


def each_epoch(clock: Clock, labels: Iterable[T]) -> Iterator[T]:
    """An epoch counts as one step until a `run.loader` starts to give batches in it."""
    place = clock.place
    remaining = iter(labels)
    if not clock.start_loop(partial(_skip, remaining, place.epoch)):
        return
    for label in clock.board.progress.timed(remaining):
        number = label if type(label) is int else place.epoch + 1
        clock.board.epoch_at = lambda step, number=number: number  # type: ignore[misc]
        clock.begin_epoch()
        if place.batches is None:
            clock.begin_step(is_last=place.epoch + 1 == place.length)
        yield label
        if place.batches is not None and (clock.is_witnessing or not clock.is_muted):
            _end_batches(clock)
        clock.end_epoch()


def _end_batches(clock: Clock) -> None:
    """What was logged after the batches still belongs to this epoch."""
    if clock.mode is Mode.BETWEEN_STEPS and clock.place.step == clock.place.epoch_began:
        clock.begin_step(is_last=True)  # this epoch had no batches
    if clock.mode is Mode.IN_A_STEP:
        clock.end_step()
    clock.write_row(even_if_empty=False)


class Epochs(Generic[T]):
    """What the script's `for` goes through. It tells the clock of a `break` or an error."""

    def __init__(self, clock: Clock, epochs: Iterator[T], length: float) -> None:
        self._clock = clock
        self._epochs = epochs
        self._length = length
        self._state = clock.store.state
        self.is_in_use = False

    def __len__(self) -> int:
        """What remains, for a progress bar. An unknown length gives TypeError, as bars expect."""
        left: Any = self._length - self._clock.place.epoch if self._length else 0
        return operator.index(left)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> T:
        clock = self._clock
        if clock.store.state is not self._state or not self._length:
            raise StopIteration  # another loop has begun since
        try:
            with clock.breaking_off:
                clock.raise_if_broken()
                return next(self._epochs)
        except StopIteration:
            with clock.breaking_off:
                clock.end_loop(by_break=False)
            raise

    def __iter__(self) -> Iterator[T]:
        caller = sys._getframe(1)
        asked_at = None if interpreter.is_at_a_for(caller) else (id(caller), caller.f_lasti)
        return self._for_one_reader(asked_at, interpreter.is_a_bare_for(caller))

    def _for_one_reader(self, asked_at: object, is_bare: bool) -> Iterator[T]:
        """Python closes this generator the moment that the script's `for` is left."""
        clock = self._clock
        reader = interpreter.Reader()
        require(  # list() asks for the iterator and reads it within a single instruction
            asked_at != (id(sys._getframe(1)), sys._getframe(1).f_lasti),
            "the loop's steps would all be taken before any was trained. Go through them with a "
            "`for`, without list() around them.",
        )
        if self._length and not is_bare:
            clock.store.audit.check_wrappers(reader)
        self.is_in_use = reader.is_a_for
        try:
            while (epoch := next(self, self)) is not self:
                yield epoch  # type: ignore[misc]
            if self._has_left_otherwise() and reader.is_a_for:
                yield reader.take_the_way_out(clock.place.way_out or 0)
                raise UserError(interpreter.LEFT_OTHERWISE)
        except GeneratorExit:
            if clock.store.state is self._state and clock.store.is_in_a_loop:
                self._was_left(reader)
        finally:
            self.is_in_use = False

    def _has_left_otherwise(self) -> bool:
        """Whether a resume has come to a loop that ended by a `return`, or past its `else`."""
        store = self._clock.store
        is_over = store.state is self._state and store.is_loop_over and self._length
        return bool(
            is_over and self._clock.place.was_left and self._clock.place.way_out is not None
        )

    def _was_left(self, reader: interpreter.Reader) -> None:
        clock = self._clock
        how = reader.how_it_left()
        if how == "by an error":
            clock.break_off(LeftByAnError(clock.place.step, clock.mode))
        elif how == "by a break" and clock.mode is not Mode.BROKEN:
            # Python would only print an error from here, so the clock keeps it for later.
            with suppress(BaseException), clock.breaking_off:
                clock.place.way_out = reader.way_out()
                clock.end_loop()


class LeftByAnError(UserError):
    """The run fails with this only if the script has caught the error itself."""

    def __init__(self, step: int = 0, mode: Mode = Mode.IN_A_STEP) -> None:
        super().__init__(
            f"an error left the loop after step {step}, and the script caught it, so the run is "
            "not finished. Let the error through to see it, or catch it inside the loop."
        )
        self.mode = mode
