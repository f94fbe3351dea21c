import gzip
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torch.utils.data import ChainDataset, TensorDataset

from helpers import write_images
from readers import folder, idx, text
from readers.complete import as_data
from readers.data import PADDING, Data
from readers.holdout import Holdout
from readers.images import load_image
from tasks.classify import Classify
from utils.base.errors import UserError
from utils.base.text import detect_encoding


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.integers(0, 9))
def test_splits_are_disjoint_stratified_and_keep_rare_classes(sizes, seed):
    labels = np.repeat(range(len(sizes) + 1), [50, *sizes])
    splits = Holdout(0.2, 0.1, seed).split(labels)
    assert sorted(np.concatenate(list(splits.values()))) == list(range(len(labels)))
    assert set(labels[splits["train"]]) == set(labels)
    assert len(splits["val"]) == round(0.2 * len(labels))
    assert abs((labels[splits["val"]] == 0).sum() - 10) <= 2


def test_too_few_examples():
    with pytest.raises(UserError, match="too few"):
        Holdout().split([0, 1])


def write_idx(root, zipped=False):
    random = np.random.RandomState(0)
    for prefix, count in (("train", 40), ("t10k", 6)):
        arrays = {
            "images-idx3": random.randint(256, size=(count, 5, 4)),
            "labels-idx1": np.arange(count) % 2 + 1,
        }
        for name, array in arrays.items():
            data = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            data += array.astype("u1").tobytes()
            root.mkdir(exist_ok=True)
            (root / f"{prefix}-{name}-ubyte{'.gz' * zipped}").write_bytes(
                gzip.compress(data) if zipped else data
            )
    return str(root)


def test_idx(tmp_path):
    plain, zipped = (idx.read(write_idx(tmp_path / str(z), z), Holdout(), shift=1) for z in (0, 1))
    assert [len(split) for split in plain.splits.values()] == [36, 4, 6]
    assert plain.info == zipped.info and plain.info["classes"] == ["1", "2"]
    assert plain.test.targets.tolist() == [0, 1] * 3 and plain.train[0][0].shape == (1, 5, 4)
    assert plain.info["pixel_mean"] == pytest.approx([plain.train.inputs.double().mean().item()])
    assert torch.equal(plain.test[5][0], zipped.test[5][0])


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("change", [lambda data: data[:-9], lambda data: b"<html>", None])
def test_a_bad_idx_file_is_named(tmp_path, zipped, change):
    write_idx(tmp_path, zipped)
    (file,) = tmp_path.glob("train-labels*")
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(UserError, match="train-labels"):
        idx.read(str(tmp_path), Holdout())


def test_every_kind_of_image_looks_the_same(tmp_path):
    pixels = np.zeros((8, 12), "u1")
    pixels[:4], pixels[4:, :6] = 255, 100
    grey = Image.fromarray(pixels)
    clear = Image.merge(
        "RGBA", [grey.point(lambda v: v % 255)] * 3 + [grey.point(lambda v: 255 * (v < 255))]
    )
    exif = Image.Exif()
    exif[0x0112] = 6
    grey.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    deep = Image.fromarray(pixels.astype("u2") * 257)
    kinds = {
        "l.png": grey,
        "p.gif": grey.convert("P"),
        "a.png": clear,
        "16.png": deep,
        "16.tif": deep,
        "float.tif": Image.fromarray(pixels.astype("f4") / 255),
    }
    for name, image in (kinds | {"cmyk.tif": grey.convert("CMYK")}).items():
        image.save(tmp_path / name)
    for file in tmp_path.iterdir():
        assert load_image(file, [3, 8, 12]).tolist() == [pixels.tolist()] * 3, file.name


