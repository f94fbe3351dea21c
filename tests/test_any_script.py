"""`runs.py start` takes modules, and scripts with any of the usual parsers or frameworks."""

import json
import re
import signal

import pytest

from helpers import TEMPLATE, record

SHOW = 'print("got", json.dumps([lr, augment, list(layers)]))'
PARSERS = {
    "argparse": """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", type=float, default=0.5)
        parser.add_argument("--augment", action=argparse.BooleanOptionalAction, default=True)
        parser.add_argument("--layers", type=int, nargs="+", default=[1])
        show(**vars(parser.parse_args()))
        """,
    "click": """
        import click
        @click.command()
        @click.option("--lr", default=0.5)
        @click.option("--augment/--plain", default=True)
        @click.option("--layers", type=int, nargs=2, default=(1, 1))
        def main(**values):
            show(**values)
        main()
        """,
    "tyro": """
        import dataclasses, tyro
        @dataclasses.dataclass
        class Args:
            lr: float = 0.5
            augment: bool = True
            layers: tuple[int, ...] = (1,)
        show(**vars(tyro.cli(Args)))
        """,
    "absl": """
        from absl import app, flags
        flags.DEFINE_float("lr", 0.5, "")
        flags.DEFINE_bool("augment", True, "")
        app.run(lambda rest: show(flags.FLAGS.lr, flags.FLAGS.augment, map(int, rest[1:])))
        """,
}


def printed(process):
    return [json.loads(line) for line in re.findall(r"^got (.*)", process.out, re.MULTILINE)]


def settings(project, folder):
    return project.runs("show", folder).out.partition("\nsettings")[2].split()


@pytest.mark.parametrize("parser", PARSERS)
def test_a_switch_and_a_list_are_swept_and_defaults_are_settings(project, parser):
    project.write("shown.py", f"import json\ndef show(lr, augment, layers):\n    {SHOW}")
    project.write("main.py", f"        from shown import show{PARSERS[parser]}")
    lists = [] if parser == "absl" else ["--layers", "[3,4]"]
    flags = ["--augment", "true,false", *lists]
    sweep = project.runs("start", "-m", "hydra.sweep.dir=s", "main.py", *flags)
    layers = [3, 4] if lists else []
    assert printed(sweep) == [[0.5, True, layers], [0.5, False, layers]]
    assert {"args.lr=0.5", "args.augment=false"} <= {*settings(project, "s/1")}
    assert "Starting job 0: main.py --augment" in sweep.out
    assert " ".join(flags[:2]) in (project / "s/command.sh").read_text()
    if parser == "argparse":
        again = project.run("--exec", "sh", project / "s/1/command.sh")
        assert printed(again) == [[0.5, False, layers]]


def test_plain_switches_flags_that_take_a_truth_and_several_lists(project):
    script = """
        import argparse, json
        parser = argparse.ArgumentParser()
        parser.add_argument("--on", action="store_true")
        parser.add_argument("--truth", default="unset")
        parser.add_argument("--sizes", type=int, nargs="+")
        print("got", json.dumps([*vars(parser.parse_args()).values()]))
        """
    project.write("main.py", script)
    sweep = project.runs("start", "-m", "main.py", "--on", "false,true", "--sizes", "[1],[2,3]")
    assert printed(sweep) == [[on, "unset", s] for on in (False, True) for s in ([1], [2, 3])]
    sweep = project.runs("start", "-m", "main.py", "--truth", "true,false")
    assert [truth for _, truth, _ in printed(sweep)] == ["true", "false"]


def test_the_runs_seed_is_the_default_of_a_click_option(project):
    script = """
        import click, torch
        @click.command()
        @click.option("--seed", default=42)
        def main(seed):
            print("got", torch.manual_seed(seed).initial_seed())
        main()
        """
    project.write("main.py", script)
    assert printed(project.runs("start", "-m", "seed=0,1", "main.py")) == [0, 1]


OWN_HYDRA = """
import logging
import hydra, torch
from utils import get_run

@hydra.main("conf", "config", version_base=None)
def main(cfg):
    torch.manual_seed(cfg.seed)
    model = torch.nn.Linear(2, 1)
    sgd = torch.optim.SGD(model.parameters(), cfg.optim.lr)
    for _ in get_run().epochs(range(cfg.epochs), model=model, sgd=sgd):
        model(torch.rand(2)).square().backward()
        sgd.step()
    logging.getLogger(__name__).info("logged")
    print("got", [cfg.optim.lr, cfg.epochs, cfg.seed, model.bias.item()])

main()
"""


def test_a_script_with_its_own_hydra(project):
    project.write("own/main.py", OWN_HYDRA)
    project.write("own/conf/config.yaml", "defaults: [optim: slow, _self_]\nepochs: 4\nseed: 7")
    project.write("own/conf/optim/slow.yaml", "lr: 0.01")
    project.write("own/conf/optim/fast.yaml", "lr: 0.1")
    plain = project.run(
        "own/main.py", "optim=fast", "epochs=6", env={"PYTHONPATH": str(project.root)}
    )
    start = ["start", "hydra.run.dir=a", "stop_at_step=2", "own/main.py", "optim=fast"]
    project.runs(*start, status=143)
    project.write("own/conf/optim/fast.yaml", "lr: 0.3")
    resumed = project.runs("resume", "a", "epochs=6")
    assert printed(resumed) == printed(plain) and resumed.out.count("logged") == 1
    assert {"args.optim.lr=0.1", "args.epochs=6", "seed=7"} <= {*settings(project, "a")}

    assert (
        list(project.root.glob("outputs/*/*/.hydra"))
        and "damaged" not in project.runs("list", ".").out
    )

    sweep = project.runs("start", "-m", "own/main.py", "optim.lr=0.2,0.4", "seed=1")
    assert [values[:3] for values in printed(sweep)] == [[0.2, 4, 1], [0.4, 4, 1]]
    assert "epochz" in project.refuses("runs.py", "start", "own/main.py", "epochz=1")
    assert "put -m before" in project.refuses("runs.py", "start", "own/main.py", "-m", "seed=1")


