"""Scripts in the styles that people publish gain exact resume by five changed lines at most."""

import difflib
import re
from pathlib import Path

import pytest

from helpers import REPO, TEMPLATE, assert_same_state, record, torchrun

PLAIN = Path(__file__).with_name("plain_scripts")
STATE = "model=model, optimizer=optimizer"
LOOPS = {  # what each `for` goes through, and what it must track
    "classifier": {"range(args.epochs)": "model=model, adam=adam, decay=decay"},
    "vae": {"range(args.epochs)": STATE},
    "finetune": {"range(args.epochs)": STATE},
    "pinn": {"range(2)": "net=net, adam=adam", "range(8)": "net=net, lbfgs=lbfgs"},
    "ddp": {"range(4)": STATE},
}
KILLER = """
import builtins, multiprocessing, os, runpy, signal, sys, time
import torch

where, left = sys.argv[1], [int(sys.argv[2])]

def reach(point):
    left[0] -= point == where
    if left[0] == 0:
        time.sleep(0.5)  # so that the checkpoint under way is written
        os.kill(os.getpid(), signal.SIGKILL)

def forward(module, *_):
    if isinstance(module, torch.nn.Sequential) and not module.training:
        reach("validation")

def backward(*args, original=torch.Tensor.backward):
    reach("batch")
    original(*args)

def say(*words, original=print, **options):
    original(*words, **options)
    reach("epoch" if str(words[:1]).startswith("('Epoch") else None)

multiprocessing.set_start_method("fork", force=True)  # not the tests' own fork server
torch.nn.modules.module.register_module_forward_hook(forward)
torch.Tensor.backward, builtins.print, sys.argv = backward, say, sys.argv[3:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def brought_in(name):
    """The plain script, with its import, its loader and its loops changed."""
    text = (PLAIN / f"{name}.py").read_text()
    last_import = [*re.finditer(r"^(import|from) .*\n", text, re.MULTILINE)][-1]
    text = f"{text[: last_import.end()]}\nfrom utils import get_run\n{text[last_import.end() :]}"
    text = re.sub(r"\b(loader|batches) = (.*DataLoader.*)", r"\1 = get_run().loader(\2)", text)
    for numbers, state in LOOPS[name].items():
        text = text.replace(f" in {numbers}:", f" in get_run().epochs({numbers}, {state}):")
    return text


def changed_lines(before, after):
    lines = difflib.ndiff(before.splitlines(), after.splitlines())
    return [line[2:] for line in lines if line[0] == "+" and line[2:]]


@pytest.mark.parametrize("name", LOOPS)
def test_it_is_killed_three_times_and_ends_on_the_same_bits(project, name):
    plain, changed = (PLAIN / f"{name}.py").read_text(), brought_in(name)
    assert "utils." not in plain.replace("torch.utils.", "").replace("nn.utils.", "")
    assert 3 <= len(changed_lines(plain, changed)) <= 5
    project.write("main.py", changed)
    project.write("killer.py", KILLER)

    def start(folder, *kill):
        words = ["runs.py", "start", f"hydra.run.dir={folder}", "checkpoint.every_steps=1"]
        words += ["main.py", *(["--epochs", "4"] if name == "classifier" else [])]
        script, *args = ["killer.py", *(kill or ["nowhere", "1"]), *words]
        if name == "ddp":
            return torchrun(project, 2, *args, script=script).wait(None if kill else 0)
        return project.run(script, *args, status=-9 if kill else 0)

    straight = start("straight")
    outputs = [
        start("run", *kill) for kill in (("batch", "18"), ("epoch", "2"), ("validation", "1"))
    ]
    outputs.append(start("run"))
    assert_same_state(project / "straight", project / "run")
    attempts = record(project / "run")["attempts"]
    assert attempts[1]["start_step"] == 17 < attempts[2]["start_step"] <= attempts[3]["start_step"]
    assert not any("warning" in output.text for output in [straight, *outputs])
    printed = [re.findall(r"^(?:Epoch|Done|Adam).*", x.out, re.M) for x in (straight, *outputs)]
    assert {*printed[0]} == {line for lines in printed[1:] for line in lines}


def test_the_example_and_the_docs_show_the_classifiers_change():
    added = changed_lines(
        (PLAIN / "classifier.py").read_text(), (TEMPLATE / "examples/classifier.py").read_text()
    )
    own = [line.strip() for line in added if "get_run" in line and "`" not in line]
    assert len(own) == 3
    for page in (REPO / "README.md", TEMPLATE / "docs/own-loop.md"):
        diff = re.search(r"```diff\n(.*?)```", page.read_text(), re.DOTALL)[1]
        assert [line[1:].strip() for line in diff.splitlines() if line[0] == "+"] == own
