"""What train.py asks of a task. Any class with these methods will do."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from utils.errors import UserError, require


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
    output = getattr(output, "logits", output)
    if not isinstance(output, Tensor):
        raise UserError(
            f"the model returns a {type(output).__name__}, but the task needs one tensor; "
            "return that, or write a task that takes the parts"
        )
    return output


def fixed_loss(loss: Any, device: torch.device) -> Any:
    """The loss on `device`. Only the model is trained, saved and shared between processes."""
    if not isinstance(loss, nn.Module):
        return loss
    names = [name for name, parameter in loss.named_parameters() if parameter.requires_grad]
    require(not names, f"nothing would train task.loss's {names}; move them into the model")
    return loss.to(device)
