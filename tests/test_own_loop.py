"""Both promises for a loop on the core. walk.py has 20 steps, and saves every 4."""

import json
import re
import shutil
import sys

import pytest

from helpers import TEMPLATE, assert_same_run, assert_same_state, load, need, record, rows, torchrun


def walk(project, folder, *args, fault=None, status=0, script="walk.py"):
    env = {"FAULT": fault} if fault else None
    return project.run(script, f"hydra.run.dir={folder}", *args, env=env, status=status)


@pytest.fixture(scope="module")
def walked(new_project):
    project = new_project().with_faults()
    walk(project, "outputs/run")
    return project


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("train:2:SIGKILL", -9),
        ("train:15:SIGKILL", -9),
        ("os.rename@step_:3:SIGKILL", -9),
        ("eval:1:SIGKILL", -9),
        ("train:7:SIGTERM", 143),
        ("train:11:raise", 1),
    ],
)
def test_it_continues_to_the_same_bits(noisy, walked, fault, status):
    walk(noisy, "run", fault=fault, status=status)
    walk(noisy, "run")
    assert_same_state(walked / "outputs/run", noisy / "run")


def test_state_may_have_the_names_that_the_run_uses_itself(noisy):
    names = "state owners name model optimizer scheduler stream best meters reports ranks replaced"
    counters = f"counters = {{name: [0] for name in '{names} total_steps'.split()}}"
    noisy.edit("walk.py", "    history = []", f"    history = []\n    {counters}")
    noisy.edit("walk.py", "history=history):", "history=history, **counters):")
    counting = "for counter in counters.values(): counter[0] += step"
    noisy.edit("walk.py", "history.append(step)", counting)
    walk(noisy, "run", "best.metric=error", "best.mode=min", fault="train:15:SIGKILL", status=-9)
    output = noisy.runs("reproduce", "run", "--quick").out
    assert "IDENTICAL" in output and "it is unfinished" in output
    noisy.runs("fork", "run", "rate=0.01")
    noisy.runs("resume", "run")
    saved = load(noisy / "run")
    assert all(saved[name] == [sum(range(21))] for name in [*names.split(), "total_steps"])


def test_what_a_run_without_a_score_holds_and_shows(walked):
    run = walked / "outputs/run"
    names = [f"grid%2Fall_{step:08d}.png" for step in (6, 12, 18, 20)]
    names += [f"note_{step:08d}.txt" for step in (0, 6, 12, 18, 20)]
    assert sorted(file.name for file in (run / "media").iterdir()) == names
    assert [row["step"] for row in rows(run) if row["split"] == "train"] == [*range(3, 20, 3), 20]
    assert load(run)["history"] == list(range(1, 21)) and not (run / "data.json").exists()
    assert not (run / "checkpoints/best.pt").exists() and (run / "memory.png").exists()
    (listed,) = json.loads(walked.runs("list", "--json", "--sort", "score").out)
    assert (listed["metric"], listed["score"], listed["test"]) == (None, None, None)
    shown = walked.runs("show", "latest").out
    assert re.search(r"before +bias .*\(step 0\)", shown) and "best step" not in shown
    for command in ("list", "list --group --sort score", "compare latest", "report"):
        assert "None" not in walked.runs(*command.split()).out
    assert "walk.py, has no load_data()" in walked.refuses("eval.py", "latest")
    assert "commands/load_run.py" in walked.refuses("predict.py", "latest", "x")
    assert "IDENTICAL" in walked.runs("reproduce", "latest").out
    assert "finished already" in walk(walked, "outputs/run").out


def test_a_score_picks_the_best_checkpoint(noisy):
    walk(noisy, "run", "best.metric=error")
    best = min(
        (row for row in rows(noisy / "run") if row["split"] == "val"), key=lambda r: r["error"]
    )
    assert load(noisy / "run", "best")["step"] == best["step"]
    assert "best.metric=gap is not one of error" in noisy.refuses(
        "walk.py", "best.metric=gap", "best.mode=min"
    )


def test_a_script_in_a_subfolder_is_recorded_and_replayed(noisy, walked):
    (noisy / "lab").mkdir()
    shutil.move(noisy / "walk.py", noisy / "lab/walk.py")
    shutil.move(noisy / "configs/walk.yaml", noisy / "lab/walk.yaml")
    start = ["--exec", sys.executable, "-m", "lab.walk"]
    noisy.run(*start, "hydra.run.dir=run", "stop_at_step=7", status=143)
    sweep = noisy.run(*start, "-m", "seed=0,1", "launch=local", "hydra.sweep.dir=s")
    assert "--by SCORE" in sweep.out and "Winner" not in sweep.out
    assert "script: lab/walk.py -> train.py" in noisy.refuses("train.py", "hydra.run.dir=run")
    noisy.run("--exec", "sh", "s/0/command.sh")
    noisy.write("lab/walk.py", "broken(")
    noisy.write("faults.py", "broken(")
    noisy.runs("resume", "run")
    for run in (noisy / "run", noisy / "s/0", *noisy.root.glob("outputs/walk/*")):
        assert_same_state(walked / "outputs/run", run)


