"""`runs.py install`: the machinery, as runkit/, in a repository that was not made from this one."""

import json
import os
import re
import shutil
from pathlib import Path

from ..base.errors import require
from ..base.files import PACKAGE, ROOT, writing
from ..base.text import printable
from ..launch.entry import THREE_LINES
from ..records.template_files import RECORD, format_template_record, marks_of, read_template_record

NAME = "runkit"  # most repositories have a utils of their own
STAGE = ".runkit_cache"  # where a new folder is put together; no snapshot takes it in
NEEDS = """charset-normalizer>=3.3 hydra-core>=1.3.2,<1.4 jinja2>=3.1 matplotlib>=3.7 numpy>=1.24
    nvidia-ml-py>=12 pathspec>=0.12 pillow>=10.1 plotly>=5.20 psutil>=5.9 pyyaml>=6 rich>=13
    tabulate>=0.9 torch>=2.6"""
# Installing this brings the dependencies, and lets a script in a subfolder import the machinery.
PYPROJECT = f"""\
[project]
name = "{NAME}-setup"
version = "1"
dependencies = {json.dumps(NEEDS.split(), indent=4)}

[build-system]
requires = ["hatchling>=1.21"]
build-backend = "hatchling.build"

[tool.hatch.build.targets.wheel]
bypass-selection = true

[tool.hatch.build.targets.wheel.force-include]
"launch/_project_root.py" = "_project_root.py"
"launch/_project_root.txt" = "_project_root.pth"
"""
# A host's own rules, such as run/ or *.json, would keep part of it out of git and the snapshots.
UNIGNORE = b"!*\n__pycache__/\n"
Files = dict[str, bytes]  # by their names within the project


def files_in(root: Path, folder: str) -> Files:
    paths = (path for path in sorted((root / folder).rglob("*")) if path.is_file())
    names = (path.relative_to(root) for path in paths if "__pycache__" not in path.parts[-2:])
    return {name.as_posix(): (root / name).read_bytes() for name in names}


def renamed(files: Files, package: str) -> Files:
    """With utils/ as `package`. It imports itself relatively, so only runs.py has its name."""
    moved = {_renamed_path(name, package): data for name, data in files.items()}
    moved["runs.py"] = files["runs.py"].replace(b"from utils.", f"from {package}.".encode())
    return moved


def _renamed_path(name: str, package: str) -> str:
    return re.sub(r"^utils/", f"{package}/", name)


def write_files(folder: Path, files: Files) -> None:
    with writing(folder):
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)


def install(repository: Path) -> None:
    """Put this machinery, as runkit/, and a runs.py into another repository. Overwrites nothing."""
    require(repository.is_dir(), f"there is no folder {repository}; name a repository's top folder")
    taken = [name for name in (NAME, f"{NAME}.py", "runs.py") if os.path.lexists(repository / name)]
    require(
        not taken,
        f"{repository} has {' and '.join(taken)} already, so nothing was changed. Rename that, or "
        "if it is ours, run `python runs.py update` there.",
    )
    own = files_in(ROOT, PACKAGE) | {"runs.py": (ROOT / "runs.py").read_bytes()}
    files = renamed(own, NAME)
    record = read_template_record(ROOT)
    known = {_renamed_path(name, NAME): marks for name, marks in record["files"].items()}
    marks = {name: known[name] for name in files if name in known}
    marks["runs.py"] = [marks_of(files["runs.py"])]
    files[f"{NAME}/{RECORD}"] = format_template_record(record["origin"], record["version"], marks)
    files[f"{NAME}/.gitignore"] = UNIGNORE
    files[f"{NAME}/pyproject.toml"] = PYPROJECT.encode()
    staged = repository / STAGE
    shutil.rmtree(staged, ignore_errors=True)  # from a command that was killed
    write_files(staged, files)
    with writing(repository):
        for name in (NAME, "runs.py"):
            (staged / name).rename(repository / name)
        staged.rmdir()
    print(
        printable(
            f"Added {NAME}/ and runs.py to {repository}. To install what they need, run there:"
        )
    )
    print(f"  pip install ./{NAME}")
    print("Add /outputs/ to its .gitignore. Any script there then runs as it is, with")
    print("  python runs.py start SCRIPT [ARGS ...]")
    print("To make one resumable, change three lines:")
    print(THREE_LINES.replace(f"from {PACKAGE} ", f"from {NAME} "))
