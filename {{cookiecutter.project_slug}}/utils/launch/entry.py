"""Entry scripts: which one was started, and which config it names."""

import ast
import sys
from contextlib import suppress
from pathlib import Path

from ..base.files import CONFIGS, PACKAGE, ROOT

INLINE = CONFIGS / "_inline"  # stands for the config of a script that has no YAML file
STARTER = "runs.py"  # the entry script of a job that `runs.py start` began


def started_script() -> Path:
    return Path(getattr(sys.modules["__main__"], "__file__", "")).resolve()


def name_in_project(script: Path) -> str:
    return script.relative_to(ROOT).as_posix() if script.is_relative_to(ROOT) else str(script)


def _entry_call(script: Path) -> ast.Call | None:
    """Where a script of the project calls `hydra.main`, or decorates with `experiment`."""
    if not script.is_relative_to(ROOT) or "site-packages" in script.parts:
        return None
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(script.read_bytes())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "hydra.main":
                return node
            for mark in node.decorator_list if isinstance(node, ast.FunctionDef) else ():
                call = mark if isinstance(mark, ast.Call) else ast.Call(mark, [], [])
                if ast.unparse(call.func) in ("experiment", f"{PACKAGE}.experiment"):
                    return call
    return None


def is_entry(script: Path) -> bool:
    """Whether a script starts a Hydra job by itself."""
    return _entry_call(script) is not None


def config_called(name: str, script: Path) -> Path:
    """What `@experiment(name)` means: a YAML file beside the script, or else one in configs/."""
    name = name.removesuffix(".yaml")
    is_beside = (script.parent / f"{name}.yaml").is_file()
    return (script.parent if is_beside else ROOT / "configs") / name


def config_named_in(script: Path) -> Path | None:
    """The primary config of a script of the project, found without running it."""
    if (call := _entry_call(script)) is None:
        return None
    with suppress(ValueError, KeyError):  # it is computed
        if ast.unparse(call.func) != "hydra.main":
            name = ast.literal_eval(call.args[0]) if call.args else None
            return config_called(name, script) if name else INLINE
        given = dict(zip(("config_path", "config_name"), call.args, strict=False))
        given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
        folder, name = (ast.literal_eval(given[k]) for k in ("config_path", "config_name"))
        return (script.parent / str(folder)).resolve() / str(name)
    return None
