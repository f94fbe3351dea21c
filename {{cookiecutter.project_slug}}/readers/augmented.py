"""Whether a dataset of your own augments its items, and so its held-out ones too."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from readers.questions import Question
from utils.training.seed import own_generators, seed_for_an_item
from utils.training.tensors import map_tensors

ENOUGH = 20_000  # numbers to judge by, from 32 to 1,000 items
SLIGHT = 0.02  # of the spread between items; less noise than that changes no score
ALL = 0.88  # and with more, the items are drawn afresh, as by a simulator


def questions_of(dataset: Any, read: Callable[[Any], tuple[Any, Any]]) -> list[Question]:
    """`read` gives an item's inputs and its target, as tensors."""
    generators = own_generators(dataset)

    def draw(index: int, turn: int) -> tuple[np.ndarray, bytes]:
        seed_for_an_item(generators, "look", index, turn)
        inputs, target = read(dataset[index])
        return _numbers_in(inputs), _numbers_in(target).tobytes()

    order = np.random.RandomState(0).randint(len(dataset), size=1000).tolist()
    noise: list[float] = []
    spread: list[float] = []
    latest: dict[bytes, np.ndarray] = {}  # by target, or else the item before
    for count, index in enumerate(dict.fromkeys(order), start=1):
        (first, target), (again, same_target) = draw(index, 0), draw(index, 1)
        if target != same_target or first.shape != again.shape:
            return []  # it makes its examples up, or their lengths cannot be compared
        noise.append(float(np.square(first - again).mean()))
        other = latest.get(target, latest.get(b""))
        if other is not None and other.shape == first.shape:
            spread.append(float(np.square(first - other).mean()))
        latest |= {target: first, b"": first}
        if (count >= 32 and count * first.size >= ENOUGH) or (count >= 8 and not any(noise)):
            break
    if not spread or not SLIGHT * np.mean(spread) < np.mean(noise) < ALL * np.mean(spread):
        return []
    text = (
        f"{type(dataset).__name__} gives an item differently each time, so the held-out examples "
        "would be scored with that augmentation. How can it give clean ones?"
    )
    answers = {
        "With these of its settings (put in your own)": "'holdout.clean={augment:false}'",
        "The noise belongs to the data, so score them as they are": "holdout.clean=false",
    }
    return [Question(text, answers)]


def _numbers_in(value: Any) -> np.ndarray:
    tensors = [torch.zeros(1)]
    map_tensors(lambda tensor: tensors.append(tensor.detach().flatten().float().cpu()), value)
    return torch.cat(tensors[1:] or tensors).numpy()
