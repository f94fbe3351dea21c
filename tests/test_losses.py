"""However a task gives its loss, a step's gradient is that of the batch's mean."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from helpers import load, rows
from readers.complete import as_data
from readers.data import Data
from readers.holdout import Holdout
from tasks.language import Language
from tasks.task import check_splitting, summed
from utils.base.errors import UserError

CPU = torch.device("cpu")
UNREDUCED = nn.CrossEntropyLoss(reduction="none")


def test_a_scalar_loss_gives_the_same_step(project):
    args = ["max_steps=3", "batch_size=50", "optimizer=sgd"]
    project.train("each", *args)
    scalar = project.train("mean", *args, "+task.loss.reduction=mean", "accumulate=3")
    assert scalar.err.count("taken for a mean") == 1
    torch.testing.assert_close(*(load(project / name)["model"] for name in ("each", "mean")))
    for key in ("loss", "grad_norm"):
        assert rows(project / "each")[0][key] == pytest.approx(rows(project / "mean")[0][key], 1e-5)


def test_a_loss_that_spans_the_batch_is_not_split():
    task = type("Pairs", (), {"spans_batch": True})()
    check_splitting(task, torch.zeros(()), 1)
    assert summed(torch.tensor(0.5), 4) == summed(torch.full((4,), 0.5), 4) == 2
    with pytest.raises(UserError, match="Pairs spans the batch"):
        check_splitting(task, torch.zeros(()), 2)


def test_labels_that_are_the_inputs_are_shifted():
    text = torch.randint(9, (30, 6), generator=torch.Generator().manual_seed(0))
    padded = text.masked_fill(torch.arange(6) > 3, -100)
    items = [{"input_ids": a, "labels": b} for a, b in zip(text, padded, strict=True)]
    assert as_data(Data(items), Holdout(), None, "token").info["shift_labels"]
    shifted = TensorDataset(text[:, :-1], text[:, 1:])
    assert "shift_labels" not in as_data(shifted, Holdout(), None, "token").info
    task, model = Language(UNREDUCED, CPU, shift_labels=True), nn.Embedding(9, 9)
    loss = task.forward(model, (text, padded))["loss"].sum() / task.count((text, padded))
    expected = UNREDUCED(model(text[:, :3]).flatten(0, 1), text[:, 1:4].flatten()).mean()
    assert loss.item() == pytest.approx(expected.item())


TEXT = ["data=text", "data.path=t.txt", "task=language", "model=gpt", "data.context=16"]
TEXT += ["model.layers=1", "model.width=32"]


def test_accumulation_equals_one_batch_with_unequal_token_counts(project):
    project.write(
        "sentences.py",
        """
        import torch
        from torch.nn.utils.rnn import pad_sequence

        class Sentences(torch.utils.data.Dataset):
            info = {"num_outputs": 7}

            def __len__(self):
                return 40

            def __getitem__(self, index):
                return {"text": "ignored", "tokens": torch.arange(2 + index % 9 * 3) * index % 7}

            @staticmethod
            def collate(items):
                return {
                    "tokens": pad_sequence([item["tokens"][:-1] for item in items], True),
                    "labels": pad_sequence([item["tokens"][1:] for item in items], True, -100),
                }
        """,
    )
    args = ["data._target_=sentences.Sentences", *TEXT[2:4], *TEXT[5:], "optimizer=sgd"]
    for parts in (1, 3):
        project.train(parts, *args, "batch_size=10", "epochs=1", f"accumulate={parts}")
    whole, split = (load(project / name) for name in "13")
    torch.testing.assert_close(whole["model"], split["model"], rtol=0, atol=1e-6)
    torch.testing.assert_close(whole["optimizer"]["state"], split["optimizer"]["state"])
    assert whole["best"]["scores"] == pytest.approx(split["best"]["scores"])
