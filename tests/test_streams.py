"""Data past memory: streams, token files and orders."""

import json
import random

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, RandomSampler, TensorDataset

from helpers import assert_same_state, record, torchrun
from readers import orders, tokens
from readers.complete import as_data
from readers.holdout import Holdout
from utils.base.errors import UserError
from utils.batching.batches import Batches, shuffled
from utils.batching.streams import StreamBatches

CPU = torch.device("cpu")


class Plain(IterableDataset):
    """Shuffles and augments with the global generators, and shards itself over workers."""

    reads = 0

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for number in random.sample(range(203), 203)[:: worker.num_workers if worker else 1]:
            self.reads += 1
            yield number + torch.rand(()) / 2


class Stateful(IterableDataset):
    reads = position = 0

    def __iter__(self):
        while self.position < 203:  # and there it stays
            self.position, self.reads = self.position + 1, self.reads + 1
            yield self.position - 1 + torch.rand(()) / 2

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class LosesItsBuffer(Stateful):
    def __iter__(self):
        buffer = []
        for item in super().__iter__():
            buffer.append(item)
            if len(buffer) > 20:
                yield buffer.pop(random.randrange(20))
        yield from buffer


def read(batches, start, stop):
    batches.max_steps = stop
    return [[x for m in step for x in m.batch.tolist()] for step in batches.starting_at(start)]


@pytest.mark.parametrize("kind", [Plain, Stateful, LosesItsBuffer])
@pytest.mark.parametrize(("stop", "workers"), [(3, 0), (26, 0), (50, 0), (51, 2), (117, 0)])
def test_a_stream_goes_on_where_it_stopped(kind, stop, workers):
    straight = StreamBatches(kind(), len, CPU, 8)
    expected = read(straight, 0, 130)
    assert sorted(int(x) for step in expected[:26] for x in step) == list(range(203))
    first = StreamBatches(kind(), len, CPU, 8, accumulate=3, workers=2 - workers)
    first.max_steps = 130
    steps = first.starting_at(0)  # so a worker reads ahead
    for _ in range(stop):
        next(steps)
    second = StreamBatches(kind(), len, CPU, 8, workers=workers)
    second.load_state_dict(first.state_dict())
    assert read(second, stop, 130) == expected[stop:]
    assert second.state_dict() == straight.state_dict()
    again = StreamBatches(kind(), len, CPU, 8)  # as after a stop in a validation
    again.load_state_dict(first.state_dict())
    assert read(again, stop - 1, stop + 1) == expected[stop - 1 : stop + 1]
    if stop == 117:
        assert (second.dataset.reads < 300) == (kind is Stateful)


def test_a_stream_that_has_changed_stops_the_resume():
    first, second = (StreamBatches(kind(), len, CPU, 8) for kind in (Plain, Stateful))
    read(first, 0, 5)
    second.load_state_dict(first.state_dict())
    with pytest.raises(UserError, match="does not give the items that it gave before"):
        read(second, 5, 6)


STREAM = """
import os, torch

class Stream(torch.utils.data.IterableDataset):
    classes = "ab"
    def __iter__(self):
        for number in range(10**9):
            x = torch.randn(4) + int(os.getenv("SHARD", 0)) * int(os.getenv("RANK", 0))
            x[3] = number
            yield {"x": x[:3], "label": int(x[0] > 0), "id": number}
"""


def test_an_endless_stream_trains_on_several_ranks(project):
    project.write("stream.py", STREAM)
    project.write("configs/data/stream.yaml", "_target_: stream.Stream")
    seen = "open(f'seen{torch.distributed.get_rank()}', 'a').write(f'{batch[\"id\"].tolist()}\\n')"
    project.patch("run.log(targets", f"{seen}; run.log(targets")
    assert "set max_steps" in project.refuses("train.py", "data=stream")
    args = ["data=stream", "max_steps=12", "batch_size=7"]
    torchrun(project, 2, *args, "hydra.run.dir=b", "stop_at_step=5").wait(None)
    torchrun(project, 2, *args, "hydra.run.dir=b", "workers=1").wait()
    lines = "".join((project / f"seen{rank}").read_text() for rank in (0, 1)).splitlines()
    assert sorted(number for line in lines for number in json.loads(line)) == list(range(84))
    torchrun(project, 2, *args, "hydra.run.dir=a").wait()
    assert_same_state(project / "a", project / "b")
    sharded = torchrun(project, 2, *args, env={"SHARD": "1"}).wait(None)
    assert "the ranks read different items" in sharded.text


