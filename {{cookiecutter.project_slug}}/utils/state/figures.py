"""pyplot's figures, on which a loop may draw a little more at each step."""

import io
import pickle
import sys
from contextlib import suppress
from typing import Any

from torch import Tensor

from .packing import as_tensor

MOST_BYTES = 32 << 20


class Figures:
    """Those from before the loop are filled in place, so the script's names for them stay valid.

    Of those that the loop has made, only the current one can still be drawn on without a name.
    """

    def __init__(self) -> None:
        self._known = [part for figure in _open_figures() for part in _parts_of(figure)]
        self._is_first = True

    def state(self) -> Tensor | None:
        """None if no figure is open, or if pickle cannot store them."""
        if not (figures := _open_figures()):
            return None
        numbers = {id(part): number for number, part in enumerate(self._known)}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                return numbers.get(id(value))

        with suppress(Exception):
            pickler = Pickler(file := io.BytesIO())
            pickler.dump(self._kinds())
            pickler.dump([part.__getstate__() for part in self._known])
            pickler.dump(figures[-1])
            return as_tensor(bytearray(file.getvalue())) if file.tell() < MOST_BYTES else None
        return None

    def put_back(self, saved: Tensor | None) -> None:
        if saved is None:
            return
        known = self._known

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Any:
                return known[number]

        unpickler = Unpickler(io.BytesIO(saved.numpy().data))
        if unpickler.load() != self._kinds():  # the code before the loop has opened other figures
            return
        for part, state in zip(known, unpickler.load(), strict=True):
            vars(part).update({name: state[name] for name in state.keys() & vars(part).keys()})
        if self._is_first:
            unpickler.load()  # which makes it pyplot's current figure
        self._is_first = False

    def _kinds(self) -> list[str]:
        return [type(part).__name__ for part in self._known]


def _open_figures() -> list[Any]:
    """The current one comes last. Asking pyplot would change which one that is."""
    registry = sys.modules.get("matplotlib._pylab_helpers")
    return [one.canvas.figure for one in registry.Gcf.get_all_fig_managers()] if registry else []


def _parts_of(figure: Any) -> list[Any]:
    """Those that a script may have a name for."""
    parts = [figure]
    for axes in figure.axes:
        parts += [axes, *axes.lines, *axes.images, *axes.collections, *axes.patches, *axes.texts]
    return parts
