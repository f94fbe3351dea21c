"""Commands that run a stored run's own code again."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..base.errors import require
from ..base.files import ROOT, project_of, write_text
from ..base.text import Override, key_of, shell_line, short_path
from ..records.record import config_of, script_of
from ..records.snapshot import put_back_what_is_known, tampering

NO_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "1"}  # running a snapshot must not change it
TRUST = "This runs code that the run's folder holds or names. Use it only on folders you trust."


class Command(NamedTuple):
    script: Path
    args: list[str]
    processes: int
    cwd: Path
    env: dict[str, str]

    @property
    def words(self) -> list[str]:
        return train_command(self.script, self.args, self.processes)


def attempt_command(
    folder: Path,
    attempt: Mapping[str, Any],
    overrides: Sequence[str] = (),
    current_code: bool = False,
) -> Command:
    """What runs an attempt of the run or sweep in `folder` again, always with its own config.

    Each of `overrides` takes the place of any for the same key, and else comes last.
    """
    code = ROOT if current_code else verified_source(folder, attempt)
    script = code / script_of(attempt)
    where = "the project" if current_code else "its snapshot"
    require(script.is_file(), f"{folder} was made by {script_of(attempt)}, which is not in {where}")
    args = overridden(attempt["args"], [*attempt.get("pinned", ()), *overrides])
    if current_code:  # today's script may declare other defaults
        given = {key_of(arg) for arg in args}
        kept = [default for default in attempt.get("defaults", ()) if key_of(default) not in given]
        first = next((i for i, arg in enumerate(args) if "=" in arg and arg[0] != "-"), len(args))
        args[first:first] = kept
    args.insert(0, f"--config-path={folder / attempt['source'] / config_of(attempt).parent}")
    env = environment(attempt)
    env |= import_path(script, env)
    return Command(script, args, attempt.get("processes", 1), working_directory(attempt), env)


def overridden(args: Sequence[str], overrides: Sequence[str]) -> list[str]:
    changed = {key_of(override): override for override in overrides}
    return with_overrides([_replaced(arg, changed) for arg in args], *changed.values())


def _replaced(argument: str, changed: dict[str, str]) -> str:
    """It keeps its place, which numbers a sweep's jobs, and any + that it needs."""
    if key_of(argument) not in changed:
        return argument
    return Override.of(argument).with_value(Override.of(changed.pop(key_of(argument))).value)


def import_path(script: Path, env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The environment in which a script in a subfolder finds its own project's modules."""
    project = project_of(script) or ROOT
    if script.resolve().parent == project:
        return {}
    folders = [str(script.parent), str(project), env.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def train_command(script: Path, args: Sequence[str], processes: int = 1) -> list[str]:
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    if sys.platform == "win32":
        torchrun = [str(Path(__file__).with_name("spawn.py")), str(processes)]
    return [sys.executable, *(torchrun if processes > 1 else []), str(script), *args]


def with_overrides(args: list[str], *overrides: str) -> list[str]:
    """Hydra wants its overrides side by side, with no flag among them."""
    last = max((i for i, arg in enumerate(args) if "=" in arg and arg[0] != "-"), default=len(args))
    return [*args[: last + 1], *overrides, *args[last + 1 :]]


def write_command(folder: Path, command: Sequence[str], cwd: str | None = None) -> None:
    scripts = (word for word in command if word.endswith(".py") and Path(word).name != "spawn.py")
    script = Path(next(scripts, ROOT / "any.py"))
    if any(word.startswith("start.script=") for word in command):
        from .flags import as_typed  # late: runs.py need not wait for Hydra

        after = command.index(str(script)) + 1
        command = [*command[:after], *as_typed(command[after:])]
    env = [f"{name}={value}" for name, value in import_path(script, {}).items()]
    words = ["env", *env, *command] if env else command
    line = f"{shlex.join(['cd', cwd or os.getcwd()])} && {shlex.join(words)}"
    write_text(folder / "command.sh", f"#!/bin/sh\n{line}\n")


def runs_line(action: str, folder: Path, *more: str) -> str:
    """A command of runs.py, ready to paste."""
    script = Path("runs.py") if Path("runs.py").exists() else ROOT / "runs.py"
    python = "python" if shutil.which("python") == sys.executable else sys.executable
    return shell_line([python, script, action, short_path(folder), *more])


def resume_line(folder: Path) -> str:
    return runs_line("resume", folder)


def multi_node_advice(script: Path, args: Sequence[str], attempt: Mapping[str, Any]) -> str:
    nodes = attempt["nodes"]
    torchrun = [f"--nnodes={nodes}", f"--nproc-per-node={attempt['processes'] // nodes}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=FIRST_NODE:29400"]
    line = shell_line(["torchrun", *torchrun, script, *args])
    return f"this run used {nodes} nodes. On each of them, run:\n  {line}"


def verified_source(folder: Path, attempt: Mapping[str, Any]) -> Path:
    source = folder / attempt["source"]
    put_back_what_is_known(source)
    changes = tampering(source, attempt["source_digest"], attempt.get("used", ()))
    require(
        not changes,
        f"the snapshot {source} was tampered with: {'; '.join(changes[:5])}. "
        "Restore it from a copy; resume, eval and predict also take --current-code.",
    )
    return source


def working_directory(attempt: Mapping[str, Any]) -> Path:
    """Where the attempt's relative paths start from, if that place still exists."""
    return Path(attempt["cwd"]) if os.path.isdir(attempt["cwd"]) else Path.cwd()


def environment(attempt: Mapping[str, Any]) -> dict[str, str]:
    """Today's, with what the attempt recorded. The threads decide the order of sums."""
    recorded = dict(attempt.get("environment", {}))
    if "PYTHONPATH" in recorded and os.environ.get("PYTHONPATH"):  # in case that code has moved
        recorded["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
    if "threads" in attempt:
        recorded["OMP_NUM_THREADS"] = str(attempt["threads"])
    merged = {**os.environ, **recorded, **NO_BYTECODE}
    return {name: value for name, value in merged.items() if value is not None}
