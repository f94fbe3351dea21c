"""`runs.py start`: any script as a job, with runs.py as its entry script."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from ..base.errors import UserError, require
from ..base.files import PACKAGE, ROOT
from ..base.text import key_of
from ..launch.entry import INLINE, fix_hash_seed, name_in_project, start_early
from ..launch.replay import with_overrides
from ..launch.scripts import file_of, run_as_main

USAGE = "runs.py start [-m] [key=value ...] SCRIPT [ARGS ...]"


def start(words: list[str]) -> None:
    """Run any script as a job: with a folder, a snapshot, a log, and sweeps over its flags.

    The settings before SCRIPT are those of configs/base.yaml, and the words after it are the
    script's own. A SCRIPT that does not end in .py is a module, as for `python -m`.
    With -m, `--flag a,b` is swept; write `\\,` for a comma within a value. `--flag true,false`
    sweeps a switch, and `--flag [1,2],[3,4]` a list.
    """
    fix_hash_seed()
    from ..launch.flags import MODULE, SCRIPT, as_overrides  # late: `list` need not wait for Hydra
    from ..launch.overrides import literal

    ours, typed, theirs = split_at_script(words)
    if typed is None:
        raise UserError(f"name a script or a module: {USAGE}")
    script = file_of(typed)
    module = None if typed.endswith(".py") else typed
    _check_script(script, typed)
    if {"-h", "--help"} & {*theirs[: theirs.index("--") if "--" in theirs else None]}:
        sys.argv[:] = [typed, *theirs]
        run_as_main(script, module)
        return
    ours = [f"+{word}" if word.startswith("args.") else word for word in ours]
    ours.sort(key=lambda word: word not in ("-m", "--multirun"))  # Hydra refuses it among settings
    flags = as_overrides(theirs, is_sweep=bool({"-m", "--multirun"} & {*ours}))
    for key in set(map(key_of, flags)) & set(map(key_of, ours)):
        raise UserError(f"{key} is given both before the script and as its flag; give it once")
    given = [f"{SCRIPT}={literal(name_in_project(script))}", *flags]
    if module:
        given.append(f"{MODULE}={literal(module)}")
    sys.argv[1:] = with_overrides(ours, *given)
    start_as_job()


def split_at_script(words: list[str]) -> tuple[list[str], str | None, list[str]]:
    """Our settings, the script, and its own words. With no script, all words count as its own."""
    for place, word in enumerate(words):
        is_a_value = place and re.fullmatch(r"(?!-m$|--multirun$)-[\w-]+", words[place - 1])
        is_a_module = re.fullmatch(r"\w[\w.]*", word) and not is_a_value
        if is_a_module or (word.endswith(".py") and "=" not in word):
            return words[:place], word, words[place + 1 :]
    return [], None, words


def _check_script(script: Path, typed: str) -> None:
    require(os.path.isfile(script), f"there is no script or module {typed} in the project")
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
    from ..launch.flags import MODULE, SCRIPT, setting_in
    from ..launch.main import start_job

    module = setting_in(sys.argv, MODULE)
    start = {"script": None, "form": ""} | ({"module": None} if module else {})
    name = module.rpartition(".")[2] or Path(setting_in(sys.argv, SCRIPT)).stem
    # The script's own choice of kernels stands, unless these two are given.
    declare_inline(
        {"name": name, "start": start, "args": None, "deterministic": None, "tf32": None}
    )
    start_early()
    start_job(_job, INLINE)


def _job(cfg: Any) -> Any:
    from ..job import execute
    from .script_job import run_script  # late: a sweep is frozen before torch loads

    return execute(run_script, cfg, is_foreign=True)
