"""What each release in releases/ stored opens whole in today's project. `make pin` adds one."""

import json
import re
import shutil

import pytest
import torch

from helpers import (
    ARCHIVES,
    LATEST_RELEASE,
    REPO,
    Project,
    assert_same_state,
    generate,
    git,
    load,
    record,
    rows,
)
from runs import load_run
from utils.records.migrate import is_of_first_release
from utils.records.record import Damaged, read_record

TABLE = "x,town,y\n" + "".join(f"{i % 17}.5,{'abc'[i % 3]},{i % 17 > 7}\n" for i in range(120))
ARGS = ["data=table", "data.path=t.csv", "data.target=y", "model.dropout=0.2", "model.hidden=[8]"]
ARGS += ["epochs=3", "batch_size=16", "log_every=4", "checkpoint.every_steps=5"]
SCRIPTS = {
    "experiment": "examples/gan.py {} width=8 max_steps=4",
    "start": "runs.py start {} examples/classifier.py --epochs 1 --batch 256",
}
only_the_latest = pytest.mark.parametrize("release", [LATEST_RELEASE], indirect=True)


@pytest.fixture(scope="session", params=ARCHIVES)
def release(request, tmp_path_factory):
    """The template as it was released."""
    folder = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(ARCHIVES[request.param], folder)
    return folder


@pytest.fixture(scope="session")
def old(release, tmp_path_factory):
    """A project of that release, with a finished run, an interrupted one and half a sweep."""
    project = Project(generate(release, tmp_path_factory.mktemp("old")))
    project.write("t.csv", TABLE)
    project.train("outputs/finished", *ARGS)
    project.train("outputs/interrupted", *ARGS, "stop_at_step=8", status=143)
    sweep = ["-m", "hydra.sweep.dir=outputs/sweep", *ARGS, "seed=0,1", "stop_at_step=8"]
    project.run("train.py", *sweep, status=143)
    return project


@pytest.fixture
def updated(old, project):
    """Today's project, with that release's outputs."""
    project.write("t.csv", TABLE)
    shutil.copytree(old / "outputs", project / "outputs", symlinks=True)
    return project


def assert_same_bits(first, second):
    assert rows(first) == rows(second)
    for key in ("status", "step", "best"):
        assert record(first)[key] == record(second)[key]
    for name in ("best", "last"):
        states = [load(folder, name) for folder in (first, second)]
        tensors = [[state["model"], state["optimizer"]["state"]] for state in states]
        torch.testing.assert_close(*tensors, rtol=0, atol=0)


def assert_went_on(before, after, straight):
    """Today's code keeps what was trained and goes as far, but need not give a release's bits."""
    assert rows(after)[: len(rows(before))] == rows(before)
    assert record(after)["attempts"][-1]["start_step"] == record(before)["step"]
    assert record(after)["status"] == "finished"
    assert record(after)["step"] == record(straight)["step"]


def test_its_runs_are_listed_and_reported(old, updated):
    then, now = (json.loads(p.runs("list", "--json").out) for p in (old, updated))
    assert len(then) == 3
    for theirs, ours in zip(then, now, strict=True):
        for key in theirs.keys() - {"path", "origin", "settings"}:
            assert ours[key] == theirs[key]
    assert "intact" in updated.runs("show", "outputs/finished").out
    diff = updated.runs("diff", "outputs/finished", "outputs/interrupted").out
    assert "stop_at_step: None -> 8" in diff
    for command in ("list --group", "compare outputs/sweep outputs/finished", "report"):
        assert "damaged" not in updated.runs(*command.split()).text


@pytest.mark.filterwarnings("error:since .* was trained")
@pytest.mark.parametrize("current_code", [False, True], ids=["snapshot", "current"])
def test_its_runs_score_predict_and_load(old, updated, current_code):
    finished = updated / "outputs/finished"
    flags = ["--current-code"] if current_code else []
    scores = json.loads(updated.run("eval.py", finished, "--json", *flags).out)
    recorded = record(finished)["metrics"]["test"]
    if current_code:
        recorded.pop("acc5", None)  # which says nothing of two classes
        assert scores["matches_record"]
    assert {name: scores[name] for name in recorded} == pytest.approx(recorded)
    answers = old.run("predict.py", "outputs/finished", "t.csv").out
    assert updated.run("predict.py", finished, "t.csv", *flags).out == answers
    model = load_run(finished, current_code=current_code).model
    torch.testing.assert_close(model.state_dict(), load(finished, "best")["model"], rtol=0, atol=0)


@pytest.mark.parametrize("release", ["3e6c49a", LATEST_RELEASE], indirect=True)
def test_its_run_loads_with_frozen_weights_that_another_run_holds(old):
    frozen = ["init_from=outputs/finished", "freeze=[body]", "checkpoint.trainable_only=true"]
    old.train("tuned", *ARGS, *frozen, "max_steps=2", "seed=1")
    first = load(old / "outputs/finished", "best")["model"]
    assert "body.0.weight" not in load(old / "tuned")["model"]
    model = load_run(old / "tuned").model
    assert torch.equal(model.state_dict()["body.0.weight"], first["body.0.weight"])


