import os
import random
import shutil
import threading

import numpy as np
import pytest
import torch
from torch import nn

from helpers import flip_byte
from utils import checkpoint
from utils.base.errors import UserError
from utils.checkpoint import (
    DamagedCheckpoint,
    auto_load_model,
    list_checkpoints,
    load_checkpoint,
    make_symlink,
    save_checkpoint,
)
from utils.state.divergence import non_finite
from utils.state.saver import BackgroundSaver


def state(step):
    return {"step": step, "model": {"weight": torch.arange(16.0).reshape(4, 4) + step}}


def steps(folder):
    return [int(path.stem[5:]) for path in list_checkpoints(folder)]


def refuse(*args, **kwargs):
    raise PermissionError


@pytest.mark.parametrize(
    "forbidden", [[], ["pathlib.Path.symlink_to"], ["pathlib.Path.symlink_to", "os.link"]]
)
def test_links_and_pruning(tmp_path, monkeypatch, forbidden):
    for name in forbidden:
        monkeypatch.setattr(name, refuse)
    folder = tmp_path / "a [b] *"
    folder.mkdir()
    (folder / "step_notes.pt").write_text("mine")
    for step in (1, 2, 3, 99_999_999, 100_000_000):
        path = save_checkpoint(state(step), folder, is_best=step == 2, keep=2)
        os.utime(path, (1e9 - step, 1e9 - step))  # newer steps look older
    moved = folder.rename(tmp_path / "moved [c]")
    assert steps(moved) == [2, 99_999_999, 100_000_000]
    assert len(list(moved.iterdir())) == 6
    assert (moved / "last.pt").is_symlink() == (not forbidden)
    assert load_checkpoint(moved / "best.pt")["step"] == 2
    model = nn.Linear(4, 4, bias=False)
    assert auto_load_model(moved, model)["step"] == 100_000_000
    assert torch.equal(model.weight, load_checkpoint(moved / "last.pt")["model"]["weight"])


