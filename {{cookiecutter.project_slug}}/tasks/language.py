"""The next token at every position."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from readers.data import PADDING, unpack
from tasks.task import call, fixed_loss
from utils.errors import UserError, require


class Language:
    def __init__(
        self,
        loss: nn.Module,
        device: torch.device,
        alphabet: str = "",
        input_shape: Sequence[int] = (),
        length: int = 300,
        temperature: float = 0.8,
    ) -> None:
        require(temperature >= 0, f"task.temperature={temperature} must be 0 or more")
        self.loss, self.alphabet, self.input_shape = fixed_loss(loss, device), alphabet, input_shape
        self.length, self.temperature = length, temperature

    def count(self, batch: Any) -> int:
        return int(np.count_nonzero(unpack(batch)[1].numpy() != PADDING))

    def forward(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        tokens, targets = unpack(batch)
        logits = call(model, tokens)
        if logits.shape[:-1] != targets.shape:
            shape = list(logits.shape)
            raise UserError(f"the model gives {shape}, not scores for each position; try model=gpt")
        logits, targets = logits.flatten(0, -2), targets.flatten()
        return {"loss": self.loss(logits, targets), "acc1": (logits.argmax(1) == targets) * 100}

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return means

    def predict(self, model: nn.Module, tokens: Tensor) -> dict[str, list[Any]]:
        start = tokens.shape[1]
        for _ in range(self.length):
            logits = call(model, tokens[:, -self.input_shape[0] :])[:, -1].float()
            if self.temperature:  # with this noise, argmax draws from the softmax
                logits = logits / self.temperature - torch.empty_like(logits).exponential_().log()
            tokens = torch.cat([tokens, logits.argmax(1, keepdim=True)], dim=1)
        rows = tokens[:, start:].tolist()
        return {"prediction": ["".join(self.alphabet[token] for token in row) for row in rows]}
