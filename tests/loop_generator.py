"""Seeded training scripts made of small habits, and a judge of how each one survives its stops.

The rule: after any stop the bits are the same, or a warning has named what stands in the way.
A sound script gets no warning at all.
"""

import ast
import json
import random
import re
import traceback
import warnings
from dataclasses import dataclass
from string import Template
from textwrap import indent

from in_process import attempt, differences

KINDS = ("exact", "named", "silent", "accused")
STEPS = 12  # in three epochs of four


@dataclass(frozen=True)
class Habit:
    """Lines for the slots of a script. Whatever is state must reach the rows or the weights."""

    name: str
    culprit: str = ""  # what a warning must name; empty if the script stays sound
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
import collections, copy, dataclasses, io, itertools, logging, math, random, time, types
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
    "steps": "for turn in run.steps(12, $track):\n" + STEPS_BODY,
    "steps in tqdm": "for turn in tqdm(run.steps(12, $track), file=io.StringIO()):\n" + STEPS_BODY,
    "steps of a range": "for turn in run.steps(range(12), $track):\n" + STEPS_BODY,
    "unknown length": "for turn in run.steps(math.inf, $track):\n"
    + STEPS_BODY
    + "    if turn == 12:\n        break\n",
    "two phases": "for turn in run.steps(5, $track):\n"
    + STEPS_BODY
    + 'run.report("between", {"loss": loss, "luck": torch.rand(())})\n'
    + "for turn in run.steps(7, $track):\n"
    + STEPS_BODY,
    "epochs of a plain loader": f"batches = {DATA}\n"
    + "for turn in run.epochs(12, $track):\n    $top\n    for (x,) in batches:\n        $step\n"
    + "    if turn % 4 == 0:\n        $epoch\n        reach()\n",
    "epochs of run.loader": f"batches = run.loader({DATA})\n"
    + "for turn in run.epochs(3, $track):\n    for (x,) in batches:\n        $top\n        $step\n"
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


