"""A script's files belong to its run, and a resume is exact or stops. With real processes."""

import os
import shlex
import signal
import textwrap
import time
import zipfile

import pytest
import torch
from matplotlib import pyplot

from helpers import record
from in_process import attempt, files_of

MAIN = """
import argparse, json, os, pathlib, time
import torch
from utils import get_run

parser = argparse.ArgumentParser()
parser.add_argument("--rounds", type=int, default=6)
parser.add_argument("--width", type=int, default=2)
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--out", default="found")
args = parser.parse_args()


def main():
    os.makedirs(args.out, exist_ok=True)
    scale = float(pathlib.Path("../data/scale.txt").read_text())
    torch.manual_seed(0)
    model = torch.nn.Linear(args.width, 1)
    sgd = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9)
    first = count = 0
    if os.path.exists(f"{args.out}/last.pt"):
        saved = torch.load(f"{args.out}/last.pt")
        model.load_state_dict(saved["model"])
        first = saved["round"] + 1
    table = open(f"{args.out}/table.csv", "w")
    print("count,loss,seconds", file=table)
    for turn in get_run().steps(range(first, args.rounds), model=model):
        began = time.time()
        loss = (model(torch.rand(4, args.width)) - scale).square().mean()
        loss.backward()
        sgd.step()
        sgd.zero_grad()
        count += 1
        print(count, loss.item(), time.time() - began, sep=",", file=table)
        torch.save({"model": model.state_dict(), "round": turn}, f"{args.out}/last.pt")
        if os.environ.get("SLEEP_AT") == str(turn):
            print("asleep", flush=True)
            time.sleep(600)
        if os.environ.get("SIGNAL_AT") == str(turn):
            os.kill(os.getpid(), 15)
    table.close()
    pathlib.Path(args.out, "result.json").write_text(json.dumps([args.lr, count, loss.item()]))


main()
"""
KILL = {"KILL_AT_STEP": "5"}


@pytest.fixture
def lab(project):
    """Its commands are given in lab/, beside data/."""
    project.write("main.py", MAIN)
    project.write("data/scale.txt", "2")
    (project / "lab").mkdir()
    return type(project)(project / "lab")


def start(lab, *words, run="a", **options):
    ours = ["checkpoint.every_steps=3", f"hydra.run.dir=../outputs/{run}"]
    return lab.run("../runs.py", "start", *ours, "../main.py", *words, **options)


def runs(lab, command, *words, run="a", status=0):
    return lab.run("../runs.py", command, f"../outputs/{run}", *words, status=status)


def results(folder):
    """Without the table's times."""
    rows = [line.rpartition(",")[0] for line in (folder / "table.csv").read_text().splitlines()]
    return rows, (folder / "result.json").read_text()


def snapshot_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_after_a_kill_the_files_are_those_of_a_straight_run(lab):
    start(lab, "--out", "straight", run="straight")
    start(lab, env=KILL, status=-signal.SIGKILL)
    assert "the resume is checked: step 4" in runs(lab, "resume").out
    assert results(lab / "found") == results(lab / "straight")
    assert results(lab / "../outputs/a/files/found") == results(lab / "straight")
    assert "files/found/last.pt (" in runs(lab, "show").out
    runs(lab, "export", "-o", "a.zip")
    names = zipfile.ZipFile(lab / "a.zip").namelist()
    assert sum(name.endswith(("found/last.pt", "found/table.csv")) for name in names) == 2
    runs(lab, "delete", "--yes")
    assert not (lab / "../outputs/a").exists() and (lab / "found/last.pt").exists()


def test_a_reproduction_compares_the_files_and_changes_none_of_the_users(lab):
    start(lab)
    (lab / "found/result.json").write_text("mine")
    before = snapshot_of(lab.root)
    assert "own files agree, apart from times: found/table.csv" in runs(lab, "reproduce").out
    assert snapshot_of(lab.root) == before
    kept = lab / "../outputs/a/files/found/result.json"
    kept.unlink()
    kept.write_text("[0.1, 6, 0.0]")
    assert "the file found/result.json differs at line 1" in runs(lab, "reproduce", status=1).out


