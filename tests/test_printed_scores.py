"""What a script prints, or writes for TensorBoard, becomes curves and rankings."""

import json
import re
import shlex
import signal
from xml.etree import ElementTree

import pytest

from printed_styles import NO_SCORES, STYLES
from utils.records.curves import curves_of
from utils.records.printed_curves import printed_curves
from utils.records.record import RunRecord

SCORES = {"a": [2.5, 1.25, 0.875], "b": [10.5, 55.25, 90.125], "c": [0.5, 0.5, 0.75]}
SCORES["d"] = [3.5, 9.5, 8.5]


def logged(text):
    """A line that starts with @ is the run's own."""
    lines = [line[1:] if line[:1] == "@" else f"| {line}" for line in text.splitlines()]
    return [f"[2026-01-01 10:00:00] {line}" for line in ["run outputs/a", *lines]]


def read(text):
    curves = printed_curves(logged(text))
    return {one.name: (one.axis, list(one.steps), list(one.values)) for one in curves}


def rounds(style):
    values = ({name: str(own[n]) for name, own in SCORES.items()} for n in range(3))
    return "\n".join(style.format(e=n + 1, z=n, s=100 * n + 100, **v) for n, v in enumerate(values))


@pytest.mark.parametrize(("style", "axis", "names"), STYLES, ids=range(len(STYLES)))
def test_each_style_gives_its_scores_and_no_others(style, axis, names):
    signs = {letter: -1 if f"-{{{letter}}}" in style else 1 for letter in SCORES}
    wanted = zip(names.split(), SCORES, strict=False)
    expected = {name: (*axis, [signs[x] * value for value in SCORES[x]]) for name, x in wanted}
    assert read(rounds(style)) == expected


@pytest.mark.parametrize("line", NO_SCORES.strip().splitlines())
def test_a_line_without_a_score_gives_none(line):
    assert read(rounds(line)) == {}


def test_batches_lie_within_their_epoch_and_a_count_of_hits_is_exact():
    text = "".join(
        f"Train Epoch: {epoch} [0/600 (0%)]\tLoss: 0.{epoch}1\n"
        f"Train Epoch: {epoch} [300/600 (50%)]\tLoss: 0.{epoch}2\n"
        f"Test set: Average loss: 0.0{epoch}, Accuracy: 98{epoch}0/10000 (98%)\n"
        for epoch in (1, 2)
    )
    assert read(text) == {
        "train_loss": ("epoch", [0, 0.5, 1, 1.5], [0.11, 0.12, 0.21, 0.22]),
        "test_average_loss": ("epoch", [1, 2], [0.01, 0.02]),
        "test_accuracy": ("epoch", [1, 2], [98.1, 98.2]),
    }


def test_thousands_and_a_position_after_the_score():
    text = "Epoch 1\nloss: 1,234.5  [ 1/ 2]\nloss: 9.5  [ 2/ 2]\nEpoch 2\nloss: 7.5  [ 1/ 2]"
    assert read(text) == {"loss": ("epoch", [0.5, 1, 1.5], [1234.5, 9.5, 7.5])}


def test_reported_rows_may_be_torn_or_lack_a_score(tmp_path):
    rows = [{"a": 1, "b": 2}, {"a": None}, {"a": 3, "b": 4}]
    lines = [json.dumps({"step": step, "split": "val"} | row) for step, row in enumerate(rows)]
    (tmp_path / "metrics.jsonl").write_text("\n".join([*lines, '{"step": 3, "sp']))
    a, b = curves_of(RunRecord(tmp_path, {"baselines": {}}))
    assert a.thinned(9) == ([0, 2], [1, 3]) and len(a.steps) == 3
    assert (b.name, b.thinned(1)) == ("val_b", ([1], [3]))


def test_namesakes_stay_apart():
    text = "".join(
        f"Epoch: [{epoch}][1/4] Time 0.{epoch} (0.3) Loss 1.{epoch} (0.93)\n"
        f"Epoch: [{epoch}][3/4] Time 0.2 (0.3) Loss 2.{epoch} (0.93)\n"
        f"Epoch {epoch} loss 3.{epoch}\n"
        for epoch in (0, 1)
    )
    assert read(text + "loss 4.5") == {
        "batch_loss": ("epoch", [0.25, 0.75, 1.25, 1.75], [1.0, 2.0, 1.1, 2.1]),
        "loss": ("epoch", [0, 1], [3.0, 3.1]),
        "final_loss": ("epoch", [1], [4.5]),
    }


@pytest.mark.parametrize("save", ["@saving step 2\n", ""], ids=["marked", "an earlier release"])
def test_lines_that_a_resume_repeats_count_once(save):
    first = f"loss 9.5\nloss 3.5\nloss 2.5\n{save}loss 1.5\nloss 0.5\n"
    second = "@run outputs/a\nloss 9.5\n@continuing from step 2\nloss 1.5\nloss 0.5\nloss 0.25"
    assert read(first + second)["loss"][2] == [9.5, 3.5, 2.5, 1.5, 0.5, 0.25]


