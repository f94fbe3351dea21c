"""A tracker mirrors the run, and cannot harm it."""

import json

import pytest

from helpers import assert_same_run, record, rows

NOISY = "experiment=noisy"


def test_tensorboard_continues_the_same_curve(noisy):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    args = [NOISY, "tracker=tensorboard", "checkpoint.every_steps=null", "log_every=1"]
    noisy.train("run", *args, env={"FAULT": "train:17:SIGKILL"}, status=-9)
    noisy.train("run", *args)
    events = EventAccumulator(str(noisy / "run/tensorboard")).Reload().Scalars("train/loss")
    losses = [row["loss"] for row in rows(noisy / "run") if row["split"] == "train"]
    assert [event.step for event in events] == list(range(1, 21))
    assert [event.value for event in events] == pytest.approx(losses)


def test_wandb_offline_keeps_one_run_id(noisy, tmp_path):
    env = {"WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    args = [NOISY, "tracker=wandb", "tracker.mode=offline"]
    noisy.train("run", *args, "stop_at_step=7", env=env, status=143)
    assert "tracker failed" not in noisy.train("run", *args, env=env).err
    files = sorted(noisy.root.glob("run/wandb/offline-run-*/*.wandb"))
    assert {file.stem for file in files} == {f"run-{record(noisy / 'run')['id']}"}
    for split, file in (("val", files[0]), ("test", files[-1])):
        loss = next(row["loss"] for row in rows(noisy / "run") if row["split"] == split)
        assert json.dumps(loss).encode() in file.read_bytes()


@pytest.mark.parametrize("target", ["mine.Flaky", "absent.Tracker"])
def test_a_trackers_failure_only_warns(noisy, straight, target):
    noisy.write("mine.py", "class Flaky:\n    def log(self, step, values):\n        1 / 0")
    noisy.write("configs/tracker/mine.yaml", f"_target_: {target}")
    assert noisy.train("run", NOISY, "tracker=mine").err.count("the tracker failed") == 1
    assert_same_run(straight, noisy / "run")


@pytest.mark.parametrize("end", ["stopped", "failed"])
def test_wandb_is_told_whether_a_run_stopped_or_failed(noisy, end):
    stand_in = """
        from unittest import mock
        init = mock.Mock()
        init().mark_preempting = lambda: print("preempted")
        init().finish = lambda exit_code: print("code", exit_code)
    """
    noisy.write("wandb.py", stand_in)
    env = {"FAULT": f"train:5:{'SIGTERM' if end == 'stopped' else 'raise'}"}
    said = noisy.train("run", NOISY, "tracker=wandb", env=env, status=None).out
    assert ("preempted" in said, "code 1" in said) == (end == "stopped", end == "failed")
