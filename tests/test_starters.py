"""Each starter generates only what its work needs, and that passes its checks and resumes."""

import re
import sys

import pytest
import tomli

from helpers import REPO, Project, assert_same_state, broken_links, generate, record

STARTERS = {  # what it must have, and what it must not
    "minimal": ("train.py runs.py", "readers models tasks eval.py examples configs/base.yaml"),
    "tables": ("readers/table.py tasks/regress.py", "readers/images.py models/gpt.py examples"),
    "images": ("readers/folder.py models/cnn.py", "readers/table.py tasks/language.py examples"),
    "language": ("readers/text.py models/lora.py", "readers/table.py readers/images.py examples"),
}


@pytest.fixture(scope="module", params=STARTERS)
def starter(request, tmp_path_factory):
    project = Project(generate(REPO, tmp_path_factory.mktemp("starter"), starter=request.param))
    project.kind = request.param
    return project


def test_its_files_manual_and_dependencies_match(starter):
    present, absent = (names.split() for names in STARTERS[starter.kind])
    assert [name for name in [*present, *absent] if (starter / name).exists()] == present
    needs = tomli.loads((starter / "pyproject.toml").read_text())["project"]["dependencies"]
    assert any("pandas" in need for need in needs) == (starter.kind == "tables")
    pages = [starter / "README.md", *starter.root.glob("docs/*")]
    assert broken_links(pages) == []
    assert {page.name for page in pages[1:]} == set(
        re.findall(r"docs/(.*?md)", pages[0].read_text())
    )
    text = "".join(page.read_text() for page in pages)
    assert "only:" not in text
    commands = "\n".join(re.findall(r"^python train\.py .*", text, re.MULTILINE))
    chosen = re.findall(r" (data|model|task|experiment)=(\w+)", commands)
    shown = (f"configs/{group}/{name}.yaml" for group, name in chosen)
    assert [name for name in shown if not (starter / name).exists() and name not in text] == []


def test_minimal_is_short(tmp_path):
    root = generate(REPO, tmp_path, starter="minimal")
    own = [
        file
        for file in root.rglob("*.py")
        if file.relative_to(root).parts[0] not in ("utils", "tests")
    ]
    assert sum(len(file.read_text().splitlines()) for file in own) <= 150
    assert [file.name for file in (root / "configs").iterdir()] == ["train.yaml"]


@pytest.mark.slow
def test_it_is_linted_trained_stopped_and_resumed(starter):
    env = {"MYPY_CACHE_DIR": str(REPO / ".mypy_cache" / "project")}
    for check in ("ruff check .", "ruff format --check .", "mypy"):
        starter.run("--exec", sys.executable, "-m", *check.split(), env=env)
    short = "max_steps=9" if starter.kind == "language" else "epochs=3"
    starter.train("straight", short)
    starter.train("outputs/run", short, "stop_at_step=5", status=143)
    assert "warning" not in starter.runs("resume", "latest").text
    assert_same_state(starter / "straight", starter / "outputs/run")
    if starter.kind != "minimal":
        assert "NOT THE RECORDED" not in starter.run("eval.py", "latest").text
    assert (
        starter.kind == "language" or record(starter / "straight")["metrics"]["test"]["acc1"] > 60
    )
