"""`run.epochs` over an unmodified DataLoader: stopped anywhere, it ends on the same bits."""

import textwrap

import pytest

from in_process import attempt, differences
from utils.base.errors import UserError

pytestmark = pytest.mark.every_python
HEAD = """
import itertools, math, random
import numpy as np
import torch
from torch.utils.data import *
from tqdm import tqdm

class Noisy(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        with open(run.path / "read", "a") as file:
            print(index, file=file)
        return torch.rand(3) + np.random.rand() + random.random(), torch.tensor([index / 22])

class Stream(IterableDataset):
    def __iter__(self):
        order = torch.randperm(11).tolist()
        return (Noisy()[index] for index in order)

model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
state = dict(model=model, optimizer=optimizer, scheduler=scheduler)
workers = cfg.get("workers", 0)

def learn(x, y, scale=1):
    reach()
    loss = scale * (model(x) - y).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    run.log(loss=loss)
    return loss
"""
LOOP = """
loader = run.loader({loader})
for epoch in run.epochs(3, **state):
    model[0].bias.data += torch.rand(())
    run.report("top", {{"luck": torch.rand(())}})
    for x, y in loader:
        learn(x, y)
    scheduler.step()
    reach()
    run.report("val", {{"luck": torch.rand(()), "rate": scheduler.get_last_lr()[0]}})
"""
SHUFFLED = "DataLoader(Noisy(), 6, shuffle=True, num_workers=workers)"


def script(body):
    return HEAD + textwrap.dedent(body)


def stopped_everywhere(text, tmp_path, stops=None, **settings):
    """Returns the straight run, and the steps that the others went on from."""
    straight = attempt(text, tmp_path / "straight", **settings)
    assert not straight.warnings
    starts = []
    for number in stops or range(1, straight.reached + 1):
        folder = tmp_path / str(number)
        if number % 2:
            attempt(text, folder, signal_at=number, **settings)
        else:
            attempt(text, folder, kill_at=number, checkpoint={"every_steps": 1}, **settings)
        resumed = attempt(text, folder, **settings)
        assert (number, differences(straight, resumed), resumed.warnings) == (number, [], [])
        starts.append(resumed.start_step)
    return straight, starts


def test_a_resume_goes_on_inside_the_epoch(tmp_path):
    straight, starts = stopped_everywhere(script(LOOP.format(loader=SHUFFLED)), tmp_path)
    assert starts == [1, 1, 3, 3, 4, 4, 6, 6, 8, 7, 9, 9, 11, 11, 12]
    scored = [(r["step"], r["epoch"], r["rate"]) for r in straight.rows if r["split"] == "val"]
    assert scored == [(4, 1, 0.005), (8, 2, 0.0025), (12, 3, 0.00125)]
    read = (tmp_path / "straight/read").read_text().split()
    epochs = read[:22], read[22:44], read[44:]
    assert len({tuple(e) for e in epochs}) == 3 and all(len(set(e)) == 22 for e in epochs)
    assert (tmp_path / "7/read").read_text().split()[:40] == read[:40]
    assert len((tmp_path / "7/read").read_text().split()) == 66  # none is read twice


def test_workers_skip_what_is_done_and_another_number_keeps_the_order(tmp_path):
    text = script(LOOP.format(loader=SHUFFLED))
    attempt(text, tmp_path / "straight", workers=2)
    attempt(text, tmp_path / "run", workers=2, stop_at_step=3)
    before = len((tmp_path / "run/read").read_text().split())
    (warning,) = attempt(text, tmp_path / "run", workers=1, stop_at_step=4).warnings
    assert warning.startswith("workers: 2 -> 1")
    attempt(text, tmp_path / "one", workers=1)
    last_batch = (tmp_path / "one/read").read_text().split()[18:22]
    assert (tmp_path / "run/read").read_text().split()[before:][:4] == last_batch


def test_a_distributed_sampler_that_never_gets_its_epoch_is_named(tmp_path):
    loader = "DataLoader(Noisy(), 3, sampler=DistributedSampler(Noisy(), 2, 1))"
    (warning,) = attempt(script(LOOP.format(loader=loader)), tmp_path / "run").warnings
    assert "set_epoch(epoch)" in warning
    read = (tmp_path / "run/read").read_text().split()
    assert read[:11] == read[11:22]  # as under plain Python


@pytest.mark.parametrize(
    "holder",
    [
        "(batch for _ in range(9) for batch in loader)",
        "iter(DataLoader(Noisy(), 2))",
    ],
)
def test_an_iterator_with_a_position_of_its_own_is_named(tmp_path, holder):
    body = f"""
        loader = run.loader(DataLoader(Noisy(), 2))
        batches = {holder}
        for _ in run.steps(3, **state):
            next(batches)
        """
    (warning,) = attempt(script(body), tmp_path / "run").warnings
    assert warning.startswith("a resume of this run would stop: batches is an iterator")


