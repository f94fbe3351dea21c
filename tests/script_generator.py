"""Seeded scripts with every kind of loader, to hold a run against the same script in plain Python.

Each ends by setting `result` from its weights, its scores and one more draw of each generator.
"""

import random
import textwrap
from typing import NamedTuple

from in_process import attempt

HEAD = """
import hashlib, itertools, random
import numpy as np
import torch
from torch.utils.data import *

torch.manual_seed({seed})
np.random.seed({seed})
random.seed({seed})
everyones = np.random.default_rng({seed})

class Items(Dataset):
    def __init__(self, size):
        self.size = size
        self.own = random.Random(size)
        self.shift = 0.0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.full((3,), index / 9 + self.shift) + {noise}, torch.tensor([index % 2.0])

class Stream(IterableDataset):
    def __init__(self, size):
        self.items = Items(size // 2)

    def __iter__(self):
        buffer = []
        for index in range(len(self.items)):
            buffer.append(self.items[index])
            if len(buffer) > 3:
                yield buffer.pop(random.randrange(4))
        yield from buffer

class Late(Sampler):
    def __len__(self):
        return 14

    def __iter__(self):
        return (np.random.randint(17) for _ in range(14))

class Eager(Late):
    def __iter__(self):
        return iter(torch.randperm(14).tolist())

class OneAhead(DataLoader):
    def __iter__(self):
        batches = super().__iter__()
        batch = next(batches)
        for following in batches:
            yield batch
            batch = following
        yield batch

class Forever:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler

class OneIterator(DataLoader):
    def __init__(self, data, **options):
        batches = BatchSampler(RandomSampler(data), 4, True)
        super().__init__(data, batch_sampler=Forever(batches), **options)
        self.iterator = super().__iter__()

    def __len__(self):
        return 4

    def __iter__(self):
        return (next(self.iterator) for _ in range(4))

class Collate:
    def __init__(self):
        self.dice = dict(mixing=np.random.RandomState(3))

    def __call__(self, items):
        x, y = default_collate(items) if isinstance(items, list) else items
        return x * self.dice["mixing"].rand(), y

def reseed(worker):
    np.random.seed(get_worker_info().seed % 1000)

def cycle(loader):
    while True:
        for batch in loader:
            yield batch

def learn(x, y):
    reach()
    loss = (model(x * {scale}) - y).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

def validate():
    with torch.no_grad():
        scores.append(sum(model(x).sum().item() for x, _ in val))

model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
state = dict(model=model, optimizer=optimizer)
scores = []
data = Items(17)
options = dict({options})
loader = run.loader({loader})
val = {val}
{before}
"""
END = """
validate()
last = [torch.rand(()).item(), np.random.rand(), random.random(), everyones.random()]
weights = [weight.tolist() for weight in model.parameters()]
result = hashlib.sha256(repr([weights, scores, last]).encode()).hexdigest()
print("result", result)
"""
NOISES = ["0", "torch.rand(3)", "np.random.rand() + random.random() + torch.rand(3)"]
NOISES += ["self.own.random()", "everyones.random()"]
SCALES = ["1", "np.random.beta(2, 2)", "random.uniform(1, 2)"]
LOADERS = [
    "DataLoader(data, 4, shuffle=True, **options)",
    "DataLoader(data, 3, shuffle=True, generator=torch.Generator().manual_seed(1), **options)",
    "DataLoader(data, 4, sampler=WeightedRandomSampler(torch.arange(17.0), 16), **options)",
    "DataLoader(data, 2, sampler=DistributedSampler(data, 2, 1), **options)",
    "DataLoader(data, batch_sampler=BatchSampler(RandomSampler(data), 4, True), **options)",
    "DataLoader(data, None, sampler=RandomSampler(data, True, 5), **options)",
    "DataLoader(data, 2, sampler=Late(), **options)",
    "DataLoader(data, 3, sampler=Eager(), **options)",
    "DataLoader(Stream(17), 2, **options)",
    "OneAhead(data, 4, shuffle=True, **options)",
    "OneIterator(data, **options)",
]
VALS = ["[data[0]]", "DataLoader(Items(5), 2, **options)"]
VALS += ["run.loader(DataLoader(Items(5), 2, shuffle=True, **options))"]
BEFORE = ["", "", "peek = next(iter(loader))", "mean = sum(x.mean() for x, _ in loader)"]
SET_EPOCH = "getattr(loader.sampler, 'set_epoch', id)(epoch)"
LOOPS = {
    "epochs": f"""
        for epoch in run.epochs(range(3), **state):
            {SET_EPOCH}
            strength = 1 + torch.rand(())
            if not loader.persistent_workers and not isinstance(loader, OneIterator):
                data.shift += 0.1
            for number, (x, y) in enumerate(loader):
                learn(x * strength + number, y)
            validate()
        """,
    "epochs that are left early": f"""
        for epoch in run.epochs(range(3), **state):
            {SET_EPOCH}
            for number, (x, y) in enumerate(loader):
                learn(x, y)
                if number == epoch + 1:
                    break
        """,
    "next": """
        it = iter(loader)
        for step in run.steps(11, **state):
            try:
                x, y = next(it)
            except StopIteration:
                it = iter(loader)
                x, y = next(it)
            learn(x, y)
            if step % 4 == 0:
                validate()
        """,
    "cycle": """
        endless = cycle(loader)
        for step in run.steps(11, **state):
            learn(*next(endless))
        """,
    "cycle, a batch ahead": """
        endless = cycle(loader)
        x, y = next(endless)
        for step in run.steps(11, **state):
            learn(x, y)
            x, y = next(endless)
        """,
    "a pass for each step": """
        for step in run.steps(5, **state):
            learn(*next(iter(loader)))
        """,
}