@pytest.mark.parametrize("size", [1, 2, 5, 64, 1000, 4097])
def test_a_huge_order_is_a_permutation(size):
    first, second = (shuffled(torch.arange(size), size, 0, epoch).numpy() for epoch in (0, 1))
    assert sorted(first.tolist()) == list(range(size))
    if size >= 1000:
        assert abs(np.corrcoef([first, second, np.arange(size)]) - np.eye(3)).max() < 0.1


class Billions(torch.utils.data.Dataset):
    def __len__(self):
        return 10**10

    def __getitem__(self, index):
        return torch.tensor([index], dtype=torch.float64), index % 2


def test_billions_of_items_are_refused_or_sampled():
    dataset = Billions()
    with pytest.raises(UserError, match="is_huge"):
        as_data(dataset, Holdout(), None, "class")
    dataset.is_huge = True
    assert as_data(dataset, Holdout(), None, "class").info["classes"] == ["0", "1"]
    assert Batches(dataset, len, CPU, 64, shuffle=True).indices(10**8).max() > 5 * 10**9


def test_weights_balance_the_classes_or_follow_the_config(tmp_path):
    labels = (torch.arange(2000) < 200).long()
    data = as_data(TensorDataset(torch.zeros(2000, 1), labels), Holdout(), None, "class")
    np.save(tmp_path / "w.npy", labels.numpy())
    for weights, share in ((None, 0.5), ([1, 3], 0.25), (str(tmp_path / "w.npy"), 1)):
        order = orders.weighted(data, weights, data.info["classes"])
        batches = Batches(data.train, len, CPU, 1600, order=order, max_steps=2)
        drawn = [step[0].batch[1].float().mean().item() for step in batches.starting_at(0)]
        assert drawn == pytest.approx([share, share], abs=0.04)
        assert not torch.equal(batches.indices(0), batches.indices(1))
    with pytest.raises(UserError, match="2 classes or 1,600 training examples"):
        orders.weighted(data, [1, 2, 3], data.info["classes"])
    with pytest.raises(UserError, match="generator of its own"):
        Batches(range(99), len, CPU, 9, order=RandomSampler(range(99), generator=torch.Generator()))


def write_tokens(file, values, form):
    if form == "npy":
        with file.open("wb") as stream:
            return np.save(stream, values.astype("u2"))
    header = np.zeros(256 * form.startswith("llm.c"), "i4")
    header[:3] = [20240801 if "u4" in form else 20240520, 1, len(values)][: len(header)]
    file.write_bytes(header.tobytes() + values.astype("u4" if "u4" in form else "u2").tobytes())


@pytest.mark.parametrize("form", ["u2", "u4", "npy", "llm.c", "llm.c u4"])
def test_token_files(tmp_path, form):
    values = np.arange(3000) % 500
    for name, part in zip(
        ("train_0", "train_1", "val"), np.split(values, [999, 2500]), strict=True
    ):
        write_tokens(tmp_path / f"{name}.bin", part, form)
    data = tokens.read(str(tmp_path), 500, Holdout(), context=16, scored=100)
    inputs, targets = data.train.get_batch(torch.arange(len(data.train)))
    assert torch.equal((inputs + 1) % 500, targets) and len(data.train.tokens) == 2500
    targets = data.val.get_batch(torch.arange(len(data.val)))[1].flatten()
    assert targets[targets >= 0].tolist() == list(range(1, 101)) and data.test is None
    with pytest.raises(UserError, match="train_0.bin has the token 400 at position 400"):
        tokens.read(str(tmp_path), 400, Holdout())
    (tmp_path / "val.bin").write_bytes((tmp_path / "val.bin").read_bytes()[:-1])
    with pytest.raises(UserError, match="val.bin is truncated"):
        tokens.read(str(tmp_path), 500, Holdout())


def test_tokens_train_resume_and_continue_a_prompt(project):
    write_tokens(project / "all.bin", np.arange(5000) % 23, "u2")
    args = ["data=tokens", "data.path=all.bin", "data.vocab_size=23", "data.context=8"]
    args += ["model=gpt", "model.layers=1", "model.width=32", "task=language", "max_steps=60"]
    project.train("a", *args, "optimizer.lr=0.02")
    project.train("b", *args, "optimizer.lr=0.02", "stop_at_step=11", status=143)
    project.runs("resume", "b", "workers=1")
    assert_same_state(project / "a", project / "b")
    assert record(project / "a")["metrics"]["test"]["acc1"] == 100
    greedy = ["task.length=3", "task.temperature=0"]
    assert project.run("predict.py", "a", "20 21", *greedy).out.strip() == "20 21 22 0 1"
    assert project.run("predict.py", "a", "--samples", "1", *greedy).out.strip() == "1 2 3"
