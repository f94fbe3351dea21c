"""An ordinary script with argparse, which classifies the bundled digits.

python runs.py start examples/classifier.py --lr 0.02     a run that can be resumed at any batch
python runs.py start -m examples/classifier.py --lr 0.01,0.03 --seed 0,1
python examples/classifier.py                             as before, and nothing is stored

Only the three lines with `get_run` in them know of this project.
"""

import argparse

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from utils import get_run


class Shifted(TensorDataset):
    """Moves each image sideways by a random number of pixels."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        image, label = super().__getitem__(index)
        return image.roll(np.random.randint(-1, 2), dims=2), label


def train(model: nn.Module, loader: DataLoader, optimizer: torch.optim.Optimizer) -> float:
    model.train()
    total = 0.0
    for number, (images, labels) in enumerate(loader, start=1):
        loss = functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
        if number % 10 == 0:
            print(f"  batch {number} of {len(loader)}: mean loss {total / number:.4f}")
    return total / len(loader)


@torch.no_grad()
def test(model: nn.Module, loader: DataLoader) -> float:
    model.eval()
    hits = torch.cat([model(images).argmax(1) == labels for images, labels in loader])
    return 100 * hits.float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="readers/digits.csv.gz")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)

    rows = torch.from_numpy(np.loadtxt(args.data, delimiter=",", dtype=np.float32))
    images = rows[:, :64].reshape(-1, 1, 8, 8) / 16
    labels = rows[:, 64].long()
    data = Shifted(images[:1500], labels[:1500])
    loader = get_run().loader(DataLoader(data, args.batch, shuffle=True, num_workers=args.workers))
    held_out = DataLoader(TensorDataset(images[1500:], labels[1500:]), 100)
    features = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(0.2)
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(16 * 6 * 6, 10))
    adam = torch.optim.Adam(model.parameters(), args.lr)
    decay = torch.optim.lr_scheduler.StepLR(adam, step_size=1, gamma=0.8)

    for epoch in get_run().epochs(range(args.epochs), model=model, adam=adam, decay=decay):
        loss = train(model, loader, adam)
        accuracy = test(model, held_out)
        decay.step()
        print(f"Epoch {epoch}: loss {loss:.6f}, accuracy {accuracy:.1f}%")


if __name__ == "__main__":
    main()
