"""What a resume does where its own set-up has come out differently from the first attempt's."""

import functools
import textwrap
import time

import pytest

from in_process import attempt, copy_as_a_fork, differences
from utils.base.errors import CannotResume

SCRIPT = """
import os, random, time
import numpy as np
import torch

torch.manual_seed(cfg.own_seed)
model = torch.nn.Linear(2, 1)
sgd = torch.optim.SGD(model.parameters(), cfg.lr, momentum=0.5)
more = {{}}
{before}
for step in run.steps(range(start if "start" in dir() else 0, cfg.length), model=model, **more):
    reach()
{inside}
    model(torch.rand(4, 2)).square().mean().backward()
    sgd.step()
    sgd.zero_grad()
    run.log(rate=sgd.param_groups[0]["lr"])
"""
SETTINGS = {"length": 6, "lr": 0.1, "own_seed": 0, "log_every": 1}
LINEAR = """
class Linear:
    def __init__(self, total):
        self.total, self.done = total, 0

    def step(self):
        sgd.param_groups[0]["lr"] = 1 - self.done / self.total
        self.done += 1

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)

more["own"] = own = Linear(cfg.length)
"""


@pytest.fixture
def go(tmp_path):
    def run(before, inside="pass", name="run", **settings):
        text = SCRIPT.format(before=before, inside=textwrap.indent(inside, "    "))
        return attempt(text, tmp_path / name, **SETTINGS | settings)

    return run


def rates(outcome):
    return [round(row["rate"], 4) for row in outcome.rows]


@pytest.mark.parametrize("settings", [{}, {"length": 9}], ids=["resume", "extension"])
def test_a_split_without_a_seed_is_said_at_once_and_stops_the_resume(go, settings):
    before = "order = np.random.default_rng().permutation(50)"
    (warning,) = go(before, stop_at_step=3).warnings
    assert warning.startswith("run.py:10 draws from a generator without a seed")
    with pytest.raises(CannotResume, match="order is not what it was"):
        go(before, **settings)


def test_a_generator_without_a_seed_that_only_the_loop_draws_from_is_whole(go):
    lines = "rng = np.random.default_rng()", "sgd.param_groups[0]['lr'] = rng.random()"
    assert not go(*lines, stop_at_step=3).warnings
    assert go(*lines).record["attempts"][-1]["checked"]


def test_a_number_gets_its_first_value_but_a_process_id_does_not(go, monkeypatch):
    before = "luck = random.SystemRandom().random(); pid = os.getpid()"
    first = go(before, stop_at_step=3).variables["luck"]
    monkeypatch.setattr("os.getpid", lambda: 1234567)
    variables = go(before).variables
    assert (variables["luck"], variables["pid"]) == (first, 1234567)


def test_a_range_that_starts_elsewhere_stops_the_resume(go, monkeypatch):
    before = "start = int(os.environ.get('FROM', 0))"
    go(before, stop_at_step=3)
    monkeypatch.setenv("FROM", "2")
    with pytest.raises(CannotResume, match="the start of the loop's range"):
        go(before)


@pytest.mark.parametrize("clock", ["time", "perf_counter"])
def test_the_time_between_attempts_does_not_count(go, clock, monkeypatch):
    before = f"clock = time.{clock}; began = last = clock(); spent = 0; deadline = clock() + 99"
    inside = "spent += clock() - last; last = clock()"
    go(before, inside, stop_at_step=3)
    for name in ("time", "monotonic", "perf_counter"):
        monkeypatch.setattr(
            time, name, functools.partial(lambda now: now() + 7200, vars(time)[name])
        )
    monkeypatch.setattr("utils.state.clocks.CLOCKS", (time.time, time.monotonic, time.perf_counter))
    monkeypatch.setattr("utils.state.clocks.IMPORTED_AT", time.time())
    variables = go(before, inside).variables
    now = variables["clock"]()
    assert 0 < variables["spent"] < 60 and 0 < now - variables["began"] < 60
    assert 39 < variables["deadline"] - now < 99


def test_an_extension_gives_a_schedule_of_ones_own_its_new_length(go):
    go(LINEAR, "own.step()", length=4)
    assert rates(go(LINEAR, "own.step()", length=8))[3:] == [0.25, 0.5, 0.375, 0.25, 0.125]


@pytest.mark.parametrize(
    ("name", "before", "inside"),
    [
        ("left", "left = cfg.length", "left -= 1"),
        ("left", "left = cfg.length", "if step % 3 == 2: left -= 3"),
        ("history", "history = np.zeros(cfg.length)", "history[step] = 1"),
        (r'state\["left"\]', "more['state'] = state = {'left': cfg.length}", "state['left'] -= 1"),
    ],
)
def test_what_both_the_loop_and_an_extension_have_changed_stops_it(go, name, before, inside):
    finished = go(before, inside)
    with pytest.raises(CannotResume, match=f"the loop has changed {name}, and so have"):
        go(before, inside, length=9)
    assert (finished.record["status"], len(finished.rows)) == ("finished", 6)


def test_a_value_that_each_step_works_out_anew_is_no_conflict(go):
    lines = "rate = cfg.length", "rate = 1 / (1 + step); sgd.param_groups[0]['lr'] = rate"
    go(*lines, length=3)
    assert not differences(go(*lines, name="straight"), go(*lines))


@pytest.mark.parametrize(
    "before",
    ["", "import types; more['all'] = box = torch.nn.Module(); box.inner = sgd"],
    ids=["forgotten", "inside another object"],
)
def test_a_fork_gives_any_optimizer_its_new_rate(go, tmp_path, before):
    copy_as_a_fork(go(before, stop_at_step=3), tmp_path / "fork")
    forked = go(before, name="fork", lr=0.5, fork={"lr": [0.1, 0.5]})
    assert rates(forked) == [0.1] * 3 + [0.5] * 3


def test_a_fork_stops_at_a_setting_that_the_loop_has_decayed(go, tmp_path):
    lines = "lr = cfg.lr", "lr *= 0.9; sgd.param_groups[0]['lr'] = lr"
    copy_as_a_fork(go(*lines, stop_at_step=3), tmp_path / "fork")
    with pytest.raises(CannotResume, match="the loop has changed lr"):
        go(*lines, name="fork", lr=0.5, fork={"lr": [0.1, 0.5]})
