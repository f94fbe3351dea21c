"""The API is what the manual shows: today's, and the latest release's less what was removed.

A name is removed by a line "- `name`, `other`: what to do" under `### Removed` in CHANGELOG.md.
"""

import argparse
import ast
import pkgutil
import re
import runpy
import shutil
from pathlib import Path

import pytest
import yaml

from helpers import ARCHIVES, LATEST_RELEASE, REPO, TEMPLATE
from utils.commands.load_run import LoadedRun
from utils.commands.main import make_parser
from utils.records.settings import flatten
from utils.run import Run

OURS = r"(?:utils|runs|readers|tasks|models|parts)\b"
USERS_FILES = ["train.py", "parts.py", "tasks/*.py", "readers/*.py", "models/*.py", "examples/*.py"]


@pytest.fixture(scope="module", params=["today", LATEST_RELEASE])
def source(request, tmp_path_factory):
    """The project's folder in that version of the template."""
    if request.param == "today":
        return TEMPLATE
    folder = tmp_path_factory.mktemp("manual")
    shutil.unpack_archive(ARCHIVES[request.param], folder)
    return folder / TEMPLATE.name


@pytest.fixture(scope="module")
def manual(source):
    pages = [*source.glob("*.md"), *source.glob("docs/*.md")]
    return "\n".join(page.read_text() for page in pages)


@pytest.fixture(scope="module")
def removed(source):
    if source == TEMPLATE:
        return set()
    changelog = (REPO / "CHANGELOG.md").read_text()
    sections = re.findall(r"^### Removed\n(.*?)(?=^#|\Z)", changelog, re.M | re.S)
    starts = re.findall(r"^- (.*?`):", "".join(sections), re.M | re.S)
    return set(re.findall(r"`([^`]+)`", " ".join(starts)))


def exists(dotted_name):
    try:
        pkgutil.resolve_name(dotted_name)
    except (ImportError, AttributeError):
        return False
    return True


def test_the_names_in_the_manual_exist(manual, removed):
    names = set(re.findall(r"(?<![\w./])(utils(?:\.\w+)+)", manual)) - {"utils.py"}
    for module, imported in re.findall(rf"^\+?from ({OURS}[\w.]*) import (.+)", manual, re.M):
        names |= {f"{module}.{name}" for name in imported.split(", ")}
    own_modules = {name.replace("/", ".") for name in re.findall(r"`(\w+/\w+)\.py`:", manual)}
    names = {name for name in names if name.rpartition(".")[0] not in own_modules}
    assert {"utils.get_run", "runs.load_run", "utils.training.parallel"} <= names
    assert [name for name in sorted(names - removed) if not exists(name)] == []


def test_the_classic_helpers_exist(source, removed):
    found = set()
    for section in (source / "docs/helpers.md").read_text().split("\n## ")[1:]:
        modules = re.findall(r"`([\w.]+)`", section.partition("\n")[0])
        first_cells = " ".join(re.findall(r"^\| (`.*?`) \|", section, re.M))
        for name in set(re.findall(r"`(\w+)\(", first_cells)) - removed:
            assert any(exists(f"{module}.{name}") for module in modules), name
            found.add(name)
    assert {"AverageMeter", "make_symlink", "move_to_cuda", "get_rank"} <= found


def test_what_the_users_files_import_exists(source, removed):
    """An update leaves these files as they are."""
    names = set()
    for file in (file for pattern in USERS_FILES for file in source.glob(pattern)):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "utils":
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    assert "utils.run.Run" in names
    assert [name for name in sorted(names - removed) if not exists(name)] == []


def test_what_the_manual_calls_on_a_run_exists(manual, removed):
    names = set(re.findall(r"(?<![\w./-])(?:get_run\(\)|run)\.([a-z_]+)", manual))
    names -= {"json", "place", "variables"}  # a file, and two entries of a checkpoint
    assert {"steps", "restore_best", "load_into"} <= names
    assigned = re.findall(r"self\.(\w+)", Path(Run.__init__.__code__.co_filename).read_text())
    known = {*dir(Run), *assigned, *dir(LoadedRun), *LoadedRun.__annotations__}
    assert sorted({f"run.{name}" for name in names - known} - removed) == []


def test_the_commands_and_flags_in_the_manual_exist(manual, removed):
    actions = make_parser()._actions
    (commands,) = (a.choices for a in actions if isinstance(a, argparse._SubParsersAction))
    shown = re.findall(r"runs\.py ([a-z]+)([^`#\n]*)", manual)
    table = manual.partition("| `start SCRIPT")[2].partition("\n\n")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?`) \|", table, re.M))
    shown += re.findall(r"`([a-z]+)([^`]*)`", first_cells)
    assert {"list", "export", "doctor"} <= {command for command, _ in shown}
    missing = set()
    for command, rest in shown:
        if command not in commands:
            missing.add(f"runs.py {command}")
        elif command not in ("start", "check", "resume", "fork"):  # these pass a script's flags on
            flags = set(re.findall(r"(?<![\w-])--[a-z-]+", rest))
            flags -= {*commands[command]._option_string_actions}
            missing |= {f"runs.py {command} {flag}" for flag in flags}
    assert sorted(missing - removed) == []


@pytest.mark.parametrize("script", ["eval.py", "predict.py"])
def test_the_flags_of_eval_and_predict_exist(manual, removed, script, monkeypatch, capsys):
    lines = re.findall(rf"{script} ([^`#\n]*)", manual)
    flags = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(lines)))
    monkeypatch.setattr("sys.argv", [script, "--help"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(TEMPLATE / script), run_name="__main__")
    known = set(re.findall(r"--?[\w-]+", capsys.readouterr().out))
    assert flags and sorted({f"{script} {flag}" for flag in flags - known} - removed) == []


def settings_in(source):
    """Each key of the configs, and each group's choices as group=choice."""
    found = set()
    for folder in (source / "configs", source / "utils/configs"):
        for file in folder.rglob("*.yaml"):
            settings = yaml.safe_load(file.read_text())
            if file.parent != folder:
                found |= {file.parent.name, f"{file.parent.name}={file.stem}"}
            if file.name != "keys.yaml":
                is_global = file.parent == folder or "@package _global_" in file.read_text()
                found |= {*flatten(settings, "" if is_global else f"{file.parent.name}.")}
    return found


def test_the_settings_in_the_manual_exist(source, manual, removed):
    """The manual's own scripts and configs have further settings, which they declare there."""
    today = settings_in(TEMPLATE)
    words = {*re.findall(r"[\w.]*\w", manual), *re.findall(r"\w+=\w+", manual)}
    shown = words & settings_in(source)
    assert {"data.path", "checkpoint.keep", "model=cnn", "launch=halving"} <= shown
    assert sorted(shown - today - removed) == []

    commands = " ".join(re.findall(r"python train\.py ([^`#\n]*)", manual))
    typed = set(re.findall(r"(?<!\S)['\"]?([a-z][\w.]*)=", commands))
    declared = set(re.findall(r"(\w+):", manual))
    unknown = {key for key in typed - today if key.rpartition(".")[2] not in declared}
    assert sorted(key for key in unknown - removed if not key.startswith("hydra.")) == []
