"""A variational autoencoder, with everything in globals."""

import argparse

import numpy as np
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=4)
args = parser.parse_args()
torch.manual_seed(1)

pixels = torch.tensor(np.loadtxt("readers/digits.csv.gz", delimiter=",")[:, :64] / 16).float()
batches = torch.utils.data.DataLoader(pixels[:1500], 128, shuffle=True, num_workers=1)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 8))
        self.decoder = nn.Sequential(nn.Linear(4, 48), nn.ReLU(), nn.Linear(48, 64))

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        decoded = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        error = nn.functional.binary_cross_entropy_with_logits(decoded, x, reduction="sum")
        return error + beta * (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2


model = VAE()
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
beta, updates, history, best = 0.0, 0, [], float("inf")


def fit():
    global beta, updates
    model.train()
    total = 0
    for x in batches:
        updates += 1
        beta = min(1.0, updates / 30)
        optimizer.zero_grad()
        loss = model(x)
        loss.backward()
        optimizer.step()
        total += loss.item()
    return total / len(batches.dataset)


for epoch in range(args.epochs):
    history.append(fit())
    model.eval()
    with torch.no_grad():
        held_out = model(pixels[1500:]).item() / 297
    best = min(best, held_out)
    print(f"Epoch {epoch}: {history[-1]:.6f}, held out {held_out:.6f}")
print("Done:", history, best, model.decoder(torch.randn(4)).sum().item())