@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_with_odd_metadata_is_read_upright(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = orientation, "72"
    pixels = np.random.RandomState(0).randint(256, size=(8, 8, 3), dtype="u1")
    Image.fromarray(pixels).save(tmp_path / "plain.jpg", exif=exif)
    # The maker's tag becomes that of the resolution, which ought to be a number.
    odd = exif.tobytes().replace(b"\x01\x0f", b"\x01\x1a")
    Image.fromarray(pixels).save(tmp_path / "odd.jpg", exif=odd)
    upright = np.array(ImageOps.exif_transpose(Image.open(tmp_path / "plain.jpg")))
    assert load_image(tmp_path / "odd.jpg", [3, 8, 8]).permute(1, 2, 0).tolist() == upright.tolist()


def test_numbered_folders_are_in_the_order_of_their_numbers(tmp_path):
    for number in (10, 2, 1):
        write_images(tmp_path, 4, [f"age_{number}"])
    assert folder.read(str(tmp_path), Holdout()).info["classes"] == ["age_1", "age_2", "age_10"]


def test_folders(tmp_path):
    write_images(tmp_path / "flat", classes=("train", "car"))
    write_images(tmp_path / "flat", classes=(".ipynb_checkpoints", "__MACOSX"))
    for junk in ("car/._1.png", "car/notes.txt", "Thumbs.db"):
        (tmp_path / "flat" / junk).write_text("junk")
    data = folder.read(str(tmp_path / "flat"), Holdout(), size=6)
    assert data.info["classes"] == ["car", "train"] and data.train[0][0].shape == (3, 6, 6)
    assert [len(split) for split in data.splits.values()] == [16, 2, 2]
    write_images(tmp_path / "own/seg_Train")
    write_images(tmp_path / "own/test", 3, ("dog",))
    data = folder.read(str(tmp_path / "own"), Holdout())
    assert (len(data.train), len(data.val), data.test.targets) == (18, 2, [1, 1, 1])
    (tmp_path / "own/test/dog/0.png").write_text("not an image")
    with pytest.raises(UserError, match="dog/0.png"):  # damaged since the start
        data.test[0]


def test_images_that_would_be_lost_are_named(tmp_path, caplog):
    for name in ("a", "b", "raw"):
        (tmp_path / name).mkdir()
    for number in range(8):
        dim = Image.fromarray(np.full((4, 4), 10 * number, "u2"))
        dim.save(tmp_path / "ab"[number % 2] / f"{number}.png")
    caplog.set_level("INFO")
    folder.read(str(tmp_path), Holdout())
    assert "leaving out raw" in caplog.text and "all but blank" in caplog.text
    Image.fromarray(np.full((4, 4), -500, "f4")).save(tmp_path / "scan.tif")
    with pytest.raises(UserError, match="not between 0 and 1"):
        load_image(tmp_path / "scan.tif", [3, 4, 4])


def test_odd_class_folders_and_twelve_bit_images(tmp_path, caplog):
    for name in ("__background__", "cell"):
        (tmp_path / "unzipped" / name).mkdir(parents=True)
        for number in range(5):
            image = Image.fromarray(np.arange(4096, dtype="u2").reshape(64, 64))
            image.save(tmp_path / "unzipped" / name / f"{number}.png")
    with pytest.raises(UserError, match="one class, unzipped; if the classes are inside"):
        folder.read(str(tmp_path), Holdout())
    classes = folder.read(str(tmp_path / "unzipped"), Holdout()).info["classes"]
    assert classes == ["__background__", "cell"] and "all but blank" in caplog.text


def test_other_images_without_a_test_split_are_scored_whole(tmp_path):
    write_images(tmp_path / "train", 4)
    write_images(tmp_path / "val", 1)
    assert len(folder.read(str(tmp_path), Holdout(whole=True)).test) == 10


def test_text_counts_each_character_once_however_it_is_saved(tmp_path, caplog):
    content = "héllo wörld\n" * 50
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        (tmp_path / "t").write_bytes(content.replace("\n", "\r\n").encode(encoding))
        data = text.read(str(tmp_path / "t"), Holdout(), context=8)
        targets = data.val.get_batch(torch.arange(len(data.val)))[1].flatten()
        letters = [data.info["alphabet"][token] for token in targets[targets != PADDING]]
        assert "".join(letters) == content[481:540]
        assert ("data.encoding" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_short_files_and_late_accents_are_decoded_rightly(tmp_path, encoding):
    file = tmp_path / "t"
    for content in ("héllo,kind,£5\n€,y,µg\n", "±,€,©\n", "Zürich,µg,©\n", "a\n" * 10**6 + "é"):
        file.write_bytes(content.encode(encoding))
        assert file.read_text(detect_encoding(file)) == content


def test_text_memory_stays_near_the_files_size(tmp_path):
    (tmp_path / "t").write_text("to be or not\n" * 3_000_000)
    tracemalloc.start()
    text.read(str(tmp_path / "t"), Holdout())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.25 * 39_000_000


def test_a_users_dataset():
    dataset = TensorDataset(torch.randn(50, 3), torch.arange(50.0))
    data = as_data(Data(dataset, test=dataset), Holdout(), None, "value")
    assert [len(split) for split in data.splits.values()] == [45, 5, 50]
    assert data.info["target_mean"] == pytest.approx([np.mean(data.train.indices)])
    with pytest.raises(UserError, match="task=regress"):
        as_data(dataset, Holdout(), None, "class")
    with pytest.raises(UserError, match="gives no items"):
        as_data(ChainDataset([]), Holdout(), None, "class")


class Listed(TensorDataset):
    classes = ("a", "b")
    targets = [7] * 50  # not what the items say


def test_a_users_labels_are_checked():
    inputs, labels = torch.randn(50, 3), torch.arange(50) % 2
    data = as_data({"train": Listed(inputs, labels)}, Holdout(), None, "class")
    assert data.info["classes"] == ["a", "b"]
    wrong = {
        "from -1 to 1": (Listed(inputs, 2 * labels - 1), None),
        "last entry": (TensorDataset(inputs, labels, torch.arange(50)), None),
        "but the run has": (Listed(inputs, labels), {"classes": ["b", "c"]}),
        r"items \[0\] are NaN": (TensorDataset(inputs, 0 / torch.arange(50)), None),
        "collate_fn": ([(torch.ones(n), n % 2) for n in range(50)], None),
    }
    for message, (dataset, fitted) in wrong.items():
        with pytest.raises(UserError, match=message):
            as_data(dataset, Holdout(), fitted, "class")


@pytest.mark.parametrize("shape", [(50,), (50, 1)])
def test_binary_labels_as_floats_and_a_count_of_classes(shape):
    dataset = TensorDataset(torch.eye(2).repeat(25, 1), (torch.arange(50.0) % 2).reshape(shape))
    dataset.classes = 2
    assert as_data(dataset, Holdout(), None, "class").info["classes"] == ["0", "1"]
    task = Classify(torch.nn.CrossEntropyLoss(reduction="none"), "ab", torch.device("cpu"))
    assert task.forward(torch.nn.Identity(), dataset.tensors)["acc1"].tolist() == [100] * 50
    with pytest.raises(UserError, match="returns a tuple"):
        task.forward(lambda inputs: (inputs, inputs), dataset.tensors)
    with pytest.raises(UserError, match="say which is which"):
        as_data((dataset, dataset), Holdout(), None, "class")


def test_the_shapes_of_labels():
    task = Classify(torch.nn.CrossEntropyLoss(reduction="none"), "ab", torch.device("cpu"))
    logits, model = torch.eye(2), torch.nn.Identity()
    assert task.forward(model, (logits, torch.tensor([[0], [0]])))["acc1"].tolist() == [100, 0]
    with pytest.raises(UserError, match="one class number"):
        task.forward(model, (logits, torch.tensor([[1, 1], [0, 1]])))
    data = as_data(TensorDataset(torch.ones(9, 3), torch.ones(9, 2)), Holdout(), None, "class")
    assert data.info["has_several_labels"]


def test_broken_images_are_all_named_at_once_and_marked_in_predictions(project):
    write_images(project / "photos")
    project.train("run", "data=folder", "data.path=photos", "max_steps=1")
    broken = [project / "photos/cat/1.JPG", project / "photos/dog/2.png"]
    for file in broken:
        file.write_bytes(file.read_bytes()[:-30])
    Image.new("1", (9000, 9000)).save(project / "photos/dog/huge.png")
    message = project.refuses("train.py", "data=folder", "data.path=photos")
    assert all(name in message for name in ("3 image(s)", "cat/1.JPG", "dog/2.png", "9000 x 9000"))
    lines = project.run("predict.py", "run", "photos").out.splitlines()
    assert len(lines) == 22 and sum("unreadable" in line for line in lines) == 3


def test_a_report_on_ten_thousand_classes_is_small(tmp_path):
    from tasks.classify import Classify

    task = Classify(None, [str(number) for number in range(10_000)], torch.device("cpu"))
    logits = torch.zeros(2, 10_000).index_fill(1, torch.tensor(7), 1)
    task.write_report(torch.nn.Identity(), [(logits, torch.tensor([7, 8]))], tmp_path)
    assert "\n7,50.0,100.0,66.6667,1\n" in (tmp_path / "per_class.csv").read_text()
    assert not (tmp_path / "confusion.png").exists()


def test_a_constant_guess_is_the_commonest_training_class():
    splits = {"train": [1, 1, 0], "val": [0, 0, 0, 1]}
    sets = {
        name: TensorDataset(torch.zeros(len(y), 1), torch.tensor(y)) for name, y in splits.items()
    }
    assert as_data(sets, Holdout(test=0), None, "class").info["baselines"] == {"val": {"acc1": 25}}


@pytest.mark.parametrize("form", [lambda x: x, lambda x: (x,), lambda x: {"image": x, "id": 1}])
def test_items_without_targets_have_an_input_shape(form):
    data = as_data(Data([form(x) for x in torch.zeros(20, 3, 4)]), Holdout(), None, None)
    assert data.info["input_shape"] == [3, 4]
