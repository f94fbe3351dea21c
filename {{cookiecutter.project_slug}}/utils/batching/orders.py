"""The order of an epoch's examples, where a plain shuffle will not do."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..training.seed import derive_seed, seed_host


def draw_batches(
    sampler: Any, batch_size: int, drop_last: bool, seed: int, epoch: int
) -> list[Tensor]:
    """One epoch of a torch-style sampler, which yields indices or whole batches of them."""
    seed_host(seed, "order", epoch)
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    drawn = list(sampler)
    if not drawn or np.ndim(drawn[0]):
        return [torch.as_tensor(batch) for batch in drawn]
    batches = torch.as_tensor(drawn).split(batch_size)
    return [batch for batch in batches if len(batch) == batch_size or not drop_last]


def shuffled(places: Tensor, size: int, *key: object) -> Tensor:
    """Those entries of a permutation of `size` numbers, without making the others.

    A Feistel network permutes the numbers of some even length in bits. One that lands past
    `size` is permuted again, until it is inside.
    """
    half = np.uint64((size.bit_length() + 1) // 2)
    mask = np.uint64(2 ** int(half) - 1)
    salts = [np.uint64(derive_seed(*key, turn)) for turn in range(6)]
    numbers = places.numpy().astype(np.uint64)
    pending = np.ones(len(numbers), bool)
    while pending.any():
        left = numbers[pending] >> half
        right = numbers[pending] & mask
        for salt in salts:
            left, right = right, left ^ (_scramble(right + salt) & mask)
        numbers[pending] = left << half | right
        pending = numbers >= size
    return torch.from_numpy(numbers.astype(np.int64))


def _scramble(numbers: np.ndarray) -> np.ndarray:
    for _ in range(2):
        numbers = numbers * np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
        numbers ^= numbers >> np.uint64(32)
    return numbers
