"""`runs.py start` makes a job of a script that knows nothing of us."""

import json
import signal
import sys

import pytest
import yaml
from omegaconf import OmegaConf

from helpers import assert_same_state, record, torchrun
from utils.launch import flags
from utils.launch.overrides import parse_override, prepare_arguments

MAIN = """
import argparse, os, sys, time
import torch
import counter

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("-b", "--batch-size", type=int, default=4)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--words", default=os.path.join("store", "words.txt"))
parser.add_argument("--wait", action="store_true")
args = parser.parse_args()
torch.manual_seed(args.seed)
counter.jobs += 1
print("job", counter.jobs, "seed", args.seed, open(args.words).read(), open("a.txt").read())
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.5)
for epoch in range(args.epochs):
    loss = (model(torch.randn(args.batch_size, 2)) - 1).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print("\\r\\x1b[1mframe", end="", file=sys.stderr)
    print(f"\\x1b[32mloss\\x1b[0m {loss.item()}", flush=True)
    time.sleep(60 * args.wait)
torch.save(model.state_dict(), "model.pt")
torch.load("model.pt")
sys.exit(0)
"""


@pytest.fixture
def foreign(project):
    project.write("mine/main.py", MAIN)
    project.write("mine/counter.py", "jobs = 0")
    for name in ("store/words.txt", "a.txt", "model.pt"):
        project.write(name, "text")
    return project


@pytest.fixture
def looped(foreign):
    foreign.edit("mine/main.py", "import counter\n", "import counter\nfrom utils import get_run\n")
    loop = "get_run().steps(args.epochs, model=model, optimizer=optimizer)"
    foreign.edit("mine/main.py", "range(args.epochs)", loop)
    foreign.edit(
        "mine/main.py",
        "    time.sleep(",
        '    get_run().report("val", {"err": loss})\n    time.sleep(',
    )
    return foreign


@pytest.mark.parametrize(
    "words",
    [
        ["data/", "x y", "--lr=1e-3", "-b", "007", "--use-dir", "--layers", "1", "2.50", "-3"],
        ["--tag", "a", "-v", "--tag", "b", "c", "-v", "--seed", "3", "--", "--not-a-flag"],
        ["--text", "${a}, 'é' \\", "--none", "null", "--on", "true", "--empty=", "k=v", "--3d"],
        ["--path", "~/x", "--list", "[1,2]", "--seed", "none", "--rate", "1e-05", "-x", ""],
    ],
)
def test_a_command_line_comes_back_as_it_was_typed(words):
    overrides = prepare_arguments(["start.script=m.py", *flags.as_overrides(words)], sweep=False)
    cfg = OmegaConf.create({"seed": 0})
    for key, value in map(parse_override, overrides):
        OmegaConf.update(cfg, key, value)
    plain = OmegaConf.to_container(cfg, resolve=True)
    assert flags.as_words(plain["start"]["form"], plain["args"], plain["seed"]) == words
    assert flags.as_typed(overrides) == ["start", "m.py", *words]


def test_an_untouched_script_is_recorded_and_reproduced(foreign):
    start = ["start", "hydra.run.dir=outputs/a", "mine/main.py", "--lr=1e-2", "-b", "8"]
    foreign.runs(*start)
    run = foreign / "outputs/a"
    assert (run / "command.sh").read_text().endswith("runs.py' start mine/main.py --lr=1e-2 -b 8\n")
    log = (run / "train.log").read_text()
    assert log.count("| loss ") == 3 and log.count("results in") == 1
    assert log.count("frame") == 1 and "\x1b" not in log and (run / "memory.png").exists()
    assert [*record(run)["attempts"][0]["inputs"]] == ["path a.txt", "path store/words.txt"]
    foreign.runs("start", "hydra.run.dir=outputs/b", "mine/main.py", "--lr", "0.01")
    assert "args.batch_size=8" in foreign.runs("list").out
    changes = foreign.runs("diff", run, "outputs/b").out.partition("code")[0]
    assert changes.split() == ["config", "args.batch_size:", "8", "->", "4"]
    verdict = foreign.runs("reproduce", run).out
    assert "SAME OUTPUT" in verdict and "no weights were compared" in verdict
    foreign.write("store/words.txt", "other")
    assert "the data has changed (path store/words.txt)" in foreign.runs(*start).err
    assert "now:  job 1 seed 1 other" in foreign.runs("reproduce", run, status=1).out


def test_a_stop_without_our_loop_says_that_it_starts_again(foreign):
    job = foreign.start("runs.py", "start", "hydra.run.dir=a", "mine/main.py", "--wait")
    job.until(lambda: "loss" in job.out).signal_group(signal.SIGTERM).wait(143)
    again = foreign.runs("resume", "a", "args.wait=null", status=1)
    for text in (job.err, again.err):
        assert "starts again from the beginning" in text and "get_run().epochs(" in text


