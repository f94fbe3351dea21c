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

from parts import build_model, evaluate, load_data, make_batches, prepare_weights, save_sample
from readers.data import Holdout
from tasks.task import LossShares
from utils.device import autocast
from utils.run import Run
from utils.training.build import build
from utils.training.model import gradient_norm, parameter_groups
from utils.training.parallel import parallelize, sync_on_last
from utils.training.seed import seed_everything


@experiment("train")  # its settings are in configs/train.yaml
def train(cfg: DictConfig, run: Run) -> None:
    device, precision, clip_norm = run.device, cfg.precision, cfg.clip_norm
    data = load_data(cfg, Holdout(**cfg.holdout), run.data_info)
    model, task = build_model(cfg, data.info | {"get_step": run.get_step}, device)
    batches, shares = make_batches(cfg, data, task, device), LossShares(task, cfg.accumulate)
    total_steps = run.plan(batches["train"], data.info)
    sample = next(iter(batches["val"] or batches["train"]))
    seed_everything(device, cfg.seed, "setup")  # for lazy layers, and whatever is built below
    run.check_metric(evaluate(cfg, model, task, [sample], device, is_trial=True))

    prepare_weights(cfg, model, data.info, run.resumed)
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
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scheduler.step()
        run.report("val", evaluate(cfg, model, task, run.watch(batches["val"]), device))
        save_sample(cfg, run, model, task)  # a language model's text, for the report

    run.restore_best()
    for split in data.tested:  # test, and any further ones
        run.report(split, evaluate(cfg, model, task, run.watch(batches[split]), device))


if __name__ == "__main__":
    train()
