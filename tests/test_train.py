import json
import multiprocessing
import random
import re
import shutil
import sys
from datetime import datetime

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from PIL import Image
from torch import nn

from helpers import Project, assert_same_run, load, need, record, rows
from utils.base.errors import UserError
from utils.launch.overrides import literal, parse_override, quote_override
from utils.training.model import parameter_groups
from utils.training.seed import seed_host


def test_the_default_run(project):
    output = project.run("--exec", sys.executable, "train.py").out
    (folder,) = (project / "outputs/default").iterdir()
    names = """.hydra .lock .run.json.spare .witness.json checkpoints command.sh config.yaml
        curves.png data.json memory.csv memory.png metrics.jsonl requirements.txt run.json source
        train.log"""
    assert {path.name for path in folder.iterdir()} == set(names.split())
    assert all(Image.open(picture).width > 800 for picture in folder.glob("*.png"))
    assert {p.stem for p in (folder / ".hydra").iterdir()} == {"config", "hydra", "overrides"}
    run, val = record(folder), [row for row in rows(folder) if row["split"] == "val"]
    assert (run["format"], run["status"], run["step"]) == (1, "finished", 460)
    assert run["metrics"]["test"]["acc1"] >= 95
    best = max(val, key=lambda row: (row["acc1"], -row["loss"]))
    assert (len(val), run["metrics"]["val"]["acc1"]) == (20, best["acc1"])
    assert (load(folder, "best")["step"], load(folder)["step"]) == (best["step"], 460)
    (attempt,) = run["attempts"]
    assert datetime.fromisoformat(attempt["time"]).utcoffset() is not None
    assert {"argv", "cwd", "host", "git", "devices", "versions"} <= attempt.keys()
    assert "hydra-core==1.3" in (folder / "requirements.txt").read_text()
    assert "\x1b" not in output and "epoch 1  step 23/460  train  loss" in output
    assert re.search(r"[\d,]+ examples/s, \d+% of training time waiting for data", output)
    assert "epoch 20  step 460/460  train" in (folder / "train.log").read_text()


def test_a_terminal_gets_a_bar(project):
    need("script")
    command = "python train.py epochs=2 hydra.run.dir=run"
    screen = project.run(
        "--exec", "script", "-qec", command, "/dev/null", env={"TERM": "xterm"}
    ).out
    assert "━" in screen and "eta" in screen and "  train  " not in screen


def test_seeds(project):
    for folder, seed in (("a", 0), ("b", 0), ("c", 1)):
        project.train(folder, "max_steps=4", f"seed={seed}", "model.dropout=0.5")
    assert_same_run(project / "a", project / "b")
    assert rows(project / "a") != rows(project / "c")
    assert load(project / "a")["data"] == load(project / "c")["data"]  # the same split


@pytest.mark.parametrize(
    "args",
    [
        "precision=bf16 optimizer=sgd scheduler=constant clip_norm=0.5",
        "model=cnn compile=aot_eager task.loss.label_smoothing=0.1 drop_last=true",
    ],
)
def test_settings_train(project, args):
    project.train("run", "max_steps=30", "log_every=5", *args.split())
    losses = [row["loss"] for row in rows(project / "run") if row["split"] == "train"]
    assert losses[-1] < losses[0]
    assert not any("_orig_mod" in name for name in load(project / "run")["model"])


def test_the_seed_reaches_lazy_layers(project):
    project.write("configs/model/lazy.yaml", "_target_: torch.nn.LazyLinear\nout_features: 3")
    project.write("t.csv", "x,y\n" + "".join(f"{i},{i % 3}\n" for i in range(40)))
    args = ["data=table", "data.path=t.csv", "data.target=y", "model=lazy", "optimizer.lr=0"]
    for seed in "01":
        project.train(seed, *args, "max_steps=1", f"seed={seed}")
    assert not torch.equal(*(load(project / seed)["model"]["weight"] for seed in "01"))


