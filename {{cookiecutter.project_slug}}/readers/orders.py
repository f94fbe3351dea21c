"""Orders for `order=`: torch samplers, which yield indices or whole batches of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from readers.complete import read_targets
from readers.data import Data, existing
from utils.base.errors import require


class Weighted:
    """As many draws as there are examples, with replacement."""

    def __init__(self, weights: np.ndarray) -> None:
        self.chances = weights / weights.sum()

    def __iter__(self) -> Any:
        size = len(self.chances)
        return iter(np.random.choice(size, size, p=self.chances).tolist())


def weighted(
    data: Data, weights: Sequence[float] | str | None = None, classes: Sequence[str] = ()
) -> Weighted:
    """Without weights, each class is drawn equally often."""
    train: Any = data.train
    require(hasattr(train, "__getitem__") and hasattr(train, "__len__"), "a stream has no order")
    if isinstance(weights, str):
        weights = np.load(existing(weights, "order.weights")).tolist()
    given = np.array([] if weights is None else weights, float)
    if classes and len(given) in (0, len(classes)):
        labels = read_targets(train, data)
        labels = labels.argmax(1) if labels.size > len(labels) else labels.astype(int).ravel()
        given = (given if len(given) else 1 / np.bincount(labels).clip(1))[labels]
    elif isinstance(train, Subset) and len(given) == len(train.dataset):  # type: ignore[arg-type]
        given = given[list(train.indices)]  # they include those that were held out
    examples = f"{len(train):,} training examples"
    wanted = f"{len(classes)} classes or {examples}" if classes else examples
    require(given.shape == (len(train),), f"order.weights needs a number for each of the {wanted}")
    is_usable = torch.tensor(given).isfinite().all() and given.min() >= 0 and given.sum() > 0
    require(is_usable, "order.weights must be finite, 0 or more, and not all 0")
    return Weighted(given)