@pytest.mark.parametrize("launch", [[], ["launch=local", "hydra.launcher.n_jobs=2"]])
def test_each_job_of_a_sweep_keeps_its_own_and_reads_no_others(lab, launch):
    (lab / "found").mkdir()
    sweep = ["hydra.sweep.dir=../outputs/s", *launch, "-m", "../main.py", "--lr", "0.1,0.2"]
    lab.run("../runs.py", "start", *sweep)
    assert not any((lab / "found").iterdir())
    assert not [path for path in (lab / "../outputs/s").rglob("*") if ".work" in path.parts]
    start(lab, "--lr", "0.2")
    assert results(lab / "../outputs/s/1/files/found") == results(lab / "found")
    assert results(lab / "../outputs/s/0/files/found")[1].startswith("[0.1, 6,")


def test_a_job_stops_before_it_takes_anothers_file_by_an_absolute_path(lab, tmp_path):
    sweep = ["hydra.sweep.dir=../outputs/s", "-m", "../main.py", "--lr", "0.1,0.2"]
    message = lab.refuses("../runs.py", "start", *sweep, "--out", tmp_path / "shared")
    assert "would read another job's file" in message
    assert results(tmp_path / "shared")[1].startswith("[0.1, 6,")


def test_a_fork_starts_with_its_parents_files_and_leaves_them_alone(lab):
    start(lab)
    before = snapshot_of(lab.root)
    runs(lab, "fork", "--step", "3", "hydra.run.dir=../outputs/b", "--lr", "0.2")
    assert snapshot_of(lab.root) == before
    rows, result = results(lab / "../outputs/b/files/found")
    assert rows[:5] == results(lab / "found")[0][:5] != rows[:7] and result.startswith("[0.2, 6,")
    assert "IDENTICAL" in runs(lab, "reproduce", run="b").out


def test_any_count_that_lengthens_the_loop_extends_the_run_and_no_other(lab):
    start(lab)
    before = snapshot_of(lab.root)
    refusal = runs(lab, "resume", "--width", "3", status=1).err
    assert "a different experiment (args.width: 2 -> 3)" in refusal and " fork " in refusal
    assert snapshot_of(lab.root) == before
    assert record(lab / "../outputs/a")["status"] == "finished"
    (lab / "found/table.csv").write_text("of another run")
    assert "found/table.csv was changed after the stop" in runs(lab, "resume", "--rounds", "9").err
    (aside,) = (lab / "../outputs/a").glob("files/set_aside/*/*")
    start(lab, "--rounds", "9", "--out", "straight", run="straight")
    assert results(lab / "found") == results(lab / "straight")
    assert aside.read_text() == "of another run"


def test_changed_data_stops_a_resume_and_inexact_marks_it(lab):
    start(lab, env=KILL, status=-signal.SIGKILL)
    (lab / "../data/scale.txt").write_text("3")
    before = snapshot_of(lab / "..")
    message = runs(lab, "resume", status=1).err
    assert "the data has changed (path ../data/scale.txt)" in message and "Traceback" not in message
    assert snapshot_of(lab / "..") == before
    lab.run(*shlex.split(message.splitlines()[-1])[1:])
    assert "finished, inexact" in runs(lab, "list").out


def test_the_same_command_after_an_edit_keeps_the_runs_code(lab, project):
    start(lab, "--out", "straight", run="straight")
    for name in "ab":
        start(lab, "--out", name, run=name, env=KILL, status=-signal.SIGKILL)
    project.edit("main.py", "def main", "def train")
    project.edit("main.py", "\nmain()", "\ntrain()")
    project.edit("main.py", "count += 1", "count += 10")
    assert "edited (main.py), so" in start(lab, "--out", "a").err
    assert results(lab / "a") == results(lab / "straight")
    runs(lab, "resume", "--current-code", run="b")
    assert results(lab / "b")[1].startswith("[0.1, 33,")
    assert "inexact" not in runs(lab, "list").out
    assert "main.py was edited" in runs(lab, "show", run="b").out


@pytest.mark.parametrize("second", [None, signal.SIGTERM], ids=["deadline", "second signal"])
def test_the_step_after_a_signal_is_given_up(lab, project, second):
    seconds = "1" if second is None else "500"
    project.edit("utils/run/clock.py", "WITNESS_SECONDS = 10", f"WITNESS_SECONDS = {seconds}")
    words = ["../runs.py", "start", "hydra.run.dir=../outputs/a", "../main.py"]
    process = lab.start(*words, env={"SIGNAL_AT": "2", "SLEEP_AT": "3"})
    process.until(lambda: "asleep" in process.out)
    assert (lab / "../outputs/a/checkpoints/step_00000003.pt").exists()
    if second:
        time.sleep(0.5)
        os.kill(process.pid, second)
    assert "stopped by SIGTERM at step 3" in process.wait(143).err
    assert "was not checked" in runs(lab, "resume").out


