"""Choosing a device, asking the NVIDIA driver how full each card is, and putting work on it."""

import itertools
import logging
import os
import platform
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, BinaryIO

import psutil
import pynvml
import torch

from .base.cards import claim, is_a_job
from .base.errors import require
from .training.distributed import gather, get_world_size
from .training.tensors import map_tensors

GIB = 2**30
log = logging.getLogger(__name__)
_claims: dict[int, BinaryIO] = {}  # CUDA index -> the lock that marks the card as ours
# For each build of torch: the CUDA that the driver must run, and its oldest and newest cards.
_BUILDS = {
    "cu130": (13.0, (7, 5), (99, 0)),
    "cu126": (12.0, (5, 0), (9, 0)),
    "cu128": (12.8, (7, 5), (12, 9)),
    "cu118": (11.0, (5, 0), (9, 0)),
}


class GPUMemoryMonitor:
    """NVML's view of the visible GPUs, by CUDA index. A query that fails gives None."""

    def __init__(self) -> None:
        self._open = self._ask(lambda: pynvml.nvmlInit() or True)

    def close(self) -> None:
        if self._open:
            self._open = False
            self._ask(pynvml.nvmlShutdown)

    __del__ = close

    def __enter__(self) -> "GPUMemoryMonitor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @staticmethod
    def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return query(*arguments)
        except pynvml.NVMLError:
            return None

    def _ask_card(self, query: Callable[..., Any], device: int) -> Any:
        if not self._open or device >= torch.cuda.device_count():
            return None
        # NVML numbers cards its own way and ignores CUDA_VISIBLE_DEVICES, so go by UUID.
        for kind in ("GPU", "MIG"):
            if handle := self._ask(pynvml.nvmlDeviceGetHandleByUUID, f"{kind}-{card_uuid(device)}"):
                return self._ask(query, handle)
        return None

    def get_device_mem_info(self, device: int = 0) -> dict[str, float] | None:
        """`total`, `used` and `free`, in GiB."""
        info = self._ask_card(pynvml.nvmlDeviceGetMemoryInfo, device)
        return info and {name: getattr(info, name) / GIB for name in ("total", "used", "free")}

    def get_memory_info(self) -> list[dict[str, float] | None]:
        return [self.get_device_mem_info(device) for device in range(torch.cuda.device_count())]

    def driver(self) -> tuple[int, str]:
        """The cards that it sees, whatever torch does, and the newest CUDA that it can run."""
        count = self._ask(pynvml.nvmlDeviceGetCount) if self._open else None
        version = self._ask(pynvml.nvmlSystemGetCudaDriverVersion) if count else None
        return count or 0, f"{version // 1000}.{version % 1000 // 10}" if version else "unknown"

    def generations(self) -> list[tuple[int, int]]:
        """The compute capabilities of the cards that the driver sees, as far as it tells them."""
        seen = (self._ask(pynvml.nvmlDeviceGetHandleByIndex, n) for n in range(self.driver()[0]))
        ask = partial(self._ask, pynvml.nvmlDeviceGetCudaComputeCapability)
        return [tuple(found) for card in seen if card and (found := ask(card))]

    def other_jobs(self, device: int) -> list[str]:
        processes = self._ask_card(pynvml.nvmlDeviceGetComputeRunningProcesses, device) or []
        return [_describe_process(one.pid) for one in processes if is_a_job(one)]


def card_uuid(device: int) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def _describe_process(pid: int) -> str:
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        return f"{process.name()} of {process.username()} (pid {pid})"
    return f"pid {pid}"


def check_gpu_usage() -> list[float | None]:
    """Free GiB on each visible GPU; None where the driver does not say."""
    with GPUMemoryMonitor() as monitor:
        return [info["free"] if info else None for info in monitor.get_memory_info()]


def get_free_gpu(num: int = 1) -> list[int]:
    """Up to `num` CUDA indices: idle cards before busy ones, then by free memory."""
    free = check_gpu_usage()
    with GPUMemoryMonitor() as monitor:
        jobs = [monitor.other_jobs(device) for device in range(len(free))]
    for device, names in enumerate(jobs):
        if names:
            log.info("cuda:%d is busy with %s", device, ", ".join(names))
    return sorted(range(len(free)), key=lambda i: (bool(jobs[i]), -(free[i] or 0)))[:num]


def _claim_gpu(candidates: list[int]) -> int:
    """Runs that start together see the same free memory, so they queue by lock files instead."""
    while _claims:
        _claims.popitem()[1].close()
    with suppress(OSError):
        for seat in itertools.count():
            for device in candidates:
                if lock := claim(card_uuid(device), seat):
                    _claims[device] = lock
                    return device
    return candidates[0]


