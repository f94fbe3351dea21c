"""For a script that `runs.py start` runs: the lines that it needs, and the data that it names."""

import ast
import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..base.files import PACKAGE, ROOT
from ..records.finding import default_outputs
from ..records.inputs import NAMED_PATH, path_in

THREE_LINES = f"""\
  from {PACKAGE} import get_run
  loader = get_run().loader(DataLoader(...))
  for epoch in get_run().epochs(range(epochs), model=model, optimizer=optimizer):"""
STARTS_AGAIN = (
    "This run has come to no loop of ours, so it has no checkpoint and starts again from the "
    f"beginning. A script with these three lines goes on from where it was stopped:\n{THREE_LINES}"
)


def texts_in(script: Path) -> list[str]:
    with suppress(OSError, SyntaxError, ValueError):  # running it will say what is wrong
        nodes = ast.walk(ast.parse(script.read_bytes()))
        constants = (node.value for node in nodes if isinstance(node, ast.Constant))
        return [text for text in constants if isinstance(text, str)]
    return []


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
