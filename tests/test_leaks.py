"""No leak gets as far as a score: the readers do the right thing, or ask before any training."""

import csv as csv_module
import json
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import Dataset, Subset, TensorDataset

from helpers import record
from readers import digits, folder, table
from readers.complete import as_data
from readers.holdout import Holdout
from readers.images import from_arrays
from utils.base.errors import UserError
from utils.batching.batches import Batches

RANDOM = np.random.RandomState(0)
POINTS, COINS = RANDOM.randn(40, 3).round(3), RANDOM.randint(2, size=40)
NOISE, FLIPS = RANDOM.randn(400, 3).round(3), RANDOM.randint(2, size=400)
ORDINARY = pd.DataFrame(NOISE, columns=[*"abc"]).assign(y=np.array([*"ht"])[FLIPS])
REPEATED = pd.DataFrame(np.tile(POINTS, (10, 1)), columns=[*"abc"]).assign(y=np.tile(COINS, 10))
DAYS = pd.date_range("2020-01-01", periods=400).strftime("%Y-%m-%d")
WALK = NOISE[:, 0].cumsum().round(2)
OWNER = np.arange(400) % 40


def complete(read, kind="class", **options):
    holdout = Holdout(**{"spreads": True, "copies_together": True} | options)
    return as_data(read(holdout), holdout, None, kind)


def sizes(data):
    return [len(split) for split in data.splits.values()]


def shared_inputs(data):
    train, *others = ({repr(x) for x, _ in split} for split in data.splits.values())
    return len(train & set().union(*others))


@pytest.fixture
def csv(tmp_path):
    def reader(frame, name="t.csv", **options):
        frame.to_csv(tmp_path / name, index=False)
        return lambda holdout: table.read(str(tmp_path / name), "y", holdout, **options)

    return reader


@pytest.mark.parametrize("folds", [{}, {"folds": 3, "fold": 1}])
def test_copies_stay_in_one_split_whatever_their_ids(csv, folds):
    read = csv(REPEATED.assign(who=[f"p{n}" for n in range(400)], number=range(400)))
    assert shared_inputs(data := complete(read, **folds)) == 0 and sum(sizes(data)) == 400
    assert shared_inputs(complete(read, copies_together=False, **folds)) > 20


def test_rows_that_are_alike_by_chance_are_no_copies(csv):
    few = pd.DataFrame(RANDOM.randint(6, size=(400, 3)), columns=[*"abc"]).assign(y=FLIPS)
    assert sizes(data := complete(csv(few))) == [320, 40, 40] and shared_inputs(data)


def test_rows_of_the_users_own_test_file_are_not_trained_on(csv, tmp_path):
    csv(pd.concat([ORDINARY[:30], ORDINARY[350:]])[[*"ycba"]], "test.csv")
    data = complete(csv(ORDINARY[:350], test_path=str(tmp_path / "test.csv")), val=0)
    assert sizes(data) == [320, 80] and not shared_inputs(data)


class Jittered(Dataset):
    targets = COINS.tolist() * 10

    def __init__(self, name):
        setattr(self, name, np.tile(POINTS, (10, 1)))

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.tensor(POINTS[index % 40]) + 0.01 * torch.randn(3), self.targets[index]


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
        Subset(Jittered("hidden"), range(400)),
    ],
    ids=["tensors", "dicts", "originals", "a usual name", "augmented items"],
)
def test_copies_in_a_users_dataset_stay_in_one_split(dataset):
    kinds = [
        {n % 40 for n in split.indices} for split in complete(lambda _: dataset).splits.values()
    ]
    assert [*map(len, kinds)] == [32, 4, 4] and len(set().union(*kinds)) == 40


def test_copied_images_are_found_through_their_augmentation(tmp_path):
    images = RANDOM.randint(256, size=(40, 1, 5, 5), dtype="u1")
    parts = {"train": (images, COINS), "test": (images[:7], COINS[:7])}
    assert sizes(complete(lambda h: from_arrays(parts, h, None, flip=True), val=0)) == [33, 7]
    for number in range(8):  # files of one size, which differ only at their start
        pixels = np.zeros((64, 64), "u1")
        pixels[-1] = 30 * number
        place = tmp_path / ("train" if number < 6 else "test") / "ab"[number % 2]
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(place / f"{number}.bmp")
    shutil.copy(tmp_path / "train/a/0.bmp", tmp_path / "test/a/other.bmp")
    assert sizes(complete(lambda h: folder.read(str(tmp_path), h, shift=2), val=0)) == [5, 3]


