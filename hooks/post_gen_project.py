"""Writes free-text answers into pyproject.toml, drops stray files, and says what to do next."""

import json
import os
import shlex
import shutil
from pathlib import Path

# tojson escapes every apostrophe, so no answer can end this string.
ANSWERS = json.loads(r'''{{ cookiecutter | tojson }}''')  # fmt: skip
# cookiecutter ignores .gitignore, and copies whatever running the template in place left there.
STRAYS = """outputs multirun wandb build .venv .env uv.lock *.egg-info **/.*_cache **/__pycache__
    **/.hypothesis **/.DS_Store **/*.pyc"""


def toml_string(text: str) -> str:
    """On one line, as package metadata must be. Jinja's tojson would split emoji in two."""
    return json.dumps(" ".join(text.split()), ensure_ascii=False).replace("\x7f", "\\u007f")


def fill_pyproject() -> None:
    file = Path("pyproject.toml")
    author = toml_string(ANSWERS["author"])
    filled = {'description = ""': f"description = {toml_string(ANSWERS['description'])}"}
    if author != '""':
        filled["authors = []"] = "authors = [{ name = " + author + " }]"
    lines = [filled.get(line, line) for line in file.read_text("utf-8").splitlines()]
    file.write_bytes("\n".join([*lines, ""]).encode())


def remove_strays() -> None:
    for pattern in STRAYS.split():
        for path in list(Path().glob(pattern)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


fill_pyproject()
remove_strays()
folder = f'"{os.getcwd()}"' if os.name == "nt" else shlex.quote(os.getcwd())
print(f"\nNext:\n  cd {folder}\n  pip install -e .\n  python train.py    # or: uv run train.py")