@pytest.mark.parametrize("typed", ["lab.fit", "src/lab/fit.py", "lab"])
def test_a_module_or_a_file_in_a_package(project, typed):
    project.write("src/lab/__init__.py", "")
    project.write("src/lab/sizes.py", "WIDTH = 3")
    script = "from .sizes import WIDTH\nimport lab.sizes, sys\nprint('got', WIDTH + len(sys.argv))"
    for name in ("fit", "__main__"):
        project.write(f"src/lab/{name}.py", script)
    assert printed(project.runs("start", "hydra.run.dir=a", typed, "--lr", "1")) == [6]
    assert (project / "a/command.sh").read_text().endswith(f" start {typed} --lr 1\n")
    project.write("src/lab/sizes.py", "WIDTH = 4")
    assert "SAME OUTPUT" in project.runs("reproduce", "a").out


@pytest.mark.every_python
def test_a_settings_file_is_replayed_from_the_snapshot(project):
    script = """
        import json, pathlib, sys, yaml
        print("got", yaml.safe_load(open(sys.argv[2]))["lr"])
        print("got", pathlib.Path("more.json").read_text())
        json.dump("new", open("scratch.json", "w"))
        print("got", open("scratch.json").read())
        """
    project.write("main.py", script)
    for name, text in {"params.yaml": "lr: 0.1", "more.json": "1", "scratch.json": "0"}.items():
        project.write(name, text)
    first = project.runs("start", "hydra.run.dir=a", "main.py", "--config", "params.yaml")
    assert printed(first) == [0.1, 1, "new"] and "args.file.lr=0.1" in settings(project, "a")
    project.write("params.yaml", "lr: 0.9")
    (project / "more.json").unlink()
    again = project.runs("reproduce", "a")
    assert "SAME OUTPUT" in again.out and "changed" not in again.text
    assert "changed" not in project.runs("resume", "a").text


def test_mp_spawn_is_told_what_is_not_stored(project):
    script = """
        import torch.multiprocessing as mp
        def work(rank):
            print("rank", rank, flush=True)
        if __name__ == "__main__":
            mp.spawn(work, nprocs=1)
        """
    project.write("main.py", script)
    assert "--nproc-per-node=1 runs.py start main.py" in project.runs("start", "main.py").err
    (log,) = project.root.glob("outputs/main/*/train.log")
    assert re.search(r"no checkpoint.*\| rank 0", log.read_text(), re.DOTALL)


SET_UP = """
import os, signal, torch
from torch.utils.data import DataLoader

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 1))

    def forward(self, x):
        os.environ["CALLS"] = os.environ.get("CALLS", "") + "."
        if len(os.environ["CALLS"]) == int(os.environ.get("STOP_AT", 0)):
            os.kill(os.getpid(), signal.SIGTERM)
        return {"loss": (self.net(x) - 1).square().mean()}

torch.manual_seed(0)
data = [{"x": x} for x in torch.rand(20, 3)]
loader = DataLoader(data, 4, shuffle=True)
model = Model()
"""
FRAMEWORKS = {
    "Accelerate": """
from accelerate import Accelerator
accelerator = Accelerator(gradient_accumulation_steps=2)
optimizer = torch.optim.Adam(model.parameters(), 0.1)
epochs = 3
""",
    "Lightning": """
import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

class Lit(L.LightningModule, Model):
    def training_step(self, batch):
        return Model.forward(self, **batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)

model = Lit()
""",
    "transformers": """
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint
""",
}


def recipe(name):
    page = (TEMPLATE / "docs/own-loop.md").read_text()
    code = re.search(rf"### {name}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    show = 'print("got", [weight.tolist() for weight in model.parameters()])'
    return f"{SET_UP}{FRAMEWORKS[name]}from utils import get_run\n{code}{show}"


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_frameworks_recipe_resumes_to_plain_pythons_bits(project, name):
    project.write("main.py", recipe(name))
    plain = project.start("main.py")
    start = ["runs.py", "start", "hydra.run.dir=a", "main.py"]
    stopped = project.run(*start, env={"STOP_AT": "8"}, status=128 + signal.SIGTERM)
    resumed = project.run(*start, env={"STOP_AT": "12"})  # which a new start would reach
    assert printed(resumed) == printed(plain.wait()) != []
    assert "warning: " not in resumed.err and "Trainer's loop" not in stopped.err
    assert record(project / "a")["status"] == "finished"


def test_a_trainer_without_the_recipe_is_told_at_its_first_step(project):
    fit = "L.Trainer(max_epochs=9, logger=False).fit(model, loader)"
    project.write("main.py", SET_UP + FRAMEWORKS["Lightning"] + fit)
    stopped = project.run("runs.py", "start", "main.py", env={"STOP_AT": "2"}, status=143)
    assert stopped.err.count("a Trainer's loop is not one of ours") == 1
