"""Starting another command in this process's place. It imports little, as each start needs it."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn


def become(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Replace this process, so that signals and the exit status are the command's own."""
    sys.stdout.flush()
    if sys.platform == "win32":  # exec there returns to the shell while the command still runs
        import subprocess

        process = subprocess.Popen(command, env=env)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # it reaches the command too, which saves
        sys.exit(process.wait())
    os.execve(command[0], list(command), env)
