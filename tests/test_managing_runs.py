"""The commands that keep many runs in order: repeats, labels, filters, tidying and exporting."""

import getpass
import json
import platform
import re
import shutil
import zipfile
from pathlib import Path

import pytest

from helpers import Project, assert_same_state, contents, fit
from utils.base.errors import UserError
from utils.commands.listing import matching
from utils.records.summary import Summary


def rows_of_the_ranking(project):
    groups = json.loads(project.runs("list", "--group", "--json").out)
    return {"".join(sorted(Path(p).name for p in g["paths"])): g["settings"] for g in groups}


def test_repeats_agree_in_what_they_imported_and_in_all_that_changes_the_bits(lab):
    fit(lab, "a")
    lab.write("draft.py", "my_next_idea = 2")
    fit(lab, "b", "seed=1")
    fit(lab, "c", "seed=2", "tf32=true")
    fit(lab, "d", "seed=3", "d_token=16")
    lab.write("shapes.py", "WIDTH = 1 + 2")
    fit(lab, "e", "seed=4", "stop_at_step=6", status=143)
    lab.write("shapes.py", "WIDTH = 3")
    lab.runs("resume", "outputs/e", "--current-code", "stop_at_step=null")
    rows = rows_of_the_ranking(lab)
    assert rows.keys() == {"ab", "c", "d", "e"} and rows["d"]["d_token"] == 16
    assert rows["c"]["tf32"] and "changed on the way" in rows["e"]["origin"]
    lab.run("walk.py", "hydra.run.dir=w")
    assert "script: fit.py -> walk.py" in lab.runs("diff", "outputs/e", "w").out


def test_filters_take_globs_dates_and_tags():
    runs = [
        Summary("a", "finished", started="2026-01-30T23:00:00", settings={"name": "pilot"}),
        Summary("b", "failed", started="2026-01-31T09:00:00", settings={"name": "[x]"}, tags=["t"]),
    ]
    answers = {"name=pi*": "a", "name=[x]": "b", "name!=p?lot": "b", "tag=t": "b", "tag!=t": "a"}
    answers |= {"started>2026-01-30": "b", "started=2026-01": "ab", "started<2026-01-31 10": "ab"}
    assert {text: "".join(r.path for r in matching(runs, [text])) for text in answers} == answers
    with pytest.raises(UserError, match="give a date"):
        matching(runs, ["started>yesterday"])


def test_a_live_run_shows_its_progress_takes_labels_and_cannot_be_deleted(lab):
    live = lab.start("fit.py", "hydra.run.dir=outputs/a", env={"FAULT": "train:2:pause"})
    progress = lab / "outputs/a/.progress"
    live.until(lambda: progress.exists() and '"step": 1,' in progress.read_text())
    lab.runs("tag", "latest", "paper", "old")
    lab.runs("tag", "latest", "old", "--remove")
    lab.runs("note", "latest", "looks \x1b[31mgood")
    listed = lab.runs("list", "--filter", "tag=paper").out
    assert re.search(r'running +1 .*B +\[loss .* left\] #paper "looks \\x1b\[31mgood"', listed)
    assert "is running" in lab.refuses("runs.py", "delete", "latest", "--yes")
    (lab / "go").touch()
    live.wait()
    assert re.search("tags +paper", lab.runs("show", "latest").out) and not progress.exists()
    assert "IDENTICAL" in lab.runs("reproduce", "latest").out
    assert re.search("reproduced +IDENTICAL", lab.runs("show", "latest").out)
    lab.edit("outputs/a/metrics.jsonl", '{"step": 1, "split": "train"', '{"step": 1, "split": "x"')
    lab.runs("reproduce", "latest", status=1)
    listed = lab.runs("list").out
    assert "finished, not reproduced" in listed and "2 reproduction(s) are left out" in listed


