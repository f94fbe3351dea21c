"""Plain state, pictures and the building of targets, in one process."""

import io
import random
import typing
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image

from utils.base.errors import UserError
from utils.launch.config import direction
from utils.run.journal import as_png
from utils.state.plain import Tracked
from utils.training.build import build

CPU = torch.device("cpu")


def carry_over(make, change):
    """Returns a changed state, and a new one restored from its checkpoint."""
    old, new = Tracked("state", make(), CPU), Tracked("state", make(), CPU)
    change(old.value)
    file = io.BytesIO()
    torch.save((old.state_dict(), old.replaced), file)
    file.seek(0)
    saved, new.replaced = torch.load(file, weights_only=True)
    new.load_state_dict(saved)
    return old.value, new.value


def test_values_come_back_with_their_types():
    values = [np.float64(0.1), np.float32(0.1), np.bool_(True), np.arange(200, dtype="u2")[::-2]]
    values += [np.zeros((0, 3)), np.array(["é", "bc"]), np.array(2.0), (1, [None]), {3, 1}, b"x"]
    values += [deque([1], 2), float("inf"), torch.ones(2, dtype=torch.bfloat16), {(1, "a"): 2j}]
    old, new = carry_over(list, lambda state: state.extend(values))
    assert repr(old) == repr(new)


def test_generators_go_on_where_they_were():
    def make():
        return [
            torch.Generator(),
            np.random.default_rng(),
            np.random.RandomState(),
            random.Random(),
        ]

    def draw(all_four):
        return [torch.rand(1, generator=all_four[0]).item(), *(g.random() for g in all_four[1:])]

    old, new = carry_over(make, draw)
    assert draw(old) == draw(new)


def test_an_alias_stays_valid_and_what_was_replaced_is_not_written_to():
    made = []

    def make():
        made.append({"buffer": np.zeros(2), "batch": torch.zeros(2), "seen": [], "gone": 1})
        return dict(made[-1])

    def change(state):
        state["buffer"] += 1
        state["batch"] = state["batch"] + 1
        state["seen"].append(state.pop("gone"))

    _, new = carry_over(make, change)
    assert made[1]["buffer"].tolist() == new["batch"].tolist() == [1, 1] and "gone" not in new
    assert made[1]["seen"] == [1] and made[1]["batch"].tolist() == [0, 0]


def test_a_table_of_tables_keeps_its_defaults():
    def learn(table):
        table[np.int64(3), 4]["left"] += 0.5

    _, new = carry_over(lambda: defaultdict(lambda: defaultdict(float)), learn)
    assert (new[3, 4]["left"], new[3, 4]["right"], new[0]["up"]) == (0.5, 0, 0)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (object(), r"state\['x'\]: it holds a object"),
        (lambda: 0, "it holds a function"),
        (np.array([None]), "it holds a ndarray"),
        (torch.nn.ReLU(), "was added in the loop"),
    ],
)
def test_what_cannot_be_saved_is_named(value, message):
    with pytest.raises(UserError, match=message):
        carry_over(dict, lambda state: state.update(x=value))
    with pytest.raises(UserError, match="put it in a dict"):
        Tracked("baseline", 0.0, CPU)


def test_an_image_in_any_usual_form():
    pixels = np.random.RandomState(0).randint(256, size=(40, 50, 3)).astype("u1")
    first = torch.tensor(pixels).permute(2, 0, 1)
    for image in (pixels, Image.fromarray(pixels), first, first[None] / 255, [first / 127.5 - 1]):
        assert np.array_equal(Image.open(io.BytesIO(as_png(image))), pixels)
    assert Image.open(io.BytesIO(as_png(torch.rand(5, 8, 8)))).size == (100, 66)
    with pytest.raises(UserError, match=r"not \[2, 7, 8, 8\]"):
        as_png(torch.rand(2, 7, 8, 8))


def test_a_direction_comes_from_words_not_from_their_insides():
    higher = ["iou_terrain", "acc_cherry", "f1_apple", "valacc", "mAP", "rougeL", "answer_f1"]
    assert {direction(name) for name in higher} == {"max"}
    assert {direction(name) for name in ("meanErrorRate", "logloss", "top1err", "nrmse")} == {"min"}


def lenient(dims: typing.List, width: int = None, inner=None):  # noqa: UP006
    return dims, width, inner


def test_targets_that_hydra_accepts():
    inner = {"_target_": "nowhere.Thing"}
    node = {"_target_": f"{__name__}.lenient", "dims": [1], "width": None, "inner": inner}
    cfg = OmegaConf.create({"model": node | {"_recursive_": False}})
    dims, width, unbuilt = build(cfg, "model")
    assert (dims, width, unbuilt._target_) == ([1], None, "nowhere.Thing")


def test_a_cpu_run_continues_with_its_tensors_on_another_device():
    def made_on(device):
        state = {"ema": torch.zeros(2, device=device), "host": torch.zeros(2), "seen": []}
        return Tracked("state", state, torch.device(device))

    before, after = made_on("cpu"), made_on("meta")
    before.value.update(ema=torch.ones(2), host=torch.ones(2), seen=[torch.ones(1)])
    saved, after.replaced = before.state_dict(), before.replaced
    after.load_state_dict(saved)
    assert after.value["ema"].is_meta and after.value["seen"][0].is_meta
    assert after.value["host"].tolist() == [1, 1]
