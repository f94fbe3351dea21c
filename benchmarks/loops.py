"""One epoch of Fashion-MNIST in each loop, as a ratio to the floor in the same round.

Every loop gets the same model, examples and batch size, and is timed from the end of its first
optimizer step to the end of its last. The floor has no validation, so train.py's is shown apart.
"""

import argparse
import logging
import os
import runpy
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from common import fresh_project, spread

BATCH = 128
validated: list[float] = []  # when train.py had validated and saved
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass
class Problem:
    images: Tensor  # standardised beforehand, which train.py does batch by batch
    labels: Tensor
    model: Callable[[], nn.Module]
    overrides: list[str]

    def __len__(self) -> int:
        return -(-len(self.labels) // BATCH)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in torch.randperm(len(self.labels)).split(BATCH):
            yield self.images[rows], self.labels[rows]

    def loader(self) -> DataLoader[Any]:
        return DataLoader(TensorDataset(self.images, self.labels), BATCH, shuffle=True)


def floor(problem: Problem) -> None:
    """Tensors indexed a batch at a time, fused AdamW, no metrics or logging."""
    model = problem.model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    for images, labels in problem:
        cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE)).backward()
        optimizer.step()
        optimizer.zero_grad()


def ours(problem: Problem) -> None:
    """The generated train.py: meters, schedule, logs, memory record, a save every 200 steps."""
    sys.argv = ["train.py", *problem.overrides, f"max_steps={len(problem)}", f"batch_size={BATCH}"]
    sys.argv += ["optimizer.lr=1e-3", "checkpoint.every_steps=200", f"device={DEVICE}"]
    with mock.patch(
        "utils.run.Run.restore_best", lambda run: validated.append(time.perf_counter())
    ):
        runpy.run_path("train.py", run_name="__main__")
    torch.use_deterministic_algorithms(False)


def usual(problem: Problem, accelerated: bool = False) -> None:
    """DataLoader, default AdamW, top-k accuracy, .item() meters."""
    model, loader = problem.model(), problem.loader()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    backward: Callable[[Tensor], None] = Tensor.backward
    if accelerated:
        from accelerate import Accelerator

        accelerator = Accelerator()
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        backward = accelerator.backward
    totals = [0.0] * 3
    for images, labels in loader:
        labels = labels.to(DEVICE)
        logits = model(images.to(DEVICE))
        loss = cross_entropy(logits, labels)
        hits = logits.topk(5).indices == labels[:, None]
        for index, value in enumerate((loss, hits[:, :1].sum(), hits.sum())):
            totals[index] += value.item()
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()


def with_lightning(problem: Problem, tuned: bool) -> None:
    """With torchmetrics and a CSV log. Tuned: the floor's batching and optimizer, and no bar."""
    import lightning
    from torchmetrics.classification import MulticlassAccuracy

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = problem.model()
            accuracy = partial(MulticlassAccuracy, 10, average="micro", validate_args=not tuned)
            self.acc1, self.acc5 = accuracy(top_k=1), accuracy(top_k=5)

        def training_step(self, batch: Any, _index: int) -> Tensor:
            logits = self.model(batch[0])
            loss = cross_entropy(logits, batch[1])
            self.acc1(logits, batch[1])
            self.acc5(logits, batch[1])
            self.log_dict({"loss": loss, "acc1": self.acc1, "acc5": self.acc5})
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), 1e-3, fused=tuned or None)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logger = lightning.pytorch.loggers.CSVLogger("outputs/lightning")
    trainer = lightning.Trainer(
        max_epochs=1, devices=1, logger=logger, enable_progress_bar=not tuned
    )
    trainer.fit(Module(), problem if tuned else problem.loader())


LOOPS: dict[str, Callable[[Problem], None]] = {
    "floor": floor,
    "train.py": ours,
    "usual hand-written loop": usual,
    "Accelerate": partial(usual, accelerated=True),
    "Lightning, tuned": partial(with_lightning, tuned=True),
    "Lightning, by default": partial(with_lightning, tuned=False),
}


class Operations(TorchDispatchMode):
    """Counts what reaches torch's dispatcher, views included."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts[str(func)] += 1
        return func(*args, **kwargs or {})


def operations_per_step(loop: Callable[[Problem], None], problem: Problem) -> float:
    """With the logging and saving steps among them."""
    totals: list[int] = []
    seen = Operations()
    with seen, register_optimizer_step_post_hook(lambda *_: totals.append(seen.counts.total())):
        epoch_seconds(loop, problem)
    return (totals[-1] - totals[0]) / (len(totals) - 1)


def epoch_seconds(loop: Callable[[Problem], None], problem: Problem) -> tuple[float, float]:
    """Without and with the validation and the save that follow train.py's last step."""
    stamps: list[float] = []

    def stamp(*_: object) -> None:
        if DEVICE.type == "cuda" and len(stamps) in (0, len(problem) - 1):
            torch.cuda.synchronize()
        stamps.append(time.perf_counter())

    hook = register_optimizer_step_post_hook(stamp)
    with hook, open(os.devnull, "w") as null, redirect_stdout(null), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loop(problem)
    assert len(stamps) == len(problem)
    return stamps[-1] - stamps[0], (validated.pop() if validated else stamps[-1]) - stamps[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--model", choices=("mlp", "cnn"), default="mlp")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, help="fewer than an epoch's")
    parser.add_argument("--no-peers", action="store_true", help="only the floor and train.py")
    args = parser.parse_args()
    if not args.data.is_dir():
        sys.exit(f"no {args.data}: install Debian's dataset-fashion-mnist, or give --data DIR")
    path = str(args.data.absolute())
    torch.set_num_threads(1)
    with fresh_project():
        from models.cnn import CNN
        from models.mlp import MLP
        from readers import idx
        from readers.data import Holdout
        from utils.launch.overrides import literal

        split = idx.read(path, Holdout()).train
        images, labels = split.get_batch(
            torch.arange(len(split))[: args.steps and args.steps * BATCH]
        )
        model = partial({"mlp": MLP, "cnn": CNN}[args.model], [1, 28, 28], 10)
        overrides = ["data=idx", f"data.path={literal(path)}", f"model={args.model}"]
        problem = Problem(images, labels, lambda: model().to(DEVICE), overrides)
        times: dict[str, list[float]] = {
            name: [] for name in list(LOOPS)[: 2 if args.no_peers else None]
        }
        with_validation = []
        for number in range(args.rounds + 1):
            for name in list(times)[:: 1 if number % 2 else -1]:  # so that drift favours nobody
                seconds, whole = epoch_seconds(LOOPS[name], problem)
                times[name] += [seconds] if number else []  # the first round warms up
                with_validation += [whole] if number and name == "train.py" else []
        times["train.py, with validation"] = with_validation
        bare, full = (operations_per_step(loop, problem) for loop in (floor, ours))
    print(f"{args.model} on {DEVICE}, {len(problem)} steps; floor {spread(times['floor'])} s")
    for name, seconds_each in times.items():
        ratios = [own / base for own, base in zip(seconds_each, times["floor"], strict=True)]
        print(f"  {name:26}{spread(ratios, 3)}")
    print(
        f"tensor operations a step: {bare:.1f} in the floor, and {full - bare:.1f} more in train.py"
    )


if __name__ == "__main__":
    main()
