"""The random generators and the loaders' positions, on their way into and out of a checkpoint.

A run never reseeds anything, so a script draws what it would under plain Python.
"""

import copy
from itertools import count
from types import GeneratorType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from ..records.live_folder import RunFolder
from ..training import distributed
from ..training.seed import generator_states, set_generator_states
from . import interpreter
from .passes import Pass, Passes, Saved, is_plain, passes_through


class Loaders:
    """A loader is known by its number, which counts those that the script made outside its loops.

    Persistent workers draw their seed only once, so their loader matters even without `run.loader`.
    """

    def __init__(self) -> None:
        self._count = count()
        self._numbered: WeakValueDictionary[int, Passes] = WeakValueDictionary()
        self._persistent: WeakKeyDictionary[Any, int | None] = WeakKeyDictionary()
        self._shared: WeakKeyDictionary[Any, Passes] = WeakKeyDictionary()
        self._waiting: WeakKeyDictionary[Any, Saved] = WeakKeyDictionary()  # by the holder

    def note(self, loader: Any, is_in_a_loop: bool) -> None:
        """Call this for each DataLoader that the script makes."""
        if loader.persistent_workers and is_plain(loader):
            self._persistent[loader] = None if is_in_a_loop else next(self._count)

    def has(self, loader: Any) -> bool:
        return is_plain(loader) and loader in self._persistent

    def passes_of(self, loader: Any, is_in_a_loop: bool = False) -> Passes:
        if not self.has(loader):
            passes = self._add(loader, None if is_in_a_loop else next(self._count))
            for inner in filter(self.has, passes.surroundings.parts):
                del self._persistent[inner]  # it is read again with the loader around it
            return passes
        if loader not in self._shared:  # with a copy, or the loader would never be freed
            self._shared[loader] = self._add(copy.copy(loader), self._persistent[loader])
        return self._shared[loader]

    def _add(self, loader: Any, number: int | None) -> Passes:
        passes = passes_through(loader, number)
        if number is not None:
            self._numbered[number] = passes
        return passes

    def begin(self, passes: Passes) -> Pass:
        """A new pass, unless a generator such as `cycle(loader)` is due to continue its own."""
        for holder, saved in list(self._waiting.items()):
            if holder.gi_running and saved["loader"] == passes.number:
                return Pass(passes, passes.reopen(self._waiting.pop(holder)))
        return passes.begin()

    def holds(self, iterator: Any) -> bool:
        """Whether it is a part of a loader that a resume reads again, which brings it back too."""
        parts = (part for passes in self._numbered.values() for part in passes.surroundings.parts)
        return any(
            iterator is one for part in parts for one in getattr(part, "__dict__", {}).values()
        )

    def position_of(self, iterator: Any) -> Saved | None:
        """Where an iterator of the script's stands, if it is one that `reopen` can bring back."""
        if isinstance(iterator, GeneratorType) and iterator in self._waiting:
            return self._waiting[iterator]
        own = _pass_in(iterator)
        if own is None or own.passes.number is None or own.reading.obstacle():
            return None
        if own is not iterator and not interpreter.only_hands_on(iterator, own.reading.latest):
            return None
        return own.reading.state() | {"loader": own.passes.number}

    def reopen(self, saved: Saved, iterator: Any) -> None:
        passes = self._numbered[saved["loader"]]
        if (own := _pass_in(iterator)) is None:
            self._waiting[iterator] = saved
        else:
            own.passes = passes
            own.reading = passes.reopen(saved)

    def state(self) -> dict[int, Saved]:
        return {number: passes.state() for number, passes in self._numbered.items()}

    def load(self, saved: dict[int, Saved]) -> None:
        for loader, number in list(self._persistent.items()):
            if number in saved:
                self.passes_of(loader)
        for number, passes in self._numbered.items():
            if number in saved:
                passes.load(saved[number])


def _pass_in(iterator: Any) -> Pass | None:
    """The iterator itself, or the one pass that a generator is going through."""
    if not isinstance(iterator, GeneratorType):
        return iterator if isinstance(iterator, Pass) else None
    held = interpreter.held_iterators(iterator)
    only = held[0] if len(held) == 1 else None
    return only if isinstance(only, Pass) else None


class Randomness:
    def __init__(self, folder: RunFolder) -> None:
        self.loaders = Loaders()
        self.stepping: Pass | None = None  # the pass whose batches are the run's steps
        self.saved: Saved = {}  # from the checkpoint that was loaded last
        self._folder = folder
        self._at_the_top: Saved = {}  # the generators as this epoch began
        self._workers: list[int] = []  # the counts that this run's loaders have had

    def note_the_top(self) -> None:
        self._at_the_top = generator_states()

    def note_workers(self, loader: Any) -> None:
        if (workers := getattr(loader, "num_workers", 0)) not in self._workers:
            self._workers.append(workers)

    def state(self, is_inside_an_epoch: bool) -> Saved:
        state = {
            "generators": generator_states(),
            "ranks": distributed.get_world_size(),
            "loaders": self.loaders.state(),
            "workers": self._workers,
        }
        if is_inside_an_epoch and self.stepping is not None:
            state |= {"pass": self.stepping.reading.state(), "at_the_top": self._at_the_top}
        return state

    def load(self, saved: Saved) -> None:
        """Nothing is put back yet, since the script may draw more on its way to the saved place."""
        is_first = not self.saved
        self.saved = saved
        before = saved.get("workers", [])
        if is_first and before and (new := [n for n in self._workers if n not in before]):
            change = f"workers: {before[0]} -> {new[0]}, and each has a random stream of its own"
            self._folder.note_change(change)

    def put_back_the_loaders(self) -> None:
        self.loaders.load(self.saved.get("loaders", {}))

    def put_back(self, moment: str = "generators") -> None:
        """As they were at the save, or else `at_the_top` of its epoch."""
        if moment in self.saved:
            set_generator_states(self.saved[moment])
