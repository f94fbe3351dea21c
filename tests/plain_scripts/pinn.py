"""A physics-informed network for u'' = -u: Adam on batches of points, and then L-BFGS on all."""

import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
points = 3 * torch.rand(192, 1)


def residual(t):
    t = torch.cat([torch.zeros(1, 1), t]).requires_grad_()
    u = net(t)
    (du,) = torch.autograd.grad(u.sum(), t, create_graph=True)
    (ddu,) = torch.autograd.grad(du.sum(), t, create_graph=True)
    return (ddu + u).square().mean() + u[0, 0] ** 2 + (du[0, 0] - 1) ** 2


def error():
    net.eval()
    grid = torch.linspace(0, 3, 50)[:, None]
    with torch.no_grad():
        worst = (net(grid) - grid.sin()).abs().max().item()
    net.train()
    return worst


adam = torch.optim.Adam(net.parameters(), 0.01)
loader = DataLoader(points, 16, shuffle=True)
for epoch in range(2):
    for t in loader:
        adam.zero_grad()
        loss = residual(t)
        loss.backward()
        adam.step()
    print(f"Epoch {epoch}: error {error():.6f}")
print(f"Adam ended at {loss.item():.6f}")

lbfgs = torch.optim.LBFGS(net.parameters(), max_iter=5, line_search_fn="strong_wolfe")


def closure():
    lbfgs.zero_grad()
    value = residual(points)
    value.backward()
    return value


for turn in range(8):
    lbfgs.step(closure)
    print(f"Epoch {turn} of L-BFGS: error {error():.6f}")
