"""Commands that run a stored run's own code again."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from utils.errors import require
from utils.files import ROOT, write_text
from utils.records.snapshot import tampering
from utils.text import shell_line, short_path

NO_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "1"}  # running a snapshot must not change it


def train_command(script: Path, args: Sequence[str], processes: int = 1) -> list[str]:
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    return [sys.executable, *(torchrun if processes > 1 else []), str(script), *args]


def with_overrides(args: list[str], *overrides: str) -> list[str]:
    """Hydra wants its overrides side by side, with no flag among them."""
    last = max((i for i, arg in enumerate(args) if "=" in arg and arg[0] != "-"), default=len(args))
    return [*args[: last + 1], *overrides, *args[last + 1 :]]


def write_command(folder: Path, command: Sequence[str]) -> None:
    line = f"{shlex.join(['cd', os.getcwd()])} && {shlex.join(command)}"
    write_text(folder / "command.sh", f"#!/bin/sh\n{line}\n")


def resume_line(folder: Path) -> str:
    """What to paste to continue a run or a sweep."""
    script = Path("runs.py") if Path("runs.py").exists() else ROOT / "runs.py"
    on_path = shutil.which("python") == sys.executable
    return shell_line(
        ["python" if on_path else sys.executable, script, "resume", short_path(folder)]
    )


def multi_node_advice(script: Path, args: Sequence[str], attempt: Mapping[str, Any]) -> str:
    nodes = attempt["nodes"]
    torchrun = [f"--nnodes={nodes}", f"--nproc-per-node={attempt['processes'] // nodes}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=FIRST_NODE:29400"]
    line = shell_line(["torchrun", *torchrun, script, *args])
    return f"this run used {nodes} nodes. On each of them, run:\n  {line}"


def verified_source(folder: Path, attempt: Mapping[str, Any]) -> Path:
    source = folder / attempt["source"]
    changes = tampering(source, attempt["source_digest"])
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
    """The number of threads decides the order of sums, and so the bits."""
    threads = {"OMP_NUM_THREADS": str(attempt["threads"])} if "threads" in attempt else {}
    return {**os.environ, **threads, **NO_BYTECODE}


def become(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Replace this process, so that signals and the exit status are the command's own."""
    sys.stdout.flush()
    if sys.platform == "win32":  # exec there returns to the shell while the command still runs
        sys.exit(subprocess.call(command, env=env))
    os.execve(command[0], list(command), env)
