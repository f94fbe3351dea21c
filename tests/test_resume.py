"""A run cannot be lost. `experiment=noisy` has 20 steps of 2 passes, and validates every 5."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from helpers import assert_same_run, contents, flip_byte, load, record, rows

NOISY = "experiment=noisy"


def fault(text):
    return {"FAULT": text}


@pytest.mark.parametrize(
    "where",
    [
        "item:1",  # before the first checkpoint
        "train:15",
        "eval:6",
        "eval:10",  # the final test
        "open@.step_:5",  # as a save begins
        "os.rename@step_:3",  # with a whole temporary file
        "os.rename@last.pt:4",
        "os.rename@best.pt:2",  # before there is one
        "os.remove@step_00000002.pt:2",  # pruning
        "os.rename@curves:1",
    ],
)
def test_sigkill_anywhere(noisy, straight, where):
    noisy.train("run", NOISY, env=fault(f"{where}:SIGKILL"), status=-9)
    assert json.loads(noisy.runs("list", "run", "--json").out)[0]["status"] == "interrupted"
    noisy.train("run", NOISY, "workers=2" if where == "train:15" else "workers=0")
    assert_same_run(straight, noisy / "run")
    assert len(list((noisy / "run/checkpoints").iterdir())) <= 6


def test_sigkill_while_the_best_link_moves(noisy):
    by_loss = [NOISY, "best.metric=loss"]  # which is lower at every validation
    noisy.train("straight", *by_loss)
    noisy.train("run", *by_loss, env=fault("os.rename@best.pt:4:SIGKILL"), status=-9)
    assert load(noisy / "run", "best")["step"] < load(noisy / "run", "last")["step"]
    noisy.train("run", *by_loss)
    assert_same_run(noisy / "straight", noisy / "run")


@pytest.mark.parametrize(
    "where", ["os.rename@run.json:1", "open@.source.tmp:9", "os.rename@config:1"]
)
def test_sigkill_while_the_folder_is_filled(noisy, straight, where):
    noisy.at_import("import faults")
    noisy.train("run", NOISY, env=fault(f"{where}:SIGKILL"), status=-9)
    noisy.train("run", NOISY)
    assert_same_run(straight, noisy / "run")


def test_fp16_overflow_early_stopping_and_repeated_kills(noisy):
    args = [NOISY, "precision=fp16", "epochs=30", "patience=2", "optimizer.lr=0.3", "clip_norm=1"]
    noisy.patch("GradScaler(device.type,", "GradScaler(device.type, 2.0**24, growth_interval=3,")
    noisy.train("a", *args)
    for workers in (2, 0, 1):
        noisy.train("b", *args, f"workers={workers}", env=fault("train:9:SIGKILL"), status=-9)
    assert "stopping early" in noisy.train("b", *args).out
    assert_same_run(noisy / "a", noisy / "b")
    assert load(noisy / "a")["scaler"]["scale"] < 2**24 and record(noisy / "a")["step"] < 150


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"])
def test_a_signal_to_the_whole_group_finishes_the_step(noisy, straight, name):
    run = noisy.start_training("run", NOISY, "workers=2", env=fault("train:13:pause"))
    workers = run.until((noisy / "reached").exists).descendants()
    run.signal_group(getattr(signal, name))
    (noisy / "go").touch()
    run.wait(128 + getattr(signal, name))
    assert "Traceback" not in run.text and len(workers) >= 2
    assert not psutil.wait_procs(workers, timeout=10)[1]
    assert (record(noisy / "run")["status"], load(noisy / "run")["step"]) == ("interrupted", 7)
    if name == "SIGINT":
        noisy.run("--exec", "sh", "-c", run.out.splitlines()[-1])
    else:
        noisy.train("run", NOISY)
    assert_same_run(straight, noisy / "run")


@pytest.mark.parametrize(("where", "step"), [("eval:4", 10), ("eval:8", 20), ("eval:9", 20)])
def test_a_stop_does_not_wait_for_an_evaluation(noisy, straight, where, step):
    noisy.train("run", NOISY, env=fault(f"{where}:SIGTERM"), status=143)
    assert load(noisy / "run")["step"] == step
    assert len(rows(noisy / "run")) < len([row for row in rows(straight) if row["step"] <= step])
    noisy.train("run", NOISY)
    assert_same_run(straight, noisy / "run")


def test_a_second_ctrl_c_stops_at_once(noisy, straight):
    run = noisy.start_training("run", NOISY, "workers=1", env=fault("train:13:pause"))
    workers = run.until((noisy / "reached").exists).descendants()
    run.until(lambda: not run.running or not run.signal_group(signal.SIGINT)).wait(130)
    assert "Traceback" not in run.text and not psutil.wait_procs(workers, timeout=10)[1]
    assert record(noisy / "run")["status"] == "interrupted"
    noisy.train("run", NOISY)
    assert_same_run(straight, noisy / "run")


@pytest.mark.parametrize(("env", "status"), [(fault("train:3:SIGUSR1"), 138), ({}, 0)])
def test_a_signal_on_the_way_out_does_not_change_the_exit_status(noisy, env, status):
    farewell = "import os\nclass Late:\n    def __del__(self, kill=os.kill, pid=os.getpid()):\n"
    farewell += "        kill(pid, 15)\nos.late = Late()  # goes when the interpreter does\n"
    noisy.at_import(farewell)
    noisy.run("--exec", "python", "train.py", NOISY, "epochs=1", env=env, status=status)


def test_ctrl_c_during_the_imports(project):
    project.at_import("import os\nos.kill(os.getpid(), 2)")
    assert project.run("train.py", status=130).text == ""


MODELS = """
import torch
from torch import nn
from models.cnn import CNN

