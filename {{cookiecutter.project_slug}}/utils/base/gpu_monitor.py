"""Asking the NVIDIA driver how full each card is, and who is using it."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import psutil
import pynvml
import torch

GIB = 2**30
BUSY_BYTES = 256 * 2**20  # a process that holds less, such as a desktop, is not a job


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
        cards = (self._ask(pynvml.nvmlDeviceGetHandleByIndex, n) for n in range(self.driver()[0]))
        ask = partial(self._ask, pynvml.nvmlDeviceGetCudaComputeCapability)
        return [tuple(found) for card in cards if card and (found := ask(card))]

    def other_jobs(self, device: int) -> list[str]:
        processes = self._ask_card(pynvml.nvmlDeviceGetComputeRunningProcesses, device) or []
        # Windows tells no process's memory, and lists every window. Elsewhere that is a hidden job.
        unknown = 0 if sys.platform == "win32" else BUSY_BYTES
        return [
            _describe_process(process.pid)
            for process in processes
            if process.pid != os.getpid() and (process.usedGpuMemory or unknown) >= BUSY_BYTES
        ]


def card_uuid(device: int) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def _describe_process(pid: int) -> str:
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        return f"{process.name()} of {process.username()} (pid {pid})"
    return f"pid {pid}"
