"""A checkpoint may leave frozen weights out, and they are built again or refused."""

import json

import pytest
import torch
from torch import nn

from helpers import assert_same_state, load, record
from utils.training.model import FrozenParameters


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
from readers.holdout import Holdout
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
