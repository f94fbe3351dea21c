import re
import sys
import zipfile
from pathlib import Path
from urllib.parse import unquote

import pytest
import tomli

from helpers import REPO, TEMPLATE, Project, commit_all, git

RENDERED = {"README.md", "LICENSE", "pyproject.toml"}
FILES = {
    "": """.gitignore LICENSE README.md eval.py predict.py pyproject.toml runs.py slurm.sbatch
        train.py""",
    "configs/": "base.yaml keys.yaml train.yaml",
    "examples/": "gan.py gan.yaml ppo.py ppo.yaml",
    "configs/data/": "digits.yaml folder.yaml idx.yaml jsonl.yaml table.yaml text.yaml tokens.yaml",
    "configs/experiment/": """debug.yaml fashion_mnist.yaml finetune_lm.yaml overfit.yaml
        shakespeare.yaml""",
    "configs/groups/": "no_decay.yaml",
    "configs/order/": "weighted.yaml",
    "docs/": """data.md exporting.md helpers.md machines.md own-loop.md recipes.md resume.md
        run.md run-folder.md scaling.md sweeps.md training.md updating.md using-a-run.md""",
    "configs/launch/": "halving.yaml joblib.yaml optuna.yaml slurm.yaml",
    "configs/model/": "cnn.yaml gpt.yaml lora.yaml mlp.yaml",
    "configs/optimizer/": "adamw.yaml muon.yaml sgd.yaml",
    "configs/scheduler/": "constant.yaml cosine.yaml wsd.yaml",
    "hydra_plugins/": "halving.py",
    "configs/task/": "classify.yaml language.yaml regress.yaml",
    "configs/tracker/": "tensorboard.yaml wandb.yaml",
    "models/": "__init__.py cnn.py gpt.py lora.py mlp.py",
    "readers/": """__init__.py complete.py data.py digits.csv.gz digits.py folder.py idx.py
        images.py jsonl.py orders.py table.py table_cells.py table_columns.py table_file.py text.py
        tokens.py windows.py baselines.py table_dates.py table_layout.py""",
    "runbook/": "report.html report.js trial.yaml",
    ".github/workflows/": "check.yml",
    "tasks/": "__init__.py classify.py language.py regress.py scores.py task.py",
    "tests/": "test_resume.py",
    "utils/": """__init__.py batches.py build.py callbacks.py checkpoint.py device.py distributed.py
        errors.py files.py gpu_monitor.py job.py memory_recorder.py meters.py model.py muon.py
        parallel.py plots.py schedules.py seed.py signals.py tensors.py text.py trackers.py
        frozen.py hints.py orders.py streams.py""",
}
MACHINERY = ("runbook", "utils/launch", "utils/records", "utils/run")
EXPECTED = {folder + name for folder, names in FILES.items() for name in names.split()}
EXPECTED |= {f"{name}/{file.name}" for name in MACHINERY for file in (TEMPLATE / name).glob("*.py")}


def listing(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_exact_files_and_code_identical_to_its_source(cookies):
    result = cookies.bake()
    assert result.project_path.name == "my_experiment"
    assert listing(result.project_path) == EXPECTED
    for name in EXPECTED - RENDERED:
        assert (result.project_path / name).read_bytes() == (TEMPLATE / name).read_bytes(), name
    for name in RENDERED:
        assert "cookiecutter" not in (result.project_path / name).read_text()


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
    project.run("--exec", sys.executable, "-m", *check.split(), env=env)


def test_imports_run_one_way_and_each_file_says_its_job():
    for file in TEMPLATE.rglob("*.py"):
        text = file.read_text()
        assert text.startswith('"""') or (file.name == "__init__.py" and not text), file
        name = file.relative_to(TEMPLATE).as_posix()
        for imported in re.findall(r"^ *(?:from|import) ([\w.]+)", text, re.MULTILINE):
            path = imported.replace(".", "/")
            if (TEMPLATE / path).is_dir() or (TEMPLATE / f"{path}.py").exists():
                assert layer(path) >= layer(name), f"{name} imports {imported}"


def test_links_in_the_docs_lead_somewhere():
    pages = [REPO / "README.md", TEMPLATE / "README.md", *REPO.glob("docs/*.md")]
    for page in [*pages, *TEMPLATE.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = (page.parent / unquote(name)).resolve() if name else page
            assert target.exists(), f"{page.name}: {name}"
            assert TEMPLATE not in page.parents or TEMPLATE in target.parents
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert not anchor or anchor in anchors, f"{page.name}: {name}#{anchor}"


def layer(path):
    """From the project's own code down to the toolbox."""
    names = ["utils/(job|callbacks)", "utils/run", "utils/launch", "utils/records", "utils"]
    return next((n for n, name in enumerate(names, 1) if re.match(name, path)), 0)


@pytest.mark.parametrize("package", ["launch", "records", "run"])
def test_each_package_maps_its_files(package):
    folder = TEMPLATE / "utils" / package
    words = re.findall(r"\w+", (folder / "__init__.py").read_text().split('"""')[1])
    assert [f.stem for f in folder.glob("[a-z]*.py") if f.stem not in words] == []


def test_unneeded_parts_can_be_deleted(project):
    patterns = "readers/t*.py readers/[fi]*.py readers/digits* models/[cg]*.py tasks/[lr]*.py"
    patterns += " examples/* readers/[jow]*.py models/lora.py hydra_plugins/*"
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
