"""Applies each recipe in docs/recipes.md to a fresh project."""

import csv
import json
import re
import shlex
import shutil
from datetime import datetime, timedelta

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from helpers import TEMPLATE, assert_same_state, load, record, rows


def sections(page):
    text = (TEMPLATE / "docs" / page).read_text()
    return dict(section.split("\n", 1) for section in text.split("\n## ")[1:])


RECIPES, EXPORTS = sections("recipes.md"), sections("using-a-run.md")
STREAM, TEXT = "A streaming pipeline", "A table's text column, with a hub encoder"
VAE, TAGS = "A VAE with a KL warm-up", "Several labels for each example"


def export(project, title, more=""):
    code = re.search(r"```python\n(.*?)```", EXPORTS[title], re.DOTALL)[1]
    project.write("export.py", code + more)
    return project.run("export.py")


def apply(project, title):
    """Returns the arguments of the recipe's command."""
    for kind, text in re.findall(r"```(\w+)\n(.*?)```", RECIPES[title], re.DOTALL):
        if kind == "diff":
            for hunk in text.split("@@\n"):
                lines = hunk.splitlines()
                old, new = ("\n".join(x[1:] for x in lines if x[0] != drop) for drop in "+-")
                project.edit("train.py", old, new)
        elif kind == "sh":
            return shlex.split(text)[2:]
        else:
            project.write(text.splitlines()[0].removeprefix("# "), text)


def train_straight_and_stopped(project, title, stop=19, again=()):
    args = ["epochs=6", *apply(project, title)]
    project.train("b", *args, f"stop_at_step={stop}", status=143)
    shutil.copytree(project / "b", project / "first")
    resumed = project.train("b", *args, *again)
    project.train("outputs/a", *args)
    assert_same_state(project / "outputs/a", project / "b")
    assert not record(project / "b").get("findings")
    return resumed


@pytest.mark.parametrize(
    "title", [title for title in RECIPES if title not in (STREAM, TEXT, VAE, TAGS)]
)
def test_a_recipe_learns_and_resumes_exactly(project, title):
    train_straight_and_stopped(project, title)
    (project / "outputs/a").rename(project / "a")
    test = record(project / "a")["metrics"]["test"]
    assert test["acc1"] > 85
    first, last = (load(project / run)["model"] for run in ("first", "a"))
    assert [name for name in last if torch.equal(first[name], last[name])] == []  # all has trained
    assert bool(record(project / "a")["baselines"]) == (title != "A contrastive loss")
    assert f"loss {test['loss']:.5g}" in project.run("eval.py", "a").out
    if "f1" in test:
        with (project / "a/eval/test_best/per_class.csv").open() as file:
            scores = [float(row["f1"]) for row in csv.DictReader(file)]
        assert test["f1"] == pytest.approx(sum(scores) / 10, abs=1e-3)


def test_a_hugging_face_stream_keeps_its_shuffle_buffer(project):
    project.root = project.root.rename(project.root.with_name("plain"))  # it takes [1] for a glob
    points = torch.randn(3, 150, 2, generator=torch.Generator().manual_seed(0)).tolist()
    for name, part in zip(("train-0", "train-1", "val"), points, strict=True):
        lines = (json.dumps({"x": x, "label": int(x[0] > x[1])}) for x in part)
        project.write(f"data/{name}.jsonl", "\n".join(lines))
    resumed = train_straight_and_stopped(project, STREAM, stop=67, again=["workers=2"])
    assert "so it is replayed" in resumed.text and "warning: the stream" not in resumed.text
    assert json.loads(project.run("eval.py", "b", "--json").out)["acc1"] > 90


def test_a_text_column_through_to_predictions_and_a_pipeline(project):
    moods = {"good": "lovely great superb fine", "bad": "awful dreadful poor terrible"}
    things = ["film", "meal that we had", "hotel", "song", "book, I think,", "trip", "day", "show"]
    lines = [f'"the {t} was {w}",{m}' for m in moods for w in moods[m].split() for t in things]
    project.write("reviews.csv", "\n".join(["text,label", *lines]))
    project.write("new.csv", "text\nawful\nwhat a lovely and superb long evening\n")
    train_straight_and_stopped(project, TEXT, stop=5)
    answers = project.run("predict.py", "latest", "new.csv").out.splitlines()[-2:]
    assert [line.split()[-2] for line in answers] == ["bad", "good"]
    ask = (
        "import transformers as t\nprint(t.pipeline('text-classification', 'exported')('awful')[0])"
    )
    piped = eval(export(project, "save_pretrained", ask).out.splitlines()[-1])
    assert piped == {
        "label": "bad",
        "score": pytest.approx(float(answers[0].split()[-1]), abs=1e-4),
    }


