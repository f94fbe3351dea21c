"""One long sequence of tokens, as examples for predicting the next one."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from readers.data import PADDING


@dataclass
class Windows:
    """Consecutive windows in which each token is a target once, or windows moved at random."""

    tokens: Any  # an array, or anything with its `len` and `take`
    context: int
    is_random: bool = False
    is_huge: bool = False

    def __len__(self) -> int:
        return max(0, -(-(len(self.tokens) - 1) // self.context))

    def get_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        starts = indices * self.context
        if self.is_random:
            starts += torch.randint(self.context, starts.shape)
            starts %= max(1, len(self.tokens) - self.context)
        places = starts[:, None] + torch.arange(self.context + 1)
        inside = places.numpy().clip(max=len(self.tokens) - 1)
        window = torch.from_numpy(self.tokens.take(inside).astype(np.int64))
        targets = window[:, 1:].masked_fill(places[:, 1:] >= len(self.tokens), PADDING)
        return window[:, :-1].contiguous(), targets

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self.get_batch(torch.tensor([range(len(self))[index]]))
        return inputs[0], targets[0]
