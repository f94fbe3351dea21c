"""Train, validate, keep the best checkpoint and test it. This file is yours to edit.

python train.py                                    the bundled digits, in seconds
python train.py model=cnn optimizer.lr=1e-3        any setting in configs/train.yaml
python train.py hydra.run.dir=outputs/mine         give it again to continue that run
python train.py -m optimizer.lr=1e-3,3e-3 seed=0,1
torchrun --standalone --nproc-per-node=2 train.py
"""

from utils import experiment  # isort: skip  (first, so that torch is loaded only once)

import torch
from omegaconf import DictConfig

from parts import (
    build_model,
    evaluate,
    load_data,
    make_batches,
    prepare_weights,
    save_sample,
    try_one_batch,
)
from readers.holdout import Holdout
from tasks.task import summed
from utils.device import autocast
from utils.run import Run
from utils.training.build import build
from utils.training.model import gradient_norm, parameter_groups
from utils.training.parallel import parallelize, sync_on_last
from utils.training.schedules import rates_of


@experiment("train")  # its settings are in configs/train.yaml
def train(cfg: DictConfig, run: Run) -> None:
    device = run.device
    precision = cfg.precision  # read once, since a lookup in cfg is slow enough to show in a step
    clip_norm = cfg.clip_norm

    data = load_data(cfg, Holdout(**cfg.holdout), run.data_info)
    run.record_data(data.info)
    model, task = build_model(cfg, data.info | {"get_step": run.get_step}, device)
    run.summarize_with(task.summarize)
    batches = make_batches(cfg, data, task, device)
    total_steps = batches["train"].total_steps
    eval_every = cfg.eval_every or batches["train"].per_epoch
    try_one_batch(cfg, model, task, batches["val"] or batches["train"], device)

    prepare_weights(cfg, model, data.info, run.resumed)
    net = parallelize(model, device, cfg.parallel, cfg.compile, precision)  # `model`, if alone
    groups = parameter_groups(model, cfg.get("groups"), cfg.optimizer)
    optimizer = build(cfg, "optimizer", params=groups)
    scheduler = build(cfg, "scheduler", optimizer=optimizer, total_steps=total_steps)
    scaler = torch.GradScaler(device.type, enabled=precision == "fp16")

    run.ignore("micro_batches", "batch")  # so that no example ends up in a checkpoint
    # What is listed here gets its own entry in each checkpoint, which eval.py and others can load.
    for micro_batches in run.steps(
        batches["train"], model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler
    ):
        for batch, targets, weight in sync_on_last(net, micro_batches):
            with autocast(device, precision):
                metrics = task.forward(net, batch)
            loss = summed(metrics["loss"], targets) * weight  # its part of the whole step's mean
            scaler.scale(loss).backward()
            run.log(targets, **metrics)
        if run.is_logging or run.every(eval_every):
            run.log(grad_norm=gradient_norm(model) / scaler.get_scale(), **rates_of(optimizer))
        if clip_norm:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()

        if run.every(eval_every):
            run.end_step()  # so a stop or an error in the validation loses no training
            run.report("val", evaluate(cfg, model, task, batches["val"], device))
            save_sample(cfg, run, model, task)  # a language model's text, for the report
            if cfg.patience and run.best.stale >= cfg.patience:
                break

    run.restore_best()
    for split in data.tested:  # test, and any further ones
        run.report(split, evaluate(cfg, model, task, batches[split], device))


if __name__ == "__main__":
    train()
