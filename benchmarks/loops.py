"""One epoch of Fashion-MNIST in each loop, as a ratio to the floor, which takes turns with it.

Every loop gets the same model, examples and batch size, and is timed from the end of its first
optimizer step to the end of its last. The floor has no validation, so train.py's is shown apart.
"""

import argparse
import logging
import math
import os
import runpy
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from common import Turns, fresh_project, median_interval, spread

BATCH = 128
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass
class Problem:
    images: Tensor  # standardised beforehand, which train.py does batch by batch
    labels: Tensor
    model: Callable[[], nn.Module]
    overrides: list[str]
    when_validated: Callable[[], object] = list  # train.py calls it once it has validated and saved

    def __len__(self) -> int:
        return -(-len(self.labels) // BATCH)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in torch.randperm(len(self.labels)).split(BATCH):
            yield self.images[rows], self.labels[rows]

    def loader(self) -> DataLoader[Any]:
        return DataLoader(TensorDataset(self.images, self.labels), BATCH, shuffle=True)


def floor_steps(problem: Problem) -> Iterator[None]:
    """Tensors indexed a batch at a time, fused AdamW, no metrics or logging."""
    model = problem.model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    for images, labels in problem:
        cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE)).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def floor(problem: Problem) -> None:
    list(floor_steps(problem))


def ours(problem: Problem, *settings: str, without: dict[str, Any] | None = None) -> None:
    """The generated train.py: meters, schedule, logs, memory record, a save every 200 steps."""
    sys.argv = ["train.py", *problem.overrides, f"max_steps={len(problem)}", f"batch_size={BATCH}"]
    sys.argv += ["optimizer.lr=1e-3", "checkpoint.every_steps=200", f"device={DEVICE}", *settings]
    stand_ins = {"utils.run.Run.restore_best": lambda run: problem.when_validated()}
    with ExitStack() as stack:
        for name, stand_in in (stand_ins | (without or {})).items():
            stack.enter_context(mock.patch(name, stand_in))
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


def nothing(*_: object, **__: object) -> None:
    pass


def loss_alone(task: Any, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    return {"loss": task.loss(logits, labels)}


Loop = Callable[[Problem], None]
PEERS: dict[str, Loop] = {
    "the floor itself": floor,
    "usual hand-written loop": usual,
    "Accelerate": partial(usual, accelerated=True),
    "Lightning, tuned": partial(with_lightning, tuned=True),
    "Lightning, by default": partial(with_lightning, tuned=False),
}
PARTS: dict[str, Loop] = {
    "without saves": lambda problem: ours(problem, "checkpoint.every_steps=null"),
    "without rows": lambda problem: ours(problem, "log_every=400"),
    "without accuracy": lambda problem: ours(
        problem, "best.metric=loss", without={"tasks.classify.Classify.measure": loss_alone}
    ),
    "without seeding": partial(ours, without={"utils.batching.batches.seed_everything": nothing}),
    "without a schedule": partial(
        ours, without={"torch.optim.lr_scheduler.LambdaLR.step": nothing}
    ),
    "without the memory record": partial(
        ours, without={"utils.memory_recorder.MemoryRecorder._watch": nothing}
    ),
}


class Operations(TorchDispatchMode):
    """Counts what reaches torch's dispatcher, views included."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts[str(func)] += 1
        return func(*args, **kwargs or {})


@contextmanager
def quietly() -> Iterator[None]:
    with open(os.devnull, "w") as null, redirect_stdout(null), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def operations_per_step(loop: Loop, problem: Problem) -> float:
    """With the logging and saving steps among them."""
    totals: list[int] = []
    seen = Operations()
    hook = register_optimizer_step_post_hook(lambda *_: totals.append(seen.counts.total()))
    with seen, hook, quietly():
        loop(problem)
    return (totals[-1] - totals[0]) / (len(totals) - 1)


def against_the_floor(loop: Loop, problem: Problem) -> tuple[float, float, float]:
    """The ratio, the same with the validation and the save that follow, and the floor's step."""
    steps, validated = floor_steps(problem), [math.nan]
    next(steps)
    with Turns(partial(next, steps), DEVICE.type == "cuda") as turns, quietly():
        loop(replace(problem, when_validated=lambda: validated.append(turns.ratio_so_far())))
    return turns.ratio, validated[-1], 1000 * turns.step_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--model", choices=("mlp", "cnn"), default="mlp")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, help="fewer than an epoch's")
    parser.add_argument("--no-peers", action="store_true", help="only train.py")
    parser.add_argument("--parts", action="store_true", help="also train.py less each of its parts")
    args = parser.parse_args()
    if not args.data.is_dir():
        sys.exit(f"no {args.data}: install Debian's dataset-fashion-mnist, or give --data DIR")
    path = str(args.data.absolute())
    torch.set_num_threads(1)
    with fresh_project():
        from models.cnn import CNN
        from models.mlp import MLP
        from readers import idx
        from readers.holdout import Holdout
        from utils.launch.overrides import literal

        split = idx.read(path, Holdout()).train
        images, labels = split.get_batch(
            torch.arange(len(split))[: args.steps and args.steps * BATCH]
        )
        model = partial({"mlp": MLP, "cnn": CNN}[args.model], [1, 28, 28], 10)
        overrides = ["data=idx", f"data.path={literal(path)}", f"model={args.model}"]
        problem = Problem(images, labels, lambda: model().to(DEVICE), overrides)
        loops = (
            {"train.py": ours} | ({} if args.no_peers else PEERS) | (PARTS if args.parts else {})
        )
        found: dict[str, list[tuple[float, float, float]]] = {name: [] for name in loops}
        with mock.patch.object(idx, "read_array", cache(idx.read_array)):
            for _ in range(args.rounds + 1):
                for name, loop in loops.items():
                    found[name].append(against_the_floor(loop, problem))
            bare, full = (operations_per_step(loop, problem) for loop in (floor, ours))
    _, validated, floors = zip(*found["train.py"][1:], strict=True)  # the first round warms up
    print(f"{args.model} on {DEVICE}, {len(problem)} steps; the floor's takes {spread(floors)} ms")
    print("against the floor: the median, and its 95% interval")
    print(f"  {'train.py, with validation':28}{median_interval(validated)}")
    for name, rounds in found.items():
        print(f"  {name:28}{median_interval([ratio for ratio, _, _ in rounds[1:]])}")
    print(f"tensor operations a step: {bare:.1f} in the floor, {full - bare:.1f} more in train.py")


if __name__ == "__main__":
    main()