def test_clipping_bounds_the_step(project):
    args = ["optimizer=sgd", "optimizer.momentum=0", "optimizer.weight_decay=0", "optimizer.lr=1"]
    args += ["scheduler=constant", "max_steps=2", "checkpoint.every_steps=1", "clip_norm=0.01"]
    project.train("run", *args)
    a, b = (load(project / "run", f"step_0000000{step}")["model"] for step in (1, 2))
    moved = torch.cat([(a[name] - b[name]).flatten() for name in a]).norm()
    assert moved == pytest.approx(0.01, rel=1e-3)


def test_early_stopping_by_a_chosen_metric(project):
    project.train("run", "eval_every=4", "best.metric=loss", "best.mode=max", "patience=2")
    run = record(project / "run")
    assert (run["step"], run["best"]["step"], run["status"]) == (12, 4, "finished")


def test_a_loss_is_minimised_unless_told_otherwise(project):
    project.train("run", "best.metric=loss", "epochs=2")
    assert record(project / "run")["best"] == {"metric": "loss", "mode": "min", "step": 46}


def test_the_usual_metrics_have_a_direction():
    from utils.launch.config import direction

    assert set(map(direction, ["RMSE", "mape", "val_wer", "top1_error", "dice_loss"])) == {"min"}
    assert set(map(direction, ["acc1", "macro_F1", "mIoU", "answer_accuracy"])) == {"max"}


def test_a_tie_goes_to_the_lower_loss_but_uses_up_patience():
    from utils.run.scores import Best

    best = Best("acc1", "max")
    for step, (acc1, loss) in enumerate([(100, 0.5), (100, 0.1), (100, 0.1), (50, 0)], start=1):
        best.update(step, {"acc1": acc1, "loss": loss})
    assert (best.step, best.stale) == (2, 3)


def test_class_weights_and_a_scheduler_that_may_mean_epochs(project):
    project.write("configs/scheduler/step.yaml", "_target_: torch.optim.lr_scheduler.StepLR")
    args = ["max_steps=2", "scheduler=step", "+scheduler.step_size=3"]
    result = project.train("run", *args, f"+task.loss.weight={[0] * 10}")
    assert "StepLR counts optimizer steps" in result.err
    assert {row["loss"] for row in rows(project / "run")} == {0}


def test_init_from_latest_keeps_its_meaning_on_resume(project):
    project.train("outputs/a", "max_steps=2")
    project.train("outputs/b", "max_steps=4", "init_from=latest", "stop_at_step=2", status=143)
    assert "continuing" in project.train("outputs/b", "max_steps=4", "init_from=latest").out
    assert "init_from: outputs/a\n" in (project / "outputs/b/config.yaml").read_text()  # movable


def test_scores_count_every_example_once(project):
    for size, steps in ((7, 206), (179, 9)):  # a row for each epoch
        project.train(
            size, f"batch_size={size}", "optimizer.lr=0", "epochs=2", f"log_every={steps}"
        )
    for a, b in zip(rows(project / "7"), rows(project / "179"), strict=True):
        assert (a["acc1"], a["loss"]) == (b["acc1"], pytest.approx(b["loss"], rel=1e-6))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("batch_size=0", "batch_size=0 must be a whole number, 1 or more"),
        ("precision=fp8", "precision=fp8 must be one of fp32, bf16, fp16"),
        ("epochs=1.5", "epochs=1.5 must be"),
        ("+lr=0.5", "unknown setting lr (did you mean optimizer.lr?)"),
        ("lr=0.5", "'lr'"),
        ("+checkpoint.kep=1", "checkpoint.kep (did you mean checkpoint.keep?)"),
        ("experiment=typo", "unknown setting epocs (did you mean epochs?)"),
        ("experiment=inner", "unknown setting optimizer.weight_decy"),
        ("experiment=broken", "broken.yaml is not valid YAML"),
        ("model=resnet", "Could not find 'model/resnet'"),
        ("model._target_=models.mlp.Nope", "model._target_=models.mlp.Nope was not found"),
        ("model.hidden=64", "model.hidden=64 must be of type list[int]"),
        ("optimizer.lr=-1", "optimizer.lr=-1"),
        ("optimizer.lr=fast", "optimizer.lr=fast"),
        ("best.metric=acc", "best.metric=acc is not one of loss, acc1"),
        ("best.metric=gap", "is a high or a low gap better? Set best.mode"),
        ("scheduler=null", "scheduler=constant"),
        ("~scheduler", "scheduler needs a _target_"),
        ("task.loss._target_=torch.nn.PReLU ~task.loss.label_smoothing", "nothing would train"),
        ("data=idx", "data.path is needed"),
        ("data=idx data.path=nowhere", "data.path=nowhere does not exist"),
        ("device=cuda:99", "cuda:99"),
        ("compile=yes", "compile=yes"),
        ("hydra.run.dir=train.py/x", "could not write"),
        ("seed=0,1", "--multirun"),
        ("launch=local", "add -m"),
        ("task=regress", "use task=classify"),
        ("model=gpt", "model=gpt needs data=text"),
        ("init_from=nowhere", "nowhere is not a run folder"),
        ("freeze=[body,head]", "nothing left to train"),
    ],
)
def test_wrong_settings_are_named_before_training(project, args, message):
    files = {"typo": "epocs: 3", "inner": "optimizer: {weight_decy: 0}", "broken": "a: [1"}
    for name, text in files.items():
        project.write(f"configs/experiment/{name}.yaml", f"# @package _global_\n{text}")
    assert message in project.refuses("train.py", *args.split())
    assert not list(project.root.rglob("metrics.jsonl"))


