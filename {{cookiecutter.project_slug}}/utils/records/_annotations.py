"""notes.json: a run's tags, notes and verdicts. They are no part of the experiment.

It is a file of its own, so that it can be changed while the run writes run.json.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..base.errors import require
from ..base.files import write_json
from .record import read_json

FILE = "notes.json"


def annotations(run: Path) -> dict[str, Any]:
    """`tags`, `notes`, `verdicts`, and for a run that `reproduce` made, what it `reproduces`."""
    found = read_json(run / FILE) if (run / FILE).exists() else {}
    require(isinstance(found, dict), f"{run / FILE} is damaged; delete it")
    return {"tags": [], "notes": [], "verdicts": []} | found


@contextmanager
def annotating(run: Path) -> Iterator[dict[str, Any]]:
    yield (found := annotations(run))
    write_json(run / FILE, found)
