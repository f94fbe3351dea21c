"""A slice of the generated loops. benchmarks/resumes.py runs a thousand."""

import signal
import sys

import pytest

from in_process import Outcome, attempt, differences
from loop_generator import KINDS, LOOPS, TABLES, generate, judge

SEEDS = [*range(60), 444]  # the last defines a closure of one name in each of two loops
# What in_process.py gives a script, from a real run, with a real signal at the nth `reach()`.
REAL_HEAD = """
import functools, faults, utils
run = utils.get_run()
cfg = __import__("argparse").Namespace(length=12, gain=1, since=0, decayed=1.0)
reach = functools.partial(faults.reach, "loop")
"""


def is_plain(script):
    return script.story == "stops" and not script.culprit and "run.step >= 8" not in script.text


def test_each_loop_resumes_exactly_or_stops_and_names_the_cause(tmp_path):
    verdicts = {seed: judge(seed, tmp_path / str(seed)) for seed in SEEDS}
    bad = [f"seed {seed} {v}" for seed, v in verdicts.items() if v.kind in KINDS[2:]]
    assert not bad, "\n".join(bad)
    assert {verdict.kind for verdict in verdicts.values()} == {"exact", "stopped"}


@pytest.mark.parametrize(
    ("loop", "stop", "status"),
    [
        ("epochs of run.loader", "SIGKILL", -signal.SIGKILL),
        ("two phases", "SIGTERM", 128 + signal.SIGTERM),
    ],
)
def test_a_real_process_and_signal_give_what_the_stand_ins_do(noisy, tmp_path, loop, stop, status):
    scripts = map(generate, range(1000))
    script = next(one for one in scripts if loop in one.habits and is_plain(one))
    straight = attempt(script.text, tmp_path / "straight", **script.settings)
    noisy.write("main.py", REAL_HEAD + script.text)
    metric = "loss" if "best" in script.settings else "null"
    settings = [f"best.metric={metric}", "best.mode=min", "device=cpu", "log_every=3"]
    start = [
        "runs.py",
        "start",
        *settings,
        "checkpoint.every_steps=2",
        "hydra.run.dir=a",
        "main.py",
    ]
    fault = {"FAULT": f"loop:{straight.reached * 2 // 3}:{stop}"}
    noisy.run("--exec", sys.executable, *start, env=fault, status=status)
    noisy.run(*start)
    resumed = Outcome(noisy / "a")
    assert 0 < resumed.start_step < resumed.record["step"]
    assert differences(straight, resumed) == []


def test_a_seed_fixes_the_script_and_a_thousand_use_every_habit():
    scripts = [generate(seed) for seed in range(1000)]
    assert scripts[:10] == [generate(seed) for seed in range(10)]
    habits = [habit for table, _, _ in TABLES for habit in table]
    used = {name for script in scripts for name in script.habits}
    assert used >= {*LOOPS, *(habit.name for habit in habits)}
