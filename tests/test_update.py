"""`runs.py update` changes only the template's files, loses no edit, and can always be finished."""

import json
import os
import shlex
import shutil

import pytest

from helpers import TEMPLATE, Project, commit_all, contents, generate, git
from utils.commands.update import update
from utils.records.migrate import UNLISTED_IN_VERSION_1
from utils.records.template_files import RECORD, marks_of

pytestmark = pytest.mark.slow
KILLER = """
import os, runpy, sys
left = [int(sys.argv.pop(1))]

def audit(event, arguments):
    if event in ("os.rename", "os.remove") and "utils" in str(arguments[0]):
        left[0] -= os.path.exists(arguments[0]) and str(arguments[0]).startswith(os.getcwd())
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


@pytest.fixture
def updating(source, mine, capsys):
    """Updates `mine` in this process, and returns what was printed."""

    def run(origin=str(source.root.parent)):
        update(origin, mine.root, dry_run=False, yes=True)
        return capsys.readouterr().out

    return run


def fix(source):
    source.edit("utils/meters.py", '"""Running averages', '"""Fixed. Running averages')
    source.edit("utils/device.py", '"""Choosing', '"""Fixed. Choosing')
    source.edit("runs.py", '"""List,', '"""Fixed. List,')
    source.edit("eval.py", '"""Score', '"""Fixed. Score')
    source.write("utils/base/new.py", '"""New."""')
    (source / "utils/training/muon.py").unlink()
    commit_all(source.root.parent)


def texts(project):
    files = contents(project.root).items()
    return {name: digest for name, (digest, _) in files if "pyc" not in name}


def redirect(url, folder):
    """The environment in which git takes this folder for that URL."""
    return {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": f"url.{folder.as_uri()}.insteadOf",
        "GIT_CONFIG_VALUE_0": url,
        "GIT_ALLOW_PROTOCOL": "file",
    }


def test_it_shows_the_new_steps_and_asks_and_runs_stay_repeats(source, mine):
    mine.train("outputs/a", "epochs=1")
    assert "Upgrade steps" not in mine.runs("update").out  # it was generated as the newest version
    fix(source)
    with (source.root.parent / "CHANGELOG.md").open("a") as changelog:
        changelog.write("\n## Version 99\n### Upgrade steps\nRename it.\n### Gains\nSpeed.\n")
    before = texts(mine)
    said = mine.runs("update", "--dry-run").out
    assert said.startswith("Upgrade steps for version 99:\n\nRename it.\n\nadded (1)")
    assert "replaced (3)" in said and "removed (1): utils/training/muon.py" in said
    assert "give --yes" in mine.refuses("runs.py", "update")
    assert texts(mine) == before

    mine.runs("update", "--yes")
    assert "Fixed" in (mine / "runs.py").read_text() and not (mine / "eval.py").exists()
    assert mine.runs("update").out == f"utils/ is up to date with {source.root.parent}\n"
    mine.train("outputs/b", "epochs=1", "seed=1")
    mine.edit("utils/meters.py", "def accuracy(", "# mine\ndef accuracy(")
    mine.train("outputs/c", "epochs=1", "seed=2")  # an edit of the user's is other code
    rows = json.loads(mine.runs("list", "--group", "--json").out)
    assert sorted(row["n"] for row in rows) == [1, 2]


def test_edits_are_merged_or_kept(source, mine, updating):
    mine.edit("utils/meters.py", "def accuracy(", "# mine\ndef accuracy(")
    mine.edit("utils/device.py", '"""Choosing', '"""Mine. Choosing')
    for name in ("utils/checkpoint.py", "utils/training/muon.py"):
        mine.write(name, "mine = 1")
    fix(source)
    said = updating()
    assert "merged (1): utils/meters.py" in said and "delete it (1): utils/device.py.new" in said
    assert "has not changed it (1): utils/checkpoint.py" in said
    assert "no longer uses it (1): utils/training/muon.py" in said
    assert all(part in (mine / "utils/meters.py").read_text() for part in ("# mine", "Fixed"))
    assert (mine / "utils/training/muon.py").read_text() == "mine = 1"
    assert "Mine." in (mine / "utils/device.py").read_text()
    assert "Fixed" in (mine / "utils/device.py.new").read_text()

    (mine / "utils/device.py.new").unlink()  # which says that it has been merged by hand
    assert ".new" not in updating() and "Mine." in (mine / "utils/device.py").read_text()


@pytest.mark.parametrize("way_out", ["take theirs", "undo mine"])
def test_no_stale_copy_stays(source, mine, updating, way_out):
    mine.edit("utils/device.py", '"""Choosing', '"""Mine. Choosing')
    fix(source)
    updating()
    if way_out == "take theirs":
        shutil.copy(mine / "utils/device.py.new", mine / "utils/device.py")
    else:
        mine.edit("utils/device.py", "Mine. Choosing", "Choosing")
    source.edit("utils/device.py", "Fixed.", "Fixed again.")
    updating()
    assert "Fixed again" in (mine / "utils/device.py").read_text()
    assert not (mine / "utils/device.py.new").exists()


def test_additions_and_modes_stay_as_they_are(source, mine, updating, tmp_path):
    elsewhere = Project(tmp_path / "elsewhere")
    (mine / "utils/linked.py").symlink_to(elsewhere.write("shared.py", "x = 1"))
    (mine / "utils/linked").symlink_to(elsewhere.root)
    mine.write("utils/training/tool.sh", "true").chmod(0o700)
    mine.write("utils/nested/a.py", "a = 1")
    commit_all(mine / "utils/nested")
    (mine / "utils/meters.py").chmod(0o600)
    added = [mine / f"utils/{name}" for name in ("linked.py", "linked", "training/tool.sh")]
    added += (mine / "utils/nested").rglob("*")

    def states():
        return [(s.st_ino, s.st_mode, s.st_mtime_ns) for s in map(os.lstat, added)]

    before = states()
    fix(source)
    shutil.rmtree(source / "utils/configs/tracker")
    updating()
    assert states() == before and not (mine / "utils/configs/tracker").exists()
    assert (mine / "utils/meters.py").stat().st_mode & 0o777 == 0o600


def test_a_project_of_version_1_has_scripts_that_its_record_leaves_out(mine, updating, monkeypatch):

    record = json.loads((mine / "utils" / RECORD).read_text())
    del record["version"]
    mine.write(f"utils/{RECORD}", json.dumps(record))
    mine.write("eval.py", "old = 1")
    monkeypatch.setitem(UNLISTED_IN_VERSION_1, "eval.py", [marks_of(b"old = 1")])
    said = updating()
    assert "Upgrade steps for version 2" in said and "replaced (1): eval.py" in said


def test_no_credential_is_stored_or_shown(template, source, tool, tmp_path):
    url = "https://me:hunter2@example.invalid/template.git"
    env = redirect(url, template)
    assert tool("cookiecutter", url, "--no-input", env=env).returncode == 0
    project = Project(tmp_path / "my_experiment")
    record = project / "utils" / RECORD
    assert json.loads(record.read_text())["origin"] == "https://example.invalid/template.git"
    fix(source)
    said = project.run("runs.py", "update", url, "--yes", env=env).text
    said += project.run("runs.py", "update", f"{url}/none", env=env, status=1).text
    assert "is updated" in said and "could not clone" in said
    assert "hunter2" not in said + record.read_text()
    env = redirect("https://github.com/org/template.git", template)
    assert "is up to date" in project.run("runs.py", "update", "gh:org/template", env=env).out


def test_a_refusal_changes_nothing(source, mine, tmp_path):
    before = texts(mine)
    assert "there is no folder" in mine.refuses("runs.py", "update", "nowhere")
    assert "is not this template" in mine.refuses("runs.py", "update", tmp_path)
    assert "has no utils/" in mine.refuses("runs.py", "update", "--project", tmp_path)
    source.write("utils/training/muon.py", "broken(")
    assert "muon.py" in mine.refuses("runs.py", "update", "--yes")
    git(source.root, "checkout", ".")
    (source / "utils/base/errors.py").unlink()
    assert "would not start" in mine.refuses("runs.py", "update", "--yes")
    git(source.root, "checkout", ".")
    fix(source)
    (mine / "utils/meters.py").rename(tmp_path / "shared.py")
    (mine / "utils/meters.py").symlink_to(tmp_path / "shared.py")
    assert "it is a link" in mine.refuses("runs.py", "update", "--yes")
    assert texts(mine) == before


def test_the_printed_command_finishes_an_update_that_was_killed(source, mine, tmp_path):
    # With only one of these two changes, the project's own runs.py does not start.
    source.edit("utils/base/errors.py", "class UserError", "import os.path as new\nclass UserError")
    with (source / "utils/__init__.py").open("a") as file:
        file.write("from .base.errors import new\n")
    (source / "utils/training/muon.py").unlink()
    mine.write("killer.py", KILLER)
    finished = Project(shutil.copytree(mine.root, tmp_path / "finished"))
    finished.runs("update", "--yes")
    for moment in (1, 2, 3, 4):  # before each of the two files, the removal and the record
        project = Project(shutil.copytree(mine.root, tmp_path / str(moment)))
        said = project.run("killer.py", moment, "update", "--yes", status=9).out
        project.runs("--help", status=1 if moment == 2 else 0)
        project.run(*shlex.split(said.splitlines()[-1])[1:], "--yes")
        assert texts(project) == texts(finished)
