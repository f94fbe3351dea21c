"""`runs.py update` replaces the machinery, loses no edit, and never leaves half a project."""

import json

import pytest

from helpers import TEMPLATE, Project, commit_all, contents, generate, git

pytestmark = pytest.mark.slow
KILLER = """
import os, runpy, sys
left = [int(sys.argv.pop(1))]

def audit(event, arguments):
    is_a_change = event in ("os.rename", "os.remove", "shutil.rmtree", "ctypes.dlsym")
    if is_a_change:
        frame = sys._getframe()
        while frame and frame.f_code.co_name != "_apply":
            frame = frame.f_back
        left[0] -= frame is not None
        if left[0] == 0:
            os._exit(9)

sys.addaudithook(audit)
sys.argv[0] = "runs.py"
runpy.run_path("runs.py", run_name="__main__")
"""


@pytest.fixture
def source(template):
    commit_all(template)
    return Project(template / TEMPLATE.name)


@pytest.fixture
def mine(source, tmp_path):
    return Project(generate(source.root.parent, tmp_path / "home", starter="minimal"))


def fix(source):
    source.edit("utils/meters.py", '"""Running averages', '"""Fixed. Running averages')
    source.edit("utils/device.py", '"""Choosing', '"""Fixed. Choosing')
    source.edit("utils/checkpoint.py", '"""A folder', '"""Fixed. A folder')
    source.edit("runs.py", '"""List,', '"""Fixed. List,')
    source.write("utils/base/new.py", '"""New."""')
    (source / "utils/training/muon.py").unlink()
    git(source.root, "add", "-A")
    git(source.root, "commit", "-m", "Fix")


def texts(project):
    return {
        name: digest for name, (digest, _) in contents(project.root).items() if "pyc" not in name
    }


def test_files_are_replaced_merged_or_kept_and_runs_stay_repeats(source, mine):
    mine.train("outputs/a", "epochs=1")
    fix(source)
    assert "replaced (4)" in mine.runs("update", "--dry-run").out
    assert "Fixed" not in (mine / "utils/meters.py").read_text()
    said = mine.runs("update").out
    assert "added (1): utils/base/new.py" in said and "removed (1): utils/training/muon.py" in said
    mine.train("outputs/b", "epochs=1", "seed=1")
    assert [row["n"] for row in json.loads(mine.runs("list", "--group", "--json").out)] == [2]

    mine.edit("utils/meters.py", "def accuracy(", "# mine\ndef accuracy(")
    mine.edit("utils/device.py", "Fixed. Choosing", "Mine. Choosing")
    mine.edit("utils/job.py", '"""How a job', '"""Mine. How a job')
    mine.write("utils/extra.py", "mine = 1")
    for name in ("meters", "device"):
        source.edit(f"utils/{name}.py", '"""Fixed.', '"""Fixed again.')
    git(source.root, "commit", "-am", "Fix again")
    redirect = {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": f"url.{source.root.parent.as_uri()}.insteadOf",
    }
    redirect |= {
        "GIT_CONFIG_VALUE_0": "https://github.com/org/template.git",
        "GIT_ALLOW_PROTOCOL": "file",
    }
    said = mine.run("runs.py", "update", "gh:org/template", env=redirect).out
    assert "merged (1): utils/meters.py" in said and "by hand (1): utils/device.py" in said
    assert "has not changed it (1): utils/job.py" in said
    assert all(part in (mine / "utils/meters.py").read_text() for part in ("# mine", "Fixed again"))
    assert "Mine." in (mine / "utils/device.py").read_text() and (mine / "utils/extra.py").exists()
    assert "Fixed again" in (mine / "utils/device.py.new").read_text()
    mine.train("outputs/c", "epochs=1", "seed=2")  # an edit of the user's is other code
    assert sorted(row["n"] for row in json.loads(mine.runs("list", "--group", "--json").out)) == [
        1,
        2,
    ]


def test_a_bad_source_changes_nothing(source, mine, tmp_path):
    before = texts(mine)
    assert "there is no folder" in mine.refuses("runs.py", "update", "nowhere")
    assert "could not clone" in mine.refuses("runs.py", "update", (tmp_path / "none").as_uri())
    assert "is not this template" in mine.refuses("runs.py", "update", tmp_path)
    source.write("utils/run/loop.py", "broken(")
    assert "loop.py" in mine.refuses("runs.py", "update")
    git(source.root, "checkout", ".")
    (source / "utils/base/text.py").unlink()
    assert "would not start" in mine.refuses("runs.py", "update")
    assert texts(mine) == before


def test_a_kill_at_any_change_leaves_a_whole_project(source, mine):
    fix(source)
    mine.write("killer.py", KILLER)
    seen = set()
    for moment in range(1, 99):
        result = mine.run("killer.py", moment, "update", status=...)
        fixed = {
            "Fixed" in (mine / f"utils/{name}.py").read_text() for name in ("meters", "device")
        }
        assert len(fixed) == 1 and mine.runs("list").out == "no runs\n"
        seen |= fixed
        if "is up" in result.out:
            break
    assert seen == {False, True} and "edited" not in result.out and moment > 3
    assert "Fixed" in (mine / "runs.py").read_text()