def test_what_the_set_up_downloads_stays_and_is_not_copied(project):
    project.write(
        "main.py",
        """
        import os, torch
        from utils import get_run

        if not os.path.exists("corpus/text.bin"):
            print("downloading")
            os.makedirs("corpus")
            with open("corpus/text.bin", "wb") as file:
                file.write(bytes(2 << 20))
        weight = torch.zeros(1)
        for step in get_run().steps(4, weight=weight):
            with open("all.log", "a") as file:
                print("a", step, file=file)
    """,
    )
    project.runs("start", "hydra.run.dir=outputs/a", "stop_at_step=2", "main.py", status=143)
    with (project / "all.log").open("a") as file:
        print("another run", file=file)
    assert "downloading" not in project.runs("resume", "outputs/a", "stop_at_step=null").out
    assert max(file.stat().st_size for file in (project / "outputs/a").rglob("*")) < 1 << 20
    assert "another run" in (project / "all.log").read_text()


LINKS = """
import os, torch
from utils import get_run

model = torch.nn.Linear(1, 1)
for step in get_run().steps(8, model=model):
    os.makedirs(f"found/{step}")
    torch.save(step, f"found/{step}/m.pt")
    if os.path.islink("found/newest"):
        os.remove("found/newest")
    os.symlink(str(step), "found/newest")
    os.symlink(str(step), "found/staged")
    os.replace("found/staged", "found/swapped")
"""


def test_links_to_folders_stay_links_in_a_resume_and_a_fork(lab):
    lab.write("../main.py", LINKS)
    start(lab, env=KILL, status=-signal.SIGKILL)
    runs(lab, "resume")
    runs(lab, "fork", "--step", "6", "hydra.run.dir=../outputs/b")
    for folder in (lab / "found", lab / "../outputs/b/files/found"):
        assert [os.readlink(folder / name) for name in ("newest", "swapped")] == ["8", "8"]
        steps = [torch.load(folder / f"{step}/m.pt") for step in range(1, 9)]
        assert steps == [*range(1, 9)]
    runs(lab, "delete", "--yes", run="b")
    assert not (lab / "../outputs/b").exists()


def test_a_link_to_an_absolute_path_stays_one_in_a_resume(lab):
    lab.write(
        "../main.py", LINKS.replace("symlink(str(step)", 'symlink(f"{os.getcwd()}/found/{step}"')
    )
    start(lab, env=KILL, status=-signal.SIGKILL)
    runs(lab, "resume")
    assert (lab / "found/newest").readlink() == lab / "found/8"


FIGURES = {
    "pyplot's own": ("", "plt.scatter(step, step**2)"),
    "axes from before": (
        "fig, axes = plt.subplots(1, 2, sharex=True)",
        "axes[step % 2].plot([step, 9], label=str(step)); axes[1].legend()",
    ),
    "a line that grows": (
        "(line,) = plt.plot([], []); plt.axis([0, 9, 0, 9])",
        "line.set_data([*line.get_xdata(), step], [*line.get_ydata(), step % 3])",
    ),
    "a new one at each step": ("", "plt.figure(); plt.plot([step, 1])"),
}


@pytest.mark.parametrize("style", FIGURES)
def test_a_figure_keeps_what_was_drawn_before_a_kill(tmp_path, style):
    before, inside = FIGURES[style]
    text = f"""
        import matplotlib.pyplot as plt
        {before}
        for step in run.steps(6):
            reach()
            {inside}
        plt.savefig("curve.png")
        """
    text = textwrap.dedent(text)
    outcomes = []
    for name, kill_at in (("a", None), ("b", 5), ("b", None)):
        outcomes.append(attempt(text, tmp_path / name, kill_at, checkpoint={"every_steps": 2}))
        pyplot.close("all")
    assert outcomes[2].start_step == 4 and not outcomes[1].warnings
    assert files_of(outcomes[0]) == files_of(outcomes[2]) != []
