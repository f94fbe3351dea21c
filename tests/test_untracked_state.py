"""What a loop changes beyond its tracked state is either restored, or named in its own words."""

import re
import textwrap

import pytest
import torch

from in_process import attempt, differences
from utils.base.errors import UserError

SCRIPT = """
import collections, copy, itertools, logging, random, time
import numpy as np
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.drop, self.head = nn.Linear(3, 4), nn.Dropout(0.3), nn.Linear(4, 1)
        self.register_buffer("gain", torch.ones(()), persistent=False)
        self.register_buffer("mask", torch.zeros(4))

    def forward(self, x):
        hidden = (self.drop(self.body(x.to(self.body.weight.dtype))) + self.mask).sigmoid()
        self.shown = hidden.detach()
        return self.gain * self.head(hidden)

m = Net()
o = torch.optim.Adam(m.parameters(), 0.05)
state, more = {{}}, {{}}
{before}
for step in run.steps(12, m=m, o=o, state=state, **more):
    reach()
    extra = 0
{inside}
    loss = (m(torch.rand(5, 3)) + extra - 1).square().mean()
    loss.backward()
    o.step()
    o.zero_grad()
    run.log(loss=loss)
"""
SOUND = {
    "a layer's method kept by another": ("m.body.shortcut = m.head.forward", "pass"),
    "deep layers": ("for _ in range(20): m.head = nn.Sequential(m.head)", "pass"),
    "counter": ("count = 0", "count += 1; extra = count"),
    "late counter": ("best = 0", "best = step if step == 5 else best; extra = best"),
    "history": ("seen = []", "seen.append(random.random()); extra = sum(seen)"),
    "average": (
        "ema = {n: p.detach().clone() for n, p in m.named_parameters()}",
        "ema['head.bias'].data.lerp_(m.head.bias.data, 0.5); extra = ema['head.bias']",
    ),
    "generator": (
        "rng, own = np.random.default_rng(0), torch.Generator()",
        "extra = rng.normal() + torch.rand(1, generator=own)",
    ),
    "closure": (
        "def counter(n=0):\n    def up():\n        nonlocal n\n        n += 1\n        return n\n"
        "    return up\nup = counter()",
        "extra = up()",
    ),
    "own object": ("class T: n = 0\nt = T()", "t.n += 1; T.n += 2; extra = t.n + T.n"),
    "unfreezing": ("m.body.requires_grad_(False)", "if step == 5: m.body.requires_grad_(True)"),
    "mode": ("m.eval()", "if step == 5: m.train()"),
    "dtype": ("o = torch.optim.SGD(m.parameters(), 0.1)", "if step == 5: m.double()"),
    "dropout": ("", "if step == 5: m.drop.p = 0.8"),
    "unsaved buffer": ("", "m.gain *= 0.9"),
    "mask": ("", "if step == 5: m.mask[0] = float('-inf')"),
    "group alias": ("group = o.param_groups[0]", "group['lr'] *= 0.8"),
    "tensor rate": (
        "lr = torch.tensor(0.1); o = torch.optim.Adam(m.parameters(), lr)",
        "lr *= 0.8",
    ),
    "early gradients": ("m(torch.ones(3)).sum().backward()", ""),
    "alias": (
        "state.update(a=torch.zeros(1), b=torch.zeros(1))",
        "if step == 5: state['b'] = state['a']\nstate['a'] += 1; extra = state['b']",
    ),
    "swap": (
        "state.update(a=Net(), b=Net())",
        "state['a'], state['b'] = state['b'], state['a']; state['a'].head.bias.data += 1\n"
        "extra = state['a'].head.bias.item()",
    ),
    "new teacher": (
        "state['teacher'] = Net()",
        "if step == 5: state['teacher'] = copy.deepcopy(m).eval()\n"
        "extra = state['teacher'](torch.ones(3)).detach()",
    ),
    "temperature": (
        "t = nn.Parameter(torch.ones(1)); o = torch.optim.Adam([*m.parameters(), t], 0.05)",
        "extra = t",
    ),
    "added group": (
        "o = torch.optim.Adam(m.head.parameters(), 0.05)",
        "if step == 5: o.add_param_group({'params': m.body.parameters(), 'lr': 0.02})",
    ),
    "new weight": (
        "state['w'] = None",
        "if step == 2: state['w'] = nn.Parameter(torch.ones(1))\n"
        "if step > 2: extra = state['w'] + (state['w'].grad is not None and state['w'].grad)",
    ),
    "new table": (
        "",
        "state.setdefault('t', collections.defaultdict(int))[step] += 1; extra = len(state['t'])",
    ),
    "masked and transposed": (
        "",
        "if step == 2: state.update(a=np.ma.array([1., 9], mask=[0, 1]), b=np.ones((70, 2)).T)\n"
        "if step > 2: extra = state['a'].mean() + state['b'].flags.f_contiguous",
    ),
    "spawned": ("more['g'] = g = np.random.default_rng(0)", "extra = g.spawn(1)[0].normal()"),
    "lazy": (
        "m.body = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())\n"
        "m.body.weight = m.head.weight; o = torch.optim.Adam(m.parameters(), 0.05)",
        "",
    ),
    "bystanders": (
        "from tqdm import tqdm\nbar, began, net, frozen = tqdm(), time.time(), m, Net().eval()\n"
        "data, logger, dist = torch.rand(9, 3), logging.getLogger('mine'), None",
        "bar.update(); took = time.time() - began; began = time.time(); logger.debug(took)\n"
        "dist = torch.distributions.Normal(frozen(data).mean(), 1); extra = dist.sample()",
    ),
    "dataset": (
        "data = torch.utils.data.Subset(torch.utils.data.TensorDataset(torch.zeros(9)), [0])",
        "data.indices = [*data.indices, step % 9]; data.dataset.tensors[0][step % 9] += 1\n"
        "extra = sum(item for (item,) in data)",
    ),
    "kept distribution": ("", "m.policy = torch.distributions.Normal(m(torch.ones(3)), 1)"),
    "switch": (
        "torch.set_float32_matmul_precision('highest')",
        "torch.set_float32_matmul_precision('high') if step == 5 else 0\n"
        "torch.set_float32_matmul_precision('highest') if step == 11 else 0\n"
        "extra = len(torch.get_float32_matmul_precision())",
    ),
    "ignored": ("seen = iter(range(99)); run.ignore('seen')", "next(seen)"),
}
NAMED = {
    "scheduler": (
        "scheduler = torch.optim.lr_scheduler.StepLR(o, 5)",
        "o.step(); scheduler.step()",
    ),
    "ema": ("ema = torch.optim.swa_utils.AveragedModel(m)", "ema.update_parameters(m)"),
    "second": (
        "second = torch.optim.Adam(m.parameters())",
        "m(torch.ones(3)).backward(); second.step()",
    ),
    "batches": ("batches = itertools.cycle(torch.rand(5))", "extra = next(batches)"),
    'state["teacher"]': (
        "state['teacher'] = m",
        "if step == 5: state['teacher'] = copy.deepcopy(m)",
    ),
    "o": ("", "if step == 5: o = torch.optim.Adam(m.parameters(), 0.1)"),
    "m.body": ("", "if step == 5: m.body.weight.register_hook(torch.sign)"),
    "table": ("table = __import__('pandas').DataFrame({'w': [0.0]})", "table.loc[0, 'w'] += 1"),
    "kept": ("kept = None", "extra = len(kept or ()); kept = m.state_dict()"),
    "m.head": ("", "if step == 5: m.head = nn.Linear(4, 1)"),
    "cannot save state['late']": ("", "if step == 5: state['late'] = range(3)"),
}


