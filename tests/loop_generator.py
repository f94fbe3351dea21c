"""Seeded training scripts made of small habits, and a judge of how each one survives its stops.

The rule: after any stops, extension or fork, the weights, rows, files and printed result are those
of a straight run, or else the resume stops and names the cause. A whole script is never stopped.
"""

import ast
import random
import re
import traceback
import warnings
from dataclasses import dataclass
from string import Template
from textwrap import indent

from in_process import attempt, copy_as_a_fork, differences, files_of
from utils.base.errors import CannotResume

KINDS = ("exact", "stopped", "silent", "falsely stopped")
STORIES = ("stops", "stops", "stops", "extension", "fork")
STEPS = 12  # in three epochs of four


@dataclass(frozen=True)
class Habit:
    """Lines for the slots of a script. Whatever is state must reach the rows or the weights."""

    name: str
    culprit: str = ""  # what a stop must name; empty if the script is whole
    only_in: str = ""  # the story in which it is a culprit, if not in all
    warns_of: str = ""  # what a warning may name, although the script is whole
    claims: str = ""  # habits that share one of these words are never combined
    model: str = ""  # before the optimizer is made
    setup: str = ""  # before the loop
    track: str = ""  # arguments of run.steps or run.epochs
    top: str = ""  # at the top of each step
    once: str = ""  # at the top of one random step
    data: str = ""  # may change x
    loss: str = ""  # may change the loss
    after: str = ""  # after the update
    epoch: str = ""  # after each fourth step
    leave: str = ""  # the last lines inside the last loop
    end: str = ""  # after the loop


HEAD = """\
import collections, copy, csv, dataclasses, datetime, functools, io, itertools, json, logging, math
import os, pathlib, random, shutil, tempfile, time, types
import numpy as np
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler, swa_utils
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(3, 8), nn.Identity(), nn.Identity()
        self.blocks, self.head = nn.Sequential(), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.blocks(self.drop(self.norm(self.first(x)).tanh())))

@torch.no_grad()
def score(net):
    return (net.head(net.first(torch.eye(3)).tanh()) - 0.5).square().mean()

"""
STEP = """\
reach()
$data
loss = (net(x) - x.sum(1, keepdim=True).sin()).square().mean()
loss = loss * (cfg.gain if run.step > cfg.since else 1)
$loss
$update
run.log(loss=loss)
$after
"""
STEPS_BODY = """\
    $top
    x = torch.randn(6, 3)
    $step
    if run.step % 4 == 0:
        $epoch
        reach()
"""
EPOCH_END = """\
    $epoch
    reach()
"""
DATA = "DataLoader(TensorDataset(torch.randn(24, 3)), 6, shuffle=True)"
LOOPS = {
    "steps": "for turn in run.steps(cfg.length, $track):\n" + STEPS_BODY,
    "steps in tqdm": "for turn in tqdm(run.steps(cfg.length, $track), file=io.StringIO()):\n"
    + STEPS_BODY,
    "steps of a range": "for turn in run.steps(range(cfg.length), $track):\n" + STEPS_BODY,
    "unknown length": "for turn in run.steps(math.inf, $track):\n"
    + STEPS_BODY
    + "    if turn == 12:\n        break\n",
    "two phases": "for turn in run.steps(5, $track):\n"
    + STEPS_BODY
    + 'run.report("between", {"loss": loss, "luck": torch.rand(())})\n'
    + "for turn in run.steps(cfg.length - 5, $track):\n"
    + STEPS_BODY,
    "epochs of a plain loader": f"batches = {DATA}\n"
    + "for turn in run.epochs(cfg.length, $track):\n    $top\n"
    + "    for (x,) in batches:\n        $step\n"
    + "    if turn % 4 == 0:\n        $epoch\n        reach()\n",
    "epochs of run.loader": f"batches = run.loader({DATA})\n"
    + "for turn in run.epochs(cfg.length // 4, $track):\n"
    + "    for (x,) in batches:\n        $top\n        $step\n"
    + EPOCH_END,
    "endless epochs of numbered batches": f"batches = run.loader({DATA})\n"
    + "for turn in run.epochs(itertools.count(), $track):\n    epoch_sum = 0\n"
    + "    for number, (x,) in enumerate(batches):\n        $top\n        $step\n"
    + "        epoch_sum += loss.item() * (1 + number)\n"
    + '    run.report("epoch", {"sum": epoch_sum})\n'
    + EPOCH_END
    + "    if turn == 2:\n        break\n",
}
SCOPES = ("globals", "all in a function", "the loop in a function")
OPTIMIZERS = {
    "SGD": "SGD(net.parameters(), 0.03, momentum=0.8)",
    "Adam": "Adam(net.parameters(), 0.02)",
    "AdamW": "AdamW(net.parameters(), 0.02, amsgrad=True)",
    "RMSprop": "RMSprop(net.parameters(), 0.005, momentum=0.5)",
}
UPDATES = {
    "cleared first": "opt.zero_grad()\nloss.backward()\nopt.step()",
    "cleared last": "loss.backward()\nopt.step()\nopt.zero_grad()",
    "zeroed": "loss.backward()\nopt.step()\nopt.zero_grad(set_to_none=False)",
    "pending gradients": "loss.backward()\nif run.step % 3 == 0:\n"
    "    opt.step()\n    opt.zero_grad()",
}