def test_a_copy_of_train_py_is_resumed_with_its_own_loop(project):
    shutil.copy(project / "train.py", project / "other.py")
    project.edit("other.py", "scale(loss)", "scale(loss**2)")
    walk(project, "a", "max_steps=8", script="other.py")
    walk(project, "b", "max_steps=8", "stop_at_step=3", script="other.py", status=143)
    project.write("train.py", "broken(")
    project.runs("resume", "b")
    assert_same_run(project / "a", project / "b")
    assert "other.py" in (project / "b/command.sh").read_text()
    assert (
        record(project / "a")["metrics"]["test"].items()
        <= json.loads(project.run("eval.py", "b", "--json").out).items()
    )


def test_each_rank_keeps_its_own_state(noisy):
    torchrun(
        noisy, 3, "hydra.run.dir=run", script="walk.py", env={"FAULT": "train:11:SIGKILL"}
    ).wait(None)
    noisy.runs("resume", "run")
    assert set(load(noisy / "run")["ranks"]) == {1, 2}
    assert "IDENTICAL" in noisy.runs("reproduce", "run").out
    assert_same_state(noisy / "run", next(noisy.root.glob("outputs/reproductions/*")))


def test_divergence_is_told_from_a_value_that_is_nan_by_design(noisy):
    result = walk(noisy, "run", fault="train:10:nan", status=1)
    assert "error is non-finite at step 10" in result.err and load(noisy / "run")["step"] == 8
    noisy.edit("walk.py", "seen=len(history)", "seen=float('nan')")
    walk(noisy, "other")
    assert rows(noisy / "other")[1]["seen"] is None


def test_what_cannot_be_saved_is_named_at_the_first_step(noisy):
    noisy.edit("walk.py", "history.append(step)", "history.append(range(step)); print('stepped')")
    result = walk(noisy, "run", status=1)
    assert "cannot save history[0]: it holds a range" in result.err
    assert result.out.count("stepped") == 1 and "Traceback" not in result.err


