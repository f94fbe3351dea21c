"""Losses, whole-split scores, parameter groups, pretrained models and load_run."""

import json
import random
import sys
from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.utils.data import TensorDataset
from utils.errors import UserError
from utils.frozen import FrozenParameters
from utils.model import parameter_groups

from helpers import assert_same_state, load, record, rows, torchrun
from readers.complete import as_data
from readers.data import Data, Holdout
from runs import load_run
from tasks.classify import Classify
from tasks.language import Language
from tasks.scores import SplitScores
from tasks.task import LossShares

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
    assert LossShares(task, 1)(torch.zeros(()), 4, 0.25) == 1
    with pytest.raises(UserError, match="Pairs spans the batch"):
        LossShares(task, 2)


@pytest.mark.parametrize("size", [1, 7, 50])
def test_whole_split_scores_of_two_classes(size):
    from torchmetrics.classification import BinaryAUROC, MulticlassAUROC

    torch.manual_seed(0)
    logits, labels = torch.randn(50, 2), torch.randint(2, (50,))
    metrics = {"sk": sk.roc_auc_score, "binary": BinaryAUROC(), "multi": MulticlassAUROC(2)}
    task = Classify(UNREDUCED, "ab", CPU, metrics | {"f1": partial(sk.f1_score, average="macro")})
    scores = SplitScores(task)
    for batch in zip(logits.split(size), labels.split(size), strict=True):
        scores.update(len(batch[0]), task.forward(nn.Identity().eval(), batch))
    auroc = sk.roc_auc_score(labels, logits[:, 1] - logits[:, 0])
    f1 = sk.f1_score(labels, logits.argmax(1), average="macro")
    assert list(scores.compute().values())[3:] == pytest.approx([auroc] * 3 + [f1])


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_whole_split_scores_and_frozen_weights_on_three_ranks(noisy, parallel):
    metric = "{_target_:torchmetrics.classification.MulticlassAUROC,num_classes:3}"
    args = ["experiment=noisy", f"+task.metrics.auroc={metric}", "best.metric=auroc", "epochs=1"]
    args += ["batch_size=8", "freeze=[blocks.1]", "checkpoint.trainable_only=true"]
    args += ["groups=no_decay", f"parallel={parallel}", "hydra.run.dir=run"]
    torchrun(noisy, 3, *args).wait()
    scored = json.loads(noisy.run("eval.py", "run", "--json", "batch_size=5").out)
    assert scored["auroc"] == record(noisy / "run")["metrics"]["test"]["auroc"]
    assert "blocks.1.0.weight" not in load(noisy / "run")["model"]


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


@pytest.mark.parametrize("form", [lambda x: x, lambda x: (x,), lambda x: {"image": x, "id": 1}])
def test_items_without_targets_have_an_input_shape(form):
    data = as_data(Data([form(x) for x in torch.zeros(20, 3, 4)]), Holdout(), None, None)
    assert data.info["input_shape"] == [3, 4]


def test_further_splits_and_none(noisy):
    split = "{_target_: faults.Noisy, size: %d}"
    parts = f"train: {split % 60}\nothers: {{val_hard: {split % 11}, far: {split % 13}}}"
    noisy.write("configs/data/noisy.yaml", f"_target_: readers.data.Data\n{parts}")
    output = noisy.train("outputs/run", "experiment=noisy").out.partition("best checkpoint")[2]
    splits = [row["split"] for row in rows(noisy / "outputs/run")]
    assert splits.count("val") == 4 and splits[-3:] == ["test", "val_hard", "far"]
    for text in (output, noisy.runs("show", "latest").out, noisy.runs("list", "--json").out):
        assert "val_hard" in text and "far" in text
    scored = json.loads(noisy.run("eval.py", "latest", "--split", "far", "--json").out)
    assert scored["matches_record"] and scored["examples"] == 13
    assert "1,617 train, 180 test" in noisy.train("all", "holdout.val=0", "epochs=2").out
    assert list(record(noisy / "all")["metrics"]) == ["test"]
    assert json.loads(noisy.run("eval.py", "all", "--json").out)["matches_record"]


def test_parameter_groups(project):
    args = ["groups=no_decay", "+groups.head={match:[head],lr:0.5}", "scheduler=constant"]
    project.train("run", *args, "max_steps=1", "clip_norm=0.001")
    groups = load(project / "run")["optimizer"]["param_groups"]
    assert [(len(g["params"]), g["lr"], g["weight_decay"]) for g in groups] == [
        (2, 0.003, 0.01),
        (2, 0.003, 0),
        (1, 0.5, 0.01),
        (1, 0.5, 0),
    ]
    row = rows(project / "run")[0]
    assert (row["lr"], row["lr_head"], row["lr_no_decay"]) == (0.003, 0.5, 0.003)
    project.train("half", "max_steps=1", "precision=fp16")
    assert row["grad_norm"] == pytest.approx(rows(project / "half")[0]["grad_norm"], rel=0.02)
    for rule, problem in (({"match": "tail"}, "matches none"), ({"rate": 1}, "rate")):
        with pytest.raises(UserError, match=problem):
            parameter_groups(nn.Linear(1, 1), {"x": rule}, {"lr": 1})