def test_delete_and_prune_ask_first_and_touch_only_runs(lab, tmp_path):
    fit(lab, "a", "stop_at_step=7", status=143)
    lab.run("fit.py", "-m", "hydra.sweep.dir=outputs/s", "seed=0,1")
    (tmp_path / "mine.txt").write_text("kept")
    (lab / "outputs/s/1/link").symlink_to(tmp_path)
    lab.write("outputs/notes/train.log", "not a run")
    before = set(contents(lab / "outputs/a"))
    assert "or give --yes" in lab.refuses("runs.py", "prune")
    assert "Prune 3 run(s), to free" in lab.runs("prune", "--dry-run").out
    assert set(contents(lab / "outputs/a")) == before
    lab.runs("prune", "--yes")
    kept = sorted(file.name for file in lab.root.glob("outputs/a/checkpoints/step*"))
    assert kept == ["step_00000004.pt", "step_00000007.pt"]
    lab.runs("fork", "outputs/a", "--step", "4", "hydra.run.dir=outputs/fork")
    lab.runs("resume", "outputs/a")
    for run in ("a", "fork"):
        assert_same_state(lab / "outputs/s/0", lab / "outputs" / run)
    lab.run("--exec", "sh", "-c", "echo y | python runs.py delete --filter seed=1")
    assert (tmp_path / "mine.txt").exists() and not (lab / "outputs/s/1/run.json").exists()
    (lab / "outputs/s/1/link").unlink()  # the user's own, so it has stayed
    lab.runs("delete", "outputs", "--yes")
    assert [path.name for path in (lab / "outputs").iterdir()] == ["notes"]


def test_a_sweep_grows_and_reuses_finished_runs(lab):
    fit(lab, "single", "lr=0.3")
    sweep = ["fit.py", "-m", "hydra.sweep.dir=outputs/s", "skip_finished=true", "lr=0.1,0.3"]
    said = lab.run(*sweep).out
    assert "equal to outputs/single" in said and not (lab / "outputs/s/1/run.json").exists()
    assert re.search(r"\n\d +1 +finished .*lr=0.3", said)
    before = contents(lab / "outputs/s/0")
    said = lab.runs("resume", "outputs/s", "seed=1", "lr=0.2").out
    assert contents(lab / "outputs/s/0") == before and said.count("n=2") == 3
    assert len(list(lab.root.glob("outputs/s/*/run.json"))) == 5
    assert "outputs/s/1 depends on" in lab.runs("delete", "outputs/single", "--dry-run").out
    lab.write("shapes.py", "WIDTH = 4")
    assert "reused" not in lab.run(*sweep[:2], *sweep[3:]).out


def test_an_export_has_no_drafts_or_names_and_reproduces(lab, tmp_path):
    fit(lab, "a", "api_token=hunter2hunter2")
    lab.runs("export", "outputs/a", "-o", "out.zip")
    with zipfile.ZipFile(lab / "out.zip") as archive:
        names = archive.namelist()
        texts = [archive.read(name) for name in names if not name.endswith((".pt", ".png"))]
        archive.extractall(tmp_path / "elsewhere")
    assert any("shapes.py" in name for name in names) and not any("draft" in n for n in names)
    private = ["hunter2", "draft.py", str(lab.root.parent), f"/{getpass.getuser()}/"]
    patterns = [*map(re.escape, private), rf"\b{re.escape(platform.node())}\b"]
    assert [p for p in patterns if any(re.search(p.encode(), text) for text in texts)] == []
    shutil.rmtree(lab.root)
    there = Project(tmp_path / "elsewhere")
    command = re.search(r"^python (.*)", (there / "README.md").read_text(), re.MULTILINE)[1]
    assert "IDENTICAL" in there.run(*command.split(), env={"API_TOKEN": "hunter2hunter2"}).out


def test_a_killed_fork_leaves_all_of_it_or_nothing(lab):
    fit(lab, "a")
    lab.edit(
        "runs.py",
        "from utils.commands.main import main",
        "import faults\nfrom utils.commands.main import main",
    )
    fork = ["runs.py", "fork", "outputs/a", "--step", "4", "lr=0.01", "hydra.run.dir=outputs/b"]
    lab.run(*fork, env={"FAULT": "os.rename@run.json:2:SIGKILL"}, status=-9)
    assert len(json.loads(lab.runs("list", "--json").out)) == 1
    lab.run(*fork)
    assert "lr: 0.1 -> 0.01" in lab.runs("show", "outputs/b").out