def script(before, inside):
    return SCRIPT.format(before=before, inside=textwrap.indent(inside, "    "))


@pytest.mark.parametrize("habit", SOUND)
def test_a_common_habit_resumes_exactly_and_without_a_word(tmp_path, habit):
    text = script(*SOUND[habit])
    straight = attempt(text, tmp_path / "straight")
    attempt(text, tmp_path / "run", stop_at_step=7)
    attempt(text, tmp_path / "run", kill_at=4, checkpoint={"every_steps": 3})
    resumed = attempt(text, tmp_path / "run")
    assert (differences(straight, resumed), straight.warnings + resumed.warnings) == ([], [])
    assert resumed.start_step == 9 and resumed.record["attempts"][-1]["checked"]


@pytest.mark.parametrize("name", NAMED)
def test_what_would_be_lost_is_named_once_and_again_at_the_resume(tmp_path, name):
    text = script(*NAMED[name])
    stopped = attempt(text, tmp_path / "run", stop_at_step=7, checkpoint={"every_steps": 1})
    (finding,) = stopped.warnings
    assert re.match(rf"{re.escape(name)}[ :]", finding) and stopped.record["findings"] == [finding]
    resumed = attempt(text, tmp_path / "run")
    assert resumed.warnings == [f"this resume is not exact: {finding}"]
    assert resumed.record["attempts"][-1]["inexact"] == [finding]


