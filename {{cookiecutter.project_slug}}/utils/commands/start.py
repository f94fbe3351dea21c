"""`runs.py start`: any script as a job, with runs.py as its entry script."""

import os
import runpy
import sys
from pathlib import Path
from typing import Any

from ..base.errors import UserError, require
from ..base.files import PACKAGE, ROOT
from ..base.text import key_of
from ..launch.entry import INLINE, fix_hash_seed, name_in_project, start_early
from ..launch.replay import with_overrides

USAGE = "runs.py start [-m] [key=value ...] SCRIPT [ARGS ...]"


def start(words: list[str]) -> None:
    """Run any script as a job: with a folder, a snapshot, a log, and sweeps over its flags.

    The settings before SCRIPT are those of configs/base.yaml, and the words after it are the
    script's own. With -m, `--flag a,b` is swept; write `\\,` for a comma within a value.
    """
    fix_hash_seed()
    from ..launch.flags import SCRIPT, as_overrides  # late: `list` need not wait for Hydra
    from ..launch.overrides import literal

    ours, typed, theirs = split_at_script(words)
    if typed is None:
        raise UserError(f"name a script that ends in .py: {USAGE}")
    script = Path(typed).resolve()
    _check_script(script, typed)
    if {"-h", "--help"} & {*theirs[: theirs.index("--") if "--" in theirs else None]}:
        sys.argv[:] = [typed, *theirs]
        sys.path.insert(0, str(script.parent))
        runpy.run_path(typed, run_name="__main__")
        return
    ours = [f"+{word}" if word.startswith("args.") else word for word in ours]
    ours.sort(key=lambda word: word not in ("-m", "--multirun"))  # Hydra refuses it among settings
    flags = as_overrides(theirs, is_sweep=bool({"-m", "--multirun"} & {*ours}))
    for key in set(map(key_of, flags)) & set(map(key_of, ours)):
        raise UserError(f"{key} is given both before the script and as its flag; give it once")
    given = [f"{SCRIPT}={literal(name_in_project(script))}", *flags]
    sys.argv[1:] = with_overrides(ours, *given)
    start_as_job()


def split_at_script(words: list[str]) -> tuple[list[str], str | None, list[str]]:
    """Our settings, the script, and its own words. With no script, all words count as its own."""
    for place, word in enumerate(words):
        if word.endswith(".py") and "=" not in word:
            return words[:place], word, words[place + 1 :]
    return [], None, words


def _check_script(script: Path, typed: str) -> None:
    require(os.path.isfile(script), f"there is no script {typed}")
    require(
        script.is_relative_to(ROOT),
        f"{typed} lies outside {ROOT}, so no snapshot would hold it; move it into the project",
    )
    for own in (script.with_name(f"{PACKAGE}.py"), script.with_name(PACKAGE) / "__init__.py"):
        require(
            script.parent == ROOT or not own.exists(),
            f"{own} has the name of the project's own {PACKAGE}/, which hides it; rename it",
        )


def start_as_job() -> None:
    """With Hydra's arguments, as `start` leaves them and as a replay gives them."""
    from ..launch.config_source import declare_inline
    from ..launch.flags import SCRIPT, setting_in
    from ..launch.main import start_job

    name = Path(setting_in(sys.argv, SCRIPT)).stem
    declare_inline({"name": name, "start": {"script": None, "form": ""}, "args": None})
    start_early()
    start_job(_job, INLINE)


def _job(cfg: Any) -> Any:
    from ..job import execute
    from .script_job import run_script  # late: a sweep is frozen before torch loads

    return execute(run_script, cfg)