def channels_last(input_shape, num_outputs):
    return CNN(input_shape, num_outputs).to(memory_format=torch.channels_last)

class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(64, 10, sparse=True)
        self.register_buffer("graph", torch.eye(64).to_sparse())

    def forward(self, x):
        return self.bag((self.graph @ x.flatten(1).T).T.topk(8).indices)

class Large(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        x = torch.rand(200_000)
        return (x - x.mean())[:9], index % 2
"""


@pytest.mark.parametrize(
    ("group", "target", "args"),
    [
        ("model", "channels_last", []),
        ("model", "Sparse", ["optimizer=sgd", "optimizer.weight_decay=0"]),
        ("data", "Large", ["batch_size=8"]),
    ],
)
def test_odd_tensors_and_workers_beside_several_threads(project, group, target, args):
    project.write("odd.py", MODELS)
    project.write(f"configs/{group}/odd.yaml", f"_target_: odd.{target}")
    project.patch("import torch\n", "import torch\ntorch.set_num_threads(2)\n")
    args = [*args, f"{group}=odd", "max_steps=6"]
    project.train("a", *args)
    project.train("b", *args, "stop_at_step=3", status=143)
    project.train("b", *args, "workers=1")
    assert_same_run(project / "a", project / "b")


def test_a_stop_does_not_wait_for_the_data_to_load(noisy, straight):
    run = noisy.start_training("run", NOISY, env=fault("item:5:pause"))
    run.until((noisy / "reached").exists).signal_group(signal.SIGTERM).wait(143)
    assert record(noisy / "run")["status"] == "interrupted"
    noisy.train("run", NOISY)
    assert_same_run(straight, noisy / "run")


def test_a_closed_pipe_changes_no_exit_status(project):
    line = "env -u PYTHONUNBUFFERED python train.py -m max_steps=1 | true"
    assert project.run("--exec", "bash", "-o", "pipefail", "-c", line).err == ""


def test_checkpoints_by_the_clock(noisy):
    args = ["checkpoint.every_steps=null", "checkpoint.every_minutes=1e-9", "checkpoint.keep=null"]
    noisy.train("run", NOISY, *args)
    assert len(list((noisy / "run/checkpoints").glob("step_*"))) == 20


@pytest.fixture
def stopped(noisy):
    noisy.train("run", NOISY, "stop_at_step=13", status=143)
    return noisy / "run"


@pytest.mark.parametrize("damage", [flip_byte, lambda path: os.truncate(path, 999)])
def test_a_damaged_checkpoint_is_set_aside(noisy, straight, stopped, damage):
    damage(stopped / "checkpoints/step_00000013.pt")
    result = noisy.train("run", NOISY)
    assert "step_00000013.pt is damaged" in result.err and "continuing from step 12" in result.out
    assert (stopped / "checkpoints/step_00000013.pt.damaged").exists()
    assert "set aside" in (stopped / "train.log").read_text()
    assert_same_run(straight, stopped)


def test_a_lost_best_checkpoint_is_said_and_replaced(noisy):
    args = [NOISY, "best.metric=loss", "best.mode=max"]
    noisy.train("run", *args, "stop_at_step=13", status=143)
    flip_byte(noisy / "run/checkpoints/best.pt")
    assert "the best checkpoint, step 5, is lost" in noisy.train("run", *args).err
    assert load(noisy / "run", "best")["step"] == record(noisy / "run")["best"]["step"] == 15


@pytest.mark.parametrize("tear", [lambda text: text + '{"step": 1', lambda text: text[:-9]])
def test_a_torn_log_and_a_copied_folder(noisy, straight, stopped, tear):
    copy = shutil.copytree(stopped, noisy / "elsewhere")  # links become files
    shutil.rmtree(stopped)
    for name in ("metrics.jsonl", "memory.csv", "train.log"):
        (copy / name).write_text(tear((copy / name).read_text()))
    noisy.train("elsewhere", NOISY)
    assert_same_run(straight, copy)


def test_lost_rows_and_a_finished_runs_damage_are_said(noisy, stopped):
    os.truncate(stopped / "metrics.jsonl", 10)
    assert "metrics.jsonl was cut short" in noisy.train("run", NOISY).err
    flip_byte(stopped / "checkpoints/best.pt")
    assert "best.pt is damaged" in noisy.train("run", NOISY).err


def newer_run(folder):
    (folder / "run.json").write_text(json.dumps(record(folder) | {"format": 2}))


def newer_checkpoint(folder):
    torch.save(load(folder) | {"format": 2}, folder / "checkpoints/step_00000013.pt")


def all_damaged(folder):
    for path in folder.glob("checkpoints/step_*"):
        flip_byte(path)


@pytest.mark.parametrize(
    ("change", "args", "message"),
    [
        (None, "optimizer.lr=0.5 seed=3", "seed: 0 -> 3; optimizer.lr: 0.03 -> 0.5"),
        (None, "epochs=3", "epochs: 4 -> 3"),
        (newer_run, "", "format 2, newer"),
        (newer_checkpoint, "", "format 2, newer"),
        (all_damaged, "", "is good"),
        (lambda folder: shutil.rmtree(folder / "checkpoints"), "", "are gone"),
        (lambda folder: (folder / "run.json").unlink(), "", "is not a run folder"),
    ],
)
def test_a_refusal_changes_nothing(noisy, stopped, change, args, message):
    if change:
        change(stopped)
    before = contents(stopped)
    assert message in noisy.refuses("train.py", NOISY, "hydra.run.dir=run", *args.split())
    assert contents(stopped) == before


@pytest.mark.parametrize("killed_before", [False, True])
def test_a_live_run_is_not_joined(noisy, straight, killed_before):
    if killed_before:
        noisy.train("run", NOISY, env=fault("train:9:SIGKILL"), status=-9)
        (noisy / "reached").unlink()
    run = noisy.start_training("run", NOISY, env=fault("train:5:pause"))
    run.until((noisy / "reached").exists)
    assert "in use" in noisy.refuses("train.py", NOISY, "hydra.run.dir=run")
    assert json.loads(noisy.runs("list", "run", "--json").out)[0]["status"] == "running"
    (noisy / "go").touch()
    run.wait()
    assert_same_run(straight, noisy / "run")


def test_a_finished_run_stays_or_is_extended(noisy):
    noisy.train("run", NOISY, "scheduler=constant")
    before = contents(noisy / "run")
    assert "finished already" in noisy.train("run", NOISY, "scheduler=constant", "workers=1").out
    noisy.write("notes.py", "")
    assert "the code has changed" in noisy.train("run", NOISY, "scheduler=constant").err
    assert contents(noisy / "run") == before
    assert "epochs: 4 -> 6" in noisy.train("run", NOISY, "scheduler=constant", "epochs=6").err
    noisy.train("long", NOISY, "scheduler=constant", "epochs=6")
    assert_same_run(noisy / "long", noisy / "run")


@pytest.mark.parametrize(
    "scheduler",
    [
        "torch.optim.lr_scheduler.OneCycleLR, max_lr: 0.03",
        "utils.training.schedules.warmup_and_decay",
    ],
)
def test_an_extension_follows_the_longer_schedule(noisy, scheduler):
    noisy.write("configs/scheduler/own.yaml", f"{{_target_: {scheduler}}}")
    args = [NOISY, "scheduler=own", "log_every=1"]
    for folder, steps in (("run", 10), ("run", 20), ("long", 20)):
        noisy.train(folder, *args, f"max_steps={steps}")
    extended, long = ([r["lr"] for r in rows(noisy / f) if "lr" in r] for f in ("run", "long"))
    assert extended[10:] == long[10:] and extended[:10] != long[:10]


def test_edited_code_and_changed_data_are_said_and_recorded(project):
    lines = [f"{i % 7},{i % 5},{'ab'[i % 2]}\n" for i in range(60)]
    project.write("t.csv", "x,z,y\n" + "".join(lines))
    project.write("own.csv", "x,z,y\n1,1,a\n2,2,b\n")
    args = ["data=table", "data.target=y", "epochs=6", "data.val_path=own.csv", "holdout.test=0"]
    project.train("run", *args, "data.path=t.csv", "stop_at_step=2", status=143)
    (project / "t.csv").rename(project / "moved.csv")
    assert (
        "changed"
        not in project.train("run", *args, "data.path=moved.csv", "stop_at_step=4", status=143).err
    )
    first = contents(project / "run/source")
    project.write("moved.csv", "x,z,y\n9,9,a\n" + "".join(lines))
    project.edit("models/mlp.py", "nn.ReLU()", "nn.GELU()")
    assert "the data has changed" in project.refuses("runs.py", "resume", "run")
    warnings = project.runs("resume", "run", "--current-code", "--inexact").err
    attempt = record(project / "run")["attempts"][-1]
    for words in ("the data has changed", "the code has changed (models/mlp.py"):
        assert words in warnings and words in " ".join(attempt["inexact"])
    assert contents(project / "run/source") == first
    assert "GELU" in (project / "run" / attempt["source"] / "models/mlp.py").read_text()


def test_a_false_start_does_not_stick(noisy, straight):
    run = shutil.copytree(straight, noisy / "run", symlinks=True)
    noisy.edit("faults.py", "self.head(x)", "self.haed(x)")
    noisy.runs("resume", "run", "--current-code", "epochs=300", status=1)
    noisy.runs("resume", "run")
    assert_same_run(straight, run)


def test_a_copy_of_the_best_checkpoint_saves_it(noisy, straight, stopped):
    copy = shutil.copytree(stopped, noisy / "copy")
    flip_byte(copy / "checkpoints" / os.readlink(stopped / "checkpoints/best.pt"))
    noisy.train("copy", NOISY)
    assert_same_run(straight, copy)


def test_bare_checkpoints_are_not_adopted(noisy, straight):
    shutil.copytree(straight / "checkpoints", noisy / "run/checkpoints")
    assert "holds checkpoints" in noisy.refuses("train.py", NOISY, "hydra.run.dir=run")


def test_a_crash_keeps_its_traceback_and_can_be_continued(noisy, straight):
    result = noisy.train("run", NOISY, "workers=1", env=fault("train:16:raise"), status=1)
    for text in (result.err, (noisy / "run/train.log").read_text()):
        assert "Traceback" in text and "faults.py" in text and "a bug in the user's model" in text
    assert record(noisy / "run")["status"] == "failed"
    noisy.train("run", NOISY)
    assert_same_run(straight, noisy / "run")


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("train:13:nan", "the loss is non-finite at step 7"),
        ("train:16:nan_gradient", "training diverged"),
    ],
)
def test_divergence(noisy, where, message):
    result = noisy.train("run", NOISY, env=fault(where), status=1)
    assert message in result.err and "Traceback" not in result.err
    assert (record(noisy / "run")["status"], load(noisy / "run")["step"]) == ("failed", 6)
    assert all(tensor.isfinite().all() for tensor in load(noisy / "run")["model"].values())


def test_a_failed_write(noisy, straight, stopped):
    """A file size limit that only a checkpoint passes."""
    noisy.write(
        "limited.py",
        """
        import resource, runpy, signal, sys, torch
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        save = torch.save
        def limited(*args):
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, -1))
            try:
                save(*args)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        torch.save = limited
        runpy.run_path("train.py", run_name="__main__")
    """,
    )
    before = contents(stopped / "checkpoints")
    assert "could not write" in noisy.refuses("limited.py", NOISY, "hydra.run.dir=run")
    assert contents(stopped / "checkpoints") == before and record(stopped)["status"] == "failed"
    noisy.train("run", NOISY)
    assert_same_run(straight, stopped)


def test_a_full_disk(noisy, straight, tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small filesystem")
    try:
        run = noisy.start_training(tmp_path / "run", NOISY, env=fault("train:15:pause"))
        run.until(lambda: (noisy / "reached").exists() and record(tmp_path / "run")["step"] == 6)
        with pytest.raises(OSError, match="No space"):
            (tmp_path / "filler").write_bytes(bytes(5 << 20))
        (noisy / "go").touch()
        assert "No space left" in run.wait(1).err and "Traceback" not in run.text
        assert record(tmp_path / "run")["status"] == "failed"
        assert not list(tmp_path.rglob("*.tmp"))
        assert "No space left" in noisy.refuses("train.py", NOISY, f"hydra.run.dir={tmp_path}/run")
        (tmp_path / "filler").unlink()
        noisy.train(tmp_path / "run", NOISY)
        assert_same_run(straight, tmp_path / "run")
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


RAGGED = """
import torch
from torch._dynamo import register_backend

class Ragged(torch.utils.data.TensorDataset):
    def __init__(self):
        super().__init__(torch.arange(30.0)[:, None] / 30, torch.arange(30) % 2)

    def collate_fn(self, items):
        inputs, labels = torch.utils.data.default_collate(items)
        return inputs.expand(-1, 2 + round(30 * inputs[0].item())), labels

class Net(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.mean(1, keepdim=True))

@register_backend
def rounding(graph, _inputs):  # as a compiler's kernels round in a way of their own
    return lambda *inputs: [1.001 * output for output in graph(*inputs)]
"""


def test_a_compiled_model_resumes_exactly_on_batches_of_many_shapes(project):
    project.write("ragged.py", RAGGED)
    project.write("configs/data/ragged.yaml", "_target_: ragged.Ragged")
    project.write("configs/model/ragged.yaml", "_target_: ragged.Net\n_args_: [1, 2]")
    args = ["data=ragged", "model=ragged", "compile=rounding", "batch_size=1", "max_steps=12"]
    assert project.train("a", *args).err.count("each new shape") == 1
    project.train("b", *args, "stop_at_step=6", status=143)
    project.train("b", *args)
    assert_same_run(project / "a", project / "b")