def test_several_labels_are_learnt_one_by_one_and_predicted(project):
    points = torch.randn(900, 2, generator=torch.Generator().manual_seed(0)).tolist()
    tags = [["dry"] * (a > 0) + ["hot"] * (b > 0) or ["plain"] for a, b in points]
    lists = [";".join(own[:: n % 2 or -1]) for n, own in enumerate(tags)]
    lines = (f"{a},{b},{own}" for (a, b), own in zip(points, lists, strict=True))
    project.write("days.csv", "\n".join(["a,b,tags", *lines]))
    train_straight_and_stopped(project, TAGS)
    assert record(project / "b")["metrics"]["test"]["exact"] > 90
    project.write("new.csv", "a,b\n1,1\n-1,1\n-1,-1\n")
    answers = project.run("predict.py", "b", "new.csv").out.splitlines()[1:]
    assert [line.split()[-1] for line in answers] == ["dry;hot", "hot", "plain"]


WORDS = [first + last for first in "bdfgk" for last in ("ay", "oe", "ull", "ine", "ost")][:23]


@pytest.mark.parametrize("goal", ["data.target=price task=regress", "data.target=town"])
def test_an_exported_table_model_answers_as_predict_py_does(project, goal):
    sales = [
        {
            "sold": f"{datetime(2022, 1, 1) + timedelta(hours=53 * n):%F %R}" if n % 31 else "",
            "size": 40 + n % 57 if n % 11 else "",
            "roof": ["flat", "tiled", ""][n % 3],
            "town": ["north", "coast"][n % 57 > 30],
            "note": " ".join(WORDS[n % k] for k in (11, 13, 17, 19, 23)),
            "load": f"{n * 7 % 19} kg",
            "price": 200_000 + 3000 * (n % 57) + 9000 * (n % 3),
        }
        for n in range(300)
    ]
    lines = [",".join(map(str, row)) for row in [sales[0], *(sale.values() for sale in sales)]]
    project.write("t.csv", "\n".join(lines))
    asked = [*goal.split(), "data.time=false", "data.group=false", "data.keep=[size,price]"]
    project.train("outputs/a", "data=table", "data.path=t.csv", "epochs=3", *asked)
    export(project, "ONNX")
    assert not (project / "model.onnx.data").exists()
    assert all(f'"{part}"' in (project / "model.json").read_text() for part in ("words", "unit"))
    ask = f"print(json.dumps([answer(row) for row in {sales}]))"
    ours = json.loads(export(project, "An exported table model", ask).out)
    project.run("predict.py", "latest", "t.csv", "-o", "answers.csv")
    with (project / "answers.csv").open() as file:
        theirs = [row["prediction"] for row in csv.DictReader(file)]
    assert ours == (pytest.approx([*map(float, theirs)], abs=1) if "price" in goal else theirs)
    assert len(set(ours)) > 1


def test_a_vae_reads_the_step_and_samples(project):
    train_straight_and_stopped(project, VAE)
    validations = [row for row in rows(project / "b") if row["split"] == "val"]
    assert [row["beta"] for row in validations] == pytest.approx([0.23, 0.46, 0.69, 0.92, 1, 1])
    assert validations[-1]["bound"] < validations[0]["bound"]
    assert json.loads(project.run("eval.py", "b", "--json").out)["matches_record"]
    project.run("predict.py", "b", "--samples", "4", "-o", "s.png")
    assert Image.open(project / "s.png").size == (66, 66)


@pytest.mark.parametrize(
    "args",
    [
        "model=mlp",
        "model=cnn model.mirror=true",
        "model=gpt model.layers=1 task=language data=text data.path=LICENSE data.context=8",
    ],
    ids=["mlp", "cnn", "gpt"],
)
def test_the_bundled_models_export(project, args):
    project.train("outputs/a", "max_steps=3", *args.split())
    export(project, "ONNX")
    export(project, "safetensors")
    saved = load_file(project / "model.safetensors")
    torch.testing.assert_close(saved, dict(load(project / "outputs/a")["model"]), rtol=0, atol=0)
    if "mlp" in args:
        assert "0.003" in export(project, "In a notebook").out


def test_an_ema_that_is_not_handed_over_is_saved_all_the_same(project):
    apply(project, "An EMA of the weights")
    project.edit("train.py", "model=ema.module, ema=ema, trained=model", "model=model")
    env = {"TRAIN_ARGS": "train.py"}
    assert " passed" in project.run("-m", "pytest", env=env).out
