import os
import shutil
import sys

import pytest
from cookiecutter.main import cookiecutter

from helpers import REPO, Process, Project

sys.dont_write_bytecode = True  # tests import the template folder, which must stay clean
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
for role in ("AUTHOR", "COMMITTER"):
    os.environ |= {f"GIT_{role}_NAME": "Tests", f"GIT_{role}_EMAIL": "tests@example.invalid"}


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    home = tmp_path_factory.mktemp("generated")
    config = {"replay_dir": str(home / "replay"), "cookiecutters_dir": str(home / "clones")}
    return cookiecutter(str(REPO), no_input=True, output_dir=home, default_config=config)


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


@pytest.fixture(scope="session")
def straight(new_project):
    """The folder of an uninterrupted `experiment=noisy`: 20 steps, 5 in an epoch."""
    project = new_project().with_faults()
    project.train("run", "experiment=noisy")
    return project / "run"


@pytest.fixture(autouse=True)
def end_processes():
    yield
    while Process.started:
        Process.started.pop().end()
