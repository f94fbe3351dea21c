"""What a loop changes beyond its tracked state is either restored, or stops the resume by name."""

import textwrap
import time
import zlib
from unittest import mock

import pytest
import torch

from in_process import attempt, differences
from utils.base.errors import CannotResume, UserError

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
    "scheduler": ("decay = torch.optim.lr_scheduler.StepLR(o, 5)", "o.step(); decay.step()"),
    "averaged model": (
        "ema = torch.optim.swa_utils.AveragedModel(m)",
        "ema.update_parameters(m); extra = ema.module.head.bias.item()",
    ),
    "second optimizer": (
        "second = torch.optim.Adam(m.parameters())",
        "m(torch.ones(3)).backward(); second.step()",
    ),
    "optimizer inside another": (
        "class Outer(torch.optim.Optimizer):\n    def __init__(self, weights):\n"
        "        super().__init__(weights, {})\n"
        "        self.base = torch.optim.SGD(self.param_groups, 0.1, momentum=0.9)\n"
        "more['sam'] = sam = Outer(m.parameters())",
        "m(torch.ones(3)).backward(); sam.base.step()",
    ),
    "table": (
        "table = __import__('pandas').DataFrame({'w': [0.0]})",
        "table.loc[0, 'w'] += 1; extra = table.w[0]",
    ),
    "views of the weights": (
        "kept = None",
        "extra = kept['head.bias'].item() if kept else 0; kept = kept or m.state_dict()",
    ),
    "copy of the best": (
        "best = None",
        "best = copy.deepcopy(m) if step == 2 else best\n"
        "extra = best.head.bias.item() if best else 0",
    ),
    "replaced layer": ("", "if step == 5: m.head = nn.Linear(4, 1)"),
    "edited data": (
        "table = __import__('readers.data').data.Arrays(torch.ones(9, 2), torch.ones(9))",
        "table.inputs[step % 9] += step; extra = table.inputs.mean()",
    ),
    "late scheduler": (
        "decay = None",
        "if step == 5: decay = torch.optim.lr_scheduler.StepLR(o, 1, 0.5)\n"
        "if step > 5: decay.step()",
    ),
    "late entry": ("", "state.setdefault('late', [step]).append(1); extra = len(state['late'])"),
    "older scaler": (
        "from torch.cuda.amp import GradScaler\nscaler = GradScaler.__new__(GradScaler)\n"
        "vars(scaler).update(vars(torch.amp.GradScaler('cpu', 1.0, growth_interval=1)))",
        "scaler.scale(m(torch.ones(3))).backward(); scaler.step(o); scaler.update()\n"
        "extra = scaler.get_scale() / 1e4",
    ),
    "collator's generator": (
        "class Mask:\n    rng = np.random.RandomState(0)\n"
        "    def __call__(self, items): return self.rng.rand()\n"
        "loader = torch.utils.data.DataLoader(range(3), collate_fn=Mask())",
        "extra = next(iter(loader))",
    ),
    "environment": (
        "env = __import__('gymnasium').make('CartPole-v1'); env.reset(seed=1)",
        "seen, _, over, *_ = env.step(step % 2); extra = float(seen[0]); over and env.reset()",
    ),
    "settings of OmegaConf's": (
        "conf = __import__('omegaconf').OmegaConf.create({'loss': {'weight': 1.0}})",
        "conf.loss.weight *= 0.9; extra = conf.loss.weight",
    ),
}
NAMED = {
    "batches": (
        "batches = itertools.cycle(torch.utils.data.DataLoader(torch.rand(50)))",
        "extra = next(batches)",
    ),
    "m.body": ("", "if step == 5: m.body.weight.register_hook(torch.sign)"),
    "decay": (
        "decay = None",
        "if step == 5: decay = torch.optim.lr_scheduler.LambdaLR(o, lambda n: 0.5)",
    ),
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
def test_what_would_be_lost_is_said_once_and_stops_the_resume(tmp_path, name, monkeypatch):
    text = script(*NAMED[name])
    stopped = attempt(text, tmp_path / "run", stop_at_step=7, checkpoint={"every_steps": 1})
    (finding,) = stopped.warnings
    assert finding.startswith(f"a resume of this run would stop: {name} ")
    with pytest.raises(CannotResume) as stop:
        attempt(text, tmp_path / "run")
    assert finding.endswith(*stop.value.reasons) and stopped.record["status"] == "interrupted"
    monkeypatch.setenv("INEXACT_RESUME", "1")
    resumed = attempt(text, tmp_path / "run")
    assert resumed.status == "finished"
    assert resumed.record["attempts"][-1]["inexact"][:1] == stop.value.reasons


def test_a_finding_comes_after_the_first_step(tmp_path):
    (finding,) = attempt(script(*NAMED["batches"]), tmp_path / "run", kill_at=2).warnings
    assert "as in batches = iter(loader)" in finding


def test_a_later_finding_comes_within_the_first_minute(tmp_path):
    text = script(*NAMED["m.body"]).replace("reach()", "reach(); time.skipped += 10")
    clock = mock.patch("utils.state.audit.time", monotonic=lambda: time.skipped)
    with mock.patch.object(time, "skipped", 0, create=True), clock:
        assert "gains or loses a hook" in attempt(text, tmp_path / "run", kill_at=7).warnings[0]


def test_an_unsaved_value_stops_a_resume_only_if_it_is_used(tmp_path):
    made = "if step == 2: big = torch.zeros(9 << 20)\n"
    for name, use in (("unused", ""), ("used", "if step == 10: extra = big.sum()")):
        assert not attempt(script("", made + use), tmp_path / name, stop_at_step=7).warnings
    assert (tmp_path / "used/checkpoints/last.pt").stat().st_size < 1 << 20
    assert attempt(script("", made), tmp_path / "unused").status == "finished"
    with pytest.raises(CannotResume, match="the script has used big,"):
        attempt(script("", made + "if step == 10: extra = big.sum()"), tmp_path / "used")


def test_a_graph_that_is_pending_over_a_stop_is_not_dropped_in_silence(tmp_path):
    text = script("held = 0", "held = held + m(torch.ones(3)).sum()")
    text = text.replace("    o.step()\n", "") + "held.backward()"
    attempt(text, tmp_path / "run", stop_at_step=7)
    with pytest.raises(UserError, match="a tensor from before the stop"):
        attempt(text, tmp_path / "run")


def test_no_secret_of_the_scripts_reaches_a_checkpoint(tmp_path):
    token = "hf_" + "aB3" * 12
    text = script(f"word = 'open-sesame-77'; token = {token!r}", "header = {'key': token + ''}")
    entry = attempt(text, tmp_path / "run").load()["run.variables"]
    stored = [entry["pickle"].numpy().tobytes(), zlib.decompress(entry["set_up"].numpy())]
    assert b"header" in zlib.decompress(entry["list"].numpy())
    assert not [data for data in stored if token.encode() in data or b"sesame" in data]


def test_a_tracked_name_that_is_bound_anew_is_carried_and_named(tmp_path):
    text = script("more['w'] = w = torch.ones(1)", "w = 0.9 * w; extra = w")
    straight = attempt(text, tmp_path / "straight")
    assert [line.split(",")[0] for line in straight.warnings] == ["w now names a new value"]
    attempt(text, tmp_path / "run", stop_at_step=7)
    resumed = attempt(text, tmp_path / "run")
    assert not differences(straight, resumed) and not resumed.warnings


@pytest.mark.parametrize(
    "stop",
    [{"kill_at": 6, "checkpoint": {"every_steps": 4}}, {"signal_at": 4}, {"stop_at_step": 4}],
)
def test_the_witness_catches_what_no_variable_shows(tmp_path, stop):
    text = script("", "extra = random.SystemRandom().random()")
    stopped = attempt(text, tmp_path / "run", **stop)
    rows = stopped.rows
    with pytest.raises(CannotResume, match=r"step 5 did not repeat .* \(in m, o\)"):
        attempt(text, tmp_path / "run")
    assert (stopped.rows, stopped.record["saved_step"]) == (rows, 4)


def test_the_step_after_a_signal_records_nothing(tmp_path):
    text = script("", "run.report('val', {'at': step}); run.save_text('note', 'x')")
    stopped = attempt(text, tmp_path / "run", signal_at=4)
    assert stopped.reached == 5 and stopped.record["step"] == stopped.rows[-1]["step"] == 4
    assert len([*stopped.folder.glob("media/*")]) == 4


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
