"""`init_from` matches columns, categories and classes by name."""

import json

import torch

from helpers import assert_same_state
from models.mlp import MLP
from utils.training.model import load_matching_weights

X = {"name": "x", "mean": 0, "std": 1, "has_gaps": False}


def info(columns, classes):
    names = {"names": "readers.names.names_in", "input_kind": "table"}
    return names | {"columns": columns, "classes": [*classes]}


def soil(*kinds, name="soil type"):
    return {"name": name, "categories": [*kinds]}


def test_other_orders_and_further_names_give_the_same_answers(caplog):
    old, new = MLP([4], 3, hidden=[4, 3]), MLP([6], 3, hidden=[4, 3])  # sizes that could mislead
    saved = {"model": old.state_dict(), "data": info([soil("clay", "sand", "peat"), X], "abc")}
    columns = [X | {"name": "extra"}, soil("sand", "loam", "Clay", name="Soil_Type"), X]
    columns[2] = X | {"has_gaps": True}
    fresh = new.head.weight[1].clone()
    load_matching_weights(new, saved, info(columns, "cda"))
    before, after = old(torch.tensor([[1, 0, 0, 0.7]])), new(torch.tensor([[5, 0, 0, 1, 0.7, 0]]))
    torch.testing.assert_close(after[0, [2, 0]], before[0, [0, 2]])
    assert torch.equal(new.head.weight[1], fresh) and "by position" not in caplog.text


def test_a_model_whose_layers_do_not_show_the_classes_says_so(caplog):
    model = MLP([1], 5)
    load_matching_weights(
        model, {"model": model.state_dict(), "data": info([X], "ab")}, info([X], "ba")
    )
    assert "other classes than this data, and are loaded by position" in caplog.text


def test_the_same_rows_in_another_order_with_a_frozen_first_layer(project):
    lines = [
        f"{['clay', 'peat', 'sand'][n // 60]},{n % 7},{5 * (n // 60) + n % 7}" for n in range(180)
    ]
    project.write("first.csv", "\n".join(["kind,x,y", *lines]))
    project.write("second.csv", "\n".join(["kind,x,y", *lines[::-1]]))
    args = ["data=table", "data.target=y", "task=regress"]
    project.train("first", *args, "data.path=first.csv")
    args += ["data.path=second.csv", "init_from=first", "optimizer.lr=1e-9", "epochs=1"]
    args += ["freeze=[body]", "checkpoint.trainable_only=true"]
    project.train("a", *args)
    project.train("b", *args, "stop_at_step=1", status=143)
    project.train("b", *args)
    assert_same_state(project / "a", project / "b")
    assert json.loads(project.run("eval.py", "a", "--json").out)["rmse"] < 1
