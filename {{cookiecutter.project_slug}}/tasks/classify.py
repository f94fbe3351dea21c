"""One class for each example."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from readers.data import unpack
from tasks.task import call, fixed_loss
from utils.base.errors import UserError, require
from utils.base.files import write_text
from utils.base.plots import plot_confusion
from utils.base.text import format_csv
from utils.meters import topk_hits

MAX_PICTURED = 1000  # classes in a confusion matrix


class Classify:
    split_metrics: Mapping[str, Any] = {}
    has_several_labels = False

    def __init__(
        self,
        loss: nn.Module,
        classes: Sequence[str],
        device: torch.device,
        metrics: Mapping[str, Any] | None = None,
        has_rare_classes: bool = False,
        has_several_labels: bool = False,  # each class is then a yes or a no of its own
    ) -> None:
        if has_several_labels and isinstance(loss, nn.CrossEntropyLoss):
            loss = nn.BCEWithLogitsLoss(reduction="none")
        self.loss = fixed_loss(loss, device)
        self.classes = classes
        self.has_several_labels = has_several_labels
        balanced = {"balanced_acc": balanced_accuracy} if has_rare_classes else {}
        self.split_metrics = {**balanced, **(metrics or {})}

    def count(self, batch: Any) -> int:
        return len(unpack(batch)[1])

    def forward(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        inputs, labels = unpack(batch)
        logits = call(model, inputs)
        if logits.ndim != 2 or logits.shape[1] < len(self.classes):
            shape = list(logits.shape)
            raise UserError(f"the model gives {shape}; classify needs [batch, {len(self.classes)}]")
        if self.has_several_labels:
            return self._measure_each_label(logits, labels.float())
        labels = _as_labels(labels)
        if self.split_metrics and not model.training:
            return self.measure(logits, labels) | {"outputs": (logits.float().softmax(1), labels)}
        return self.measure(logits, labels)

    def measure(self, logits: Tensor, labels: Tensor) -> dict[str, Any]:
        # In a training step, a NaN ends the run before it could be logged as a hit.
        tops = (1, 5) if logits.shape[1] > 5 else (1,)
        hits = topk_hits(logits, labels, tops, may_be_nan=not logits.requires_grad)
        scores = {f"acc{top}": own for top, own in zip(tops, hits, strict=True)}
        return {"loss": self.loss(logits, labels), **scores}

    def _measure_each_label(self, logits: Tensor, marks: Tensor) -> dict[str, Any]:
        """`acc1` counts the examples that have all of their labels right."""
        loss = self.loss(logits, marks)
        is_right = (logits > 0) == (marks > 0.5)
        measured = {"loss": loss.mean(1) if loss.ndim > 1 else loss, "acc1": 100 * is_right.all(1)}
        is_scored = self.split_metrics and not logits.requires_grad
        return measured | ({"outputs": (logits.float().sigmoid(), marks)} if is_scored else {})

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return means

    def predict(self, model: nn.Module, inputs: Any) -> dict[str, list[Any]]:
        if self.has_several_labels:
            rows = (call(model, inputs) > 0).tolist()
            return {"prediction": [";".join(compress(self.classes, row)) for row in rows]}
        confidence, best = call(model, inputs).float().softmax(1)[:, : len(self.classes)].max(1)
        return {
            "prediction": [self.classes[number] for number in best.tolist()],
            "confidence": [round(value, 6) for value in confidence.tolist()],
        }

    def write_report(self, model: nn.Module, batches: Iterable[Any], folder: Path) -> None:
        """For eval.py: scores for each class, in percent, and the confusion matrix."""
        if self.has_several_labels:  # which have no confusion matrix
            return
        size = len(self.classes)
        pairs = []
        for batch in batches:
            inputs, labels = unpack(batch)
            labels = _as_labels(labels)
            true = labels.argmax(1) if labels.ndim > 1 else labels
            guessed = call(model, inputs)[:, :size].argmax(1)
            pairs.append(torch.stack([true, guessed]).cpu().numpy())
        true, guessed = np.concatenate(pairs, axis=1)
        support, guesses = (np.bincount(side, minlength=size) for side in (true, guessed))
        hits = 100 * np.bincount(true[true == guessed], minlength=size)
        scores = [
            hits / guesses.clip(1),
            hits / support.clip(1),
            2 * hits / (support + guesses).clip(1),
        ]
        rows = zip(self.classes, *np.round(scores, 4).tolist(), support.tolist(), strict=True)
        header = ("class", "precision", "recall", "f1", "support")
        write_text(folder / "per_class.csv", format_csv([header, *rows]))
        if size <= MAX_PICTURED:
            counts = np.bincount(true * size + guessed, minlength=size**2).reshape(size, size)
            plot_confusion(counts, self.classes, folder / "confusion.png")


def balanced_accuracy(probabilities: Tensor, labels: Tensor) -> float:
    """The mean over the classes of each one's accuracy, in percent."""
    is_right = (probabilities.argmax(1) == labels).numpy()
    counts = np.bincount(labels.numpy())
    hits = np.bincount(labels.numpy(), weights=is_right)
    return 100 * float(np.mean(hits[counts > 0] / counts[counts > 0]))


def _as_labels(targets: Tensor) -> Tensor:
    """Class numbers [batch], or probabilities [batch, classes]."""
    numbers = targets.squeeze(1) if targets.ndim > 1 else targets
    if numbers.ndim > 1 and numbers.is_floating_point():
        return numbers
    require(numbers.ndim == 1, "classify needs one class number an example, or float probabilities")
    return numbers.long()