class Script(NamedTuple):
    text: str
    choices: dict[str, str]


def generate(seed):
    choose = random.Random(seed).choice
    workers = choose([0, 0, 1, 2, 3])
    options = [f"num_workers={workers}", choose(["collate_fn=None", "collate_fn=Collate()"])]
    if workers:
        options += [choose(["persistent_workers=True", "prefetch_factor=1"])]
        options += [choose(["worker_init_fn=reseed", "pin_memory=False"])]
    tables = {"noise": NOISES, "scale": SCALES, "loader": LOADERS, "val": VALS, "before": BEFORE}
    choices = {name: choose(table) for name, table in tables.items()}
    choices["options"] = ", ".join(options)
    loops = [choose([*LOOPS]) for _ in range(choose([1, 1, 2]))]
    body = "validate()\n".join(textwrap.dedent(LOOPS[name]) for name in loops)
    return Script(HEAD.format(seed=seed, **choices) + body + END, choices | {"loops": str(loops)})


class _NoRun:
    """The script with its three lines taken out."""

    def loader(self, loader):
        return loader

    def epochs(self, total, **state):
        return total

    def steps(self, total, **state):
        return range(1, total + 1)


def _result_in(variables):
    """The variables are cleared, since a loader that the collector finds waits for its workers."""
    result = variables.get("result")
    variables.clear()
    return result


def plain_result(text):
    variables = {"__name__": "__main__", "run": _NoRun(), "reach": lambda: None}
    exec(text, variables)
    return _result_in(variables)


def problems(seed, folder):
    """How the script differs from plain Python under a run: straight, and stopped three times."""
    text = generate(seed).text
    folder.mkdir(parents=True)
    wanted = plain_result(text)
    straight = attempt(text, folder / "straight")
    found = [] if _result_in(straight.variables) == wanted else ["a straight run differs"]
    dice = random.Random(seed)
    warnings = straight.warnings
    for _ in range(3):
        stop = {dice.choice(["kill_at", "signal_at"]): dice.randint(1, straight.reached // 2)}
        stopped = attempt(text, folder / "run", checkpoint={"every_steps": 2}, **stop)
        _result_in(stopped.variables)
        warnings += stopped.warnings
    resumed = attempt(text, folder / "run")
    if _result_in(resumed.variables) != wanted:
        starts = [one["start_step"] for one in resumed.record["attempts"]]
        found.append(f"a run that went on from steps {starts} differs")
    return found + sorted({*warnings, *resumed.warnings})
