import logging

import pytest
import torch
from torch import nn

from models.cnn import CNN
from utils.base.errors import UserError
from utils.training.model import (
    get_model_obj,
    load_matching_weights,
    report_num_trainable_parameters,
    set_parameter_requires_grad,
)


def test_freezing_holds_batchnorm_statistics_until_thawed():
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.BatchNorm1d(2))
    set_parameter_requires_grad(model, False, ["0"])
    model.train()(torch.randn(8, 2) + 5)
    assert [p.requires_grad for p in model.parameters()] == [False] * 4 + [True] * 2
    assert not model[0][1].running_mean.any() and model[1].running_mean.any()
    set_parameter_requires_grad(model, True)
    model(torch.randn(8, 2) + 5)
    assert model[0][1].running_mean.any()
    with pytest.raises(UserError, match="'haed' matches none of 0.0.weight"):
        set_parameter_requires_grad(model, False, ["haed"])


def test_counting(caplog):
    caplog.set_level(logging.INFO)
    model = nn.Sequential(nn.Linear(999, 1000, bias=False), nn.Linear(1, 1).requires_grad_(False))
    assert report_num_trainable_parameters(model, per_layer=True) == 999_000
    assert "0  999,000\n1  0" in caplog.text and "999,000 of 999,002" in caplog.text


def test_counting_prints_where_logging_is_not_set_up(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    report_num_trainable_parameters(nn.Linear(1, 1))
    assert "2 of 2" in capsys.readouterr().out


def test_unwrapping():
    model = nn.ModuleDict({"module": nn.Linear(1, 1)})
    assert get_model_obj(model) is model
    assert get_model_obj(torch.compile(nn.DataParallel(model), backend="eager")) is model


@pytest.mark.parametrize("nested", [False, True])
def test_loading_what_fits(caplog, nested):
    caplog.set_level(logging.INFO)
    old, new = (nn.Sequential(nn.Linear(2, 3), nn.Linear(3, classes)) for classes in (4, 5))
    weights = nn.DataParallel(old).state_dict()
    load_matching_weights(new, {"model_state_dict": weights, "epoch": 3} if nested else weights)
    assert torch.equal(new[0].weight, old[0].weight)
    assert "not loaded: 1.weight needs [5, 3], the file has [4, 3]" in caplog.text
    with pytest.raises(UserError, match="no weights fit"):
        load_matching_weights(nn.Linear(2, 2), {"model": old.state_dict()})


@pytest.mark.parametrize("mirror", [False, True])
def test_a_mirrored_cnn_scores_an_image_and_its_mirror_image_alike(mirror):
    model, images = CNN([1, 6, 6], 3, mirror=mirror).eval(), torch.randn(2, 1, 6, 6)
    assert torch.allclose(model(images), model(images.flip(3))) == mirror
