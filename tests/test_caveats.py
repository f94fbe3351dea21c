"""What the look at the splits says, for each kind of reader, and that its remedies work."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Dataset, Subset, TensorDataset

from helpers import record, write_images
from readers import digits, folder, table
from readers.complete import as_data
from readers.holdout import Holdout
from readers.images import from_arrays
from utils.base.errors import UserError

RANDOM = np.random.RandomState(0)
POINTS, COINS = RANDOM.randn(40, 3).round(3), RANDOM.randint(2, size=40)
REPEATED = "who,a,b,c,y\n" + "".join(
    f"p{n},{','.join(map(str, POINTS[n % 40]))},{'ht'[COINS[n % 40]]}\n" for n in range(400)
)
ALL_COPIES = "40 of the 40 val and 40 of the 40 test examples are also trained on"


def caveats(read, kind="class", **options):
    holdout = Holdout(spreads=True, **options)
    return "\n".join(as_data(read(holdout), holdout, None, kind).info["caveats"])


@pytest.fixture
def csv(tmp_path):
    def reader(text, **options):
        (tmp_path / "t.csv").write_text(text)
        return lambda holdout: table.read(str(tmp_path / "t.csv"), "y", holdout, **options)

    return reader


def test_repeated_rows_are_counted_and_can_be_kept_together(csv):
    said = caveats(csv(REPEATED))
    assert ALL_COPIES in said and "holdout.copies_together=true" in said
    for folds in ({}, {"folds": 3, "fold": 1}):
        assert caveats(csv(REPEATED), copies_together=True, **folds) == ""
    with pytest.raises(UserError, match="copies_together needs"):
        caveats(csv(REPEATED, group="who"), copies_together=True)


def test_rows_that_are_alike_by_chance_or_differ_in_their_dates_are_no_copies(csv):
    few = RANDOM.randint(3, size=(400, 3))
    assert caveats(csv("a,b,y\n" + "".join(f"u{a},v{b},{y}\n" for a, b, y in few))) == ""
    days = (f"{1900 + n}-01-01,shop{n % 5},{n % 2}\n" for n in range(100))
    data = csv("day,shop,y\n" + "".join(days))(Holdout(copies_together=True))
    assert [len(split) for split in data.splits.values()] == [80, 10, 10]


def test_a_test_file_that_shares_rows_with_the_training_file(csv, tmp_path):
    lines = REPEATED.splitlines()
    other_answer = lines[3][:-1] + "th"[COINS[2]]
    (tmp_path / "test.csv").write_text(
        "\n".join([*lines[:3], other_answer, "q,9,9,9,h", "r,8,8,8,t"])
    )
    said = caveats(csv("\n".join(lines[:41]), test_path=str(tmp_path / "test.csv")), val=0)
    assert said.startswith("2 of the 5 test examples") and "delete the repeats" in said


class Jittered(Dataset):
    targets = COINS.tolist() * 10

    def __init__(self, name):
        setattr(self, name, np.tile(POINTS, (10, 1)))

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.tensor(POINTS[index % 40]) + torch.randn(3), self.targets[index]


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(torch.tensor(POINTS).repeat(10, 1), torch.tensor(COINS).repeat(10)),
        [
            {"id": n, "path": f"{n}.png", "x": POINTS[n % 40], "y": COINS[n % 40]}
            for n in range(400)
        ],
        Jittered("originals"),
        Jittered("data"),
    ],
    ids=["tensors", "dicts", "originals", "a usual name"],
)
def test_copies_in_a_users_dataset(dataset):
    assert ALL_COPIES in caveats(lambda _: dataset)
    assert caveats(lambda _: dataset, copies_together=True) == ""


def test_a_dataset_that_is_not_cheap_to_look_at_is_not_judged():
    assert caveats(lambda _: Jittered("hidden")) == ""
    for dataset in (Jittered("hidden"), Subset(Jittered("hidden"), range(400))):
        with pytest.raises(UserError, match="needs `originals`"):
            caveats(lambda _, dataset=dataset: dataset, copies_together=True)


def test_copied_images_are_found_through_their_augmentation(tmp_path):
    images = RANDOM.randint(256, size=(40, 1, 5, 5), dtype="u1")
    parts = {"train": (images, COINS), "test": (images[:7], COINS[:7])}
    said = caveats(lambda holdout: from_arrays(parts, holdout, None, flip=True), val=0)
    assert "7 of the 7 test" in said and "data.flip=false" in said and "data.shift" not in said
    for number in range(8):  # files of one size, which differ only at their start
        pixels = np.zeros((64, 64), "u1")
        pixels[-1] = 30 * number
        place = tmp_path / ("train" if number < 6 else "test") / "ab"[number % 2]
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(place / f"{number}.bmp")
    shutil.copy(tmp_path / "train/a/0.bmp", tmp_path / "test/a/other.bmp")
    said = caveats(lambda holdout: folder.read(str(tmp_path), holdout, shift=2), val=0)
    assert "1 of the 3 test" in said and "up to 2 pixel" in said and "data.flip" not in said


def test_sound_data_gets_none(tmp_path):
    assert caveats(digits.read) == ""
    assert caveats(lambda holdout: folder.read(write_images(tmp_path), holdout)) == ""


def test_dates_that_are_split_at_random(csv):
    text = "day,x,y\n" + "".join(
        f"2020-{1 + n // 28:02}-{1 + n % 28:02},{n}.5,{n}\n" for n in range(99)
    )
    for options in ({}, {"ignore": ["day"]}):
        assert "data.time" in caveats(csv(text, target_kind="value", **options), "value")
    assert caveats(csv(text, target_kind="value", time="day"), "value") == ""
    assert caveats(csv(text, target_kind="value"), "value", val=0, test=0) == ""


def test_lists_of_labels_are_told_from_names_with_commas(csv):
    def with_classes(*names):
        return csv("x,y\n" + "".join(f'{n}.5,"{names[n % len(names)]}"\n' for n in range(200)))

    for lists in (["dry", "hot", "dry;hot"], ["a|b", "b|c", "a|c"]):
        assert "Several labels" in caveats(with_classes(*lists))
    assert caveats(with_classes("cut", "cut, open", "burn", "burn, open")) == ""
    assert caveats(with_classes("Paris, TX", "Paris, FR", "Rome, TX", "Rome, IT", "Rome, FR")) == ""


def with_rare_units(rare):
    rows = (f"u{n // 5},{n}.5,{int(n % 5 == 0 and n // 5 < rare)}\n" for n in range(200))
    return "unit,x,y\n" + "".join(rows)


@pytest.mark.parametrize("seed", range(8))
def test_each_split_gets_a_rare_class_or_says_that_it_lacks_it(csv, seed):
    for group in ("unit", None):
        assert caveats(csv(with_rare_units(3), group=group), seed=seed) == ""
        assert (
            caveats(csv(with_rare_units(4), group=group), seed=seed, folds=3, fold=seed % 3) == ""
        )
        said = caveats(csv(with_rare_units(2), group=group), seed=seed)
        assert said.count("split has no example of the class '1'") == 1 and "raise" not in said


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 29), st.integers(1, 3)), max_size=12), st.integers(0, 9))
def test_folds_with_rare_classes_still_share_one_test_split_and_no_group(rare, seed):
    groups, labels = np.array([*((n % 30, 0) for n in range(90)), *rare]).T
    folds = [
        Holdout(seed=seed, folds=3, fold=fold, spreads=True).split_groups(labels, groups)
        for fold in range(3)
    ]
    parts = [folds[0]["test"], *(fold["val"] for fold in folds)]
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    assert sum(len(set(groups[part])) for part in parts) == 30
    for fold in folds:
        assert fold["test"].tolist() == parts[0].tolist()
        assert sorted(np.concatenate([*fold.values()])) == list(range(len(labels)))


def test_a_run_says_them_once_keeps_them_and_shows_them(project):
    project.write("t.csv", REPEATED)
    args = ["data=table", "data.path=t.csv", "data.target=y", "epochs=2"]
    first = project.train("outputs/run", *args, "stop_at_step=3", status=143)
    again = project.train("outputs/run", *args)
    assert (first.text + again.text).count(ALL_COPIES) == 1 and "1 caveat" in again.out
    assert ALL_COPIES in project.runs("show", "latest").out
    project.train("together", *args, "holdout.copies_together=true")
    assert "caveats" not in record(project / "together")
    assert json.loads(project.run("eval.py", "together", "--json").out)["matches_record"]
