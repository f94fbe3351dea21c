"""Another run's first and last layers, rearranged to this data's inputs and classes."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.text import first_few

log = logging.getLogger(__name__)
Names = Sequence[str]


def rearrange(
    offered: dict[str, Any], own: Mapping[str, Tensor], side: str, old: Names, new: Names
) -> bool:
    """Change `offered` for one `side`, "inputs" or "classes". Returns whether a layer was found.

    The inputs are the columns of the model's first matrix, and the classes are the rows of its
    last. The vectors beyond either, such as a bias or a norm, have an entry for each as well.
    """
    axes: dict[str, int] = {}
    for name in list(own)[:: 1 if side == "inputs" else -1]:
        mine = own[name]
        theirs = offered.get(name)
        axis = int(side == "inputs" and getattr(mine, "ndim", 0) > 1)
        if torch.is_tensor(theirs) and mine.shape[axis : axis + 1] == (len(new),):
            wanted = (*mine.shape[:axis], len(old), *mine.shape[axis + 1 :])
            axes |= {name: axis} if theirs.shape == wanted else {}
        if getattr(mine, "ndim", 0) > 1:
            break
    if not any(own[name].ndim > 1 for name in axes):
        return False
    places = {name: place for place, name in enumerate(old)}
    near = {name.casefold(): places[name] for name in sorted(places.keys() - {*new})}
    places |= {n: near[n.casefold()] for n in new if n not in places and n.casefold() in near}
    shared = {place: places[name] for place, name in enumerate(new) if name in places}
    for name, axis in axes.items():
        values = own[name].detach().cpu().clone()
        if axis and shared:  # a new input starts with no effect on the answer
            values.zero_()
        taken = offered[name].movedim(axis, 0)[list(shared.values())]
        values.movedim(axis, 0)[list(shared)] = taken.to(values.dtype)
        offered[name] = values
    fresh = [name for name in new if name not in places]
    log.info(
        f"first weights: {len(shared)} of {len(new)} {side} are matched by name, in "
        + ", ".join(axes)
        + (f"; these start afresh: {first_few(fresh, 8)}" if fresh else "")
    )
    return True
