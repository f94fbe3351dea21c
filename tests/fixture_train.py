"""train.py in its released form, for tests that patch a script by text: see Project.patch."""

from utils.launch import launch  # isort: skip  (first: it freezes a sweep before torch loads)

from collections.abc import Iterable
from typing import Any

import hydra
import torch
from omegaconf import DictConfig
from torch import nn

from readers.complete import as_data
from readers.data import Data, Holdout
from tasks.scores import SplitScores
from tasks.task import LossShares, Task
from utils.batching.batches import Batches, MicroBatch
from utils.batching.streams import batches_for
from utils.checkpoint import load_checkpoint
from utils.device import autocast
from utils.job import execute
from utils.records import weights_file
from utils.run import Run
from utils.training.build import build
from utils.training.model import (
    gradient_norm,
    load_matching_weights,
    parameter_groups,
    report_num_trainable_parameters,
    set_parameter_requires_grad,
)
from utils.training.parallel import evaluating, parallelize, sync_on_last
from utils.training.seed import seed_everything, seed_host


def load_data(cfg: DictConfig, holdout: Holdout, fitted: dict[str, Any] | None) -> Data:
    """`fitted` is an earlier `data.info`, whose classes and statistics then stay as they were."""
    seed_host(holdout.seed, "data")
    read = build(cfg, "data", holdout=holdout, fitted=fitted, target_kind=cfg.target_kind)
    return as_data(read, holdout, fitted, cfg.target_kind)


def build_model(
    cfg: DictConfig, info: dict[str, Any], device: torch.device
) -> tuple[nn.Module, Task]:
    """Both take what they need from `info`: input_shape, num_outputs, classes and so on."""
    seed_everything(device, cfg.seed, "init")
    model = build(cfg, "model", **info).to(device).train()
    return model, build(cfg, "task", **info, device=device, reduction="none")


def make_batches(
    cfg: DictConfig, data: Data, task: Task, device: torch.device
) -> dict[str, Batches]:
    order = build(cfg, "order", **data.info, data=data) if cfg.get("order") else None
    no_validation: dict[str, Any] = {"val": ()}
    return no_validation | {
        split: batches_for(dataset)(
            dataset,
            task.count,
            device,
            cfg.batch_size,
            cfg.accumulate,
            cfg.workers,
            cfg.seed if split == "train" else 0,
            shuffle=split == "train",
            drop_last=split == "train" and cfg.drop_last,
            collate=data.collate,
            order=order if split == "train" else None,
            overfit=cfg.overfit,
        )
        for split, dataset in data.splits.items()
    }


def evaluate(
    cfg: DictConfig,
    model: nn.Module,
    task: Task,
    batches: Iterable[MicroBatch],
    device: torch.device,
    is_trial: bool = False,
) -> dict[str, float]:
    scores = SplitScores(task)
    with evaluating(model), autocast(device, cfg.precision):
        for batch, targets, _ in batches:
            scores.update(targets, task.forward(model, batch))
    return scores.compute(is_trial)


def train(cfg: DictConfig, run: Run) -> None:
    device, precision, clip_norm = run.device, cfg.precision, cfg.clip_norm
    data = load_data(cfg, Holdout(**cfg.holdout), run.data_info)
    model, task = build_model(cfg, data.info | {"get_step": run.get_step}, device)
    batches, shares = make_batches(cfg, data, task, device), LossShares(task, cfg.accumulate)
    total_steps = run.plan(batches["train"], data.info)
    sample = next(iter(batches["val"] or batches["train"]))
    seed_everything(device, cfg.seed, "setup")  # for lazy layers, and whatever is built below
    run.check_metric(evaluate(cfg, model, task, [sample], device, is_trial=True))

    set_parameter_requires_grad(model, False, cfg.freeze)
    if cfg.init_from and (cfg.checkpoint.trainable_only or not run.resumed):
        load_matching_weights(model, load_checkpoint(weights_file(cfg.init_from)), data.info)
    report_num_trainable_parameters(model)
    net = parallelize(model, device, cfg.parallel, cfg.compile, precision)  # `model`, if alone
    groups = parameter_groups(model, cfg.get("groups"), cfg.optimizer)
    optimizer = build(cfg, "optimizer", params=groups)
    scheduler = build(cfg, "scheduler", optimizer=optimizer, total_steps=total_steps)
    scaler = torch.GradScaler(device.type, enabled=precision == "fp16")
    # Whatever carries over from one step to the next must be listed here, or a resume loses it.
    run.track(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler)

    for steps in run.rounds(task.summarize):  # an epoch, or eval_every steps
        for micro_batches in steps:  # between steps: log, checkpoint, act on signals
            for batch, targets, weight in sync_on_last(net, micro_batches):
                with autocast(device, precision):
                    metrics = task.forward(net, batch)
                scaler.scale(metrics["loss"]).backward(shares(metrics["loss"], targets, weight))
                run.meters.update(targets, **metrics)
            if run.is_logging:
                run.log(grad_norm=gradient_norm(model) / scaler.get_scale())
            if clip_norm:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scheduler.step()
        run.report("val", evaluate(cfg, model, task, run.watch(batches["val"]), device))

    run.restore_best()
    for split in data.tested:  # test, and any further ones
        run.report(split, evaluate(cfg, model, task, run.watch(batches[split]), device))


@hydra.main(config_path="configs", config_name="train", version_base="1.3")
def main(cfg: DictConfig) -> float | None:
    """Returns the best validation score, which is what a sweep optimises."""
    return execute(train, cfg)


if __name__ == "__main__":
    launch(main)
