"""Finding a foreign script or module, and running it as Python would."""

import ast
import runpy
import sys
from pathlib import Path

from ..base.files import ROOT
from ..records.inputs import as_stored


def file_of(typed: str) -> Path:
    """It is looked for in the working folder, in the project's top folder and in its src/."""
    module = typed.replace(".", "/")
    names = [typed] if typed.endswith(".py") else [f"{module}/__main__.py", f"{module}.py"]
    files = [top / name for top in (Path.cwd(), ROOT, ROOT / "src") for name in names]
    return as_stored(next(filter(Path.is_file, files), files[0]).resolve())


def run_as_main(script: Path, module: str | None) -> None:
    """As `python SCRIPT` would, or as `python -m` if it is a module or has a relative import."""
    folders = [script.parent]
    if module:
        depth = module.count(".") + (script.name == "__main__.py")
        folders = [script.parents[depth]]
    elif _has_a_relative_import(script):
        top = next(f for f in script.parents[1:] if f == ROOT or not (f / "__init__.py").exists())
        module = ".".join(script.relative_to(top).with_suffix("").parts)
        folders.append(top)
    sys.path[:0] = map(str, folders)
    if module:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(str(script), run_name="__main__")


def _has_a_relative_import(script: Path) -> bool:
    """At its top level, where plain Python would fail on it."""
    statements = ast.parse(script.read_bytes(), script).body
    return any(isinstance(one, ast.ImportFrom) and one.level for one in statements)
