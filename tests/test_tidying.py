"""No command loses work: what `delete` and `prune` remove, where runs may lie, and `latest`."""

import itertools
import json
import os
import random
import re
import shutil
import signal
import time
from contextlib import suppress
from functools import partial, partialmethod
from pathlib import Path

import pytest

from helpers import FIT, Process, contents, fit, record
from utils.base.errors import UserError
from utils.commands.tidy import delete, prune
from utils.records.finding import is_run_or_sweep
from utils.records.written import contents_of

WRITES = """\
    (run.path / "plots/.new").mkdir(parents=True, exist_ok=True)
    (run.path / "plots/.new/a.txt").write_text("a")
    (run.path / "plots/.new").rename(run.path / "plots/final")
    (run.path / "result.txt").write_text("1")
    torch.save(encoder.state_dict(), run.path / "encoder.pt")
    with open(run.path / "shared.csv", "a") as file:
        file.write("one more row")
    sgd = """


def names(paths, folder):
    return {path.relative_to(folder).as_posix() for path in paths}


def test_a_killed_runs_files_are_told_from_the_users(lab, tmp_path):
    folder = tmp_path / "results"  # torch.save writes unseen only to a path of ASCII letters
    folder.mkdir()
    (folder / "shared.csv").write_text("there before the run")
    lab.edit("fit.py", "    sgd = ", WRITES)
    live = lab.start("fit.py", f"hydra.run.dir={folder}", env={"FAULT": "train:6:pause"})
    live.until((lab / "reached").exists)
    during = {"analysis.ipynb", "plots/mine.png", "checkpoints/paper.pt", "source/idea.py"}
    for name in during:
        (folder / name).write_text("put there while it ran")
    live.end()
    os.utime(folder / "result.txt", (time.time() + 60,) * 2)
    contents = contents_of(folder)
    assert names(contents.users, folder) == during | {"shared.csv", "result.txt"}
    assert {"encoder.pt", "plots/final/a.txt", "source/fit.py"} < names(contents.written, folder)


def listed(project, *args):
    paths = (run["path"] for run in json.loads(project.runs("list", "--json", *args).out))
    return {os.path.relpath(path, project / "outputs") for path in paths}


def test_an_empty_name_is_an_error_in_every_command(lab):
    fit(lab, "a")
    before = contents(lab / "outputs")
    commands = ["delete @ --yes", "prune @ --yes", "list @", "show @", "resume @", "tag @ x"]
    commands += ["export @ -o a.zip", "fork outputs/a hydra.run.dir=@"]
    commands = [f"runs.py {command}" for command in commands]
    commands += ["eval.py @", "fit.py hydra.run.dir=@", "fit.py -m name=@", "train.py init_from=@"]
    for command in commands:
        assert "is empty" in lab.refuses(*(word.replace("@", "") for word in command.split()))
    assert "is empty" in lab.refuses("runs.py", "delete", " ", "--yes")
    assert contents(lab / "outputs") == before


def test_no_run_starts_inside_another_and_those_that_lie_there_survive(lab):
    fit(lab, "mine", "name=mine")
    lab.run("fit.py", "name=mine")
    lab.runs("fork", "outputs/mine", "--step", "4")
    assert [name[:5] for name in sorted(listed(lab))] == ["mine", "mine_", "mine_"]
    for command in (
        "fit.py hydra.run.dir=outputs/mine/x",
        "fit.py -m hydra.sweep.dir=outputs/mine/x",
        "runs.py fork outputs/mine hydra.run.dir=outputs/mine/x",
        "fit.py hydra.run.dir=outputs",
    ):
        assert "lie inside" in lab.refuses(*command.split())
    assert not (lab / "outputs/mine/x").exists()

    fit(lab, "inner", "stop_at_step=2", status=143)
    (lab / "outputs/inner").rename(lab / "outputs/mine/inner")  # as earlier releases allowed
    assert "mine/inner" in listed(lab)
    assert "outputs/mine/inner" in lab.runs("resume", "latest", "stop_at_step=null").out
    before = contents(lab / "outputs/mine/inner")
    said = lab.runs("delete", "outputs/mine", "--yes").out
    assert "outputs/mine/inner stays" in said and "as its fork" in said
    assert os.listdir(lab / "outputs/mine") == ["inner"]
    assert contents(lab / "outputs/mine/inner") == before