def test_a_folder_whose_setup_failed_can_be_used_again(project):
    project.train("run", "data=idx", "data.path=nowhere", status=1)
    project.train("run", "experiment=debug")
    assert len(record(project / "run")["attempts"]) == 1


def test_a_new_setting_is_one_line_and_a_bom_changes_nothing(project):
    project.edit("configs/train.yaml", "seed: 0\nepochs", "mixup: 0.1\nseed: 0\nepochs")
    project.write("configs/experiment/mine.yaml", "# @package _global_\nmixup: 0.4\nmax_steps: 2\n")
    for file in project.root.glob("configs/**/*.yaml"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    project.train("run", "experiment=mine")
    config = yaml.safe_load((project / "run/config.yaml").read_text())
    assert (config["mixup"], config["best"]["metric"], record(project / "run")["step"]) == (
        0.4,
        "acc1",
        2,
    )


@pytest.mark.parametrize("args", ["--help", "--cfg job", "-m --help"])
def test_looking_creates_nothing(project, args):
    assert "batch_size: 64" in project.run("train.py", *args.split()).out
    assert not (project / "outputs").exists()


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.text("aé1 ,=()[]{}'\"\\$#~;&!:.", min_size=1, max_size=8))
def test_literal_text_survives_hydra(text):
    key, value = parse_override(f"key={literal(text)}")
    assert OmegaConf.create({key: value}).key == text


@pytest.mark.parametrize(
    "name", ["Données (2024)", "data(1)", "a,b", "[x]", "2024", "it's", "${x}"]
)
def test_a_typed_path_means_itself(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).touch()
    for sweep in (False, True):
        _, value = parse_override(quote_override(f"data.path={name}", sweep))
        assert OmegaConf.create({"path": value}).path == name


def test_other_typed_values():
    assert parse_override("data.ignore=[Größe (cm), id]")[1] == ["Größe (cm)", "id"]
    assert parse_override("data.decimal=,")[1] == ","
    assert parse_override("name=007")[1] == "007"
    assert quote_override("name=é,b", sweep=True) == "name='é','b'"
    assert quote_override("seed=range(3)", sweep=True) == "seed=range(3)"


def test_a_plain_step_reads_no_scalar(project):
    """On a GPU each such read is a wait. Only the steps that log may have any."""
    project.write(
        "counting.py",
        """
        import json, runpy, sys, torch
        from torch.utils._python_dispatch import TorchDispatchMode

        class Reads(TorchDispatchMode):
            per_step = [0]

            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                name = str(func)
                self.per_step[-1] += any(op in name for op in ("_local_scalar", "nonzero", "equal"))
                self.per_step += [0] * ("_fused_adamw" in name)
                return func(*args, **(kwargs or {}))

        def tolist(self, original=torch.Tensor.tolist):
            Reads.per_step[-1] += 1
            return original(self)

        torch.Tensor.tolist = tolist
        sys.argv = ["train.py", "max_steps=20", "log_every=10", "clip_norm=1", "accumulate=2"]
        with Reads():
            runpy.run_path("train.py", run_name="__main__")
        print(json.dumps(Reads.per_step))
        """,
    )
    per_step = json.loads(project.run("counting.py").out.splitlines()[-1])
    assert [step for step, reads in enumerate(per_step) if reads] == [0, 10, 20]


