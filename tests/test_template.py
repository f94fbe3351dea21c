import re
import zipfile
from pathlib import Path

import pytest
import tomli

from helpers import REPO, TEMPLATE, Project, broken_links, commit_all, git

RENDERED = {"README.md", "LICENSE", "pyproject.toml", "utils/records/_template.json"}
EXPECTED = set(Path(__file__).with_name("generated_files.txt").read_text().split())


def listing(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_exact_files_and_code_identical_to_its_source(cookies):
    result = cookies.bake()
    assert result.project_path.name == "my_experiment"
    assert listing(result.project_path) == EXPECTED
    for name in (name for name in EXPECTED - RENDERED if not name.startswith("docs/")):
        source = TEMPLATE / name if (TEMPLATE / name).exists() else TEMPLATE / "utils" / name
        assert (result.project_path / name).read_bytes() == source.read_bytes(), name
    for name in RENDERED:
        assert "cookiecutter." not in (result.project_path / name).read_text()


@pytest.mark.parametrize(
    "text",
    ["O'Neil \"Q\" '''x''' \"\"\"", "C:\\new\\table\\", "Zoë 研究 🚀", "$(rm x) `y` # ]\x7f"],
)
def test_awkward_answers(cookies, text):
    result = cookies.bake({"project_name": text, "description": text, "author": text})
    assert result.exception is None
    project = tomli.loads((result.project_path / "pyproject.toml").read_text())["project"]
    assert (project["description"], project["authors"]) == (text, [{"name": text}])
    assert project["name"] == result.project_path.name
    assert f"# {text}\n" in (result.project_path / "README.md").read_text()
    assert text in (result.project_path / "LICENSE").read_text()


def test_a_name_of_emoji_alone_gets_a_slug(cookies):
    assert cookies.bake({"project_name": "🚀"}).project_path.name == "experiment"


@pytest.mark.parametrize(
    ("licence", "words"),
    [
        ("MIT", "free of charge"),
        ("Apache-2.0", "Apache License"),
        ("BSD-3-Clause", "Redistribution"),
        ("Proprietary", "All rights reserved"),
    ],
)
def test_licences(cookies, licence, words):
    assert words in (cookies.bake({"license": licence}).project_path / "LICENSE").read_text()


@pytest.mark.parametrize("slug", ["my project", "é", "-x", "a'b", "x_"])
def test_a_bad_slug_is_refused(tool, tmp_path, slug):
    result = tool("cookiecutter", REPO, "--no-input", "-o", "out", f"project_slug={slug}")
    assert result.returncode != 0
    assert result.stderr.startswith(f"error: the folder name {slug!r} must be")
    assert not list((tmp_path / "out").iterdir())


def test_a_folder_with_files_is_left_alone(tool, tmp_path):
    mine = tmp_path / "my_experiment" / "outputs" / "result.txt"
    mine.parent.mkdir(parents=True)
    mine.write_text("a week's work")
    result = tool("cookiecutter", REPO, "--no-input", "--overwrite-if-exists")
    assert result.returncode != 0 and "already holds files" in result.stderr
    assert listing(tmp_path / "my_experiment") == {"outputs/result.txt"}


def test_strays_stay_out_and_next_steps_are_printed(tool, template, tmp_path):
    strays = "outputs/a/run.json outputs/x.log utils/__pycache__/a.pyc .mypy_cache/3/a.json"
    for name in [*strays.split(), ".ruff_cache/x", ".venv/pyvenv.cfg", "x.egg-info/PKG-INFO"]:
        Project(template / TEMPLATE.name).write(name, "{{ not jinja")
    result = tool("cookiecutter", template, "--no-input")
    assert listing(tmp_path / "my_experiment") == EXPECTED
    assert "pip install -e ." in result.stdout and "python train.py" in result.stdout
    assert not (tmp_path / "my_experiment" / ".git").exists()


@pytest.mark.parametrize("form", ["git+file", "zip", "gh"])
def test_other_ways_to_name_the_template(tool, template, tmp_path, form):
    with zipfile.ZipFile(tmp_path / "template.zip", "w") as archive:
        for path in [template, *template.rglob("*")]:
            archive.write(path, path.relative_to(tmp_path))
    commit_all(template)
    redirect = {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": f"url.{template.as_uri()}.insteadOf",
        "GIT_CONFIG_VALUE_0": "https://github.com/org/template.git",
        "GIT_ALLOW_PROTOCOL": "file",
    }
    source = {
        "git+file": f"git+{template.as_uri()}",
        "zip": "template.zip",
        "gh": "gh:org/template",
    }
    result = tool("cookiecutter", source[form], "--no-input", env=redirect)
    assert result.returncode == 0, result.stderr
    assert listing(tmp_path / "my_experiment") == EXPECTED


def test_cruft_brings_a_fix_into_an_edited_project(tool, template, tmp_path):
    commit_all(template)
    assert tool("cruft", "create", template, "--no-input").returncode == 0
    project, source = Project(tmp_path / "my_experiment"), Project(template / TEMPLATE.name)
    project.edit("train.py", "scheduler.step()\n", "scheduler.step()  # my edit\n")
    commit_all(project.root)
    source.edit("utils/meters.py", '"""Running averages', '"""Fixed. Running averages')
    source.edit("train.py", '"""Train, validate', '"""Fixed. Train, validate')
    git(template, "commit", "-am", "Fix")
    result = tool("cruft", "update", "--skip-apply-ask", cwd=project.root)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Fixed." in (project / "utils/meters.py").read_text()
    assert all(part in (project / "train.py").read_text() for part in ("Fixed.", "# my edit"))


@pytest.mark.parametrize("check", ["ruff check .", "ruff format --check .", "mypy", "pytest"])
def test_the_project_passes_its_own_checks(project, check):
    env = {"MYPY_CACHE_DIR": str(REPO / ".mypy_cache" / "project")}
    project.run("-m", *check.split(), env=env)


def test_links_in_the_docs_lead_somewhere():
    assert (
        broken_links([REPO / "README.md", *REPO.glob("docs/*.md"), *TEMPLATE.glob("docs/*")]) == []
    )


@pytest.mark.parametrize("package", ["launch", "records", "run", "state", "commands"])
def test_each_package_maps_its_files(package):
    folder = TEMPLATE / "utils" / package
    words = re.findall(r"\w+", (folder / "__init__.py").read_text().split('"""')[1])
    assert [f.stem for f in folder.glob("*.py") if f.stem not in [*words, "__init__"]] == []


def test_unneeded_parts_can_be_deleted(project):
    patterns = "readers/t*.py readers/[fi]*.py readers/digits* models/[cg]*.py tasks/[lr]*.py"
    patterns += " examples/* readers/[jow]*.py readers/chats.py models/lora.py"
    for pattern in patterns.split():
        for file in project.root.glob(pattern):
            file.unlink()
    project.with_faults().train("run", "experiment=noisy")
    project.run("eval.py", "run")
    assert Path(project / "run/eval/test_best/confusion.png").exists()


def test_training_needs_nothing_posix_only(project):
    """Takes away what Windows lacks and our code could reach for."""
    project.write(
        "windowsish.py",
        """
        import os, pathlib, runpy, signal, sys
        del signal.SIGUSR1, signal.SIGUSR2, os.fork
        def refuse(*args, **kwargs):
            raise OSError(1314, "A required privilege is not held")
        os.symlink = pathlib.Path.symlink_to = refuse
        sys.argv = ["train.py", "experiment=debug", "hydra.run.dir=run"]
        runpy.run_path("train.py", run_name="__main__")
        """,
    )
    project.run("windowsish.py")
    best = project / "run/checkpoints/best.pt"
    assert best.is_file() and not best.is_symlink()
