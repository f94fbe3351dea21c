"""The next token at every position."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from readers.data import PADDING, unpack
from tasks.task import call, fixed_loss
from utils.base.errors import UserError, require
from utils.training.build import locate

PREVIEW_TOKENS = 100  # each takes a forward pass, after every validation


class Language:
    shift_labels = has_answers = False

    def __init__(
        self,
        loss: nn.Module,
        device: torch.device,
        alphabet: str = "",
        input_shape: Sequence[int] = (),
        length: int = 300,
        temperature: float = 0.8,
        shift_labels: bool = False,  # they are the inputs, so each belongs to the position before
        end_token: int | None = None,
        tokenizer: str = "",
        write_outputs: str = "",  # the dotted name of a function from tokens to text
        tokenizer_revision: str | None = None,
        has_answers: bool = False,  # the targets are answers, which are right or wrong as a whole
    ) -> None:
        require(temperature >= 0, f"task.temperature={temperature} must be 0 or more")
        self.loss = fixed_loss(loss, device)
        self.alphabet = alphabet
        self.input_shape = input_shape
        self.length = length
        self.temperature = temperature
        self.shift_labels = shift_labels
        self.end_token = end_token
        self.tokenizer = tokenizer
        self.write_outputs = write_outputs
        self.tokenizer_revision = tokenizer_revision
        self.has_answers = has_answers

    def count(self, batch: Any) -> int:
        labels = unpack(batch)[1].numpy()
        return int(np.count_nonzero((labels[:, 1:] if self.shift_labels else labels) != PADDING))

    def forward(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        tokens, targets = unpack(batch)
        logits = call(model, tokens)
        if logits.shape[:-1] != targets.shape:
            shape = list(logits.shape)
            raise UserError(f"the model gives {shape}, not scores for each position; try model=gpt")
        if self.shift_labels:  # moving the labels spares a copy of the logits
            targets = nn.functional.pad(targets[:, 1:], (0, 1), value=PADDING)
        hits = logits.argmax(-1) == targets
        loss = self.loss(logits.flatten(0, -2), targets.flatten())
        measured = {"loss": loss, "acc1": hits.flatten() * 100}
        if self.has_answers:  # each example is counted at its first target
            is_target = targets != PADDING
            firsts = is_target & (is_target.cumsum(-1) == 1)
            measured |= {"answers": firsts, "exact": firsts & (hits == is_target).all(-1, True)}
        return measured

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        if "answers" in means:
            means["exact"] *= 100 / means.pop("answers")
        return means

    def predict(self, model: nn.Module, tokens: Tensor) -> dict[str, list[Any]]:
        start = tokens.shape[1]
        for _ in range(self.length):
            logits = call(model, tokens[:, -self.input_shape[0] :])[:, -1].float()
            if self.temperature:  # with this noise, argmax draws from the softmax
                logits = logits / self.temperature - torch.empty_like(logits).exponential_().log()
            tokens = torch.cat([tokens, logits.argmax(1, keepdim=True)], dim=1)
            if self.end_token is not None and (tokens[:, start:] == self.end_token).any(1).all():
                break
        return {"prediction": [self._text(row) for row in tokens[:, start:].tolist()]}

    def sample(self, model: nn.Module, count: int, device: torch.device) -> list[str]:
        """Without a prompt: from the end of a text, or of a line."""
        first = max(0, self.alphabet.find("\n")) if self.end_token is None else self.end_token
        return self.predict(model, torch.full((count, 1), first, device=device))["prediction"]

    def preview(self, model: nn.Module, device: torch.device) -> str | None:
        """One short sample, which train.py saves after each validation."""
        if self.has_answers:  # without a question, a sample would show nothing of them
            return None
        brief = copy.copy(self)
        brief.length = min(self.length, PREVIEW_TOKENS)
        return brief.sample(model, 1, device)[0]

    def _text(self, tokens: list[int]) -> str:
        if self.end_token in tokens:
            tokens = tokens[: tokens.index(self.end_token)]
        if self.write_outputs:
            pinned = {"revision": self.tokenizer_revision} if self.tokenizer_revision else {}
            return locate(self.write_outputs, "write_outputs")(tokens, self.tokenizer, **pinned)
        return "".join(self.alphabet[token] if self.alphabet else f" {token}" for token in tokens)