def with_and_without(name, variable, is_rebound=False, claims="", **slots):
    """A habit with its variable passed to the loop, and with it forgotten.

    To rebind a tracked name gets a warning, since best.pt holds the first object.
    """
    slots["claims"] = f"{claims} {variable}"
    warned = {"warns_of": variable} if is_rebound else {}
    return [
        Habit(name, track=f"{variable}={variable}", **warned, **slots),
        Habit(f"{name}, forgotten", **slots),
    ]


DROPOUT = "net.drop = nn.Dropout(0.3)"
BLEND = """\
with torch.no_grad():
    for slow, fast in zip(ema.parameters(), net.first.parameters()):
        slow.lerp_(fast, 0.3)
    run.log(ema=ema(x).mean())"""
METER = """\
class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def add(self, value):
        self.total, self.count = self.total + value, self.count + 1

meter = Meter()"""
ENDLESS = """\
def endless():
    for size in itertools.count():
        yield size / 20

sizes = endless()"""

# fmt: off
STATE = [
    Habit("BatchNorm", model="net.norm = nn.BatchNorm1d(8)",
          after="run.log(running=net.norm.running_mean.sum())"),
    Habit("dropout", claims="drop", model=DROPOUT),
    *with_and_without("schedule by step", "decay", claims="rate",
                      setup="decay = lr_scheduler.CosineAnnealingLR(opt, 60)",
                      after="decay.step()"),
    *with_and_without("schedule by epoch", "stairs", claims="rate",
                      setup="stairs = lr_scheduler.StepLR(opt, 2, 0.5)", epoch="stairs.step()"),
    *with_and_without("schedule by a lambda", "warmup", claims="rate",
                      setup="warmup = lr_scheduler.LambdaLR(opt, lambda n: 1 - 0.8 ** (n + 1))",
                      after="warmup.step()"),
    *with_and_without("schedule by plateau", "plateau", claims="rate",
                      setup="plateau = lr_scheduler.ReduceLROnPlateau(opt, factor=0.8, patience=1)",
                      after="plateau.step(loss.item())"),
    *with_and_without("EMA", "ema", setup="ema = copy.deepcopy(net.first).requires_grad_(False)",
                      after=BLEND),
    *with_and_without("averaged model", "swa", setup="swa = swa_utils.AveragedModel(net.first)",
                      after="swa.update_parameters(net.first)\nrun.log(swa=swa(x).mean())"),
    *with_and_without("normalizer", "whiten", setup="whiten = nn.BatchNorm1d(3, affine=False)",
                      data="x = whiten(x) + whiten.running_mean"),
    *with_and_without("second optimizer", "critic_opt",
                      setup="net.critic = nn.Linear(3, 1)\n"
                            "critic_opt = Adam(net.critic.parameters(), 0.05)",
                      after="critic_opt.zero_grad()\nnet.critic(x.detach()).square().mean()"
                            ".backward()\ncritic_opt.step()"),
    *with_and_without("loss scaler", "scaler",
                      setup='scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=3)\n'
                            "net.knob = nn.Parameter(torch.ones(()))\n"
                            "knob_opt = SGD([net.knob], 0.1)",
                      after="knob_opt.zero_grad()\nscaler.scale(net.knob.square()).backward()\n"
                            "scaler.step(knob_opt)\nscaler.update()\n"
                            "run.log(scale=scaler.get_scale())"),
    *with_and_without("torch generator", "noise",
                      setup="noise = torch.Generator().manual_seed(1)",
                      data="x = x + 0.1 * torch.randn(3, generator=noise)"),
    *with_and_without("NumPy generator", "rng", setup="rng = np.random.default_rng(1)",
                      data="x = x + 0.1 * rng.normal()"),
    *with_and_without("Python generator", "dice", setup="dice = random.Random(1)",
                      data="x = x + 0.1 * dice.random()"),
    *with_and_without("spawned generators", "parent",
                      setup="parent = np.random.default_rng(2)",
                      data="x = x + 0.1 * parent.spawn(1)[0].normal()"),
    *with_and_without("running tensor", "center", setup="center = torch.zeros(3)",
                      data="center.lerp_(x.detach().mean(0), 0.3)\nx = x - center"),
    *with_and_without("array", "visits", setup="visits = np.zeros((2, 3)).T",
                      after="visits[run.step % 3] += loss.item()\nrun.log(visits=visits.sum())"),
    *with_and_without("dict of counts", "counts",
                      setup="counts = collections.defaultdict(int)",
                      after="counts[run.step % 5] += 1\nrun.log(counts=sum(counts.values()))"),
    *with_and_without("replay buffer", "replay", setup="replay = collections.deque(maxlen=3)",
                      data="replay.append(x.detach())\nx = x + 0.2 * random.choice(replay)"),
    *with_and_without("history", "history", setup="history = []",
                      after="history.append(loss.item())\nrun.log(median=np.median(history))"),
    *with_and_without("rebound list", "recent", is_rebound=True, setup="recent = []",
                      after="recent = [*recent[-3:], loss.item()]\nrun.log(recent=sum(recent))"),
    *with_and_without("rebound tensor", "shift", is_rebound=True,
                      setup="shift = torch.zeros(3)",
                      data="shift = shift - 0.1 * x.detach().mean(0)\nx = x + shift"),
    *with_and_without("temperature", "heat", claims="rate",
                      setup="heat = nn.Parameter(torch.ones(()))\n"
                            'opt.add_param_group({"params": [heat]})',
                      loss="loss = loss * heat.square() + (heat - 1).square()"),
    Habit("global generators", data="x = x + 0.1 * (random.random() - np.random.rand())"),
    Habit("counter", setup="seen = 0", loss="seen += 1\nloss = loss * (1 + 1 / seen)"),
    Habit("running sum", setup="total = 0", after="total += loss.detach()",
          epoch='run.report("sum", {"total": total})\ntotal = 0'),
    Habit("lowest loss", setup="lowest = math.inf",
          after="lowest = min(lowest, loss.item())\nrun.log(lowest=lowest)"),
    Habit("hidden state", setup="hidden = None",
          data="x = x if hidden is None else x + 0.3 * hidden\nhidden = x.detach()"),
    Habit("set", setup="known = set()",
          after="known.add(random.randrange(30))\nrun.log(known=sum(known))"),
    Habit("meter", setup=METER,
          after="meter.add(loss.item())\nrun.log(mean=meter.total / meter.count)"),
    Habit("namespace", setup="args = types.SimpleNamespace(weight=1.0)",
          loss="args.weight *= 0.95\nloss = loss * args.weight"),
    Habit("attribute of a module", model="net.calls = 0",
          loss="net.calls += 1\nloss = loss * (1 + 1 / net.calls)"),
    Habit("variable born in the loop", once="anchor = net.first.bias.detach().clone()",
          loss="if run.step >= $at:\n    loss = loss + (net.first.bias - anchor).square().sum()"),
    Habit("backward before the loop", setup="net(torch.eye(3)).sum().backward()"),
    Habit("iterator over a loader", "stream", setup=f"stream = itertools.cycle({DATA})",
          data="x = x + 0.3 * next(stream)[0]"),
    Habit("iterator over a list", setup="scales = iter([n / 50 for n in range(50)])",
          data="x = x + next(scales)"),
    Habit("generator function with a for", "sizes", setup=ENDLESS, data="x = x + next(sizes)"),
    Habit("generator function with a while", data="x = x + next(ramp)",
          setup="def rising(n=0):\n    while True:\n        n += 1\n        yield n / 30\n"
                "ramp = rising()"),
    Habit("counter in an except block", setup="failures = 0",
          loss="try:\n    1 / (run.step % 3)\nexcept ZeroDivisionError:\n    failures += 1\n"
               "    loss = loss * failures"),
    Habit("attribute of a function", data="x = warm(x)",
          setup="def warm(x, seen=[]):\n    warm.calls += 1\n    seen.append(1)\n"
                "    return x * warm.calls / (3 + len(seen))\nwarm.calls = 0"),
    Habit("generator in a partial", data="x = x + 0.1 * jitter()",
          setup="jitter = functools.partial(lambda own: own.random(), random.Random(4))"),
    Habit("sparse changes", setup="tally = np.zeros(300_000)",
          after="tally[1 + 997 * run.step] += 1\nrun.log(tally=tally.sum())"),
    Habit("records of a class",
          setup="@dataclasses.dataclass\nclass Row:\n    loss: float\n\nlog = []",
          after="log.append(Row(loss.item()))\nrun.log(first=log[0].loss)"),
    Habit("countdown", "left", "extension", setup="left = cfg.length",
          loss="loss = loss * left / cfg.length\nleft -= 1"),
    Habit("decayed setting", "weight", "fork", setup="weight = cfg.decayed",
          loss="weight *= 0.9\nloss = loss * weight"),
    Habit("setting worked out anew", setup="scale = cfg.gain + cfg.length",
          loss="scale = 1 + 1 / run.step\nloss = loss * scale"),
    Habit("unseeded split", "picked", setup="picked = np.random.default_rng().permutation(40)",
          data="x = x + 0 * picked[0]"),
]
CHANGES = [
    Habit("unfreezing", claims="frozen", setup="net.first.requires_grad_(False)",
          once="net.first.requires_grad_(True)"),
    Habit("freezing", claims="frozen", once="net.first.requires_grad_(False)"),
    Habit("eval mode from some step", claims="drop", model=DROPOUT, once="net.drop.eval()"),
    Habit("starts in eval mode", claims="drop", model=DROPOUT + "\nnet.eval()",
          epoch="net.train()"),
    Habit("dropout.p", claims="drop", model=DROPOUT, once="net.drop.p = 0.6"),
    Habit("dtype", setup="net.side = nn.Linear(3, 3).requires_grad_(False)",
          once="net.side.bfloat16()", data="x = x + net.side(x.to(net.side.bias.dtype)).float()"),
    Habit("non-persistent buffer",
          model='net.register_buffer("drift", torch.zeros(3), persistent=False)',
          data="net.drift += 0.1 * x.detach().mean(0)\nx = x + net.drift"),
    Habit("mask buffer", model='net.register_buffer("mask", torch.zeros(3))',
          once="net.mask[0] = -math.inf", data="x = x * net.mask.softmax(0) * 3"),
    Habit("rate through an alias", claims="rate", setup="group = opt.param_groups[0]",
          after='group["lr"] *= 0.95'),
    Habit("rate by hand", claims="rate",
          once='for settings in opt.param_groups:\n    settings["lr"] /= 3'),
    Habit("added group", claims="rate", setup="adapter = nn.Linear(3, 3)", track="adapter=adapter",
          once='adapter.zero_grad()\nopt.add_param_group({"params": adapter.parameters()})',
          data="x = x + 0.3 * adapter(x)"),
    Habit("alias within a tracked dict", track="pair=pair",
          setup='pair = {"old": torch.zeros(3), "new": torch.ones(3)}',
          once='pair["old"] = pair["new"]', data='pair["new"].mul_(0.9)\nx = x + pair["old"]'),
    Habit("alias of a weight", setup="bias = net.first.bias.data", after="bias.mul_(0.95)"),
    Habit("alias of a tracked list", setup='book = {"losses": []}\nlosses = book["losses"]',
          track="book=book", after='losses.append(loss.item())\nrun.log(book=sum(book["losses"]))'),
    Habit("target network", setup="target = copy.deepcopy(net.first)", track="target=target",
          epoch="target.load_state_dict(net.first.state_dict())",
          after="run.log(target=target(x).mean())"),
    Habit("replaced optimizer", warns_of="opt", claims="rate fork",
          once="opt = Adam(net.parameters(), 0.005)"),
    Habit("replaced module", warns_of="snapshot", setup="snapshot = copy.deepcopy(net.first)",
          track="snapshot=snapshot", once="snapshot = copy.deepcopy(net.first)",
          after="run.log(snapshot=snapshot(x).mean())"),
    Habit("replacement in a tracked dict", setup='parts = {"teacher": net.first}',
          track="parts=parts", once='parts["teacher"] = copy.deepcopy(net.first)',
          after='run.log(teacher=parts["teacher"](x).mean())'),
    Habit("swap in a tracked dict", track="players=players",
          setup='players = {"a": nn.Linear(3, 3), "b": nn.Linear(3, 3)}\nfavorite = players["a"]',
          once='players["a"], players["b"] = players["b"], players["a"]',
          data='x = x + (players["a"](x) - 0.5 * favorite(x)).detach()'),
    Habit("added layer", claims="val", once="net.blocks.append(nn.Linear(8, 8))"),
    Habit("added layer without weights", once="net.blocks.append(nn.Softsign())"),
    Habit("replaced layer", claims="drop", once="net.drop = nn.Dropout(0.5)"),
    Habit("added hook", "net.head", once="net.head.register_forward_hook(lambda _, x, y: y / 2)"),
    Habit("module born in the loop", once="late = copy.deepcopy(net.first)",
          after="if run.step >= $at:\n    run.log(late=late(x).mean())"),
]
BYSTANDERS = [
    Habit("timer", setup="began, spent = time.time(), []",
          after="spent.append(time.time() - began)\nbegan = time.time()"),
    Habit("progress bar", setup="bar = tqdm(total=99, file=io.StringIO())",
          after="bar.update()\nbar.set_postfix(loss=loss.item())"),
    Habit("logger", setup='logger = logging.getLogger("script")',
          after='logger.info("loss %.3f", loss.item())'),
    Habit("open file", setup='notes = open(run.path / "notes.txt", "a")',
          after="print(run.step, file=notes)", end="notes.close()"),
    Habit("frozen model", setup="encoder = nn.Linear(3, 3).requires_grad_(False).eval()",
          data="x = x + encoder(x)"),
    Habit("criterion", setup="criterion = nn.L1Loss()",
          loss="loss = loss + 0.1 * criterion(net(x), x[:, :1])"),
    Habit("data", setup="table = torch.randn(50, 3)",
          data="picks = torch.randint(50, (6,))\nx = x + table[picks]"),
    Habit("aliases", setup="layer, weights = net.first, list(net.parameters())",
          loss="loss = loss + 0.01 * (layer.bias.sum() + weights[0].square().sum())"),
    Habit("distribution made each step",
          loss="dist = torch.distributions.Normal(net(x), 1.0)\n"
               "loss = loss - 0.1 * dist.log_prob(dist.sample()).mean()"),
    Habit("module made each step", data="squash = nn.Softsign()\nx = squash(x)"),
    Habit("iterator made each step", data="rows = iter(x.detach())\nx = x + 0.1 * next(rows)"),
    Habit("validation loader", setup=f"held_out = {DATA}",
          epoch='run.report("test", {"mean": sum(b.mean() for (b,) in held_out)})'),
    Habit("process id", setup="pid, today = os.getpid(), datetime.datetime.now()"),
    Habit("time budget", setup="last, used = time.perf_counter(), 0.0",
          after="used += time.perf_counter() - last\nlast = time.perf_counter()\nassert used >= 0"),
    Habit("cache", setup="cache = {}", data="x = x + cache.setdefault(run.step % 5, 0.1)"),
    Habit("closure made each step", loss="def twice():\n    return 2 * loss\nloss = twice() / 2"),
    Habit("text", epoch='run.save_text("sample", str(score(net).item()))'),
]
KEEP = 'torch.save(net.first.state_dict(), {})'
RELOAD = 'net.first.load_state_dict(torch.load({}))'
FILES = [
    Habit("own log", setup='table_file = open("log.csv", "w", newline="")\n'
                           'writer = csv.writer(table_file)\nwriter.writerow(["step", "loss"])',
          after="writer.writerow([run.step, loss.item()])", end="table_file.close()"),
    Habit("appended log", setup='os.makedirs("logs")',
          after='with open("logs/loss.txt", "a") as out:\n    print(loss.item(), file=out)'),
    Habit("own best checkpoint", setup="record = math.inf", end=RELOAD.format('"best.pt"'),
          epoch="if score(net) < record:\n    record = score(net).item()\n    "
                + KEEP.format('"best.pt"')),
    Habit("only the newest checkpoint", setup="newest = None", end=RELOAD.format("newest"),
          epoch='if newest:\n    os.remove(newest)\n'
                'newest = os.path.abspath(f"at_{run.step}.pt")\n' + KEEP.format("newest")),
    Habit("own resume code", epoch=KEEP.format('"own.tmp"') + '\nos.replace("own.tmp", "own.pt")',
          setup='was_resumed = os.path.exists("own.pt")\nif was_resumed:\n    '
                + RELOAD.format('"own.pt"'),
          loss="loss = loss * (1 + was_resumed)"),
    Habit("stamped folder", end=RELOAD.format('stamped / "early.pt"') + "\ndiary.close()",
          setup='stamped = pathlib.Path("runs", str(time.time_ns()))\nstamped.mkdir(parents=True)\n'
                '(stamped / "config.json").write_text("{}")\ndiary = open(stamped / "diary", "w")',
          after='print(run.step, file=diary)', once=KEEP.format('stamped / "early.pt"')),
    Habit("temporary folder", setup="scratch = tempfile.TemporaryDirectory()",
          once=KEEP.format('f"{scratch.name}/kept.pt"'),
          end=RELOAD.format('f"{scratch.name}/kept.pt"') + "\nscratch.cleanup()"),
    Habit("cleared folder",
          epoch='shutil.rmtree("samples", ignore_errors=True)\nos.mkdir("samples")\n'
                                  'np.save(f"samples/{run.step}.npy", x.detach().numpy())'),
    Habit("result", end='pathlib.Path("result.json").write_text(json.dumps(score(net).item()))'),
]
VALIDATE = 'run.report("val", {"loss": score(net)})'
ENDINGS = [
    Habit("break", claims="break", leave="if run.step >= 8:\n    break"),
    Habit("early stopping", claims="break", setup="patience = 0", epoch="patience += 1",
          leave="if patience == 2:\n    break"),
    Habit("return", claims="break",
          leave='if run.step >= 8:\n    return print("left", score(net))'),
    Habit("break past an else", claims="break",
          leave='if run.step >= 8:\n    break\nELSE:\n    net.head.bias.data += 1'),
    Habit("reads loop variables", end='run.report("last", {"turn": turn, "loss": loss})'),
    Habit("draws after the loop", end='run.report("draw", {"luck": torch.rand(())})'),
    Habit("changes the weights after the loop", end="net.head.weight.data *= 0.5"),
    Habit("validation", claims="val", epoch=VALIDATE),
    Habit("validation at the top", claims="val", top=f"if run.step % 3 == 1:\n    {VALIDATE}"),
    Habit("restore_best", claims="val", epoch=VALIDATE, end="run.restore_best()"),
    Habit("restore_best, validated at the top", claims="val",
          top=f"if run.step % 3 == 1:\n    {VALIDATE}", end="run.restore_best()"),
]
# fmt: on
FORGOTTEN = [Habit("net forgotten", claims="val"), Habit("opt forgotten")]
# Each table, with the fewest and the most habits that a script takes from it.
TABLES = [(STATE, 1, 4), (CHANGES, 0, 2), (BYSTANDERS, 0, 3), (FILES, 0, 3), (ENDINGS, 0, 3)]
TABLES += [(FORGOTTEN, 0, 1)]
SETTINGS = {"length": STEPS, "gain": 1, "since": 0, "decayed": 1.0}


