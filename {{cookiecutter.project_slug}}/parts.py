"""The data, the model and the scoring, for train.py, eval.py and predict.py. Yours to edit."""

from collections.abc import Iterable
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn

from readers.apart import trained_by
from readers.complete import as_data
from readers.data import Data
from readers.holdout import Holdout
from tasks.scores import SplitScores
from tasks.task import Task, check_splitting
from utils.batching.batches import Batches, MicroBatch
from utils.batching.streams import batches_for
from utils.checkpoint import load_checkpoint
from utils.device import autocast
from utils.records.finding import split_off_module, weights_file
from utils.run import Run
from utils.run.scores import check_metric
from utils.training.build import build
from utils.training.distributed import get_world_size
from utils.training.model import (
    load_matching_weights,
    report_num_trainable_parameters,
    set_parameter_requires_grad,
)
from utils.training.parallel import evaluating
from utils.training.seed import generators_kept, seed_everything, seed_host


def load_data(cfg: DictConfig, holdout: Holdout, fitted: dict[str, Any] | None) -> Data:
    """`fitted` is an earlier `data.info`, whose classes and statistics then stay as they were."""
    seed_host(holdout.seed, "data")
    holdout.spreads = fitted.get("spreads", False) if fitted else True  # a run keeps its splits
    if fitted:
        holdout.trained = fitted.get("trained", [])
    elif cfg.init_from:  # whatever those weights were trained on is not scored
        holdout.trained = trained_by(
            load_checkpoint(weights_file(split_off_module(cfg.init_from)[0]))
        )
    given = {"holdout": holdout, "fitted": fitted, "target_kind": cfg.target_kind}
    read = build(cfg, "data", **given)
    clean = None
    if holdout.clean:
        seed_host(holdout.seed, "data")
        clean = build(OmegaConf.create({"data": {**cfg.data, **holdout.clean}}), "data", **given)
    return as_data(read, holdout, fitted, cfg.target_kind, clean)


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
            epochs=cfg.epochs,
            max_steps=cfg.max_steps,
        )
        for split, dataset in data.splits.items()
    }


def evaluate(
    cfg: DictConfig,
    model: nn.Module,
    task: Task,
    batches: Iterable[MicroBatch],
    device: torch.device,
) -> dict[str, float]:
    scores = SplitScores(task)
    with evaluating(model), autocast(device, cfg.precision):
        for batch, targets, _ in batches:
            scores.update(targets, task.forward(model, batch))
    return scores.compute()


def try_one_batch(
    cfg: DictConfig, model: nn.Module, task: Task, batches: Batches, device: torch.device
) -> None:
    """A mistake in the settings then shows before any training, and lazy layers get their sizes."""
    batch, targets, _ = next(iter(batches))
    seed_everything(device, cfg.seed, "setup")  # for those layers, and whatever is built later
    with evaluating(model), autocast(device, cfg.precision):
        metrics = task.forward(model, batch)
    check_splitting(task, metrics["loss"], cfg.accumulate)
    scores = SplitScores(task)
    scores.update(targets, metrics)
    check_metric(cfg.best.metric, scores.compute(is_trial=True))


def save_sample(cfg: DictConfig, run: Run, model: nn.Module, task: Task) -> None:
    """Keep the text of the task's `preview`, if it has one. Training goes on as it would have."""
    is_sharded = cfg.parallel == "fsdp" and get_world_size() > 1
    if is_sharded or not hasattr(task, "preview"):  # FSDP would gather all weights for each token
        return
    with generators_kept(), evaluating(model), autocast(run.device, cfg.precision):
        seed_everything(run.device, cfg.seed, "sample")  # so only the weights change the text
        try:
            text = task.preview(model, run.device)
        except Exception as error:  # a sample is not worth a run
            text = f"(no sample: {type(error).__name__}: {error})"
    if text is not None:
        run.save_text("sample", text)


def prepare_weights(cfg: DictConfig, model: nn.Module, info: dict[str, Any], resumed: bool) -> None:
    """Freeze the layers in `freeze`, and load `init_from` unless a checkpoint will replace it."""
    set_parameter_requires_grad(model, False, cfg.freeze)
    if cfg.init_from and (cfg.checkpoint.trainable_only or not resumed):
        run, module = split_off_module(cfg.init_from)
        load_matching_weights(model, load_checkpoint(weights_file(run)), info, module)
    report_num_trainable_parameters(model)