def test_users_files_and_tagged_runs_stay_and_are_named(lab, tmp_path):
    failing = {"env": {"FAULT": "train:1:raise"}, "status": 1}
    lab.run("fit.py", "-m", "hydra.sweep.dir=outputs/s", "seed=0", **failing)
    lab.write("outputs/s/analysis.ipynb", "{}")
    fit(lab, "tagged", **failing)
    lab.runs("tag", "outputs/tagged", "bug")
    lab.runs("note", "outputs/tagged", "ask Ann")
    said = lab.runs("delete", "--filter", "status=failed", "--yes").out
    assert "analysis.ipynb" in said and "outputs/tagged is passed over" in said
    assert os.listdir(lab / "outputs/s") == ["analysis.ipynb"] and listed(lab) == {"tagged"}
    assert '#bug "ask Ann"' in lab.runs("delete", "--filter", "tag=bug", "--yes").out
    assert listed(lab) == set()

    lab.write("results/old/table.tex", "1 & 2")
    lab.write("results/curves.png", "mine")
    assert "holds curves.png" in lab.refuses("fit.py", "hydra.run.dir=results")
    (lab / "results/curves.png").unlink()
    lab.run("fit.py", "hydra.run.dir=results")
    lab.run("fit.py", f"hydra.run.dir={tmp_path}")  # as the project's own test does
    assert lab.runs("show", "latest").out.split()[:2] == ["run", "results"]
    assert "old/table.tex" in lab.runs("delete", "results", "--yes").out
    assert names((lab / "results").rglob("*"), lab / "results") == {"old", "old/table.tex"}


def test_runs_that_change_while_the_question_is_open_are_not_removed(lab, monkeypatch):
    fit(lab, "a")
    monkeypatch.chdir(lab.root)
    monkeypatch.setattr("builtins.input", lambda _: lab.runs("tag", "latest", "paper") and "y")
    with pytest.raises(UserError, match="changed meanwhile"):
        delete(["outputs/a"], [], yes=False, dry_run=False)
    assert listed(lab) == {"a"}


CHILD = ["init_from=outputs/parent", "freeze=[body]", "checkpoint.trainable_only=true"]


def test_a_child_outlives_the_weights_that_it_began_with(project):
    project.train("outputs/parent", "epochs=1", "checkpoint.keep=1")
    project.train("outputs/child", *CHILD, "max_steps=4", "stop_at_step=2", status=143)
    first = (project / "outputs/parent/checkpoints/best.pt").resolve()
    project.runs("resume", "outputs/parent", "epochs=3")
    assert not first.exists()
    project.runs("resume", "outputs/child", "stop_at_step=null")
    assert "has its own copy" in project.runs("delete", "outputs/parent", "--yes").out
    assert json.loads(project.run("eval.py", "outputs/child", "--json").out)["matches_record"]
    assert "IDENTICAL" in project.runs("reproduce", "outputs/child").out
    project.runs("fork", "outputs/child", "max_steps=6")


def test_what_links_and_earlier_children_need_is_kept_when_outputs_is_a_link(project, tmp_path):
    (project / "outputs").symlink_to(tmp_path)
    saving = ["checkpoint.keep=null", "checkpoint.every_steps=5"]
    project.train("outputs/parent", "epochs=1", *saving)
    project.train("outputs/child", *CHILD, "max_steps=2")
    (tmp_path / "child/checkpoints/first.pt").unlink()  # earlier releases held none
    checkpoints = tmp_path / "parent/checkpoints"
    first = (checkpoints / "best.pt").resolve()
    (project / "paper.pt").symlink_to("outputs/parent/checkpoints/step_00000005.pt")
    project.runs("resume", "outputs/parent", "epochs=2")
    said = project.runs("prune", "--yes").out
    assert f"{first.name} stays, since outputs/child needs it" in said
    assert "step_00000005.pt stays, since paper.pt needs it" in said
    assert first.exists() and not (checkpoints / "step_00000010.pt").exists()
    assert "outputs/child cannot be loaded" in project.refuses(
        "runs.py", "delete", "outputs/parent", "--yes"
    )
    project.runs("resume", "outputs/parent", "epochs=3", "checkpoint.keep=1")
    project.runs("delete", "outputs", "--yes")
    assert (project / "paper.pt").exists()
    assert names(tmp_path.rglob("*.*"), tmp_path) == {"parent/checkpoints/step_00000005.pt"}


