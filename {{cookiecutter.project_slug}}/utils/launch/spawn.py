"""Several ranks on one Windows machine, where torchrun needs a libuv that torch's wheels lack.

python utils/launch/spawn.py 2 train.py [key=value ...]
"""

import os
import signal
import socket
import subprocess
import sys
import time


def spawn(ranks: int, command: list[str]) -> int:
    """Returns the first bad exit status, or 0."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    env = {"OMP_NUM_THREADS": "1", **os.environ, **env, "WORLD_SIZE": str(ranks)}
    processes = [
        subprocess.Popen([sys.executable, *command], env=env | {"RANK": n, "LOCAL_RANK": n})
        for n in map(str, range(ranks))
    ]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the ranks themselves
    while None in (codes := [process.poll() for process in processes]) and not any(codes):
        time.sleep(0.1)
    for process in processes:
        try:
            process.wait(30)  # to save, as torchrun allows
        except subprocess.TimeoutExpired:
            process.kill()
    return next(filter(None, codes), 0)


if __name__ == "__main__":
    sys.exit(spawn(int(sys.argv[1]), sys.argv[2:]))