def test_media_reach_the_trackers(noisy, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    walk(noisy, "run", "tracker=tensorboard", fault="train:20:SIGKILL", status=-9)
    walk(noisy, "run", "tracker=tensorboard")
    events = EventAccumulator(str(noisy / "run/tensorboard"), {"images": 0}).Reload()
    assert [event.step for event in events.Images("grid/all")] == [6, 12, 18, 20]
    assert b"&lt;b&gt;20" in events.Tensors("note/text_summary")[-1].tensor_proto.string_val[0]
    env = {"WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    noisy.run("walk.py", "tracker=wandb", "tracker.mode=offline", "hydra.run.dir=w", env=env)
    assert len(list(noisy.root.glob("w/wandb/offline-*/files/media/images/**/*.png"))) == 4


def test_pdb_gives_a_post_mortem(noisy):
    line = (
        "printf 'c\\np ACTION + str(passed)\\nq\\nq\\n' | python -m pdb walk.py hydra.run.dir=run"
    )
    result = noisy.run("--exec", "sh", "-c", line, env={"FAULT": "train:5:raise"})
    assert "post mortem" in result.out and "raiseCounter({'train': 5})" in result.out
    assert record(noisy / "run")["status"] == "failed"


def test_a_breakpoint_gets_a_clean_prompt(noisy):
    need("script")
    noisy.edit(
        "walk.py", "        history.app", "        if step == 9: breakpoint()\n        history.app"
    )
    noisy.edit("walk.py", "if step == 9:", "if step == 9: open('reached', 'w');")
    typing = "until [ -e reached ]; do sleep .1; done; sleep 1; echo 'p 111 * step'; echo c"
    line = f"({typing}) | script -qec 'python walk.py' /dev/null"
    before, _, after = noisy.run("--exec", "sh", "-c", line, env={"TERM": "xterm"}).out.partition(
        "(Pdb)"
    )
    assert "━" in before and "━" not in after and "999" in after


@pytest.mark.parametrize("example", ["gan", "ppo"])
def test_an_example_is_killed_and_resumed(noisy, example):
    script = f"examples/{example}.py"
    noisy.edit(script, "import torch\n", "import faults\nimport torch\n")
    args = ["max_steps=9", "checkpoint.every_steps=2", "log_every=3"]
    args += ["sample_every=3"] if example == "gan" else []
    walk(noisy, "a", *args, script=script)
    walk(noisy, "b", *args, script=script, fault="os.rename@step_:3:SIGKILL", status=-9)
    noisy.runs("resume", "b")
    assert record(noisy / "b")["attempts"][1]["start_step"] == 4
    assert_same_state(noisy / "a", noisy / "b")


def test_the_pages_new_script_has_both_promises(project):
    page = (TEMPLATE / "docs/own-loop.md").read_text()
    project.write("fit.py", re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    walk(project, "run", "stop_at_step=130", script="fit.py", status=143)
    project.runs("resume", "run")
    assert rows(project / "run")[-1]["loss"] < 0.05
    assert "IDENTICAL" in project.runs("reproduce", "run").out


@pytest.mark.parametrize("stop", ["train:15:SIGTERM", "eval:4:SIGTERM", "train:23:SIGKILL"])
def test_code_before_and_after_the_end_of_a_step_takes_effect_once(noisy, stop):
    noisy.patch("        scheduler.step()\n", "        steps.append(run.step)\n")
    noisy.patch("    scaler = torch", "    steps = []\n    scaler = torch")
    before = "scheduler.step()\n            run.report('before', {'luck': torch.rand(())})"
    after = "scheduler.step()\n            run.report('after', {'steps': len(steps)})"
    noisy.patch("run.end_step()", f"{before}\n            run.end_step()\n            {after}")
    noisy.train("a", "experiment=noisy")
    noisy.train("b", "experiment=noisy", env={"FAULT": stop}, status=None)
    noisy.train("b", "experiment=noisy")
    assert_same_run(noisy / "a", noisy / "b")
    assert load(noisy / "b")["scheduler"]["last_epoch"] == 8


@pytest.mark.parametrize(("cut", "step"), [("eval:4:SIGTERM", 10), ("eval:8:raise", 20)])
def test_a_validation_that_is_cut_short_loses_no_training(noisy, cut, step):
    """OneCycleLR refuses to step past its end, which the resume must not make it do."""
    one_cycle = "_target_: torch.optim.lr_scheduler.OneCycleLR\nmax_lr: 0.03"
    noisy.write("configs/scheduler/cycle.yaml", one_cycle)
    args = ["experiment=noisy", "scheduler=cycle", "accumulate=1", "holdout.val=0.2"]
    args += ["eval_every=5", "max_steps=20"]
    noisy.train("a", *args)
    noisy.train("b", *args, env={"FAULT": cut}, status=None)
    assert load(noisy / "b")["step"] == step
    assert [row["step"] for row in rows(noisy / "b") if row["split"] == "val"][-1] == step - 5
    noisy.train("b", *args)
    assert_same_state(noisy / "a", noisy / "b")


def test_other_splits_and_each_groups_rate_are_shown(noisy):
    groups = (
        '[{"params": model.head.parameters()}, {"params": model.blocks.parameters(), "lr": 0.5}]'
    )
    noisy.patch(
        "    optimizer = build(",
        f"    optimizer = torch.optim.SGD({groups}, 0.1)\n    build(",
    )
    noisy.patch(
        'run.report("val"',
        'run.report("ood", {"at": run.step})\n            run.report("val"',
    )
    summary = noisy.train("run", "experiment=noisy", "scheduler=constant").out.partition(
        "best checkpoint"
    )[2]
    best = record(noisy / "run")["best"]["step"]
    for text in (summary, noisy.runs("show", "run").out):
        assert re.search(rf"ood +at {best}\n", text)
    assert (rows(noisy / "run")[0]["lr"], rows(noisy / "run")[0]["lr_1"]) == (0.1, 0.5)


def test_a_setting_that_is_added_later(noisy, straight):
    for folder in ("a", "b"):
        noisy.train(folder, "experiment=noisy", "stop_at_step=7", status=143)
    noisy.edit("configs/train.yaml", "drop_last: false", "mixup: {share: 0.2}\ndrop_last: false")
    seeding = 'seed_everything(device, cfg.seed, "init")'
    noisy.edit("parts.py", seeding, f"assert cfg.mixup.share == 0.2\n    {seeding}")
    noisy.run("eval.py", "a", "--current-code")
    said = noisy.runs("resume", "a", "--current-code").err
    assert "mixup.share=0.2 is a setting that the run did not have" in said
    noisy.runs("resume", "b", "--current-code", "stop_at_step=9", status=143)
    noisy.runs("resume", "b")
    for folder in ("a", "b"):
        assert_same_run(straight, noisy / folder)
