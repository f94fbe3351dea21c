"""What train.py asks of a task. Any class with these methods will do."""

import logging
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from utils.base.errors import UserError, require
from utils.training.distributed import get_world_size

log = logging.getLogger(__name__)


class Task(Protocol):
    """It may also have `spans_batch`, if each example's loss depends on the others in its batch,
    `split_metrics` (see scores.py), `preview` for a text to save after each validation, and for
    predict.py `predict` or `sample`.
    """

    def count(self, batch: Any) -> int:
        """How many targets (examples or tokens) a batch has. It is still on the CPU here."""

    def forward(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """`loss` and other metrics: each one value per target (zero for padding), or their mean."""

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """The scores to report, given the mean of each metric."""


def summed(loss: Tensor, targets: int) -> Tensor:
    """The loss of all targets together, whether the task gave one value for each or their mean."""
    return loss.sum() if loss.ndim else loss * targets


def check_splitting(task: Task, loss: Tensor, accumulate: int) -> None:
    """Only a sum over examples stays the same when a batch is split into parts."""
    if accumulate * get_world_size() == 1:
        return
    spans_batch = getattr(task, "spans_batch", None)
    require(
        not spans_batch,
        f"the loss of {type(task).__name__} spans the batch, and would be another loss on a "
        "part of it; use accumulate=1 and one process",
    )
    if spans_batch is None and not loss.ndim:
        log.warning(
            "the loss is one number, and is taken for a mean over its part of the batch. Give "
            "the task `spans_batch = False` if it is, and True if it compares examples."
        )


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