def test_only_the_first_rank_writes(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    save_checkpoint(state(1), tmp_path)
    assert not os.listdir(tmp_path)


def test_hand_made_checkpoints(tmp_path):
    old, new = (torch.compile(nn.DataParallel(nn.Linear(2, 2)), backend="eager") for _ in "ab")
    save_checkpoint({"step": 1, "model": old.state_dict()}, tmp_path)
    auto_load_model(tmp_path, new)
    assert torch.equal(old.module.weight, new.module.weight)
    save_checkpoint({"step": 2, "state_dict": old.state_dict()}, tmp_path)
    with pytest.raises(UserError, match="save the weights as 'model'"):
        auto_load_model(tmp_path, new)
    with pytest.raises(UserError, match="needs a 'step'"):
        save_checkpoint({"epoch": 1}, tmp_path)


def test_optimizer_state_takes_its_parameters_layout(tmp_path):
    old, new = nn.Conv2d(3, 2, 2), nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
    first, second = (torch.optim.AdamW(model.parameters(), fused=True) for model in (old, new))
    old(torch.randn(1, 3, 2, 2)).sum().backward()
    first.step()
    saved = {"step": 1, "model": old.state_dict(), "optimizer": first.state_dict()}
    save_checkpoint(saved, tmp_path)
    auto_load_model(tmp_path, new, optimizer=second)
    before, after = first.state[old.weight]["exp_avg"], second.state[new.weight]["exp_avg"]
    assert torch.equal(before, after) and after.stride() == new.weight.stride()


def test_non_finite_values_are_found_in_lists_and_sparse_tensors():
    bad = torch.tensor([0, float("nan")])
    found = non_finite({"ema": [torch.ones(1), bad], "graph": bad.to_sparse()})
    assert list(found) == ["ema.1", "graph"]


def test_nothing_to_continue_from(tmp_path):
    assert auto_load_model(tmp_path / "new", nn.Linear(1, 1)) is None


def test_a_failed_save_leaves_the_old_file(tmp_path):
    save_checkpoint(state(1), tmp_path)
    with pytest.raises(UserError, match="numpy"):
        save_checkpoint(state(1) | {"rng": np.zeros(2)}, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["last.pt", "step_00000001.pt"]
    assert load_checkpoint(tmp_path / "last.pt").keys() == {"format", "step", "model"}


def test_damage_falls_back_and_none_good_changes_nothing(tmp_path, caplog):
    first, second = (save_checkpoint(state(step), tmp_path) for step in (1, 2))
    flip_byte(second)
    assert auto_load_model(tmp_path, nn.Linear(4, 4, bias=False))["step"] == 1
    assert second.name in caplog.text and second.with_suffix(".pt.damaged").exists()
    first.write_bytes(first.read_bytes()[:200])
    with pytest.raises(UserError, match="no checkpoint .* is good"):
        auto_load_model(tmp_path, nn.Linear(4, 4))
    assert first.exists()


def test_no_flipped_bit_changes_what_is_loaded(tmp_path):
    path = save_checkpoint(state(1), tmp_path)
    good, generator, noticed = path.read_bytes(), random.Random(0), 0
    for index in range(len(good)):
        for bit in {4, generator.randrange(8)}:
            path.write_bytes(good[:index] + bytes([good[index] ^ 1 << bit]) + good[index + 1 :])
            try:
                loaded = load_checkpoint(path)
            except DamagedCheckpoint:
                noticed += 1
            else:  # padding, or a field that no reader uses
                torch.testing.assert_close(loaded, state(1) | {"format": 1}, rtol=0, atol=0)
    assert noticed > len(good) / 2


def test_files_from_elsewhere(tmp_path):
    torch.save(state(7), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    try:
        assert load_checkpoint(tmp_path / "old.pt")["step"] == 7
    except UserError as error:  # as from torch 2.16
        assert "present format" in str(error) and torch.__version__ > "2.13.9"
    torch.save(nn.Linear(1, 1), tmp_path / "whole.pt")
    with pytest.raises(UserError, match="save a model's state_dict"):
        load_checkpoint(tmp_path / "whole.pt")


@pytest.mark.parametrize("words", ["not enough memory", "words that we have never seen"])
def test_a_lack_of_memory_is_not_taken_for_damage(tmp_path, monkeypatch, words):
    def refuse(*_, **__):
        raise RuntimeError(words)

    save_checkpoint(state(1), tmp_path)
    for name in ["load", "empty"][: 1 if "memory" in words else 2]:
        monkeypatch.setattr(torch, name, refuse)
    with pytest.raises(UserError, match="could not read"):
        checkpoint.load_newest(tmp_path)
    assert not list(tmp_path.glob("*.damaged"))


def test_starting_again_in_a_used_folder_is_warned_of(tmp_path, caplog):
    save_checkpoint(state(300), tmp_path)
    assert not caplog.text
    save_checkpoint(state(1), tmp_path)
    assert "step_00000300.pt has a later step" in caplog.text


def test_make_symlink(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("sub")
    for name in ("a", "b"):
        (tmp_path / name).write_text(name)
    make_symlink("a", "sub/link")
    make_symlink("a", "sub/link")
    assert os.readlink("sub/link") == "../a"
    with pytest.raises(FileExistsError):
        make_symlink("b", "sub/link")
    make_symlink("b", "sub/link", overwrite=True)
    with pytest.raises(FileExistsError):
        make_symlink("b", "a", overwrite=True)
    shutil.copytree(tmp_path / "sub", "other", symlinks=True)
    assert [(tmp_path / name).read_text() for name in ("other/link", "a")] == ["b", "a"]


def test_the_saver_writes_a_copy_and_reuses_its_memory():
    saver, release, seen = BackgroundSaver(), threading.Event(), []
    weight, history = torch.zeros(3), [0]

    def write(copy):
        release.wait()
        assert copy["a"] is copy["tied"]
        seen.append((copy["a"].tolist(), copy["history"], copy["a"].data_ptr()))

    for _ in range(2):
        saver.submit(saver.copy({"a": weight, "tied": weight.detach(), "history": history}), write)
        weight += 1
        history.append(1)
        release.set()
    saver.wait()
    assert [entry[:2] for entry in seen] == [([0, 0, 0], [0]), ([1, 1, 1], [0, 1])]
    assert seen[0][2] == seen[1][2]
    saver.submit({}, refuse)
    with pytest.raises(PermissionError):
        saver.submit({}, write)