def unused_gpu() -> str | None:
    """Why torch sees no card although the driver does, and what to do about it."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    with GPUMemoryMonitor() as monitor:
        count, cuda = monitor.driver()
        generations = monitor.generations()
    if not count:
        return None
    built = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is a CPU build"
    fix = "Choose a build for your cards and driver at https://pytorch.org/get-started/locally"
    for index, (least_cuda, oldest, newest) in _BUILDS.items():
        runs = cuda != "unknown" and float(cuda) >= least_cuda
        if runs and all(oldest <= one <= newest for one in generations):
            url = f"https://download.pytorch.org/whl/{index}"
            fix = f"Try: pip install --force-reinstall torch --index-url {url}"
            break
    return (
        f"the driver sees {count} GPU(s) and runs CUDA up to {cuda}, but torch sees none; it "
        f"{built}. {fix}"
    )


def get_device(gpu_id: int | str | torch.device | None = None) -> torch.device:
    """A CUDA index, or auto, cpu, mps, cuda or cuda:N. One that is absent is an error."""
    name = "auto" if gpu_id is None else str(gpu_id)
    name = f"cuda:{name}" if name.isdigit() else name
    valid = re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name)
    require(valid, f"device={gpu_id} is not one of auto, cpu, mps, cuda or cuda:N")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    alone = get_world_size() == 1
    mps = torch.backends.mps.is_available()
    if name == "auto":
        name = "cuda" if count else "mps" if mps and alone else "cpu"
        if name == "cpu" and (problem := unused_gpu()):
            log.warning(f"using the CPU: {problem}")
    if name == "mps" and mps and torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(True, warn_only=True)  # Embedding has no such kernel
    if not name.startswith("cuda"):
        require(name == "cpu" or mps, "device=mps is not available here; use device=auto")
        return torch.device(name)
    problem = unused_gpu() or "torch sees no CUDA GPU; use device=auto or device=cpu"
    require(count, f"device={name}, but {problem}")
    if ":" in name:
        require(alone, f"device={name} would put every process on one card; use device=cuda")
        candidates = [int(name.partition(":")[2])]
    elif alone:  # a second call gives the same card
        candidates = list(_claims) or get_free_gpu(count)
    else:  # Slurm may show each task only its own card
        own_card = count == 1 and "TORCHELASTIC_RUN_ID" not in os.environ
        candidates = [0 if own_card else int(os.environ.get("LOCAL_RANK", 0))]
    require(candidates[0] < count, f"there is no cuda:{candidates[0]}; torch sees {count} GPU(s)")
    index = _claim_gpu(candidates)
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def device_in_use(tracked: Iterable[Any]) -> torch.device:
    """For a script that chooses for itself: where its weights are, or else its current card."""
    for one in tracked:
        if (
            isinstance(one, torch.nn.Module)
            and (weight := next(one.parameters(), None)) is not None
        ):
            return weight.device
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def check_own_cards(device: torch.device) -> None:
    """All ranks must call it, before NCCL would fail in its own words."""
    if device.type != "cuda" or get_world_size() == 1:
        return
    taken = gather((platform.node(), card_uuid(device.index)))
    fix = "ask for a card for each, as with --gpus-per-node, or start fewer"
    require(len(set(taken)) == len(taken), f"two processes are on one GPU; {fix}")
    if torch.cuda.device_count() == 1 and len({node for node, _ in taken}) < len(taken):
        log.warning(
            "each process sees only its own GPU, which can break NCCL. If it does, use Slurm's "
            "--gpus-per-node in place of --gpus-per-task, or add --gpu-bind=none."
        )


def check_scaling(device: torch.device, tracked: Collection[Any]) -> None:
    """On MPS, fused optimizers long ignored the scale of fp16 gradients."""
    is_scaled = any(isinstance(one, torch.GradScaler) and one.is_enabled() for one in tracked)
    optimizers = (one for one in tracked if isinstance(one, torch.optim.Optimizer))
    is_fused = any(optimizer.defaults.get("fused") for optimizer in optimizers)
    fix = "set optimizer.fused=false, or precision=bf16"
    require(not (device.type == "mps" and is_scaled and is_fused), f"for fp16 on MPS, {fix}")


@contextmanager
def allowing_tf32(allowed: bool | None) -> Iterator[None]:
    """torch allows it in cuDNN only. False forbids that too, and None changes nothing."""
    backends: list[Any] = [] if allowed is None else [torch.backends.cudnn]
    if allowed:
        backends.append(torch.backends.cuda.matmul)
    before = {}
    for backend in backends:
        with suppress(RuntimeError):  # the script's own fp32_precision conflicts, and stands
            before[backend] = backend.allow_tf32
            backend.allow_tf32 = allowed
    try:
        yield
    finally:
        for backend, value in before.items():
            backend.allow_tf32 = value


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return str(device)


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, {"bf16": torch.bfloat16, "fp16": torch.float16}[precision])


def move_to_device(sample: Any, device: torch.device | str) -> Any:
    kind = torch.device(device).type

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if kind == "mps" and tensor.dtype == torch.float64:  # which MPS lacks
            tensor = tensor.float()
        # Only a copy towards a CUDA card is safe to use without waiting for it.
        return tensor.to(device, non_blocking=kind == "cuda")

    return map_tensors(move, sample)


def move_to_cuda(sample: Any) -> Any:
    return move_to_device(sample, "cuda")
