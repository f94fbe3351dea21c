"""A fork goes on from its parent with other settings."""

import shlex
import shutil

import pytest
import torch

from helpers import assert_same_run, assert_same_state, contents, load, record, rows

NOISY, ALL = "experiment=noisy", "checkpoint.keep=null"


def rates(run):
    return {row["step"]: row["lr"] for row in rows(run) if row["split"] == "train"}


def fork(project, parent, folder, *args, status=0):
    return project.runs("fork", parent, f"hydra.run.dir={folder}", *args, status=status)


def test_a_fork_without_a_change_ends_on_its_parents_bits(noisy, straight):
    shutil.copytree(straight, noisy / "parent", symlinks=True)
    before = contents(noisy / "parent")
    fork(noisy, "parent", "child", "--step", "16")
    assert_same_state(straight, noisy / "child")
    assert contents(noisy / "parent") == before
    for args, message in [
        ("--step 3", "choose from"),
        ("--step 16 optimizer.rl=1", "did you mean optimizer.lr"),
        ("--step 16 holdout.seed=1", "settled when the run began"),
        ("optimizer.lr=1", "nothing to train"),
    ]:
        assert message in noisy.refuses("runs.py", "fork", "parent", *args.split())
    assert not (noisy / "outputs").exists()


def test_a_fork_has_its_settings_in_force_survives_kills_and_is_reproduced(noisy, straight):
    noisy.train("parent", NOISY, ALL)
    change = ["--step", "8", "optimizer.lr=0.003", "optimizer.weight_decay=0.5"]
    fork(noisy, "parent", "a", *change)
    for step, rate in rates(straight).items():
        assert rates(noisy / "a")[step] == pytest.approx(rate / (10 if step > 8 else 1))
    state = load(noisy / "a")["optimizer"]
    assert state["param_groups"][0]["weight_decay"] == 0.5 and state["state"][0]["step"] == 20
    assert record(noisy / "a")["best"]["step"] > 8

    killed = ["runs.py", "fork", "parent", "hydra.run.dir=b", *change]
    noisy.run(*killed, env={"FAULT": "item:3:SIGKILL"}, status=-9)
    noisy.run("runs.py", "resume", "b", env={"FAULT": "train:3:SIGKILL"}, status=-9)
    noisy.runs("resume", "b")
    assert_same_state(noisy / "a", noisy / "b")
    shutil.rmtree(noisy / "parent")
    assert (
        "forked from parent at step 8; optimizer.lr: 0.03 -> 0.003" in noisy.runs("show", "b").out
    )
    for flags in ([], ["--quick"]):
        assert "IDENTICAL" in noisy.runs("reproduce", "b", *flags).out
    assert "different experiment" in noisy.refuses("runs.py", "resume", "b", "optimizer.lr=1")
    assert "starts afresh" in fork(noisy, "a", "c", "--step", "18", "optimizer=sgd").err


def test_one_long_run_is_cooled_down_to_a_shorter_ones_weights(noisy):
    args = [NOISY, ALL, "scheduler=wsd", "scheduler.warmup_steps=3"]
    noisy.train("long", *args, "max_steps=30", "stop_at_step=20", status=143)
    noisy.train("short", *args, "max_steps=15")
    fork(noisy, "long", "cooled", "--step", "12", "max_steps=15")
    states = [load(noisy / name)["model"] for name in ("short", "cooled")]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert [rates(noisy / "cooled")[step] for step in (6, 12, 15)] == pytest.approx(
        [0.03, 0.03, 0.01]
    )


def test_a_refusal_and_a_divergence_print_a_fork_that_works(noisy):
    failed = noisy.train("run", NOISY, env={"FAULT": "train:17:nan"}, status=1).err
    refused = noisy.refuses("train.py", NOISY, "hydra.run.dir=run", "optimizer.lr=0.01")
    commands = [shlex.split(text.splitlines()[-1])[1:] for text in (failed, refused)]
    assert commands[0] == ["runs.py", "fork", "run", "--step", "8", "optimizer.lr=0.01"]
    assert commands[1] == ["runs.py", "fork", "run", "optimizer.lr=0.01"]
    noisy.run(*commands[0])
    assert record(next(noisy.root.glob("outputs/*/*")))["status"] == "finished"


def test_patience_can_be_raised(noisy, straight):
    noisy.train("run", NOISY, "patience=1")
    assert "only with a higher patience" in noisy.runs("resume", "run", "epochs=9").err
    noisy.runs("resume", "run", "patience=9")
    assert_same_run(straight, noisy / "run")