@pytest.mark.parametrize("holder", ["enumerate(loader)", "itertools.cycle(loader)"])
def test_a_wrapper_around_the_runs_loader_is_brought_back_or_named(tmp_path, holder):
    text = script(f"""
        loader = run.loader(DataLoader(Noisy(), 2))
        batches = {holder}
        for _ in run.steps(9, **state):
            batch = next(batches)
            learn(*(batch[1] if type(batch[0]) is int else batch))
        """)
    stopped = attempt(text, tmp_path / "run", stop_at_step=4)
    if stopped.warnings:
        with pytest.raises(UserError, match="batches is an iterator"):
            attempt(text, tmp_path / "run")
    else:
        assert not differences(
            attempt(text, tmp_path / "run"), attempt(text, tmp_path / "straight")
        )


def test_a_loader_can_be_the_steps_themselves(tmp_path):
    options = "generator=torch.Generator(), num_workers=1, persistent_workers=True"
    body = f"""
        loader = run.loader(DataLoader(Noisy(), 6, shuffle=True, {options}))
        for x, y in run.steps(loader, **state):
            learn(x, y)
        run.report("next", {{"sum": next(iter(loader))[0].sum()}})
        """
    assert stopped_everywhere(script(body), tmp_path, stops=[1, 4])[1] == [1, 3]


def test_a_stream_that_shares_a_generator_with_the_steps_for_long(tmp_path, monkeypatch):
    monkeypatch.setattr("utils.state.passes.MOST_BYTES", 30_000)
    text = script(LOOP.format(loader="DataLoader(Stream(), 2)"))
    _, starts = stopped_everywhere(text, tmp_path, stops=[1, 11])
    assert starts == [1, 6]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_is_read_again_up_to_its_place(tmp_path, workers):
    loader = "DataLoader(Stream(), 3, num_workers=workers, persistent_workers=workers > 0)"
    text = script(LOOP.format(loader=loader))
    _, starts = stopped_everywhere(text, tmp_path, stops=[3, 7, 11], workers=workers)
    assert starts[0] == 3
    attempt(text, tmp_path / "other", stop_at_step=2, workers=workers)
    (warning,) = attempt(text, tmp_path / "other", workers=1).warnings
    assert f"workers: {workers} -> 1" in warning


COUNTING = """
class Meter:
    def __init__(self):
        self.sum, self.seen = 0, []

def train(loader, epoch):
    total, meter, weights = 0, Meter(), list(model.parameters())
    for number, (x, y) in {batches}:
        loss = learn(x, y, scale=1 + number)
        weights[0].data *= 0.9
        total += loss.detach()
        meter.sum += loss.item()
        meter.seen.append(number)
    run.report("sums", dict(total=total, meter=meter.sum, seen=sum(meter.seen), last=loss))

loader = run.loader(DataLoader(Noisy(), 6, shuffle=True))
for epoch in run.epochs(range(3), **state):
    train(loader, epoch)
"""


@pytest.mark.parametrize("batches", ["enumerate(loader)", "tqdm(enumerate(loader, 1), total=4)"])
def test_the_scripts_own_counts_and_sums_are_carried(tmp_path, batches):
    straight, starts = stopped_everywhere(script(COUNTING.format(batches=batches)), tmp_path)
    assert starts == [1, 1, 3, 3, 5, 5, 7, 7, 9, 9, 11, 11]
    assert not any("between epochs only" in line for line in straight.said)


@pytest.mark.parametrize(
    "batches",
    [
        "enumerate(tqdm(loader))",
        "zip(itertools.count(), loader)",
        "((n, b) for n, b in enumerate(loader))",
        "enumerate(itertools.islice(loader, 4))",
    ],
)
def test_a_hidden_count_falls_back_on_saves_between_epochs(tmp_path, batches):
    straight, starts = stopped_everywhere(script(COUNTING.format(batches=batches)), tmp_path)
    assert set(starts) == {0, 4, 8} and starts[6] == 4
    (line,) = [line for line in straight.said if "between epochs only" in line]
    assert "enumerate(loader)" in line


@pytest.mark.parametrize(
    ("top", "inside", "words"),
    [
        ("others = iter(DataLoader(Noisy(), 2))", "learn(*next(others))", "others is made"),
        ("learn(*next(iter(loader)))", "learn(x, y)", "position of its own"),
    ],
)
def test_what_an_epoch_makes_for_itself_falls_back_too(tmp_path, top, inside, words):
    body = f"""
        loader = run.loader({SHUFFLED})
        for epoch in run.epochs(3, **state):
            {top}
            for x, y in loader:
                {inside}
        """
    straight, _ = stopped_everywhere(script(body), tmp_path)
    assert sum(words in line for line in straight.said) == 1


def test_a_sampler_that_shuffles_in_place(tmp_path):
    body = """
        class Buckets:
            def __init__(self):
                self.order = list(range(22))

            def __iter__(self):
                random.shuffle(self.order)
                return iter([self.order[:8], self.order[8:15], self.order[15:]])
        """
    loop = LOOP.format(loader="DataLoader(Noisy(), batch_sampler=Buckets())")
    straight, _ = stopped_everywhere(script(body) + loop, tmp_path)
    assert sum("the sampler changes within an epoch" in line for line in straight.said) == 1


