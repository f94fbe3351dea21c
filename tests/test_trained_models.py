"""eval.py and predict.py answer as the run did, for each kind of data."""

import csv
import json
import re
import shutil

import pytest
import torch

from helpers import assert_same_run, contents, load, record, write_images

TABLE = "x,colour,=kind,price\n" + "".join(
    f"{i % 20},{['red', 'blue'][i % 3 > 0]},{['=1+1', '$low$'][i % 20 < 10]},"
    f"{5000 + 100 * (i % 20)}\n"
    for i in range(200)
)
TEXT = ["data=text", "data.path=t.txt", "task=language", "model=gpt", "data.context=16"]
TEXT += ["model.layers=1", "model.width=32"]


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def scores(project, *args):
    return json.loads(project.run("eval.py", *args, "--json").out)


def test_eval_gives_the_recorded_score_after_any_edit(project):
    project.run("train.py", "epochs=2")
    (run,) = (project / "outputs/default").iterdir()
    before, recorded = contents(run), record(run)["metrics"]
    project.edit("models/mlp.py", "nn.ReLU()", "nn.Sigmoid()")
    assert scores(project, run, "--current-code")["loss"] != recorded["test"]["loss"]
    project.write("train.py", "broken(")
    assert recorded["test"].items() <= scores(project, "latest").items()
    assert recorded["val"].items() <= scores(project, run, "--split", "val", "workers=1").items()
    assert {k: v for k, v in contents(run).items() if not k.startswith("eval/")} == before
    per_class = read_csv(run / "eval/test_best/per_class.csv")
    hits = sum(float(row["recall"]) * int(row["support"]) for row in per_class)
    assert hits / 180 == pytest.approx(recorded["test"]["acc1"], abs=1e-3)
    assert "no setting batchsize" in project.refuses("eval.py", run, "batchsize=2")
    assert "settled in training" in project.refuses("eval.py", run, "holdout.seed=3")
    assert "not a run folder" in project.refuses("eval.py", "nowhere")


def test_a_table_from_training_to_prediction(project):
    project.write("Données (1)/t.csv", TABLE)
    args = ["data=table", "data.path=Données (1)/t.csv", "data.target==KIND", "data.ignore=[price]"]
    project.train("run", *args, "batch_size=16")
    project.write("other.csv", "=kind,colour,x\n$low$,red,1\n$low$,red,19\n")
    other = scores(project, "run", "data.path=other.csv")
    assert (other["examples"], other["acc1"]) == (2, 50)
    assert "set --split" in project.refuses("eval.py", "run", "data.val_path=other.csv")
    shutil.rmtree(project / "Données (1)")
    project.write("new.csv", "Colour;extra;x\nblue;1;18,5\ngreen;2;0,5\n")
    assert (
        "'green' in row 3"
        in project.run("predict.py", "run", "new.csv", "-o", "out/answers.csv").err
    )
    answers = read_csv(project / "out/answers.csv")
    assert [row["prediction"] for row in answers] == ["'=1+1", "$low$"]
    assert all(0.5 < float(row["confidence"]) <= 1 for row in answers)
    project.write("short.csv", "x,y\n1,2\n")
    assert "no column 'colour'" in project.refuses("predict.py", "run", "short.csv")
    assert "names the input" in project.refuses("predict.py", "run", "new.csv", "-o", "new.csv")


def test_regression_is_in_the_targets_units(project):
    """The prices are near 17,000,000,000, where float32 goes in steps of 1,024."""
    project.write("t.csv", re.sub(r",(\d{4})\n", r",1700000\1\n", TABLE))
    args = ["data=table", "data.path=t.csv", "data.target=price", "task=regress", "data.keep=[x]"]
    project.train("run", *args)
    project.run("predict.py", "run", "t.csv", "-o", "out.csv")
    pairs = zip(read_csv(project / "out.csv"), read_csv(project / "t.csv"), strict=True)
    errors = torch.tensor([float(a["prediction"]) - float(b["price"]) for a, b in pairs])
    shutil.copy(project / "t.csv", project / "all.csv")
    for file, what in (("t.csv", "data"), ("run/metrics.jsonl", "record")):
        assert f"run's {what}" in project.refuses("predict.py", "run", "all.csv", "-o", file)
    project.edit("all.csv", "x,colour", "X,colour")
    result = scores(project, "run", "data.path=all.csv")
    assert result["rmse"] == pytest.approx(errors.square().mean().item() ** 0.5, rel=1e-3)
    assert (
        result["mae"] == pytest.approx(errors.abs().mean().item(), rel=1e-3) and result["mae"] < 100
    )


def test_images_resume_predict_and_fine_tune(project):
    write_images(project / "pets", 12)
    args = ["data=folder", "data.path=pets", "data.size=8", "model=cnn", "batch_size=5", "epochs=5"]
    project.train("a", *args)
    project.train("b", *args, "stop_at_step=6", "workers=2", status=143)
    project.train("b", *args)
    assert_same_run(project / "a", project / "b")
    assert not (project / "a/source/pets").exists()
    project.run("predict.py", "a", "pets", "-o", "out.csv", "--checkpoint", "last")
    assert [row["prediction"] for row in read_csv(project / "out.csv")] == ["cat"] * 12 + [
        "dog"
    ] * 12

    write_images(project / "pets", 12, ("eel",))
    output = project.train("tuned", *args, "init_from=a", "freeze=[body]").out
    assert "2 of 3 classes are matched by name" in output
    start, end = load(project / "a", "best")["model"], load(project / "tuned")["model"]
    assert all(torch.equal(start[name], end[name]) for name in start if name.startswith("body"))
    assert "no weights fit" in project.refuses("train.py", "init_from=a/checkpoints/last.pt")

    (project / "pets/cat/0.png").write_bytes(b"\x89PNG")
    assert "cat/0.png" in project.refuses("train.py", *args, "workers=1")


def test_language(project):
    project.write("t.txt", "the quick brown fox\n" * 200)
    project.train("run", *TEXT, "max_steps=120", "batch_size=8", "optimizer.lr=0.01")
    assert record(project / "run")["metrics"]["test"].items() <= scores(project, "run").items()
    output = project.run("predict.py", "run", "the qu", "task.length=13", "task.temperature=0").out
    assert output == "the quick brown fox\n"
    assert "never saw" in project.refuses("predict.py", "run", "THE")
    assert "task=language" in project.refuses("train.py", *TEXT[:2])
    assert "model=gpt" in project.refuses("train.py", *TEXT[:3])
