import pytest
import torch

from helpers import assert_same_run
from utils.base.errors import UserError
from utils.training.muon import Muon, orthogonalize

SETTINGS = {"lr": 0.1, "betas": (0.9, 0.99), "weight_decay": 0.1}


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_singular_values_come_near_one_and_directions_stay(shape):
    matrix = 50 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalize(matrix) @ right.T
    torch.testing.assert_close(core, torch.eye(8), rtol=0, atol=0.35)
    assert not orthogonalize(torch.zeros(shape)).any()


def test_vectors_follow_adamw_and_frozen_parameters_stay():
    ours, theirs, frozen = (torch.nn.Parameter(torch.arange(4.0)) for _ in range(3))
    pairs = (
        (ours, Muon([ours, frozen], **SETTINGS)),
        (theirs, torch.optim.AdamW([theirs], **SETTINGS)),
    )
    for parameter, optimizer in pairs * 5:
        parameter.grad = parameter.detach().cos()
        optimizer.step()
    torch.testing.assert_close(ours, theirs)
    assert frozen.tolist() == [0, 1, 2, 3]
    with pytest.raises(UserError, match="two betas"):
        Muon([ours], **SETTINGS | {"betas": [0.9]})


def test_it_resumes_exactly(project):
    args = ["optimizer=muon", "model=cnn", "model.channels=[4,8]", "epochs=1"]
    project.train("a", *args)
    project.train("b", *args, "stop_at_step=7", status=143)
    project.train("b", *args)
    assert_same_run(project / "a", project / "b")
