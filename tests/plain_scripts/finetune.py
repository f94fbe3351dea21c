"""Fine-tunes, accumulating by batch index, at a rate that follows the fraction of the epoch."""

import argparse
import math

import numpy as np
import torch
from torch import nn


class AverageMeter:
    def __init__(self):
        self.sum = self.count = 0

    def update(self, value, n):
        self.sum, self.count = self.sum + value * n, self.count + n


def set_rate(optimizer, epochs_done, args):
    warm = min(1, (epochs_done + 0.1) / args.warmup)
    for group in optimizer.param_groups:
        cosine = (1 + math.cos(math.pi * epochs_done / args.epochs)) / 2
        group["lr"] = args.lr * warm * cosine * group["scale"]


def train_one_epoch(model, loader, optimizer, epoch, args):
    model.train()
    losses = AverageMeter()
    for index, (x, y) in enumerate(loader):
        if index % args.accum_iter == 0:
            set_rate(optimizer, epoch + index / len(loader), args)
        loss = nn.functional.cross_entropy(model(x), y)
        (loss / args.accum_iter).backward()
        losses.update(loss.item(), len(x))
        if (index + 1) % args.accum_iter == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return losses.sum / losses.count


def main(args):
    torch.manual_seed(args.seed)
    rows = torch.tensor(np.loadtxt("readers/digits.csv.gz", delimiter=",")).float()
    x, y = rows[:, :64] / 16, rows[:, 64].long()
    data = torch.utils.data.TensorDataset(x[:1500], y[:1500])
    loader = torch.utils.data.DataLoader(data, 125, shuffle=True, drop_last=True)
    body, head = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Dropout(0.1)), nn.Linear(32, 10)
    model = nn.Sequential(body.requires_grad_(False), head)
    groups = [
        {"params": body.parameters(), "scale": 0.5},
        {"params": head.parameters(), "scale": 1},
    ]
    optimizer = torch.optim.AdamW(groups, args.lr)
    for epoch in range(args.epochs):
        if epoch == 1:
            body.requires_grad_(True)
        loss = train_one_epoch(model, loader, optimizer, epoch, args)
        model.eval()
        with torch.no_grad():
            accuracy = (model(x[1500:]).argmax(1) == y[1500:]).float().mean()
        print(f"Epoch {epoch}: {loss:.6f} {accuracy:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--lr", type=float, default=0.03)
    parser.add_argument("--warmup", type=float, default=0.5)
    parser.add_argument("--accum_iter", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args())