def test_its_runs_resume_and_reproduce_through_their_snapshots(old, updated):
    assert "finished already" in updated.runs("resume", "outputs/finished").out
    updated.runs("resume", "outputs/interrupted")
    updated.runs("resume", "outputs/sweep", "stop_at_step=null")
    assert record(updated / "outputs/sweep/1")["status"] == "finished"
    for name in ("outputs/interrupted", "outputs/sweep/0"):
        assert_same_bits(old / "outputs/finished", updated / name)
        assert "IDENTICAL" in updated.runs("reproduce", name).out


def test_its_runs_fork(old, updated):
    updated.runs("fork", "outputs/interrupted", "hydra.run.dir=same")
    assert_same_bits(old / "outputs/finished", updated / "same")
    slower = ["fork", "outputs/interrupted", "hydra.run.dir=slower", "optimizer.lr=1e-5"]
    if is_of_first_release(old.root):
        assert "add --current-code" in updated.refuses("runs.py", *slower)
        slower.append("--current-code")
    updated.runs(*slower)
    assert_went_on(old / "outputs/interrupted", updated / "slower", old / "outputs/finished")
    assert rows(updated / "slower")[-1] != rows(updated / "same")[-1]


def test_its_runs_go_on_with_todays_code(old, updated):
    updated.runs("resume", "outputs/interrupted", "--current-code")
    updated.runs("resume", "outputs/sweep", "stop_at_step=null", "--current-code")
    assert record(updated / "outputs/sweep/1")["status"] == "finished"
    for name in ("outputs/interrupted", "outputs/sweep/0"):
        assert_went_on(old / name, updated / name, old / "outputs/finished")
    assert "IDENTICAL" in updated.runs("reproduce", "outputs/interrupted").out


def test_its_run_goes_on_under_the_same_command(old, updated):
    name = "outputs/interrupted"
    updated.train(name, *ARGS)
    assert_went_on(old / name, updated / name, old / "outputs/finished")


@only_the_latest
def test_its_sweep_goes_on_under_the_same_command(old, updated):
    updated.run("train.py", "-m", "hydra.sweep.dir=outputs/sweep", *ARGS, "seed=0,1")
    assert_went_on(old / "outputs/sweep/0", updated / "outputs/sweep/0", old / "outputs/finished")
    assert record(updated / "outputs/sweep/1")["status"] == "finished"


@only_the_latest
@pytest.mark.parametrize("script", SCRIPTS)
def test_runs_of_its_other_scripts(old, project, script):
    def start(name, stop_at_step, status):
        settings = f"hydra.run.dir={script}/{name} log_every=1 stop_at_step={stop_at_step}"
        old.run(*SCRIPTS[script].format(settings).split(), status=status)
        return old / script / name

    straight = start("straight", "null", status=0)
    stopped = start("stopped", 2, status=143)
    own, todays = (shutil.copytree(stopped, project / "outputs" / n, symlinks=True) for n in "ab")
    project.runs("fork", own, "hydra.run.dir=fork")
    project.runs("resume", own)
    for folder in (own, project / "fork"):
        assert_same_state(straight, folder)
    assert "IDENTICAL" in project.runs("reproduce", own).out
    assert load_run(own, "last").checkpoint["step"] == record(straight)["step"]
    if script == "start":  # it was stopped inside an epoch, whose order came from derived seeds
        refusal = project.refuses("runs.py", "resume", todays, "--current-code")
        assert "Leave out --current-code" in refusal
        project.runs("resume", todays)
    else:
        project.runs("resume", todays, "--current-code")
    assert_went_on(stopped, todays, straight)
    for command in ("list", "report"):
        assert "damaged" not in project.runs(command).text


@pytest.mark.parametrize("attempts", [None, [1], [{"argv": []}], [{"argv": ["train.py"]}]])
def test_a_record_that_cannot_be_migrated_counts_as_damaged(tmp_path, attempts):
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 1, "attempts": attempts}))
    with pytest.raises(Damaged, match="no valid 'attempts'"):
        read_record(tmp_path / "sweep.json")


@only_the_latest
def test_its_project_trains_after_the_upgrade_steps(release, project, tmp_path):
    mine = Project(generate(release, tmp_path))
    mine.patch("    run.restore_best()\n", "    run.restore_best()\n    print('my own line')\n")
    mine.train("before", "epochs=2")

    shown = project.runs("update", REPO, "--project", mine.root, "--yes").out
    diffs = re.findall(r"^```diff\n(.*?)^```", shown, re.MULTILINE | re.DOTALL)
    assert len(diffs) == 6
    for name in ("readers", "configs/data"):
        shutil.rmtree(mine / name)
        shutil.copytree(project / name, mine / name)
    shutil.copy(project / "configs/keys.yaml", mine / "configs")
    for diff in diffs:
        git(mine.root, "apply", mine.write("step.diff", diff))

    assert "my own line" in mine.train("after", "epochs=2").out
    assert record(mine / "after")["step"] == record(mine / "before")["step"]
    assert record(mine / "after")["metrics"]["test"]["acc1"] > 80
    mine.runs("check")
    assert "IDENTICAL" in mine.runs("reproduce", "before").out
