"""Making a loader draw the same random numbers again, without ever giving it a seed.

A `Trail` goes through a sampler or a whole loader, and notes the state of each generator that the
script has moved since the last item. Those notes are all that a resume needs to get the same items.
"""

import marshal
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ..training.seed import (
    GLOBAL,
    generator_state,
    generators_in,
    generators_kept,
    is_private,
    set_generator_state,
)
from . import interpreter

Generators = dict[str, Any]  # by a name that is the same in every process
States = dict[str, bytes]  # by the same names
MOST_BYTES = 10_000_000  # of notes in a checkpoint; that is 2,000 states of a CPU generator
INNER = ("batch_sampler", "sampler", "base_dataloader", "loader")  # what a loader or sampler wraps


def states_of(generators: Generators) -> States:
    """As bytes, which are quick to compare, to send and to save."""
    return {name: _as_bytes(generator) for name, generator in generators.items()}


def set_states(generators: Generators, states: States) -> None:
    for name in states.keys() & generators.keys():
        generator = generators[name]
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray(states[name]), dtype=torch.uint8))
        else:
            set_generator_state(generator, marshal.loads(states[name]))


def _as_bytes(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    # Unlike the later ones, version 2 gives equal values equal bytes.
    return marshal.dumps(_without_arrays(generator_state(generator)), 2)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(part) for key, part in state.items()}
    if isinstance(state, tuple) and isinstance(state[0], str):  # a RandomState's
        return tuple(map(_without_arrays, state))
    return state.tolist() if isinstance(state, np.ndarray) else state


def private_generators(owner: object) -> Generators:
    """Those that `owner` holds, as in dataset.transform.rng, and the script's global ones."""
    found: Generators = {}
    for module, variables in interpreter.project_modules().items():
        found |= {f"{module}:{name}": v for name, v in variables.items() if is_private(v)}
    return found | generators_in(owner)


class Surroundings:
    """What decides a loader's batches: generators, and counters such as a sampler's epoch."""

    def __init__(self, loader: Any) -> None:
        self.parts = [loader]
        for part in self.parts:  # which grows on the way
            inner = (getattr(part, "__dict__", {}).get(name) for name in INNER)
            self.parts += [one for one in inner if hasattr(one, "__dict__")]
        if isinstance(getattr(loader, "dataset", None), IterableDataset):
            self.parts.append(loader.dataset)
        self._first_counters = self._all_counters()

    @cached_property
    def private(self) -> Generators:
        return private_generators(self.parts[0])

    @property
    def generators(self) -> Generators:
        """With the current card's, since a loader may augment a batch there."""
        if not torch.cuda.is_initialized():
            return GLOBAL | self.private
        card = torch.cuda.default_generators[torch.cuda.current_device()]
        return GLOBAL | self.private | {"card": card}

    def _all_counters(self) -> dict[tuple[int, str], int]:
        return {
            (number, name): value
            for number, part in enumerate(self.parts)
            for name, value in getattr(part, "__dict__", {}).items()
            if type(value) is int
        }

    def counters(self) -> dict[tuple[int, str], int]:
        """Only those that have changed, so that a resume may choose other workers."""
        first = self._first_counters
        return {key: n for key, n in self._all_counters().items() if n != first.get(key)}

    def set_counters(self, counters: dict[tuple[int, str], int]) -> None:
        for (number, name), value in (self._first_counters | counters).items():
            if number < len(self.parts) and hasattr(self.parts[number], name):
                vars(self.parts[number])[name] = value

    def state(self) -> dict[str, Any]:
        return {"counters": self.counters(), "generators": states_of(self.private)}

    def load(self, state: dict[str, Any]) -> None:
        self.set_counters(state["counters"])
        set_states(self.private, state["generators"])

    @contextmanager
    def kept(self) -> Iterator[None]:
        state = self.state()
        with generators_kept():
            yield
        self.load(state)


class Trail:
    """An iterator over `source`. With the `saved` state of another, it gives the same items."""

    watches_all = True  # or else only the first item

    def __init__(
        self,
        source: Any,
        surroundings: Surroundings,
        generators: Generators,
        saved: dict[str, Any] | None = None,
        most_bytes: float = math.inf,
    ) -> None:
        if saved:
            surroundings.set_counters(saved["counters"])
        self._counters = surroundings.counters()
        self._generators = generators
        self._notes: dict[int, States] = dict(saved["notes"]) if saved else {}
        self._most_bytes = most_bytes
        self._left: States = {}  # as the source last left them
        self._draws = 0
        self._bytes = 0
        self._items = self._draw(lambda: iter(source))

    def __iter__(self) -> "Trail":
        return self

    def __next__(self) -> Any:
        if (self.watches_all or self._draws == 1) and self.is_whole:
            return self._draw(self._items.__next__)
        return next(self._items)

    @property
    def is_whole(self) -> bool:
        return self._bytes <= self._most_bytes

    def _draw(self, action: Callable[[], Any]) -> Any:
        number = self._draws
        self._draws += 1
        if number in self._notes:
            set_states(self._generators, self._notes[number])
        before = states_of(self._generators)
        try:
            return action()
        finally:
            if (after := states_of(self._generators)) != before:
                moved = [name for name in before if before[name] != after[name]]
                if note := {n: before[n] for n in moved if before[n] != self._left.get(n)}:
                    self._notes[number] = note
                    self._bytes += sum(map(len, note.values()))
                self._left |= {name: after[name] for name in moved}

    def state(self) -> dict[str, Any]:
        return {"counters": self._counters, "notes": dict(self._notes)}

    def follow(self, saved: dict[str, Any]) -> None:
        """From here on, give the items of a trail that began as this one did and went further."""
        self._notes = dict(saved["notes"])
        set_states(self._generators, self._left)
