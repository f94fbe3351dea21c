"""Who am I, and how processes started by torchrun or srun find and talk to each other."""

import os
import socket
import subprocess
import time
import uuid
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from ..base.errors import UserError, require

T = TypeVar("T")
JOIN_TIMEOUT = timedelta(minutes=10)


def is_dist_avail_and_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    """Right even before the process group exists."""
    return dist.get_rank() if is_dist_avail_and_initialized() else int(_launch_env().get("RANK", 0))


def is_main_process() -> bool:
    return get_rank() == 0


def get_world_size() -> int:
    return dist.get_world_size() if is_dist_avail_and_initialized() else 1


def count_nodes() -> int:
    nodes = os.environ.get("GROUP_WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_NODES")
    return int(nodes or 1) if get_world_size() > 1 else 1


def _launch_env() -> Mapping[str, str]:
    """The environment, with srun's variables translated into torchrun's."""
    env = os.environ
    if "RANK" in env or int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1 or _is_in_a_slurm_shell():
        return env
    own = {
        "RANK": "SLURM_PROCID",
        "LOCAL_RANK": "SLURM_LOCALID",
        "WORLD_SIZE": "SLURM_STEP_NUM_TASKS",
    }
    return {**env, **{name: env[theirs] for name, theirs in own.items()}}


def _is_in_a_slurm_shell() -> bool:
    """As after `srun -n 4 --pty bash`. An srun from there inherits the port, but no terminal."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    with suppress(psutil.Error, KeyError):
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        return task.pid != os.getpid() and bool(task.terminal())
    return True


def _slurm_meeting_point() -> dict[str, str]:
    address = "127.0.0.1"
    if int(os.environ["SLURM_STEP_NUM_NODES"]) > 1 and "MASTER_ADDR" not in os.environ:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        address = subprocess.check_output(command, text=True).split()[0]
    step = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
    return {"MASTER_ADDR": address, "MASTER_PORT": str(10000 + zlib.crc32(step.encode()) % 10000)}


def _outward_interface(master: str) -> str | None:
    """Gloo offers its peers whatever the host's name resolves to, even a loopback address."""
    with suppress(OSError):
        if not socket.gethostbyname(socket.gethostname()).startswith("127."):
            return None
    if master == "localhost" or master.startswith("127."):
        return None
    outward = {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and not entry.address.startswith("127.")
    }
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master, 1))  # only picks a route, and sends nothing
        if name := outward.get(probe.getsockname()[0]):
            return name
    return next(iter(outward.values()), None)


def join() -> "dist.Store | None":
    """Join the other processes, if any. The returned store outlives torchrun's restarts."""
    env = _launch_env()
    is_alone = int(env.get("WORLD_SIZE", 1)) == 1
    if (is_alone and "TORCHELASTIC_RUN_ID" not in env) or is_dist_avail_and_initialized():
        return None
    os.environ.update(_slurm_meeting_point() | dict(env) if "RANK" not in os.environ else env)
    store, rank, size = _meet()
    if is_alone:
        return store
    nodes = int(env.get("GROUP_WORLD_SIZE") or env.get("SLURM_STEP_NUM_NODES") or 1)
    if nodes > 1 and (interface := _outward_interface(os.environ["MASTER_ADDR"])):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    # After a restart the store still holds the dead workers' addresses, so use fresh keys.
    fresh = dist.PrefixStore(_agree_on_prefix(store, rank, size), store)
    nccl = torch.cuda.is_available() and dist.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=size)
    return store


def _meet() -> tuple["dist.Store", int, int]:
    try:
        return next(dist.rendezvous("env://", timeout=JOIN_TIMEOUT))
    except dist.DistNetworkError as error:
        raise UserError(
            f"the processes could not meet at {os.environ['MASTER_ADDR']}:"
            f"{os.environ['MASTER_PORT']}. If another program has that port, set MASTER_PORT to a "
            f"free one. torch says: {str(error).splitlines()[0]}"
        ) from None


def _agree_on_prefix(store: "dist.Store", rank: int, size: int) -> str:
    """Each rank asks under a new name, so no answer left by an earlier attempt can fit."""
    name = uuid.uuid4().hex
    if rank > 0:
        store.set(f"asks/{rank}", name)
        prefix = store.get(f"answer/{name}").decode()
        store.set(f"{prefix}/joined/{rank}", "")
        return prefix
    deadline = time.monotonic() + JOIN_TIMEOUT.total_seconds()
    for other in range(1, size):
        while not store.check([f"{name}/joined/{other}"]):
            require(time.monotonic() < deadline, f"rank {other} did not start; see its node's log")
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", name)
            time.sleep(0.02)
    return name


def leave() -> None:
    if is_dist_avail_and_initialized():
        barrier()
        # gloo's threads need the interpreter to let go of their last tensors, and abort the
        # process if it has begun to exit. Destroying the group joins them only if nothing else
        # refers to it, and FSDP's mesh does.
        time.sleep(0.3)
        dist.destroy_process_group()


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    values: list[Any] = [value] * get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def reduce(numbers: list[int], operation: str) -> list[int]:
    """The SUM or MAX over ranks. Stays on the host, so it does not wait for a GPU."""
    if get_world_size() == 1:
        return numbers
    tensor = torch.tensor(numbers)
    dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
    return tensor.tolist()


def barrier() -> None:
    reduce([0], "SUM")


def on_main(action: Callable[[], T]) -> T:
    """Let rank 0 act. Every rank gets its result, or its UserError."""
    outcome: Any = None
    if is_main_process():
        try:
            outcome = action()
        except UserError as error:
            outcome = error
    shared = gather(outcome)[0]
    outcome = outcome if is_main_process() else shared  # rank 0 keeps the object itself
    if isinstance(outcome, UserError):
        raise outcome
    return outcome