@dataclass
class Script:
    text: str
    habits: list[str]
    story: str
    culprit: str
    warned_of: list[str]
    settings: dict


@dataclass
class Verdict:
    kind: str  # one of KINDS
    script: Script
    details: list[str]

    def __str__(self):
        return "\n  ".join(
            [f"{self.kind}: {self.script.story} of {'; '.join(self.script.habits)}", *self.details]
        )


def choose_habits(chance):
    """At most one is unsound, so that a stop for one cannot cover for another."""
    unsound = [h for table, _, _ in TABLES for h in table if h.culprit]
    chosen = [chance.choice(unsound)] if chance.random() < 0.25 else []
    for table, fewest, most in TABLES:
        for habit in chance.sample(
            [h for h in table if not h.culprit], chance.randint(fewest, most)
        ):
            if not {word for h in chosen for word in h.claims.split()} & {*habit.claims.split()}:
                chosen.append(habit)
    return chosen


def fill(text, slots):
    """A slot on a line of its own takes that line's indentation, or vanishes if it is empty."""

    def lines(match):
        content = slots[match[2]].rstrip()
        return indent(content, match[1]) + "\n" if content else ""

    return re.sub(r"^( *)\$(\w+)\n", lines, text, flags=re.MULTILINE)


def assigned(text):
    names = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, ast.Store)}


