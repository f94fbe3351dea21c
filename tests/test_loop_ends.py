"""However a loop ends, the run's status is true, and best.pt holds what earned its score."""

import textwrap

import pytest
import torch

from helpers import assert_same_state, load
from in_process import attempt, differences
from utils.base.errors import UserError

HEAD = """
import sys
import torch
m = torch.nn.Linear(1, 1, bias=False)
m.weight.data.zero_()

def learn():
    reach()
    m.weight.data += 1
    run.log(weight=m.weight)

def validate():
    run.report("val", {"loss": abs(m.weight.item() - 4), "weight": m.weight})
"""
BEST = {"best": {"metric": "loss"}}


def script(body):
    return HEAD + textwrap.dedent(body)


def weight(outcome, name):
    return outcome.load(name)["m"]["weight"].item()


@pytest.mark.parametrize("steps", ["run.steps(9, m=m)", "bar"])
def test_the_state_is_held_at_a_break(tmp_path, steps):
    body = f"""
        from tqdm import tqdm
        bar = {"tqdm(run.steps(9, m=m))" if steps == "bar" else None}
        for step in {steps}:
            learn()
            if step == 5:
                break
        m.weight.data *= 10
        reach()
        run.report("end", {{"step_was": step, "luck": torch.rand(())}})
        """
    straight = attempt(script(body), tmp_path / "straight")
    assert weight(straight, "last") == straight.load()["step"] == 5
    assert [row["step"] for row in straight.rows] == [3, 5, 5]
    assert weight(attempt(script(body), tmp_path / "run", kill_at=6), "last") == 5
    assert not differences(straight, attempt(script(body), tmp_path / "run"))


def test_an_exit_from_inside_the_loop_saves(tmp_path):
    body = "for step in run.steps(9, m=m):\n    learn()\n    if step == 5: sys.exit(0)"
    outcome = attempt(script(body), tmp_path / "run")
    assert outcome.record["status"] == "finished" and weight(outcome, "last") == 5


CAUGHT = """
    try:
        for step in run.steps(9, m=m):
            learn()
            {fault}
    except:
        pass
    finally:
        run.save_text("final", str(m.weight.item()))
    run.log(after=1)
    """


def test_a_swallowed_stop_is_still_a_stop(tmp_path):
    text = script(CAUGHT.format(fault=""))
    stopped = attempt(text, tmp_path / "run", signal_at=5)
    assert stopped.status == "interrupted" and not (tmp_path / "run/media").exists()
    straight = attempt(text, tmp_path / "straight")
    assert not differences(straight, attempt(text, tmp_path / "run"))
    assert straight.rows[-1] == {"step": 9, "split": "train", "after": 1}


def test_a_swallowed_error_fails_the_run_and_saves_no_half_step(tmp_path):
    with pytest.raises(UserError, match="an error left the loop after step 4"):
        attempt(script(CAUGHT.format(fault="1 / (step - 5)")), tmp_path / "run")
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_reading_all_steps_ahead_is_refused(tmp_path):
    with pytest.raises(UserError, match="before any was trained"):
        attempt(script("for step in list(run.steps(9, m=m)): learn()"), tmp_path / "run")
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_a_loop_can_be_read_in_parts(tmp_path):
    body = """
        steps = run.steps(9, m=m)
        next(steps), learn()
        for step in steps:
            learn()
            if step == 4:
                break
        for step in steps:
            learn()
        """
    outcome = attempt(script(body), tmp_path / "run")
    assert weight(outcome, "last") == outcome.record["step"] == 9


@pytest.mark.parametrize("stop", [None, 5, 7])
def test_a_validation_at_the_top_of_a_step_keeps_its_own_weights(tmp_path, stop):
    body = """
        for step in run.steps(9, m=m):
            validate()
            learn()
        run.restore_best()
        run.report("test", {"weight": m.weight})
        """
    attempt(script(body), tmp_path / "run", stop_at_step=stop or 1, **BEST)
    outcome = attempt(script(body), tmp_path / "run", checkpoint={"keep": 1}, **BEST)
    scores = outcome.record["metrics"]
    assert weight(outcome, "best") == scores["val"]["weight"] == scores["test"]["weight"] == 4
    assert (
        len(list(tmp_path.glob("run/checkpoints/scored_*"))) == 1 and weight(outcome, "last") == 9
    )


def test_a_validation_after_the_loop_keeps_the_averaged_weights(tmp_path):
    body = "for step in run.steps(8, m=m): learn()\nm.weight.data /= 2\nvalidate()"
    outcome = attempt(script(body), tmp_path / "run", **BEST)
    assert (weight(outcome, "best"), weight(outcome, "last")) == (4, 8)


def test_a_validation_after_the_update_needs_no_file_of_its_own(tmp_path):
    outcome = attempt(
        script("for _ in run.steps(8, m=m): learn(), validate()"), tmp_path / "r", **BEST
    )
    assert (outcome.folder / "checkpoints/best.pt").resolve().name == "step_00000004.pt"
    assert torch.equal(outcome.load("best")["m"]["weight"], torch.tensor([[4.0]]))


def test_a_break_out_of_train_py_stands_after_a_kill(noisy):
    noisy.train("stopped", "experiment=noisy", "stop_at_step=10", status=143)
    noisy.patch("cfg.patience and run.best.stale >= cfg.patience", "run.step == 10")
    noisy.train("straight", "experiment=noisy")
    noisy.train("run", "experiment=noisy", env={"FAULT": "eval:6:SIGKILL"}, status=-9)
    assert load(noisy / "run")["left_within"]
    noisy.train("run", "experiment=noisy")
    assert_same_state(noisy / "straight", noisy / "run")
    for name in ("last", "best"):  # restore_best has reached neither
        models = (load(noisy / folder, name)["model"] for folder in ("run", "stopped"))
        torch.testing.assert_close(*models, rtol=0, atol=0)


@pytest.mark.parametrize(("limit", "end"), [("3", 3), ("cfg.length", 9)])
def test_a_longer_loop_goes_past_a_break_only_if_that_was_at_its_end(tmp_path, limit, end):
    body = f"""
        for step in run.steps(cfg.length, m=m):
            learn()
            if step >= {limit}:
                break
        """
    attempt(script(body), tmp_path / "run", length=6)
    longer = attempt(script(body), tmp_path / "run", length=9)
    assert weight(longer, "last") == longer.record["step"] == end
    assert any("fork" in line for line in longer.said) == (end == 3)