def test_a_script_that_starts_again_replaces_its_lines():
    text = "epoch 1 loss 3.5\nepoch 2 loss 2.5\n@run outputs/a\nepoch 1 loss 3.25\nepoch 2 loss nan"
    (curve,) = printed_curves(logged(text))
    assert curve.values[0] == 3.25 and curve.last is None and curve.best("min") == 3.25


MAIN = """
import argparse, time
import torch
from torch.utils.tensorboard import SummaryWriter
from utils import get_run

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--title", default=f"run_{time.time_ns()}")
parser.add_argument("--board", action="store_true")
args = parser.parse_args()
torch.manual_seed(args.seed)
model = torch.nn.Linear(1, 1)
sgd = torch.optim.SGD(model.parameters(), args.lr)
loader = get_run().loader(torch.utils.data.DataLoader(torch.ones(4, 1)))
writer = SummaryWriter(f"board/{time.time_ns()}") if args.board else None
for epoch in get_run().epochs(range(args.epochs), model=model):
    began = time.time()
    print(f"before: val error {model(torch.ones(1)).abs().item():.6f}")
    for x in loader:
        loss = model(x).square().mean()
        loss.backward()
        sgd.step()
        sgd.zero_grad()
        if writer:
            writer.add_scalar("Loss/train", loss.item(), 10 * get_run().step)
    scores = f"loss {loss.item():.6f}, test accuracy {args.lr / (epoch + 1):.4f}"
    print(f"Epoch {epoch}: {scores} [{time.time() - began}]")
"""


def shown(project, run):
    return json.loads(project.runs("show", run, "--json").out)


@pytest.fixture(scope="module")
def swept(new_project):
    project = new_project()
    project.write("main.py", MAIN)
    words = ["-m", "hydra.sweep.dir=outputs/s", "main.py", "--lr", "0.01,0.03", "--seed", "0,1"]
    project.closing = project.runs("start", *words).out
    return project


def rows_of(project, *words):
    rows = json.loads(project.runs("list", "outputs/s", "--group", "--json", *words).out)
    return [row | {"paths": sorted(row["paths"])} for row in rows]


def test_a_sweep_closes_with_its_scores_and_the_command_that_ranks_them(swept):
    assert "Winner" not in swept.closing
    assert re.search(r"val_error +loss +test_accuracy +settings", swept.closing)
    assert re.search(r"n=2 .* 0.01 +args.lr=0.03\n", swept.closing)
    command = shlex.split(swept.closing.splitlines()[-1].replace("SCORE", "loss"))
    ranking = swept.run(*command[1:]).out
    assert re.search(r"Winner: the mean of 2 runs  last loss .* args.lr=0.03\n", ranking)
    assert "test score" not in ranking


def test_the_last_or_the_best_value_is_ranked_and_a_test_score_is_named(swept):
    by = ["--by", "Test accuracy"]
    assert [row["mean"] for row in rows_of(swept, *by)] == [0.01, 0.0033]
    assert [row["mean"] for row in rows_of(swept, *by, "--best")] == [0.03, 0.01]
    assert [row["mean"] for row in rows_of(swept, *by, "--mode", "min")] == [0.0033, 0.01]
    table = swept.runs("list", "outputs/s", "--latex", *by).out
    assert r"last test\_accuracy" in table and "chosen by a test score" in table
    assert "they have val_error, loss," in swept.refuses("runs.py", "list", "--by", "bleu")


def test_show_says_where_each_score_was_read(swept):
    assert re.search(
        r"loss .* at epoch 2 +from: Epoch 2: loss", swept.runs("show", "outputs/s/0").out
    )
    assert shown(swept, "outputs/s/0")["scores"]["test_accuracy"] == 0.0033


def test_compare_draws_seeds_as_a_band_for_a_paper(swept):
    swept.runs("compare", "outputs/s", "--score", "loss", "-o", "fig.svg")
    texts = [text.text for text in ElementTree.parse(swept / "fig.svg").findall(".//{*}text")]
    assert {"lr=0.01 (mean of 2)", "lr=0.03 (mean of 2)", "loss", "epoch"} <= {*texts}
    assert "test accuracy" not in texts and "PolyCollection" in (swept / "fig.svg").read_text()
    swept.runs("compare", "outputs/s", "-o", "fig.pdf")
    assert (swept / "fig.pdf").read_bytes().startswith(b"%PDF")
    assert "did you mean loss" in swept.refuses("runs.py", "compare", "outputs/s", "--score", "los")


def test_a_sweep_takes_a_tag_and_a_flag_filters(swept):
    swept.runs("tag", "outputs/s", "paper")
    chosen = swept.runs("list", "--json", "--filter", "tag=paper", "--filter=--lr=0.03").out
    assert len(json.loads(chosen)) == 2