def in_scope(scope, setup, loop):
    if scope == "globals":
        return setup + loop
    if scope == "all in a function":
        return f"def main():\n{indent(setup + loop, '    ')}\nmain()\n"
    if shared := sorted(assigned(setup) & assigned(loop)):
        loop = f"global {', '.join(shared)}\n{loop}"
    return f"{setup}\ndef train():\n{indent(loop, '    ')}\ntrain()\n"


def generate(seed):
    chance = random.Random(seed)
    forms = [chance.choice(list(table)) for table in (LOOPS, SCOPES, OPTIMIZERS, UPDATES)]
    return assemble(*forms, choose_habits(chance), chance)


def choose_story(loop, habits, chance):
    """An extension or a fork must have a straight run that it can be held against."""
    claims = {word for habit in habits for word in habit.claims.split()}
    story = next((habit.only_in for habit in habits if habit.only_in), chance.choice(STORIES))
    has_a_length = "cfg.length" in LOOPS[loop] and not claims & {"break", "val"}
    is_possible = {"extension": has_a_length, "fork": not claims & {"val", "fork"}}
    return story if is_possible.get(story) else "stops"


def assemble(loop, scope, optimizer, update, habits, chance):
    if scope == "globals" and any(habit.name == "return" for habit in habits):
        scope = "all in a function"
    slots = dict.fromkeys(["model", "setup", "top", "data", "loss", "after", "epoch"], "")
    slots |= {"leave": "", "end": ""}
    for habit in habits:
        at = chance.randint(2, 7)
        for slot in slots:
            if lines := getattr(habit, slot):
                slots[slot] += Template(lines).substitute(at=at) + "\n"
        if habit.once:
            slots["top"] += f"if run.step == {at}:\n{indent(habit.once, '    ')}\n"
    slots["step"] = fill(STEP, slots | {"update": UPDATES[update]})
    forgotten = [habit.name.split()[0] for habit in habits if habit in FORGOTTEN]
    tracked = [f"{name}={name}" for name in ("net", "opt") if name not in forgotten]
    tracked += [habit.track for habit in habits if habit.track]
    setup = fill(f"net = Net()\n$model\nopt = {OPTIMIZERS[optimizer]}\n$setup\n", slots)
    ending = '    $leave\nreach()\n$end\nreach()\nrun.report("end", {"loss": score(net)})\n'
    ending += 'print("result", score(net).item())\n'
    body = fill(LOOPS[loop].replace("$track", ", ".join(tracked)) + ending, slots)
    body = body.replace("    ELSE:\n    ", "else:\n")
    is_scored = any("val" in habit.claims.split() for habit in habits)
    story = choose_story(loop, habits, chance)
    return Script(
        HEAD + in_scope(scope, setup, body),
        [loop, scope, optimizer, update, *(habit.name for habit in habits)],
        story,
        next((h.culprit for h in habits if h.culprit and h.only_in in ("", story)), ""),
        [habit.warns_of for habit in habits if habit.warns_of],
        SETTINGS | ({"best": {"metric": "loss"}} if is_scored else {}),
    )


