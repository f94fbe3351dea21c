"""What a start took from its surroundings, in a form that gives a replay the same."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..base.files import project_of
from ..records.redact import is_secret_variable, scrub
from ..records.settings import flatten
from .overrides import as_override

# A resolver that reads the environment, or that is given no other setting, such as ${now:%H}.
FROM_OUTSIDE = re.compile(r"\$\{(oc\.env:|(?!oc\.)[\w.]+:[^$}]*\})")


def pinned(raw: Mapping[str, Any], resolved: Mapping[str, Any], folder: str) -> list[str]:
    """Overrides for the settings that would come out otherwise in another shell, or on another day.

    One that lies in the run's own folder is left to follow that folder.
    """
    values = flatten(scrub(dict(resolved)))
    return [
        f"++{key}={as_override(values[key])}"
        for key, text in flatten(raw).items()
        if key in values and FROM_OUTSIDE.search(str(text))
        if folder not in str(values[key]) and "${" not in str(values[key])
    ]


def variables_in(texts: Iterable[str]) -> dict[str, str | None]:
    """For a sweep, whose jobs are composed later: the variables that these configs read."""
    names = {name for text in texts for name in re.findall(r"\$\{oc\.env:(\w+)", text)}
    return {
        name: os.environ.get(name)
        for name in sorted(names)
        if not is_secret_variable(name, os.environ.get(name, ""))
    }


def search_path() -> dict[str, str | None]:
    """The part of PYTHONPATH that leads to code outside the project."""
    folders = [Path(name) for name in os.environ.get("PYTHONPATH", "").split(os.pathsep) if name]
    outside = [str(folder.absolute()) for folder in folders if project_of(folder) is None]
    return {"PYTHONPATH": os.pathsep.join(outside)} if outside else {}