def with_and_without(name, variable, is_plain=False, is_rebound=False, claims="", **slots):
    """A habit with its variable tracked, and with it forgotten, which only plain ones survive.

    To rebind a tracked name is a mistake, since the run was given the first object.
    """
    slots["claims"] = f"{claims} {variable}"
    return [
        Habit(name, variable if is_rebound else "", track=f"{variable}={variable}", **slots),
        Habit(f"{name}, forgotten", "" if is_plain else variable, **slots),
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
                            "knob_opt = SGD([net.knob], 0.1)\nrun.ignore('knob_opt')",
                      after="knob_opt.zero_grad()\nscaler.scale(net.knob.square()).backward()\n"
                            "scaler.step(knob_opt)\nscaler.update()\n"
                            "run.log(scale=scaler.get_scale())"),
    *with_and_without("torch generator", "noise", True,
                      setup="noise = torch.Generator().manual_seed(1)",
                      data="x = x + 0.1 * torch.randn(3, generator=noise)"),
    *with_and_without("NumPy generator", "rng", True, setup="rng = np.random.default_rng(1)",
                      data="x = x + 0.1 * rng.normal()"),
    *with_and_without("Python generator", "dice", True, setup="dice = random.Random(1)",
                      data="x = x + 0.1 * dice.random()"),
    *with_and_without("spawned generators", "parent", True,
                      setup="parent = np.random.default_rng(2)",
                      data="x = x + 0.1 * parent.spawn(1)[0].normal()"),
    *with_and_without("running tensor", "center", True, setup="center = torch.zeros(3)",
                      data="center.lerp_(x.detach().mean(0), 0.3)\nx = x - center"),
    *with_and_without("array", "visits", True, setup="visits = np.zeros((2, 3)).T",
                      after="visits[run.step % 3] += loss.item()\nrun.log(visits=visits.sum())"),
    *with_and_without("dict of counts", "counts", True,
                      setup="counts = collections.defaultdict(int)",
                      after="counts[run.step % 5] += 1\nrun.log(counts=sum(counts.values()))"),
    *with_and_without("replay buffer", "replay", True, setup="replay = collections.deque(maxlen=3)",
                      data="replay.append(x.detach())\nx = x + 0.2 * random.choice(replay)"),
    *with_and_without("history", "history", True, setup="history = []",
                      after="history.append(loss.item())\nrun.log(median=np.median(history))"),
    *with_and_without("rebound list", "recent", True, is_rebound=True, setup="recent = []",
                      after="recent = [*recent[-3:], loss.item()]\nrun.log(recent=sum(recent))"),
    *with_and_without("rebound tensor", "shift", True, is_rebound=True,
                      setup="shift = torch.zeros(3)",
                      data="shift = shift - 0.1 * x.detach().mean(0)\nx = x + shift"),
    *with_and_without("temperature", "heat", True, claims="rate",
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
    Habit("iterator over a list", "scales", setup="scales = iter([n / 50 for n in range(50)])",
          data="x = x + next(scales)"),
    Habit("generator function", "sizes", setup=ENDLESS, data="x = x + next(sizes)"),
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
    Habit("replaced optimizer", "opt", "rate", once="opt = Adam(net.parameters(), 0.005)"),
    Habit("replaced module", "snapshot", setup="snapshot = copy.deepcopy(net.first)",
          track="snapshot=snapshot", once="snapshot = copy.deepcopy(net.first)",
          after="run.log(snapshot=snapshot(x).mean())"),
    Habit("replacement in a tracked dict", "teacher", setup='parts = {"teacher": net.first}',
          track="parts=parts", once='parts["teacher"] = copy.deepcopy(net.first)',
          after='run.log(teacher=parts["teacher"](x).mean())'),
    Habit("swap in a tracked dict", "players", track="players=players",
          setup='players = {"a": nn.Linear(3, 3), "b": nn.Linear(3, 3)}\nfavorite = players["a"]',
          once='players["a"], players["b"] = players["b"], players["a"]',
          data='x = x + (players["a"](x) - 0.5 * favorite(x)).detach()'),
    Habit("added layer", "net.blocks", once="net.blocks.append(nn.Linear(8, 8))"),
    Habit("added layer without weights", "net.blocks", once="net.blocks.append(nn.Softsign())"),
    Habit("replaced layer", "net.drop", "drop", once="net.drop = nn.Dropout(0.5)"),
    Habit("module born in the loop", "late", once="late = copy.deepcopy(net.first)",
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
    Habit("text", epoch='run.save_text("sample", str(score(net).item()))'),
]
VALIDATE = 'run.report("val", {"loss": score(net)})'
ENDINGS = [
    Habit("break", claims="break", leave="if run.step >= 8:\n    break"),
    Habit("early stopping", claims="break", setup="patience = 0", epoch="patience += 1",
          leave="if patience == 2:\n    break"),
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
FORGOTTEN = [Habit("model forgotten", "net"), Habit("optimizer forgotten", "opt")]
# Each table, with the fewest and the most habits that a script takes from it.
TABLES = [(STATE, 1, 4), (CHANGES, 0, 2), (BYSTANDERS, 0, 3), (ENDINGS, 0, 3)]


@dataclass
class Script:
    text: str
    habits: list[str]
    culprit: str
    settings: dict


@dataclass
class Verdict:
    kind: str  # one of KINDS
    script: Script
    details: list[str]

    def __str__(self):
        return "\n  ".join([f"{self.kind}: {'; '.join(self.script.habits)}", *self.details])


def choose_habits(chance):
    """At most one is unsound, so that a warning about one cannot cover for another."""
    unsound = [h for table, _, _ in TABLES for h in table if h.culprit] + FORGOTTEN
    chosen = [chance.choice(unsound)] if chance.random() < 0.35 else []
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


def assemble(loop, scope, optimizer, update, habits, chance):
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
    forgotten = [habit.culprit for habit in habits if habit in FORGOTTEN]
    tracked = [f"{name}={name}" for name in ("net", "opt") if name not in forgotten]
    tracked += [habit.track for habit in habits if habit.track]
    setup = fill(f"net = Net()\n$model\nopt = {OPTIMIZERS[optimizer]}\n$setup\n", slots)
    ending = '    $leave\nreach()\n$end\nreach()\nrun.report("end", {"loss": score(net)})\n'
    body = fill(LOOPS[loop].replace("$track", ", ".join(tracked)) + ending, slots)
    is_scored = any("val" in habit.claims.split() for habit in habits)
    return Script(
        HEAD + in_scope(scope, setup, body),
        [loop, scope, optimizer, update, *(habit.name for habit in habits)],
        next((habit.culprit for habit in habits if habit.culprit), ""),
        {"best": {"metric": "loss"}} if is_scored else {},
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


def judge_script(script, folder, chance):
    """Runs it straight, then with one to three stops."""
    details, heard, marks, blame = [], [], [], []
    try:
        straight = attempt(script.text, folder / "straight", **script.settings)
        blame, step = straight.warnings, 0
        for is_last in [False] * chance.randint(1, 3) + [True]:
            stop = {} if is_last else choose_stop(chance, step, straight.reached)
            details.append(f"attempt from about step {step} with {stop}")
            stopped = attempt(script.text, folder / "stopped", **script.settings | stop)
            heard += stopped.warnings
            step = stopped.record["step"]
            if stopped.status == "finished":
                break
        marks = [entry["inexact"] for entry in stopped.record["attempts"] if entry.get("inexact")]
        faults = [f"differs: {name}" for name in differences(straight, stopped)[:3]]
        if stopped.status != "finished":
            faults.append("never finishes")
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        which = "a stopped" if details else "the straight"
        faults = [f"{which} run crashes in {where.name}: {error!r}"]
        if not details:  # such as at restore_best(), to a step before a layer was added
            heard += json.loads((folder / "straight/run.json").read_text()).get("findings", [])
    details += faults + [f"warning: {line}" for line in dict.fromkeys(blame + heard)]
    details += [f"marked inexact: {mark}" for mark in marks]
    if not script.culprit and (blame or heard or marks):
        return Verdict("accused", script, details)
    if not faults:
        return Verdict("exact", script, details)
    name = rf"(?<!\w){re.escape(script.culprit)}(?!\w)"
    if script.culprit and any(re.search(name, line) for line in heard):
        return Verdict("named", script, details)
    return Verdict("silent", script, [*details, f"to be named: {script.culprit or 'nothing'}"])
