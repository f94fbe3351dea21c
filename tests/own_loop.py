"""Copied into test projects as walk.py: a loop with no dataset, and with every kind of state."""

from utils import experiment  # isort: skip

import random
from collections import deque, namedtuple

import numpy as np
import torch

from faults import reach
from utils.training.distributed import get_rank

Move = namedtuple("Move", "place size")


@experiment("walk")
def train(cfg, run):
    net = torch.nn.Linear(3, 1)
    sgd = torch.optim.SGD(net.parameters(), cfg.rate, momentum=0.5)
    own = np.random.default_rng(get_rank())
    visits = np.zeros(100, np.int32)
    state = {"baseline": 0.0, "visits": visits, "moves": deque(maxlen=5), "place": np.zeros(3)}
    history = []
    run.report("before", {"bias": net.bias})
    run.save_text("note", f"bias {net.bias.item()}")
    for step in run.steps(cfg.max_steps, net=net, sgd=sgd, own=own, data=state, history=history):
        action = reach("train")
        state["place"] = 0.5 * state["place"] + own.normal(size=3) + np.random.rand()
        error = (net(torch.tensor(state["place"]).float() + torch.rand(3)) - 1).square().sum()
        sgd.zero_grad()
        (error * (float("nan") if action == "nan" else 0.1)).backward()
        sgd.step()
        state["baseline"] = 0.9 * state["baseline"] + np.float64(error.item())
        state["moves"].append(Move(state["place"], random.random()))
        visits[own.integers(100)] += 1
        history.append(step)
        run.log(error=error * (float("nan") if action == "nan" else 1), baseline=state["baseline"])
        run.log(oldest=state["moves"][0].size, spread=visits @ np.arange(100), seen=len(history))
        if run.every(6):
            run.save_image("grid/all", torch.rand(5, 3, 4, 4))
            run.save_text("note", f"<b>{step}</b> {state['baseline']}")
            run.report("val", {"error": error})
    reach("eval")
    run.report("after", {"luck": torch.rand(())})


if __name__ == "__main__":
    train()