def test_a_ranking_survives_an_extension_and_a_comment(swept):
    before = rows_of(swept, "--by", "loss")
    swept.runs("resume", "outputs/s/0", "--epochs", "30")
    assert rows_of(swept, "--by", "loss") == before
    assert "Extended since" in swept.runs("list", "outputs/s", "--group", "--by", "loss").out
    assert shown(swept, "outputs/s/0")["curves"]["loss"]["points"] == 30
    swept.write("main.py", f'"""A docstring."""\n# and a comment\n{MAIN}')
    swept.runs("start", "hydra.run.dir=outputs/more", "main.py", "--lr", "0.01", "--seed", "2")
    rows = json.loads(swept.runs("list", "--group", "--json", "--by", "loss").out)
    assert [row["n"] for row in rows] == [2, 3]


def test_after_a_kill_the_curves_are_those_of_a_straight_run(project):
    project.write("main.py", MAIN)
    start = ["start", "best.metric=loss", "checkpoint.every_steps=5"]
    project.runs(*start, "hydra.run.dir=a", "main.py", "--board")
    (project / "board").rename(project / "straight")
    kill = {"env": {"KILL_AT_STEP": "9"}, "status": -signal.SIGKILL}
    project.run("runs.py", *start, "hydra.run.dir=b", "main.py", "--board", **kill)
    project.runs("resume", "b")
    look = "from runs import load_run; print(load_run('a').curves); print(load_run('b').curves)"
    straight, resumed = map(eval, project.run(project.write("look.py", look)).out.splitlines())
    assert resumed == straight and list(resumed["Loss/train"]) == list(range(10, 130, 10))
    assert shown(project, "b")["score"] == resumed["loss"][2]
    assert (
        "load_into"
        in project.run(project.write("m.py", f"{look}; load_run('a').model"), status=1).err
    )


def test_a_killed_run_shows_how_far_it_came_and_a_stop_names_its_cause(project):
    project.train("a", "log_every=2", env={"KILL_AT_STEP": "9"}, status=-signal.SIGKILL)
    assert shown(project, "a")["step"] == 8 and shown(project, "a")["status"] == "interrupted"
    assert (
        "stopped by stop_at_step at step 3" in project.train("a", "stop_at_step=3", status=143).err
    )


def test_a_reproduction_compares_scores_and_not_timings(project):
    script = "import os, time\nfor n in (1, 2):\n"
    script += " print('loss', {} / n, 'fwd_time', time.time() % 1, 'pid', os.getpid())"
    project.write("steady.py", script.format("1.5"))
    project.write("lucky.py", script.format("time.time() % 1"))
    project.runs("start", "steady.py")
    look = "from runs import load_run; print(load_run('latest').curves['loss'])"
    assert project.run(project.write("look.py", look)).out == "{1.0: 1.5, 2.0: 0.75}\n"
    assert "these scores agree: loss" in project.runs("reproduce", "latest").out
    project.write("unknown.py", script.format("1.5").replace("fwd_time", "kappa"))
    project.runs("start", "unknown.py")
    doubt = project.refuses("runs.py", "reproduce", "latest")
    assert "no verdict" in doubt and "kappa" in doubt
    assert shown(project, "latest")["verdict"] is None
    project.runs("start", "lucky.py")
    assert "DIFFERENT: loss" in project.run("runs.py", "reproduce", "latest", status=1).out


def test_a_reproduction_names_the_files_that_it_cannot_judge(project):
    script = """
        import pickle, time
        print("loss 0.5")
        pickle.dump([1, 2], open("steady.pkl", "wb"))
        pickle.dump(time.time(), open("lucky.pkl", "wb"))
    """
    project.runs("start", project.write("main.py", script))
    verdict = project.runs("reproduce", "latest").out
    assert re.search(r"files agree.*: steady.pkl\n", verdict)
    assert re.search(r"not compared.*: lucky.pkl\n", verdict)


WRITERS = """
from torch.utils.tensorboard import SummaryWriter

for number, folder in enumerate({}):
    with SummaryWriter(folder) as writer:
        writer.add_scalar("loss", number, 1)
"""


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        (["runs/seed_42", "runs/seed_43"], ["seed_42/loss", "seed_43/loss"]),
        (["runs/a/val", "runs/b/val"], ["a/val/loss", "b/val/loss"]),
        (["runs/20260131-093000", "runs/20260131-093105"], ["1/loss", "2/loss"]),
    ],
)
def test_each_writer_of_a_tag_has_its_own_curve(project, folders, names):
    project.runs("start", project.write("main.py", WRITERS.format(folders)))
    assert shown(project, "latest")["scores"] == dict(zip(names, (0, 1), strict=True))


def test_event_files_that_cannot_be_read_here_are_named(project):
    project.runs("start", project.write("main.py", WRITERS.format(["board"])))
    project.write("tensorboard.py", "")  # which hides the package
    assert project.runs("show", "latest").err.count("pip install tensorboard") == 1