def test_three_lines_give_resume_extension_and_forks(looped):
    plain = looped.run("--exec", sys.executable, "mine/main.py")
    assert plain.err.count("nothing is stored") == 1 and not (looped / "outputs").exists()
    looped.runs("start", "hydra.run.dir=a", "mine/main.py", "--epochs", "5")
    looped.runs("start", "hydra.run.dir=b", "stop_at_step=2", "mine/main.py", status=143)
    assert "args.epochs" in looped.refuses(
        "runs.py", "start", "hydra.run.dir=b", "mine/main.py", "--epochs=2"
    )
    assert looped.refuses("runs.py", "resume", "b", "--lr=0.5").endswith("fork b --lr=0.5\n")
    looped.runs("resume", "b", "--epochs", "5", "stop_at_step=null")
    assert_same_state(looped / "a", looped / "b")
    looped.runs("fork", "a", "--epochs=7", "--lr", "0.5", "hydra.run.dir=c")
    assert record(looped / "c")["step"] == 7


@pytest.mark.parametrize("launch", [[], ["launch=local"]])
def test_flags_are_swept_and_seeds_are_repeats(looped, launch):
    ours = ["-m", *launch, "hydra.sweep.dir=s", "best.metric=err"]
    seeds = (["--seed", "3,4"], []) if launch else ([], ["seed=3,4"])
    result = looped.runs("start", *ours, *seeds[1], "mine/main.py", "--lr", "0.1,1e-2", *seeds[0])
    assert "the mean of 2 runs" in result.out
    logs = "".join(file.read_text() for file in looped.root.glob("s/*/train.log"))
    assert logs.count("job 1 seed 3") == logs.count("job 1 seed 4") == 2
    assert "mine/main.py --lr 0.1,1e-2" in (looped / "s/command.sh").read_text()


def test_an_exit_from_within_the_loop_is_a_normal_end(looped):
    looped.edit("mine/main.py", "time.sleep(60 * args.wait)", "if epoch == 2: sys.exit(0)")
    looped.runs("start", "hydra.run.dir=a", "mine/main.py")
    assert (record(looped / "a")["status"], record(looped / "a")["step"]) == ("finished", 2)


def test_a_search_over_a_flag(looped):
    ours = ["-m", "launch=optuna", "hydra.sweeper.n_trials=2", "best.metric=err", "name=s"]
    assert "Winner" in looped.runs("start", *ours, "mine/main.py", "--lr", "interval(0.01,0.1)").out
    (config,) = looped.root.glob("outputs/s/*/0/config.yaml")
    assert 0.01 < yaml.safe_load(config.read_text())["args"]["lr"] < 0.1


def test_a_script_joins_and_leaves_the_process_group_itself(project):
    script = """
        import torch
        from torch.distributed import all_reduce, destroy_process_group, init_process_group
        init_process_group("gloo")
        all_reduce(total := torch.ones(1))
        print("total", int(total))
        destroy_process_group()
    """
    project.write("ddp.py", script)
    words = ["start", "hydra.run.dir=a", "ddp.py"]
    torchrun(project, 2, *words, script="runs.py", env={"PYTHONHASHSEED": ""}).wait()
    assert (project / "a/train.log").read_text().count("| total 2") == 2
    assert record(project / "a")["attempts"][0]["environment"]["PYTHONHASHSEED"] == "0"


def test_mistakes_are_named_and_help_creates_nothing(foreign):
    assert "--batch-size" in foreign.runs("start", "mine/main.py", "--help").out
    for words, message in {
        "": "name a script",
        "mine.gone": "there is no script or module",
        "gone.py": "there is no script",
        "max_steps=3 mine/main.py": "Use a flag of the script's own",
        "seed=1 mine/main.py --seed 2": "give it once",
    }.items():
        assert message in foreign.refuses("runs.py", "start", *words.split())
    assert not (foreign / "outputs").exists()
    assert "invalid float" in foreign.refuses("runs.py", "start", "mine/main.py", "--lr", "x")
    foreign.edit("mine/main.py", "exit(0)", "exit(3)")
    assert "exited with status 3" in foreign.refuses("runs.py", "start", "mine/main.py")
    assert {run["status"] for run in json.loads(foreign.runs("list", "--json").out)} == {"failed"}


def test_a_script_that_starts_its_own_job_is_refused(project):
    assert "run it with `python`" in project.refuses("runs.py", "start", "train.py")


def test_importing_get_run_loads_nothing_heavy(project):
    code = "import sys; from utils import get_run; print({'torch', 'hydra'} & {*sys.modules})"
    assert project.run("--exec", sys.executable, "-c", code).text == "set()\n"
