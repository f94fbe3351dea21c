"""What the text of a script that `runs.py start` runs tells of it: its loop and its data."""

import ast
import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..base.errors import require
from ..base.files import ROOT
from ..records.finding import default_outputs
from ..records.inputs import NAMED_PATH, path_in
from .entry import PACKAGE

THREE_LINES = f"""\
  from {PACKAGE} import get_run
  loader = get_run().loader(DataLoader(...))
  for epoch in get_run().epochs(range(epochs), model=model, optimizer=optimizer):"""
STARTS_AGAIN = (
    "This run has come to no loop of ours, so it has no checkpoint and starts again from the "
    f"beginning. A script with these three lines goes on from where it was stopped:\n{THREE_LINES}"
)


def _nodes(file: Path) -> list[ast.AST]:
    with suppress(OSError, SyntaxError, ValueError):  # running it will say what is wrong
        return list(ast.walk(ast.parse(file.read_bytes())))
    return []


def imported_by(script: Path) -> list[Path]:
    """The user's own modules that a script imports, directly or through one another."""
    files = [script]
    for file in files:  # which grows on the way
        for node in _nodes(file):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", None) or ""
                names = [module, *(f"{module}.{alias.name}".strip(".") for alias in node.names)]
                places = (file.parent, script.parent, ROOT)
                stems = [place / name.replace(".", "/") for place in places for name in names]
                found = (Path(f"{stem}{end}") for stem in stems for end in (".py", "/__init__.py"))
                own = (f for f in found if f.is_file() and not f.is_relative_to(ROOT / PACKAGE))
                files += [one for one in dict.fromkeys(own) if one not in files]
    return files[1:]


def uses_get_run(script: Path) -> bool:
    nodes = (node for file in [script, *imported_by(script)] for node in _nodes(file))
    return any("get_run" in (getattr(n, "name", None), getattr(n, "attr", None)) for n in nodes)


def check_takes_max_steps(script: Path) -> None:
    """A setting that changes nothing must not be on record as part of the experiment."""
    problem = f"{script.name} would ignore max_steps"
    require(
        uses_get_run(script),
        f"{problem}, since it has no loop of ours. Use a flag of its own. With these three lines, "
        f"stop_at_step would stop it early:\n{THREE_LINES}",
    )
    require(
        any(b"cfg.max_steps" in file.read_bytes() for file in [script, *imported_by(script)]),
        f"{problem}, since it never reads get_run().cfg.max_steps. Use a flag of its own, or give "
        "stop_at_step to stop it early.",
    )


def texts_in(script: Path) -> list[str]:
    constants = (node.value for node in _nodes(script) if isinstance(node, ast.Constant))
    return [text for text in constants if isinstance(text, str)]


def paths_among(texts: Iterable[str], start: Path) -> dict[str, Path]:
    """Those that name data, by their key among a run's inputs. Code and results are none."""
    wide = [start, ROOT, default_outputs(), Path.home(), Path(tempfile.gettempdir())]
    paths = {}
    for text in texts:
        is_name = (
            len(text) < 1000
            and text.isprintable()
            and not re.search(r"\.py$|^/(proc|sys|dev)\b", text)
        )
        path = is_name and path_in("data" if "data" in text.lower() else "", text, start)
        is_code = path and os.path.isdir(path) and any(path.glob("*.py"))
        if path and not is_code and not any(f.is_relative_to(path.resolve()) for f in wide):
            paths[NAMED_PATH + text] = path
    return paths
