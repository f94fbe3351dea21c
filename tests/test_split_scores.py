"""A split's scores are the same for any batch size and number of processes."""

import json
from functools import partial

import pytest
import torch
from sklearn import metrics as sk
from torch import nn

from helpers import load, record, rows, torchrun
from tasks.classify import Classify
from tasks.scores import SplitScores

CPU = torch.device("cpu")
UNREDUCED = nn.CrossEntropyLoss(reduction="none")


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
    assert list(scores.compute().values())[-4:] == pytest.approx([auroc] * 3 + [f1])


def test_a_metric_counts_without_the_deterministic_modes_huge_table():
    """With it, torchmetrics asks for 40 GB to count 5,000 rows of 1,000 classes."""
    task = Classify(UNREDUCED, "ab", CPU, {"mode": lambda *_: torch.get_deterministic_debug_mode()})
    scores = SplitScores(task)
    scores.update(1, task.forward(nn.Identity().eval(), (torch.rand(1, 2), torch.tensor([0]))))
    torch.set_deterministic_debug_mode("error")
    try:
        assert scores.compute()["mode"] == 0 and torch.are_deterministic_algorithms_enabled()
    finally:
        torch.set_deterministic_debug_mode("default")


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