@pytest.mark.parametrize(
    ("before", "top", "inside", "saves_inside"),
    [
        ("", "sampler.weights = model[0].bias.detach().abs().repeat(3)[:22].double()", "", True),
        ("", "", "sampler.weights[:11] *= 2", False),
        ("Noisy.__getitem__ = lambda self, _: (own(self) * torch.ones(3),) * 2", "", "", False),
    ],
)
def test_weights_that_change_and_a_generator_that_a_worker_makes(
    tmp_path, before, top, inside, saves_inside
):
    body = f"""
        def own(dataset):
            return vars(dataset).setdefault("dice", random.Random(1)).random()
        {before}
        sampler = WeightedRandomSampler(torch.ones(22), 12)
        loader = run.loader(DataLoader(Noisy(), 3, sampler=sampler, num_workers=1))
        for epoch in run.epochs(2, **state):
            {top}
            for x, y in loader:
                learn(x, y)
                {inside}
        """
    assert stopped_everywhere(script(body), tmp_path, stops=[7])[1] == [7 if saves_inside else 4]


def test_a_break_out_of_the_batches_and_a_pass_for_scoring(tmp_path):
    body = f"""
        loader = run.loader({SHUFFLED})
        mean = sum(x.mean() for x, _ in loader)
        assert isinstance(loader, DataLoader) and len(loader.dataset) == 22 and len(loader) == 4
        for epoch in run.epochs(3, **state):
            for number, (x, y) in enumerate(loader):
                learn(x - mean, y)
                if number == epoch:
                    break
            with torch.no_grad():
                run.report("val", {{"loss": sum(model(x).sum() for x, _ in loader)}})
        """
    straight, _ = stopped_everywhere(script(body), tmp_path, stops=[2, 3, 5, 8])
    assert [row["step"] for row in straight.rows if row["split"] == "val"] == [2, 5, 9]


PHASES = """
x, y = torch.rand(16, 3), torch.rand(16, 1)
for step in run.steps(cfg.get("first", 5), **state):
    loss = learn(x, y)
    run.report("val", {"loss": abs(step - 3)})
run.report("between", {"loss": loss, "step_was": step, "luck": torch.rand(())})
run.restore_best()
second = torch.optim.LBFGS(model.parameters(), max_iter=2, lr=0.1 / (1 + loss.item()))

def closure():
    second.zero_grad()
    loss = (model(x) - y).square().mean()
    loss.backward()
    return loss

for turn in run.epochs(itertools.count(), model=model, optimizer=second):
    reach()
    run.log(loss=second.step(closure))
    run.report("val", {"loss": -min(turn, 2)})
    if turn == 3:
        break
reach()
run.report("end", {"turn": turn, "at": run.step, "luck": torch.rand(())})
"""


def test_several_loops_make_one_run(tmp_path):
    settings = {"best": {"metric": "loss"}}
    straight, starts = stopped_everywhere(script(PHASES), tmp_path, **settings)
    assert starts == [1, 1, 3, 3, 5, 5, 7, 7, 9, 9]
    assert straight.record["loops"] == [0, 5] and straight.record["metrics"]["end"]["at"] == 9
    attempt(script(PHASES), tmp_path / "pruned", checkpoint={"keep": 1}, kill_at=10, **settings)
    with pytest.raises(UserError, match="loop 1 of the script has ended.*--step 5"):
        attempt(script(PHASES), tmp_path / "pruned", first=6, **settings)
    assert not differences(straight, attempt(script(PHASES), tmp_path / "pruned", **settings))


def test_a_longer_run_follows_the_longer_schedule(tmp_path):
    body = f"""
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, cfg.epochs)
        loader = run.loader({SHUFFLED})
        for epoch in run.epochs(cfg.epochs, **state | {{"scheduler": scheduler}}):
            run.report("top", {{"rate": optimizer.param_groups[0]["lr"]}})
            for batch in loader:
                learn(*batch)
            scheduler.step()
        """
    attempt(script(body), tmp_path / "run", epochs=2)
    rows = attempt(script(body), tmp_path / "run", epochs=4).rows
    assert [r["rate"] for r in rows if "rate" in r] == pytest.approx([0.01, 0.005, 0.005, 0.0025])


@pytest.mark.parametrize("call", ["steps", "epochs"])
def test_a_short_run_gets_a_curve(tmp_path, call):
    body = f"for _ in run.{call}(6, **state):\n    learn(torch.rand(2, 3), torch.rand(2, 1))"
    rows = attempt(script(body), tmp_path / "run", log_every=50).rows
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("body", "settings", "words"),
    [
        ("run.epochs(2)", {"max_steps": 7}, "max_steps=7 is not the length"),
        ("run.epochs(2.5)", {}, "needs a number of epochs, not 2.5"),
        ("run.loader(Noisy())", {}, "needs a DataLoader, .* not a Noisy"),
        ("for _ in run.epochs(2): run.steps(3)", {}, "one after another"),
        ("for _ in run.steps(2): run.restore_best()", {}, "after a loop, not in it"),
    ],
)
def test_misuse_is_refused(tmp_path, body, settings, words):
    with pytest.raises(UserError, match=words):
        attempt(script(body), tmp_path / "run", **settings)
