"""A model, its data and its loop. This file is yours to edit.

python train.py                                    learns three spirals, in seconds
python train.py optimizer.lr=3e-3                  any setting in configs/train.yaml
python train.py -m optimizer.lr=1e-3,1e-2 seed=0,1
python runs.py resume latest                       after Ctrl-C, a crash or a kill
"""

from utils import experiment  # isort: skip  (first, so that torch is loaded only once)

import torch
from omegaconf import DictConfig
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from utils.meters import AverageMeter, accuracy
from utils.run import Run
from utils.training.distributed import get_rank, get_world_size
from utils.training.parallel import evaluating, parallelize


def make_data(size: int, seed: int) -> TensorDataset:
    """Noisy points on three spirals. The seed is the data's own, so every run gets the same."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(size) % 3
    radius = 0.2 + torch.rand(size, generator=generator)
    angle = 4 * radius + 2.1 * labels + 0.3 * torch.randn(size, generator=generator)
    return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels)


def make_model(width: int, dropout: float) -> nn.Module:
    hidden = nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Dropout(dropout), nn.Linear(width, 3))


def evaluate(model: nn.Module, data: TensorDataset, device: torch.device) -> dict[str, float]:
    losses = AverageMeter("loss")
    hits = AverageMeter("acc1")
    with evaluating(model):
        for points, labels in DataLoader(data, 256):
            logits = model(points.to(device))
            labels = labels.to(device)
            losses.update(nn.functional.cross_entropy(logits, labels), len(labels))
            hits.update(accuracy(logits, labels)[0], len(labels))
    return {"loss": losses.avg, "acc1": hits.avg}


@experiment("train")  # its settings are in configs/train.yaml
def train(cfg: DictConfig, run: Run) -> None:
    data = make_data(1500, seed=0)
    val = make_data(300, seed=1)
    test = make_data(300, seed=2)
    # Under torchrun, each process takes its own share of the shuffled examples.
    share: DistributedSampler = DistributedSampler(
        data, get_world_size(), get_rank(), seed=cfg.seed
    )
    loader = run.loader(DataLoader(data, cfg.batch_size, sampler=share, num_workers=cfg.workers))
    model = make_model(cfg.model.width, cfg.model.dropout).to(run.device)
    net = parallelize(model, run.device, "ddp")  # `model` itself, on one process
    optimizer = torch.optim.AdamW(model.parameters(), cfg.optimizer.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, cfg.epochs)

    # What is listed here gets its own entry in each checkpoint. The rest is saved by itself.
    for epoch in run.epochs(cfg.epochs, model=model, optimizer=optimizer, scheduler=scheduler):
        share.set_epoch(epoch)  # for a new order
        for points, labels in loader:  # between batches, the run logs, saves and stops
            logits = net(points.to(run.device))
            loss = nn.functional.cross_entropy(logits, labels.to(run.device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)
        scheduler.step()
        run.report("val", evaluate(model, val, run.device))

    run.restore_best()
    run.report("test", evaluate(model, test, run.device))


if __name__ == "__main__":
    train()
