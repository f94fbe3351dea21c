import multiprocessing
import os
import shutil
import subprocess
import sys

import pytest

from helpers import FIT, REPO, TEMPLATE, Process, Project, generate, need

sys.dont_write_bytecode = True  # tests import the template folder, which must stay clean
# in_process.py runs a script's text, whose classes only a forked worker can have.
multiprocessing.set_start_method("fork", force=True)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONHASHSEED"] = "0"  # a forked script cannot start itself again to set it
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
for role in ("AUTHOR", "COMMITTER"):
    os.environ |= {f"GIT_{role}_NAME": "Tests", f"GIT_{role}_EMAIL": "tests@example.invalid"}


def pytest_collection_modifyitems(items):
    for item in items:
        if {"new_project", "tool"} & {*item.fixturenames}:
            item.add_marker("slow")


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    return generate(REPO, tmp_path_factory.mktemp("generated"))


@pytest.fixture(scope="session")
def new_project(generated, tmp_path_factory):
    """Every test project lies in a folder whose name has a space, an accent and brackets."""

    def make():
        root = tmp_path_factory.mktemp("p") / "my projé [1]"
        return Project(shutil.copytree(generated, root))

    return make


@pytest.fixture
def project(new_project):
    return new_project()


@pytest.fixture
def noisy(project):
    return project.with_faults()


@pytest.fixture
def lab(noisy):
    noisy.write("fit.py", FIT)
    noisy.write("shapes.py", "WIDTH = 3")
    noisy.write("draft.py", "my_next_idea = 1")
    return noisy


@pytest.fixture(scope="session")
def straight(new_project):
    """The folder of an uninterrupted `experiment=noisy`: 20 steps, 5 in an epoch."""
    project = new_project().with_faults()
    project.train("run", "experiment=noisy")
    return project / "run"


@pytest.fixture
def template(tmp_path):
    copy = tmp_path / "template"
    for folder in (TEMPLATE, REPO / "hooks"):
        shutil.copytree(folder, copy / folder.name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("cookiecutter.json", "CHANGELOG.md"):
        shutil.copy(REPO / name, copy)
    return copy


@pytest.fixture
def tool(tmp_path):
    """Runs a command with a home folder of its own."""

    def run(*command, cwd=tmp_path, env=None):
        env = os.environ | {"HOME": str(tmp_path / "home")} | (env or {})
        return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)

    return run


@pytest.fixture(autouse=True)
def end_processes():
    yield
    while Process.started:
        Process.started.pop().end()


@pytest.fixture(scope="session")
def stub_driver(tmp_path_factory):
    """A library that stands in for NVIDIA's. nvml_stub.c names the variables that it reads."""
    need("cc")
    stub = tmp_path_factory.mktemp("driver") / "libnvidia-ml.so.1"
    source = REPO / "tests/nvml_stub.c"
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{stub.name}", "-o", stub, source]
    subprocess.run(command, check=True)
    return stub
