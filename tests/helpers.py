"""Real processes that start quickly: each is forked from a server that has imported torch."""

import hashlib
import json
import multiprocessing
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import textwrap
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import psutil
import pytest
import torch
from PIL import Image

import quick_start

REPO = Path(__file__).resolve().parent.parent
TEMPLATE = REPO / "{{cookiecutter.project_slug}}"
ARCHIVES = {
    file.name.partition(".")[0]: file for file in sorted(REPO.glob("tests/releases/*.tar.gz"))
}
LATEST_RELEASE = "d18d899"
BYTECODE = tempfile.TemporaryDirectory("cache")  # so named, a run takes it for none of its files
# A pytest inside a test would otherwise spend minutes deleting the folders of earlier suites.
INNER_TEMP = tempfile.TemporaryDirectory()
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["torch", "torch._dynamo", "torch._inductor.config", "torch.utils.data", "pandas", "pytest"]
    + ["matplotlib.figure", "matplotlib.backends.backend_agg", "hydra", "PIL.Image"]
    + ["torch.distributed.run", "charset_normalizer", "pathspec", "psutil", "pynvml", "jinja2"]
)


def need(*programs):
    """Skips on a laptop that lacks a program; in CI that is a failure."""
    path = os.environ["PATH"] + ":/usr/sbin"
    if missing := [name for name in programs if not shutil.which(name, path=path)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")


class Process:
    started = []

    def __init__(self, argv, cwd, env=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = os.path.join(self._folder.name, "log")
        for suffix in (".out", ".err"):
            Path(self._log + suffix).touch()
        env = {**os.environ, "PYTEST_DEBUG_TEMPROOT": INNER_TEMP.name, **(env or {})}
        arguments = ([str(word) for word in argv], cwd, env, self._log, BYTECODE.name)
        self._process = CONTEXT.Process(target=quick_start.child, args=arguments)
        self._process.start()
        self.pid = self._process.pid
        Process.started.append(self)

    @property
    def out(self):
        return Path(self._log + ".out").read_text(errors="replace")

    @property
    def err(self):
        return Path(self._log + ".err").read_text(errors="replace")

    @property
    def text(self):
        return self.out + self.err

    @property
    def running(self):
        return self._process.is_alive()

    def wait(self, status=0, timeout=240):
        """`status=None` accepts any failure, and `...` any end at all."""
        self._process.join(timeout)
        code = self._process.exitcode
        assert code is not None, f"still running:\n{self.text}"
        assert code != 0 if status is None else status in (code, ...), f"exit {code}:\n{self.text}"
        return self

    def until(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self.running or condition(), f"ended too early:\n{self.text}"
            assert time.monotonic() < deadline, f"timed out:\n{self.text}"
            time.sleep(0.01)
        return self

    def eventually(self, condition, timeout=10):
        """For what may come just after the process has ended."""
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"timed out:\n{self.text}"
            time.sleep(0.01)

    def signal_group(self, signum):
        os.killpg(self.pid, signum)
        return self

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def end(self):
        if self.running:
            for process in self.descendants():
                with suppress(psutil.Error):
                    process.kill()
            self.signal_group(signal.SIGKILL)
            self._process.join()
        self._folder.cleanup()


class Project:
    def __init__(self, root):
        self.root = root

    def __truediv__(self, name):
        return self.root / name

    def start(self, *argv, env=None):
        return Process(argv, self.root, env)

    def run(self, *argv, status=0, env=None):
        return self.start(*argv, env=env).wait(status)

    def runs(self, *args, status=0):
        return self.run("runs.py", *args, status=status)

    def start_training(self, folder, *args, env=None):
        return self.start("train.py", f"hydra.run.dir={folder}", *args, env=env)

    def train(self, folder, *args, status=0, env=None):
        return self.start_training(folder, *args, env=env).wait(status)

    def refuses(self, *argv):
        """The message of a failure that has no traceback."""
        result = self.run(*argv, status=None)
        assert "Traceback" not in result.text, result.text
        return result.err

    def write(self, name, text):
        file = self.root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))
        return file

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert text.count(old) == 1, f"{old!r} stands {text.count(old)} times in {name}"
        (self.root / name).unlink()  # a snapshot's files are read-only, and shared between runs
        (self.root / name).write_text(text.replace(old, new))

    def patch(self, old, new):
        self.edit("train.py", old, new)

    def at_import(self, code):
        """Adds lines to train.py, just after its first import."""
        self.patch("import torch\n", f"{code}\nimport torch\n")

    def with_faults(self):
        """Adds `experiment=noisy` (see faults.py) and walk.py (see own_loop.py)."""
        shutil.copy(Path(__file__).with_name("faults.py"), self.root)
        self.write("configs/data/noisy.yaml", "_target_: faults.Noisy\nsize: 101")
        self.write("configs/model/noisy.yaml", "_target_: faults.Net\nplain: false")
        self.write("configs/experiment/noisy.yaml", NOISY)
        shutil.copy(Path(__file__).with_name("own_loop.py"), self / "walk.py")
        self.write("configs/walk.yaml", WALK)
        return self


WALK = """\
defaults: [base, _self_]
name: walk
max_steps: 20
log_every: 3
rate: 0.1
precision: 0.5
checkpoint: {every_steps: 4}
"""
NOISY = """\
# @package _global_
defaults:
  - override /data: noisy
  - override /model: noisy
epochs: 4
holdout:
  clean: false
batch_size: 18
accumulate: 2
log_every: 3
checkpoint:
  every_steps: 2
optimizer:
  lr: 0.03
"""


FIT = """
from utils import experiment

import torch

from faults import reach
from shapes import WIDTH


@experiment(lr=0.1, max_steps=8, d_token=8, pretrained=None, api_token=None, log_every=1,
            best={"metric": "loss"}, checkpoint={"every_steps": 2, "keep": None})
def train(cfg, run):
    encoder = torch.nn.Linear(WIDTH, 1)
    if cfg.pretrained:
        from runs import load_run
        load_run(cfg.pretrained).load_into(encoder, "encoder")
    sgd = torch.optim.SGD(encoder.parameters(), cfg.lr)
    for step in run.steps(cfg.max_steps, encoder=encoder, sgd=sgd):
        reach("train")
        loss = encoder(torch.rand(4, WIDTH)).square().mean()
        loss.backward()
        sgd.step()
        sgd.zero_grad()
        run.log(loss=loss)
        run.report("val", {"loss": abs(step - 4) + loss})


train()
"""


def fit(project, folder, *args, **options):
    return project.run("fit.py", f"hydra.run.dir=outputs/{folder}", *args, **options)


def generate(template, home, **answers):
    from cookiecutter.main import cookiecutter

    config = {"replay_dir": str(home / "replay"), "cookiecutters_dir": str(home / "clones")}
    return Path(
        cookiecutter(
            str(template),
            no_input=True,
            output_dir=home,
            default_config=config,
            extra_context=answers,
        )
    )


def git(folder, *args):
    subprocess.run(["git", *args], cwd=folder, check=True, capture_output=True)


def commit_all(folder):
    git(folder, "init", "-b", "main")
    git(folder, "add", "-A")
    git(folder, "commit", "--allow-empty", "-m", "Commit")


def broken_links(pages):
    broken = []
    for page in pages:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / unquote(name) if name else page
            text = target.read_text() if anchor and target.exists() else ""
            titles = (title.lower() for title in re.findall(r"^#+ (.*)", text, re.MULTILINE))
            anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
            if not target.exists() or anchor not in ["", *anchors]:
                broken.append(f"{page.name}: {name}#{anchor}")
    return broken


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(project, processes, *args, flags=("--standalone",), env=None, script="train.py"):
    command = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    return project.start(*command, *flags, script, *args, env=env)


def record(folder):
    return json.loads((folder / "run.json").read_text())


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def load(folder, name="last"):
    return torch.load(folder / "checkpoints" / f"{name}.pt", weights_only=True)


def assert_same_run(first, second):
    assert (first / "metrics.jsonl").read_bytes() == (second / "metrics.jsonl").read_bytes()
    for key in ("status", "step", "metrics", "best"):
        assert record(first)[key] == record(second)[key]
    for name in ("last", "best"):
        a, b = load(first, name), load(second, name)
        for key in ("step", "scheduler", "scaler", "best"):
            assert a[key] == b[key]
        torch.testing.assert_close(a["model"], b["model"], rtol=0, atol=0)
        torch.testing.assert_close(a["optimizer"]["state"], b["optimizer"]["state"], rtol=0, atol=0)
    assert not list(second.rglob("*.tmp"))


def assert_same_state(first, second):
    """For any loop: the rows, the media and every entry of the best and last checkpoints."""
    from utils.records.checkpoint_file import differing_entries, read_checkpoint

    for key in ("status", "step", "metrics", "best"):
        assert record(first)[key] == record(second)[key]
    files = (
        {f.name: f.read_bytes() for f in [*run.glob("metrics.jsonl"), *run.glob("media/*")]}
        for run in (first, second)
    )
    assert next(files) == next(files)
    for name in ("last.pt", *["best.pt"] * bool(record(first)["best"]["step"])):
        states = (read_checkpoint(run / "checkpoints" / name) for run in (first, second))
        assert list(differing_entries(*states)) == []


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        str(path.relative_to(folder)): (
            hashlib.md5(path.read_bytes()).digest(),
            path.stat().st_mtime_ns,
        )
        for path in files
    }


def flip_byte(path):
    data = bytearray(path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        tensor = max((archive.read(n) for n in archive.namelist() if "/data/" in n), key=len)
    data[data.index(tensor) + len(tensor) // 2] ^= 1
    path.write_bytes(data)


def write_images(root, count=10, classes=("cat", "dog")):
    for shade, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for number in range(count):
            image = Image.new("RGB", (9 + number, 12), (200 * shade, number, 50))
            image.save(root / name / f"{number}.{'JPG' if number % 2 else 'png'}")
    return str(root)
