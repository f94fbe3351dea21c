"""One or more numbers for each example. The model learns them standardised."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from readers.data import unpack
from tasks.task import call, fixed_loss
from utils.base.errors import UserError, require


class Regress:
    split_metrics: Mapping[str, Any] = {}

    def __init__(
        self,
        loss: nn.Module,
        target_mean: Sequence[float],
        target_std: Sequence[float],
        device: torch.device,
        metrics: Mapping[str, Any] | None = None,
    ) -> None:
        for_classes = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss)
        require(not for_classes, "task.loss is for classes; use torch.nn.MSELoss or L1Loss")
        self.loss = fixed_loss(loss, device)
        self.split_metrics = metrics or {}
        # In float32, a large mean would round away the differences that are to be learnt.
        exact = torch.float32 if device.type == "mps" else torch.float64
        self.mean, self.std = torch.tensor([target_mean, target_std], dtype=exact, device=device)
        self.decimals = [6 - math.floor(math.log10(std)) for std in target_std]

    def count(self, batch: Any) -> int:
        return len(unpack(batch)[1])

    def _output(self, model: nn.Module, inputs: Any) -> Tensor:
        output = call(model, inputs).float()
        if output[0].numel() != len(self.mean):  # it would broadcast silently
            shape = list(output.shape)
            raise UserError(f"the model gives {shape}; regress needs [batch, {len(self.mean)}]")
        return output.reshape(len(output), -1)

    def forward(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        inputs, targets = unpack(batch)
        output = self._output(model, inputs)
        wanted = (targets.reshape(output.shape).to(self.mean) - self.mean) / self.std
        error = (output.detach() - wanted) * self.std  # in the target's units
        loss = self.loss(output, wanted.float())
        measured: dict[str, Any] = {
            "loss": loss.mean(1) if loss.ndim > 1 else loss,
            "mse": error.square().mean(1),
            "mae": error.abs().mean(1),
        }
        if self.split_metrics and not model.training:
            measured["outputs"] = [(x * self.std + self.mean).squeeze(1) for x in (output, wanted)]
        return measured

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        means["rmse"] = means.pop("mse") ** 0.5
        return means

    def predict(self, model: nn.Module, inputs: Any) -> dict[str, list[Any]]:
        columns = (self._output(model, inputs) * self.std + self.mean).T.tolist()
        names = ["prediction", *(f"prediction_{n}" for n in range(2, len(columns) + 1))]
        return {
            name: [round(value, decimals) for value in values]
            for name, values, decimals in zip(names, columns, self.decimals, strict=True)
        }