def test_overfit_learns_one_batch_only(project):
    project.train("run", "experiment=overfit", "batch_size=8")
    *_, last, val, _ = rows(project / "run")
    assert last["loss"] < 0.01 and val["acc1"] < 60


def test_common_errors_get_advice(project):
    project.write(
        "configs/scheduler/p.yaml", "_target_: torch.optim.lr_scheduler.ReduceLROnPlateau"
    )
    project.write("configs/optimizer/l.yaml", "_target_: torch.optim.LBFGS")
    assert "by epoch or by score" in project.refuses("train.py", "scheduler=p")
    assert "with a closure" in project.refuses("train.py", "optimizer=l")
    project.edit("models/mlp.py", "nn.ReLU()", "nn.BatchNorm1d(outputs)")
    assert "drop_last=true" in project.refuses("train.py", "batch_size=1436")
    project.patch("scaler.update()", "torch.empty(2**60, dtype=torch.uint8)")
    assert "a higher accumulate" in project.train("run", status=1).err


def test_a_frozen_tensor_that_changes_is_saved():
    average = nn.Linear(3, 3).requires_grad_(False)
    frozen = FrozenParameters(average)
    average.bias.data += 1e-6
    assert list(frozen.unchanged()) == ["weight"]


def test_frozen_weights_are_rebuilt_or_refused(project):
    project.train("first", "max_steps=5")
    torch.save(load(project / "first")["model"], project / "base.pt")
    args = ["init_from=base.pt", "freeze=[body]", "checkpoint.trainable_only=true", "epochs=2"]
    project.train("a", *args)
    project.train("b", *args, "stop_at_step=9", status=143)
    project.runs("resume", "b")
    assert_same_state(project / "a", project / "b")
    assert list(load(project / "a")["model"]) == ["head.weight", "head.bias"]
    assert json.loads(project.run("eval.py", "a", "--json").out)["matches_record"]
    torch.save({k: v + 1 for k, v in load(project / "first")["model"].items()}, project / "base.pt")
    for command in (["eval.py", "a"], ["runs.py", "resume", "a", "epochs=3"]):
        assert "are not the same, such as body.0.weight" in project.refuses(*command)


THEIR_LOSS = """
import torch, train
from readers.data import Holdout
from runs import load_run
run = load_run("a")
data, total, count = train.load_data(run.config, Holdout(**run.config.holdout), run.info), 0, 0
for tokens in data.val:
    tokens = torch.tensor(tokens).long()[None]
    total += run.model(input_ids=tokens, labels=tokens).loss.item() * (tokens.numel() - 1)
    count += tokens.numel() - 1
print(total / count)
"""


def test_lora_on_distilgpt2(project):
    texts = [f"Order {n}: {'very ' * (n % 4)}large crate of pears." for n in range(30)]
    project.write("t.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
    args = ["experiment=finetune_lm", "data.path=t.jsonl", "holdout.val=0.2", "holdout.test=0"]
    project.train("a", *args)
    project.train("b", *args, "stop_at_step=2", status=143)
    project.train("b", *args)
    assert_same_state(project / "a", project / "b")
    adapter = sum(4 * tensor.numel() for tensor in load(project / "a")["model"].values())
    assert (project / "a/checkpoints/last.pt").stat().st_size < 3.1 * adapter < 2e6
    assert len(record(project / "a")["attempts"][0]["hub"]["distilbert/distilgpt2"]) == 40
    project.write("theirs.py", THEIR_LOSS)
    theirs = float(project.run("theirs.py").out.splitlines()[-1])
    assert record(project / "a")["metrics"]["val"]["loss"] == pytest.approx(theirs, rel=1e-5)
    assert len(project.run("predict.py", "a", "Order 3:", "task.length=4").out.split()) > 2


def test_load_run_takes_each_runs_own_code_and_leaves_the_caller_alone(project):
    project.train("relu", "max_steps=2")
    project.edit("models/mlp.py", "nn.ReLU()", "nn.Tanh()")
    project.train("tanh", "max_steps=2", "seed=1")

    def surroundings():
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3]
        return repr(generators), sys.path[:], sys.modules["utils.seed"], "train" in sys.modules

    before = surroundings()
    relu, tanh = load_run(project / "relu"), load_run(project / "tanh")
    assert surroundings() == before and not list(project.root.glob("*/source/**/*.pyc"))
    assert [type(run.model.body[1]) for run in (relu, tanh)] == [nn.ReLU, nn.Tanh]
    assert not tanh.model.training and tanh.config.seed == 1 and tanh.history == rows(tanh.path)
    torch.testing.assert_close(tanh.model.state_dict(), load(project / "tanh")["model"])
    project.edit("relu/source/models/mlp.py", "nn.ReLU()", "nn.GELU()")
    with pytest.raises(UserError, match="tampered"):
        load_run(project / "relu")
