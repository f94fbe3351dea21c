"""Data-parallel training with a DistributedSampler, to be started by torchrun."""

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    rows = torch.tensor(np.loadtxt("readers/digits.csv.gz", delimiter=",")).float()
    x, y = rows[:, :64] / 16, rows[:, 64].long()
    data = TensorDataset(x[:1536], y[:1536])
    sampler = DistributedSampler(data)
    loader = DataLoader(data, 64, sampler=sampler)
    layers = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for epoch in range(4):
        sampler.set_epoch(epoch)
        model.train()
        total = torch.zeros(())
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            layers.eval()
            with torch.no_grad():
                accuracy = (layers(x[1536:]).argmax(1) == y[1536:]).float().mean()
            print(f"Epoch {epoch}: {total:.6f} {accuracy:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
