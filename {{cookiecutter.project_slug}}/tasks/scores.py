"""A split's scores: the means of what a task measures, and metrics that need the whole split."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor

from tasks.task import Task
from utils.meters import MetricLogger
from utils.training import distributed
from utils.training.seed import any_kernels


class SplitScores:
    """For a task's `split_metrics`, its forward() gives `outputs`: the answers and the targets."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._metrics = getattr(task, "split_metrics", {})
        self._meters = MetricLogger(window_size=1)
        self._outputs: list[list[Tensor] | None] = []

    def update(self, targets: int, measured: dict[str, Any]) -> None:
        if self._metrics:
            parts = [part.cpu() for part in measured.pop("outputs")]
            self._outputs.append(parts if targets else None)
        self._meters.update(targets, **measured)

    def compute(self, is_trial: bool = False) -> dict[str, float]:
        """All ranks must call it. A trial only shows the names: one batch may lack a class."""
        if not (means := self._meters.averages()):  # as with holdout.val=0
            return {}
        scores = self._task.summarize(means)
        if is_trial or not self._metrics:
            return scores | dict.fromkeys(self._metrics, math.nan)
        turns = zip(*distributed.gather(self._outputs), strict=True)  # and so in the split's order
        batches = [parts for turn in turns for parts in turn if parts]
        outputs, targets = (torch.cat(parts) for parts in zip(*batches, strict=True))
        return scores | {name: _score(m, outputs, targets) for name, m in self._metrics.items()}


def _score(metric: Any, outputs: Tensor, targets: Tensor) -> float:
    """torchmetrics takes (outputs, targets). scikit-learn swaps those, and may want labels."""
    function = getattr(metric, "func", metric)
    options = getattr(metric, "keywords", {})
    library = function.__module__.partition(".")[0]
    has_classes = outputs.ndim > targets.ndim
    if library == "sklearn" and has_classes:
        wanted = list(inspect.signature(function).parameters)[1]
        if not wanted.startswith(("y_score", "y_prob")) and function.__name__ != "log_loss":
            outputs = outputs.argmax(1)
            has_classes = False
    is_multiclass = getattr(metric, "num_classes", None) or "num_classes" in options
    if has_classes and outputs.shape[1] == 2 and not is_multiclass:
        outputs = outputs[:, 1] if library in ("sklearn", "torchmetrics") else outputs
    if library == "sklearn":
        return float(metric(targets.numpy(), outputs.numpy()))
    with any_kernels():  # otherwise torchmetrics counts classes in a table of rows times classes²
        score = float(metric(outputs, targets))
    getattr(metric, "reset", lambda: None)()
    return score
