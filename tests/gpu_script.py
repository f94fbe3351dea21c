"""A script in the style of --habit, which trains on the card and prints its last weights."""

import argparse
import copy
import hashlib

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from utils import get_run

parser = argparse.ArgumentParser()
parser.add_argument("--habit")
habit = parser.parse_args().habit
torch.manual_seed(1)
torch.backends.cudnn.deterministic = True
device = torch.device("cuda")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.Dropout())
        self.rnn = nn.LSTM(8, 8, 2, batch_first=True, dropout=0.5 * (habit == "rnn_dropout"))
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.rnn(self.front(x))[0][:, -1])


model = Net().to(device)
average = copy.deepcopy(model)
adam = torch.optim.Adam(model.parameters(), 0.01, fused=habit == "fused")
scaler = torch.amp.GradScaler(enabled=habit == "amp", growth_interval=3)
own = torch.Generator(device).manual_seed(2)
data = TensorDataset(torch.rand(64, 4, 8, device=device if habit == "data_on_card" else "cpu"))
options = {"num_workers": 2, "pin_memory": True} if habit == "workers" else {}
loader = get_run().loader(DataLoader(data, 8, shuffle=True, **options))
total = torch.zeros((), device=device)
side_stream = torch.cuda.Stream()
for _ in get_run().epochs(3, model=model):
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    began.record()
    for (x,) in loader:
        x = x.to(device, non_blocking=True) + torch.rand(8, device=device, generator=own)
        with torch.autocast(device.type, enabled=habit == "amp"):
            loss = model(x).square().mean()
        scaler.scale(loss).backward()
        scaler.step(adam)
        scaler.update()
        adam.zero_grad()
        total += loss.detach()
        with torch.no_grad():
            for kept, weight in zip(average.parameters(), model.parameters(), strict=True):
                kept.lerp_(weight, 0.1)
    ended.record()
    side_stream.synchronize()
    ended.synchronize()
    print(f"the epoch took {began.elapsed_time(ended):.1f} ms")
numbers = [total, *model.state_dict().values(), *average.parameters()]
print("result", hashlib.sha256(str([one.tolist() for one in numbers]).encode()).hexdigest())
