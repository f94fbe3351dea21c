"""What train.py asks of a task. Any class with these methods will do."""

from typing import Any, Protocol

from torch import Tensor, nn


class Task(Protocol):
    def count(self, batch: Any) -> int:
        """How many targets (examples or tokens) a batch has. It is still on the CPU here."""

    def forward(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """`loss` and any other metrics, each with one value per target, and zero for padding."""

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """The scores to report, given the mean of each metric."""


def call(model: nn.Module, inputs: Any) -> Tensor:
    """Pass on a tensor, a tuple or a dict of inputs. Hugging Face models wrap their output."""
    if isinstance(inputs, dict):
        output = model(**inputs)
    else:
        output = model(*inputs) if isinstance(inputs, tuple) else model(inputs)
    return getattr(output, "logits", output)