def test_no_tensor_is_kept_from_each_step(project):
    """Each would pin a gap in the heap, and a CNN's memory grew by megabytes a step that way."""
    count = "print('alive', sum(type(x) is torch.Tensor for x in __import__('gc').get_objects()))"
    project.patch("scheduler.step()\n", f"scheduler.step(); {count}\n")
    output = project.train("run", "max_steps=20", "log_every=19").out
    alive = [line for line in output.splitlines() if line.startswith("alive")]
    assert len(alive) == 20 and len(set(alive[3:18])) == 1


def test_a_splits_workers_end_with_it_without_the_garbage_collector():
    from utils.batching.batches import Batches

    before = set(multiprocessing.active_children())
    batches = Batches(range(4), len, torch.device("cpu"), batch_size=2, workers=1)
    assert len(list(batches)) == 2
    (worker,) = set(multiprocessing.active_children()) - before
    del batches
    assert worker.exitcode == 0


def test_profile(project):
    project.train("run", "experiment=debug", "profile=true")
    events = json.loads((project / "run/profile.json").read_text())["traceEvents"]
    assert sum(event.get("name", "").startswith("Optimizer.step") for event in events) == 3


def test_slow_data_gets_a_hint(caplog):
    from utils.run.progress import Progress

    caplog.set_level("INFO")
    progress = Progress(0, 1, show_bar=False)
    progress.step_time.update(2.0)
    progress.data_time.update(1.0)
    progress.log_speed(64)
    assert "32 examples/s, 50% of training time" in caplog.text and "workers=" in caplog.text


@pytest.mark.parametrize(
    "top", ["", "---\n# @package _global_\n", "%YAML 1.1\n---\n#@package: _global_\n"]
)
def test_an_experiment_applies_whatever_stands_at_its_top(project, top):
    project.write("configs/experiment/e.yaml", top + "defaults: [override /model: cnn]\nepochs: 2")
    config = project.run("train.py", "experiment=e", "--cfg", "job").out
    assert "\nepochs: 2\n" in config and "models.cnn.CNN" in config


def test_yamls_surprises_are_explained(project):
    project.write("configs/experiment/e.yaml", 'epochs: "2"')
    assert "in quotes it is text" in project.refuses("train.py", "experiment=e")
    project.write("configs/experiment/e.yaml", 'optimizer: {lr: "0.1"}')
    assert "in quotes it is text" in project.refuses("train.py", "experiment=e")
    project.edit("configs/train.yaml", "drop_last: false", "optimizer: {lr: 0.5}\ndrop_last: false")
    assert "optimizer.lr=0.5 in train.yaml has no effect" in project.refuses("train.py")


def test_each_library_has_a_stream_of_its_own():
    agreeing = np.zeros(3)
    for item in range(2000):
        seed_host(0, "item", 0, item)
        coins = np.array(
            [torch.randint(2, ()).item(), np.random.randint(2), random.getrandbits(32) % 2]
        )
        agreeing += coins == np.roll(coins, 1)
    assert all(900 < count < 1100 for count in agreeing)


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


def test_a_folder_whose_name_hydra_would_resolve_is_refused_plainly(project, tmp_path):
    odd = Project(shutil.move(project.root, tmp_path / "x${a}"))
    assert "rename that folder" in odd.refuses("train.py")


def test_a_file_that_the_script_leaves_open_keeps_its_text(project):
    project.at_import('NOTES = open("notes.txt", "w")')
    project.patch("    run.restore_best()\n", '    run.restore_best()\n    NOTES.write("kept")\n')
    project.run("--exec", sys.executable, "train.py", "experiment=debug")
    assert (project / "notes.txt").read_text() == "kept"
