"""Claiming GPUs, so that jobs which start together take different ones. No torch is needed."""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pynvml

from .files import try_lock

BUSY_BYTES = 256 * 2**20  # a process that holds less, such as a desktop, is not a job


class Card(NamedTuple):
    name: str  # as CUDA_VISIBLE_DEVICES gives it
    uuid: str  # as the driver gives it


def claim(uuid: str, seat: int = 0) -> BinaryIO | None:
    """A lock that lasts until it is closed, or None if it is taken. Seat 0 is the first user's."""
    folder = Path(tempfile.gettempdir()) / f"gpu-claims-{Path.home().name}"
    folder.mkdir(exist_ok=True)
    return try_lock(folder / f"{uuid.removeprefix('GPU-').removeprefix('MIG-')}.{seat}")


def is_a_job(process: Any) -> bool:
    """Windows tells no process's memory, and lists every window. Elsewhere that is a hidden job."""
    unknown = 0 if sys.platform == "win32" else BUSY_BYTES
    return process.pid != os.getpid() and (process.usedGpuMemory or unknown) >= BUSY_BYTES


def is_busy(card: Card) -> bool:
    """Whether anyone's job is on it. Call `visible_cards` first."""
    with suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByUUID(card.uuid)
        return any(map(is_a_job, pynvml.nvmlDeviceGetComputeRunningProcesses(handle)))
    return False


def visible_cards() -> list[Card]:
    """Those that CUDA_VISIBLE_DEVICES allows. An index counts the cards along the bus."""
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        uuids = {str(index): pynvml.nvmlDeviceGetUUID(one) for index, one in enumerate(handles)}
    except pynvml.NVMLError:
        return []
    cards = []
    for name in map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(uuids)).split(",")):
        if name.startswith("MIG-"):
            cards.append(Card(name, name))
        elif found := [u for i, u in uuids.items() if name == i or (name and u.startswith(name))]:
            cards.append(Card(name, found[0]))
        else:
            break  # as CUDA does
    return cards