def test_sound_data_loses_nothing(csv):
    assert sizes(complete(digits.read)) == [1437, 180, 180]
    amounts = ORDINARY.assign(age=OWNER, day=RANDOM.permutation(DAYS), y=OWNER > 19)
    assert sizes(complete(csv(amounts))) == [320, 40, 40]


def test_a_row_number_is_no_input_unless_it_is_kept(csv):
    numbered = ORDINARY.sort_values("y").assign(line=range(5, 405))
    assert complete(csv(numbered)).info["input_shape"] == [3]
    assert complete(csv(numbered[["line", "y"]])).info["input_shape"] == [1]
    assert complete(csv(numbered, keep=["line"])).info["input_shape"] == [4]


QUESTIONS = {
    "named groups": (ORDINARY.assign(who=[f"p{n}" for n in OWNER], y=COINS[OWNER]), "same 'who'"),
    "numbered groups": (ORDINARY.assign(nr=7 * OWNER, y=COINS[OWNER]), "same 'nr'"),
    "a walk in time": (ORDINARY.assign(day=DAYS, y=WALK), "close in 'day'"),
    "a copy of the class": (ORDINARY.assign(code=FLIPS), "'code' repeats the target"),
    "gaps in one class": (ORDINARY.assign(left=np.where(FLIPS, DAYS, "")), "'left' repeats"),
    "a copy of the number": (ORDINARY.assign(y=WALK, cents=-100 * WALK), "'cents' repeats"),
    "a code for a gap": (ORDINARY.assign(a=np.where(OWNER, NOISE[:, 0], -77)), "-77 in 'a'"),
    "words for a gap": (
        ORDINARY.assign(a=np.where(OWNER > 9, NOISE[:, 0].astype(str), "to come")),
        "such as 'to come'",
    ),
    "a class NA": (ORDINARY.assign(y=np.array(["EU", "NA", "SA"])[OWNER % 3]), "have NA for"),
    "lists of labels": (ORDINARY.assign(y=np.array(["a", "b", "a;b"])[OWNER % 3]), "lists of"),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_each_question_goes_away_with_each_of_its_answers(csv, name):
    from utils.launch.overrides import parse_override

    frame, evidence = QUESTIONS[name]
    kind = "value" if frame.y.dtype.kind == "f" else "class"
    with pytest.raises(UserError, match=evidence) as asked:
        complete(csv(frame, target_kind=kind), kind)
    answers = re.findall(r"^ {5}('?data\..*)", str(asked.value), re.MULTILINE)
    assert answers and "\n2." not in str(asked.value)
    for answer in answers:
        key, value = parse_override(*shlex.split(answer))
        assert complete(csv(frame, target_kind=kind, **{key[5:]: value}), kind).info["columns"]


def test_a_column_that_is_left_out_is_still_asked_about(csv):
    for name, column in (("named groups", "who"), ("a walk in time", "day")):
        frame, evidence = QUESTIONS[name]
        kind = "value" if column == "day" else "class"
        with pytest.raises(UserError, match=evidence):
            complete(csv(frame, target_kind=kind, ignore=[column]), kind)
        assert complete(csv(frame, target_kind=kind), kind, val=0, test=0).val is not None


def test_time_goes_by_the_instant(csv):
    hours = pd.date_range("2020-01-01", periods=20, freq="h", tz="UTC")
    local = [hour.tz_convert(["Asia/Tokyo", "America/Lima"][n % 2]) for n, hour in enumerate(hours)]
    frame = pd.DataFrame({"at": [one.isoformat() for one in local], "y": np.arange(20.0) ** 2})
    data = complete(csv(frame, target_kind="value", time="at"), "value")
    assert data.test.targets.tolist() == [18**2, 19**2]


def test_classes_in_another_case_are_one_but_letters_are_not(csv):
    for spellings, count in ((["Yes", "yes", "no", "NO"], 2), ([*"AaBb"], 4)):
        data = complete(csv(ORDINARY.assign(y=np.array(spellings)[OWNER % 4])))
        assert len(data.info["classes"]) == count


def test_lists_of_numbers_and_all_common_categories_are_inputs(csv, tmp_path):
    lists = pd.DataFrame({"v": NOISE.tolist(), "y": ORDINARY.y})
    lists.to_parquet(tmp_path / "t.parquet")
    wanted = complete(csv(ORDINARY)).train.inputs
    for read in (csv(lists), lambda holdout: table.read(str(tmp_path / "t.parquet"), "y", holdout)):
        assert torch.equal(complete(read).train.inputs, wanted)
    towns = pd.DataFrame({"town": [f"t{n % 150}" for n in range(3000)], "x": RANDOM.rand(3000)})
    assert complete(csv(towns.assign(y=RANDOM.randint(2, size=3000)))).info["input_shape"] == [151]


def test_rs_row_names_and_dotted_times_are_read(csv, tmp_path):
    lines = ORDINARY.to_csv(sep="\t").removeprefix("\t")
    (tmp_path / "r.tsv").write_text(lines)
    data = complete(lambda holdout: table.read(str(tmp_path / "r.tsv"), "y", holdout))
    assert torch.equal(data.train.inputs, complete(csv(ORDINARY)).train.inputs)
    times = [[f"{day} {n % 24:02}{mark}30{mark}00" for n, day in enumerate(DAYS)] for mark in ".:"]
    dotted, usual = (complete(csv(ORDINARY.assign(at=own))).train.inputs for own in times)
    assert torch.equal(dotted, usual)


@pytest.mark.parametrize("seed", range(8))
def test_each_split_gets_a_rare_class(csv, seed):
    units = ORDINARY[:200].assign(unit=[f"u{n // 5}" for n in range(200)])
    frame = units.assign(y=[int(n % 5 == 0 and n < 15) for n in range(200)])
    for group in ("unit", None):
        data = complete(csv(frame, group=group), seed=seed)
        assert [split.targets.sum() for split in data.splits.values()] == [1, 1, 1]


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


class Draws(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.tensor(self.rng.random()), index % 2


def test_a_datasets_own_generator_differs_between_workers_and_epochs():
    def draws(workers):
        batches = Batches(Draws(), len, torch.device("cpu"), 4, workers=workers, epochs=2)
        return [x for (step,) in batches.starting_at(0) for x in step.batch[0].tolist()]

    assert len(set(draws(2))) == 64 and draws(2) == draws(0)


OWN = """
import torch

class Points(torch.utils.data.Dataset):
    def __init__(self, blur=1.2, tags=False):
        self.points = torch.randn(600, 2, generator=torch.Generator().manual_seed(0))
        self.blur, self.tags = blur, tags

    def __len__(self):
        return 600

    def __getitem__(self, index):
        marks = self.points[index] > 0
        target = marks.float() if self.tags else int(marks[0])
        return self.points[index] + self.blur * torch.randn(2), target
"""
TABLE = ["data=table", "data.path=t.csv", "data.target=y"]


def test_augmented_items_are_asked_about_and_several_labels_get_their_loss(project):
    project.write("own.py", OWN)
    project.write("configs/data/own.yaml", "_target_: own.Points\nblur: 1.2\ntags: false")
    assert "holdout.clean={augment:false}" in project.refuses("train.py", "data=own")
    project.train("clean", "data=own", "epochs=5", "holdout.clean={blur:0}")
    assert record(project / "clean")["metrics"]["test"]["acc1"] > 90
    assert json.loads(project.run("eval.py", "clean", "--json").out)["matches_record"]
    project.train("tags", "data=own", "epochs=5", "data.blur=0", "data.tags=true")
    assert record(project / "tags")["metrics"]["test"]["acc1"] > 90


def test_all_questions_come_at_once_and_their_answers_can_be_pasted(project):
    frame = QUESTIONS["named groups"][0].assign(**{"the code, again": COINS[OWNER]})
    frame.to_csv(project / "t.csv", index=False)
    message = project.refuses("train.py", *TABLE)
    first_answers = re.findall(r"^\d\. .*\n.*\n +(.*)", message, re.MULTILINE)
    assert len(first_answers) == 2
    project.train("a", *TABLE, "epochs=1", *shlex.split(" ".join(first_answers)))
    project.train("b", *TABLE, "epochs=1", *shlex.split(first_answers[0]), "data.group=false")


def test_what_a_run_or_its_ancestors_trained_on_is_never_scored(project):
    ORDINARY[:300].to_csv(project / "t.csv", index=False)
    ORDINARY.assign(d=FLIPS[::-1]).to_csv(project / "grown.csv", index=False)
    project.train("a", *TABLE, "epochs=1")
    scored = project.run("eval.py", "a", "data.path=grown.csv", "--json")
    assert json.loads(scored.out)["examples"] == 160 and "240 of the 400 test" in scored.err
    grown = [*TABLE, "data.path=grown.csv", "init_from=a", "epochs=2"]
    said = project.train("b", *grown, "stop_at_step=3", status=143).out
    left_out = [int(n) for n in re.findall(r"(\d+) of the 40 (?:val|test) examples were", said)]
    assert len(left_out) == 2 and 30 < sum(left_out) < 65
    shutil.rmtree(project / "a")
    project.runs("resume", "b", "stop_at_step=null")
    result = json.loads(project.run("eval.py", "b", "--json").out)
    assert result["matches_record"] and result["examples"] == 40 - left_out[1]


def test_free_text_is_learnt_and_predicted_and_rare_classes_are_weighed(project):
    filler = re.findall(r"\w+", "the a film plot was and very quite scene long old music actor it")
    moods = np.array(["dull", "superb"])[(OWNER < 6).astype(int)]
    notes = [" ".join([*RANDOM.choice(filler, 6), mood.upper()]) + "!" for mood in moods]
    ORDINARY.assign(note=notes, y=moods).to_csv(project / "t.csv", index=False)
    said = project.train("a", *TABLE, "epochs=30").out
    assert re.search(r"test +loss \S+  acc1 100  balanced_acc 100  \(", said)
    project.write("new.csv", "a,b,c,note\n0,0,0,what a superb film it was\n0,0,0,the plot was dull")
    project.run("predict.py", "a", "new.csv", "-o", "out.csv")
    with (project / "out.csv").open() as file:
        assert [row["prediction"] for row in csv_module.DictReader(file)] == ["superb", "dull"]


AMOUNTS = RANDOM.permutation(np.arange(1, 2001, 5))


@pytest.mark.parametrize(
    "spell",
    [
        "{} sq ft".format,
        "{} sq.ft.".format,
        "${}/mo".format,
        "${:,}".format,
        "USD {}".format,
        "Rs. {}".format,
        lambda n: f"{n} day{'s' * (n > 1)}",
        lambda n: f"{n // 60}:{n % 60:02}",
        lambda n: str(pd.Timedelta(minutes=n)),
    ],
)
def test_an_amount_gives_the_same_inputs_in_any_spelling(csv, spell):
    plain = complete(csv(pd.DataFrame({"a": AMOUNTS, "y": FLIPS})))
    spelt = complete(csv(pd.DataFrame({"a": map(spell, AMOUNTS.tolist()), "y": FLIPS})))
    torch.testing.assert_close(spelt.train.inputs, plain.train.inputs)


def test_a_pair_in_brackets_is_two_numbers_and_a_name_is_no_amount(csv):
    pairs = [str(tuple(row)) for row in NOISE[:, :2].tolist()]
    names = [f"{n // 2}_{['left', 'right'][n % 2]}" for n in range(400)]
    frame = pd.DataFrame({"at": pairs, "image": names, "y": FLIPS})
    assert complete(csv(frame)).info["input_shape"] == [2]


@pytest.mark.parametrize("summaries", [["sum", "mean"], ["mean", "sum", "count"]])
def test_a_total_is_left_out_with_the_summaries_beside_it(csv, summaries):
    frame = ORDINARY.assign(y=AMOUNTS)
    summed = pd.concat([frame, frame[["y"]].agg(summaries)])
    assert sum(sizes(complete(csv(summed, target_kind="value"), "value"))) == 400


def test_texts_with_the_same_words_are_copies_and_are_learnt(csv):
    texts = [" ".join(f"w{n}x" for n in RANDOM.randint(300, size=8)) for _ in range(150)]
    for spellings in ((str, str.upper, "{}.".format), (str, str, str)):
        notes = [spell(text) for spell in spellings for text in texts]
        data = complete(csv(pd.DataFrame({"note": notes, "y": np.tile(FLIPS[:150], 3)})))
        assert "words" in data.info["columns"][0] and not shared_inputs(data)


def test_trained_rows_are_known_at_fifteen_digits_and_a_lost_column_is_asked_about(csv):
    frame = ORDINARY.assign(a=NOISE[:, 0] / 7)
    trained = complete(csv(frame)).info["trained"]
    saved_again = csv(frame.assign(a=frame.a.map("{:.15g}".format)))
    assert len(complete(saved_again, trained=trained, whole=True).test) == 80
    with pytest.raises(UserError, match="lacks 'c'"):
        complete(csv(frame.drop(columns="c")), trained=trained)
    assert complete(csv(frame.set_axis([*"pqry"], axis=1)), trained=trained).test


def test_folders_inside_the_classes_are_asked_about(tmp_path):
    for number in range(60):
        place = tmp_path / "ab"[number // 30] / f"patient{number // 3}"
        place.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), number).save(place / f"{number}.png")

    def patients(**options):
        data = complete(lambda holdout: folder.read(str(tmp_path), holdout, **options))
        return sum(len({file.parent for file in split.files}) for split in data.splits.values())

    with pytest.raises(UserError, match="data.group=true"):
        patients()
    assert patients(group=True) == 20 < patients(group=False)


def test_answers_that_set_one_list_say_how_to_join_them(csv):
    frame = QUESTIONS["words for a gap"][0].assign(b=np.where(OWNER, NOISE[:, 1], -77))
    with pytest.raises(UserError, match="set data.missing, join their lists"):
        complete(csv(frame))