def test_an_added_layer_is_named_and_so_is_the_reason_why_it_cannot_resume(tmp_path):
    text = script("", "if step == 5: m.more = nn.Linear(1, 1)")
    (finding,) = attempt(text, tmp_path / "run", stop_at_step=7).warnings
    with pytest.raises(UserError, match="m gains, loses or resizes a layer"):
        attempt(text, tmp_path / "run")
    assert "between two loops" in finding


def test_a_finding_comes_after_the_first_step_with_the_line_to_write(tmp_path):
    (finding,) = attempt(script(*NAMED["scheduler"]), tmp_path / "run", kill_at=2).warnings
    assert "run.steps(..., scheduler=scheduler)" in finding


def test_a_scheduler_that_steps_once_an_epoch_is_named_at_the_first_ones_end(tmp_path):
    text = """
import torch
m = torch.nn.Linear(1, 1)
o = torch.optim.SGD(m.parameters(), 0.1)
schedule = torch.optim.lr_scheduler.StepLR(o, 1)
loader = run.loader(torch.utils.data.DataLoader(torch.rand(3, 1)))
for epoch in run.epochs(5, m=m, o=o):
    for x in loader:
        reach()
        o.step()
    schedule.step()
"""
    assert not attempt(text, tmp_path / "a", kill_at=3).warnings
    assert attempt(text, tmp_path / "b", kill_at=4).warnings[0].startswith("schedule changes")


def test_a_tracked_name_that_is_bound_anew_is_carried_and_named(tmp_path):
    text = script("more['w'] = w = torch.ones(1)", "w = 0.9 * w; extra = w")
    straight = attempt(text, tmp_path / "straight")
    assert [line.split(",")[0] for line in straight.warnings] == ["w now names a new value"]
    attempt(text, tmp_path / "run", stop_at_step=7)
    resumed = attempt(text, tmp_path / "run")
    assert not differences(straight, resumed) and not resumed.warnings


def test_the_witness_catches_what_no_variable_shows(tmp_path):
    text = script("", "extra = random.SystemRandom().random()")
    attempt(text, tmp_path / "run", kill_at=6, checkpoint={"every_steps": 4})
    resumed = attempt(text, tmp_path / "run")
    assert "step 5 left m otherwise than before the stop" in resumed.warnings[0]
    assert resumed.record["attempts"][-1]["inexact"]
    attempt(text, tmp_path / "stopped", stop_at_step=4)
    resumed = attempt(text, tmp_path / "stopped")
    assert resumed.record["attempts"][-1]["checked"] is False
    assert any("was not checked" in line for line in resumed.said)


def test_an_optimizer_keeps_state_that_is_finer_than_its_weights():
    from utils.training.parallel import load_full_state

    weight = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    old, new = (torch.optim.SGD([weight], 0.1) for _ in range(2))
    old.state[weight]["master"] = torch.tensor([1.0001, 2.0])
    load_full_state(new, old.state_dict())
    assert torch.equal(new.state[weight]["master"], torch.tensor([1.0001, 2.0]))


def test_a_checksum_tells_a_permutation_and_a_last_bit():
    from utils.training.tensors import checksum

    order, weights = torch.arange(50_000), torch.ones(50_000, dtype=torch.bfloat16)
    assert checksum(order) != checksum(order.flip(0))
    assert checksum(weights) != checksum(weights.index_fill(0, torch.tensor(7), 1.01))


def test_a_dataset_with_a_generator_of_its_own_is_named(caplog):
    from utils.batching.batches import Batches

    class Own(torch.utils.data.Dataset):
        def __init__(self, draws):
            self.generator, self.draws = torch.Generator(), draws

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.rand(1, generator=self.generator if self.draws else None)

    for draws in (False, True):
        Batches(Own(draws), len, torch.device("cpu"), 2, workers=2, shuffle=True)
        assert ("repeat each other's draws" in caplog.text) == draws


@pytest.mark.parametrize(("momentum", "count"), [(0.9, 1), (0, 0)])
def test_an_optimizer_inside_another_is_named_if_it_has_a_state(tmp_path, momentum, count):
    text = f"""
import torch

class Wrapper(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {{}})
        self.base = torch.optim.SGD(self.param_groups, 0.1, momentum={momentum})

model = torch.nn.Linear(2, 1)
sam = Wrapper(model.parameters())
for _ in run.steps(3, model=model, sam=sam):
    model(torch.rand(2)).backward()
    sam.base.step()
"""
    warnings = attempt(text, tmp_path / "run").warnings
    assert [warning.partition(" that")[0] for warning in warnings] == [
        "sam.base has a state"
    ] * count