@pytest.mark.parametrize(
    "file, line, command, cause",
    [
        ("train", "optimizer.lr: 0.5", "", "`optimizer.lr` has no effect"),
        ("train", "checkpoint.keep: 9", "-m seed=0,1", "`checkpoint.keep` has no effect"),
        ("train", "hydra.run.dir: here", "", "`hydra.run.dir` has no effect"),
        ("train", "optimizer: sgd", "", "put it in the defaults list"),
        ("train", "optimizer: {lr: 0.5}", "-m seed=0,1", "optimizer/adamw.yaml comes later"),
        ("experiment/debug", "best.metric: acc1", "experiment=debug", "`best.metric` has no"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(project, file, line, command, cause):
    with (project / f"configs/{file}.yaml").open("a") as config:
        config.write(f"\n{line}\n")
    assert cause in project.refuses("train.py", *command.split())
    assert not (project / "outputs").exists()


def test_latest_is_the_last_run_whatever_became_of_it(lab):
    fit(lab, "good")
    lab.edit("fit.py", "    sgd = ", "    1 / 0\n    sgd = ")
    fit(lab, "bad", status=1)
    assert "ZeroDivisionError" in lab.runs("resume", "latest", status=1).text
    assert "outputs/bad has no checkpoint" in lab.refuses("train.py", "init_from=latest")
    lab.run("fit.py", "-m", "hydra.sweep.dir=outputs/s", "max_steps=0", status=1)
    assert "outputs/s, is a sweep" in lab.refuses("runs.py", "show", "latest")
    (lab / "outputs/good/.run.json.spare").unlink()
    lab.write("outputs/good/run.json", "{")
    assert "damaged" in lab.refuses("runs.py", "show", "latest")


@pytest.fixture(scope="module")
def nursery(new_project):
    """A project with one real run to copy. Its snapshot is cut down, so that a copy is quick."""
    project = new_project().with_faults()
    project.write("fit.py", FIT)
    project.write("shapes.py", "WIDTH = 3")
    project.write("killable.py", "import faults, runs\nruns.main()")
    project.run("fit.py", "hydra.run.dir=seedling")
    shutil.rmtree(project / "seedling/source")
    project.write("seedling/source/configs/config.yaml", "")
    project.write("seedling/source/.snapshot.json", '{"files": {"configs/config.yaml": ""}}')
    project.write("seedling/plots/a.txt", "")
    project.write("seedling/written.jsonl", '"plots"\n"plots/a.txt"\n')
    return project


class Tree:
    """Random runs, sweeps, forks, links and users' files. It knows who owns each file."""

    def __init__(self, root, seedling, rng):
        self.owners = {}  # of all but the user's files
        self.runs = []
        self.tagged = set()
        self.links = []
        outputs = root / "outputs"
        outputs.mkdir(parents=True)
        if rng.random() < 0.3:
            outputs.symlink_to(outputs.rename(root / ".scratch"))
        self.hosts = []
        for number in range(rng.randint(2, 4)):
            folder = rng.choice([outputs, outputs / "group", *self.hosts])
            folder /= f"2026-01-0{number}_00-00-00"
            if rng.random() < 0.3:
                shutil.copytree(seedling / "source", folder / "source")
                (folder / "sweep.json").write_text('{"format": 1, "attempts": []}')
                self.claim(folder)
                self.add_run(folder / "0", seedling, rng)
                self.add_run(folder / "1", seedling, rng)
            else:
                self.add_run(folder, seedling, rng)
        for number in range(rng.randint(0, 2)):
            link = rng.choice([root, *self.hosts]) / f"paper{number}.pt"
            link.symlink_to(rng.choice(sorted(rng.choice(self.runs).glob("checkpoints/*"))))
            self.links.append(link)
        for _ in range(rng.randint(0, 4)):
            name = ["a.ipynb", "old/config.yaml", "checkpoints/x.pt", "source/x.py", "plots/b.txt"]
            file = rng.choice(self.hosts) / rng.choice(name)
            file.parent.mkdir(exist_ok=True)
            file.write_text("mine")
        self.files = {*files_under(outputs), *self.links}

    def add_run(self, folder, seedling, rng):
        shutil.copytree(seedling, folder, symlinks=True)
        data = record(folder) | {"status": rng.choice(["finished", "failed"])}
        if self.runs and rng.random() < 0.3:
            parent = rng.choice(self.runs)
            data["attempts"][0]["fork"] = {"parent": str(parent)}
            shared = "checkpoints/step_00000002.pt"
            (folder / shared).unlink()
            os.link(parent / shared, folder / shared)
        (folder / "run.json").write_text(json.dumps(data))
        if rng.random() < 0.3:
            (folder / "notes.json").write_text('{"tags": ["paper"]}')
            self.tagged.add(folder)
        self.claim(folder)
        self.runs.append(folder)

    def claim(self, folder):
        self.owners |= dict.fromkeys(files_under(folder), folder)
        self.hosts.append(folder)

    def lost(self):
        return {file for file in self.files if not os.path.lexists(file)}


def files_under(folder):
    return [Path(parent, name) for parent, _, files in os.walk(folder) for name in files]


class Killed(BaseException):
    pass


def killed_after(changes, command, monkeypatch):
    """Whether it was stopped, just before it would have removed or renamed one file more."""
    left = itertools.count(changes, -1)

    def change(path, original, *args, **kwargs):
        if next(left) <= 0:
            raise Killed
        return original(path, *args, **kwargs)

    with monkeypatch.context() as patch, suppress(Killed):
        for name in ("unlink", "replace", "rmdir"):
            patch.setattr(Path, name, partialmethod(change, getattr(Path, name)))
        command()
        return False
    return True


@pytest.mark.parametrize("seed", range(41))
def test_any_kill_loses_only_what_was_shown(nursery, tmp_path, monkeypatch, capsys, seed):
    rng = random.Random(seed)
    tree = Tree(tmp_path, nursery / "seedling", rng)
    monkeypatch.chdir(tmp_path)
    action = rng.choice([delete, delete, prune])
    place = rng.choice([tmp_path / "outputs", *tree.hosts])
    filters = rng.choice([[], [], ["status=failed"], ["seed=0"]])
    action([str(place)], filters, yes=False, dry_run=True)
    rows = re.findall(r"^\S+  +(outputs/\S+)  ", capsys.readouterr().out, re.MULTILINE)
    shown = {tmp_path / folder for folder in rows}
    assert not tree.lost() and not (filters and shown & tree.tagged)
    if not filters and action is delete:
        meant = {place, place / "0", place / "1"} if place in tree.hosts else {*tree.hosts}
        assert shown == meant & {*tree.hosts}

    command = partial(action, [str(place)], filters, yes=True, dry_run=False)
    changes = rng.randint(0, len(shown) * (30 if action is delete else 2))
    if seed % 20:
        was_killed = killed_after(changes, command, monkeypatch)
    else:
        words = [action.__name__, place, *(f"--filter={text}" for text in filters), "--yes"]
        fault = {"FAULT": "os.remove@:2:SIGKILL"}
        Process([nursery / "killable.py", *words], tmp_path, fault).wait(-signal.SIGKILL)
        was_killed = True
    assert {tree.owners.get(file) for file in tree.lost()} <= shown
    if was_killed and (action is prune or place not in tree.hosts or is_run_or_sweep(place)):
        command()

    assert {tree.owners.get(file) for file in tree.lost()} <= shown
    assert all(link.exists() for link in tree.links)
    linked = {link.resolve() for link in tree.links}
    spare = {f for f, owner in tree.owners.items() if owner in shown and f.resolve() not in linked}
    if action is prune:
        spare = {file for file in spare if re.fullmatch(r"step_0+[^48]\.pt", file.name)}
        assert tree.lost() == spare  # the best is of step 4, and the last of step 8
    else:
        assert tree.lost() >= spare and not any(map(is_run_or_sweep, shown))