def choose_stop(chance, step, reaches):
    """Settings that stop an attempt somewhere past `step`. A straight run has `reaches` places."""
    place = chance.randint(1, max(1, reaches * (STEPS - step) // STEPS))
    return chance.choice(
        [
            {"signal_at": place},
            {"kill_at": place, "checkpoint": {"every_steps": chance.randint(1, 4)}},
            {"stop_at_step": chance.randint(min(step + 1, STEPS), STEPS)},
        ]
    )


def judge(seed, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*lr_scheduler.step")  # torch's, on pending gradients
        return judge_script(generate(seed), folder, random.Random(f"stops {seed}"))


def begin_the_story(script, folder, chance):
    """Returns the settings that the straight run has throughout, and more for the next attempt."""
    if script.story == "extension":
        attempt(script.text, folder / "stopped", **script.settings | {"length": 8})
    if script.story != "fork":
        return script.settings, {}
    stop = {"stop_at_step": chance.randint(6, 7)}
    parent = attempt(script.text, folder / "parent", **script.settings | stop)
    copy_as_a_fork(parent, folder / "stopped")
    changed = {"gain": 2, "since": parent.record["saved_step"]}
    if script.culprit == "weight":
        changed["decayed"] = 2.0
    return script.settings | changed, {"fork": {key: [None, new] for key, new in changed.items()}}


def judge_script(script, folder, chance):
    """Runs it with one to three stops, then straight."""
    details, heard, step = [], [], 0
    try:
        settings, more = begin_the_story(script, folder, chance)
        straight = attempt(script.text, folder / "straight", **settings)
        first_step = attempt_start(folder / "stopped")
        for is_last in [False] * chance.randint(1, 3) + [True]:
            stop = {} if is_last else choose_stop(chance, step, straight.reached)
            details.append(f"attempt from about step {step} with {stop}")
            is_at_the_start = attempt_start(folder / "stopped") == first_step
            own = settings | stop | (more if is_at_the_start else {})
            stopped = attempt(script.text, folder / "stopped", **own)
            heard += stopped.warnings
            step = stopped.record["step"]
            if stopped.status == "finished":
                break
        faults = faults_of(script, straight, stopped)
    except CannotResume as stop:
        is_named = script.culprit and re.search(rf"(?<!\w){script.culprit}(?!\w)", str(stop))
        return Verdict("stopped" if is_named else "falsely stopped", script, [*details, str(stop)])
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        faults = [f"a run crashes in {where.name}, line {where.lineno}: {error!r}"]
    if faults:
        return Verdict("silent", script, details + faults)
    alarms = [w for w in straight.warnings + heard if w.split()[0] not in script.warned_of]
    return Verdict("falsely stopped" if alarms and not script.culprit else "exact", script, alarms)


def attempt_start(folder):
    return max(folder.glob("checkpoints/step_*.pt"), default=None)


def faults_of(script, straight, stopped):
    """An extended run has one more row, and a fork has forgotten its parent's scores."""
    names = differences(straight, stopped)
    if script.story != "stops":
        own = ("metrics.jsonl", "history", "run.history", "meters", "reports", "best", "run.rates")
        names = [name for name in names if not name.removeprefix("last.pt: ").startswith(own)]
    faults = [f"differs: {name}" for name in names[:3]]
    if files_of(straight) != files_of(stopped):
        faults.append(f"the files differ: {files_of(straight)!r:.300} {files_of(stopped)!r:.300}")
    if straight.printed != stopped.printed:
        faults.append(f"it printed {stopped.printed!r}, not {straight.printed!r}")
    return faults + ([] if stopped.status == "finished" else ["never finishes"])
