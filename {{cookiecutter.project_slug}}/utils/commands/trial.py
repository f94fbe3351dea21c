"""The small run that `runs.py doctor` kills and resumes. It has the usual kinds of layer."""

from .. import experiment  # isort: skip  (first, so that torch is loaded only once)

import torch
from omegaconf import DictConfig
from torch import nn

from ..run import Run


@experiment(max_steps=100)
def train(cfg: DictConfig, run: Run) -> None:
    model = nn.Sequential(
        nn.Embedding(10, 16),
        nn.Conv1d(12, 8, 3),
        nn.BatchNorm1d(8),
        nn.Dropout(0.1),
        nn.TransformerEncoderLayer(14, 2, 32, batch_first=True),
        nn.Flatten(),
        nn.Linear(8 * 14, 10),
    ).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.003, fused=True)
    for _ in run.steps(cfg.max_steps, model=model, optimizer=optimizer):
        digits = torch.randint(10, (32, 12)).to(run.device)
        loss = nn.functional.cross_entropy(model(digits), digits[:, 0])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(loss=loss)


if __name__ == "__main__":
    train()
