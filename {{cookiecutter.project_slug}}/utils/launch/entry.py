"""Entry scripts: which one was started, and which config it names."""

import ast
import sys
from contextlib import suppress
from pathlib import Path

from utils.files import ROOT


def started_script() -> Path:
    return Path(getattr(sys.modules["__main__"], "__file__", "")).resolve()


def name_in_project(script: Path) -> str:
    return script.relative_to(ROOT).as_posix() if script.is_relative_to(ROOT) else str(script)


def config_named_in(script: Path) -> Path | None:
    """The primary config that the project's script gives `hydra.main`, without running it."""
    if not script.is_relative_to(ROOT) or "site-packages" in script.parts:
        return None
    with suppress(OSError, SyntaxError, ValueError, KeyError):  # also if it is computed
        for node in ast.walk(ast.parse(script.read_bytes())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "hydra.main":
                given = dict(zip(("config_path", "config_name"), node.args, strict=False))
                given |= {str(keyword.arg): keyword.value for keyword in node.keywords}
                folder, name = (ast.literal_eval(given[k]) for k in ("config_path", "config_name"))
                return (script.parent / str(folder)).resolve() / str(name)
    return None
