"""A record of memory over time: labelled marks, and the peaks between them."""

import os
import sys
import threading
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import psutil
import torch

from .base.files import writing
from .base.plots import memory_rows, plot_memory
from .base.text import format_csv
from .device import GPUMemoryMonitor

MIB = 2**20
UNANSWERED = (psutil.Error, OSError)  # a process has gone, or the system will not say
SERIES = ("process_mib", "workers_mib", "torch_gpu_mib", "gpu_mib")


def _highest_so_far() -> int:
    """The system's own note of this process's peak, which misses none between two samples."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


class MemoryRecorder:
    """Appends to memory.csv as it goes; each row holds the peaks since the row before.

    A thread samples every `interval` seconds until `close()`. With `with_time`, labels carry
    the time of day. A folder that has a record already gets it continued.
    """

    def __init__(
        self, result_dir: str | Path, with_time: bool = False, interval: float = 0.05
    ) -> None:
        self.path = Path(result_dir) / "memory.csv"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.with_time = with_time
        self.interval = interval
        self.peak = dict.fromkeys(SERIES, 0.0)
        self._started = time.monotonic() - self._open_record()
        self._monitor = GPUMemoryMonitor()
        self._allocator_peak = 0
        self._process_peak = _highest_so_far()
        self._current_card = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        if torch.cuda.is_initialized():  # an earlier job's peak is not ours
            torch.cuda.reset_peak_memory_stats(self._card())
        self._process = psutil.Process()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._workers: dict[psutil.Process, int] = {}
        self._unwritten = dict.fromkeys(SERIES, 0.0)
        self._written_peak = self._written_at = self._next_listing = 0.0
        self._thread = self._start_watching()

    def _open_record(self) -> float:
        """Returns the seconds on record so far."""
        with writing(self.path), self.path.open("ab+") as file:
            size = file.tell()
            file.seek(max(0, size - 4096))
            *whole, torn = file.read().split(b"\n")
            file.truncate(size - len(torn))
            if not whole:
                file.write(format_csv([["seconds", "label", *SERIES]]).encode())
        with suppress(ValueError, IndexError):
            return float(whole[-1].partition(b",")[0])
        return 0.0

    def _start_watching(self) -> threading.Thread:
        thread = threading.Thread(target=self._watch, name="memory", daemon=True)
        thread.start()
        return thread

    def record(self, label: str) -> None:
        if os.getpid() != self._process.pid:  # forked: neither the thread nor the process is ours
            self._process = psutil.Process()
            self._lock = threading.Lock()
            self._closed = threading.Event()
            self._unwritten = dict.fromkeys(SERIES, 0.0)
            self._thread = self._start_watching()
        label = " ".join(str(label).split())
        with self._lock:
            self._list_workers()
            self._sample()
            self._write(f"{label} {datetime.now():%H:%M:%S}" if self.with_time else label)

    def _watch(self) -> None:
        while not self._closed.wait(self.interval):
            with self._lock:
                now = time.monotonic()
                if now > self._next_listing:
                    self._list_workers()
                self._sample()
                # A new high is written at once, as an out-of-memory kill may be next. Other
                # rows thin out as the run ages: a week makes about 8,000 of them.
                overdue = now - self._written_at > max(0.5, (now - self._started) / 1000)
                if overdue or sum(self._unwritten.values()) > 1.05 * self._written_peak:
                    self._write("")

    def _list_workers(self) -> None:
        """Note how much of each worker's memory is shared, so as not to count it again."""
        self._workers = {}
        began = time.thread_time()
        with suppress(*UNANSWERED):
            if hasattr(os, "waitid"):  # which raises at once if there is no child, and reaps none
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            self._workers = dict.fromkeys(self._process.children(recursive=True), 0)
        for worker in self._workers:
            with suppress(*UNANSWERED):
                memory = worker.memory_full_info()
                self._workers[worker] = memory.rss - memory.uss
        # This reads every process of the machine, so it is done more seldom where they are many.
        self._next_listing = time.monotonic() + max(1, 200 * (time.thread_time() - began))

    def _sample(self) -> None:
        own = workers = allocated = card = 0.0
        with suppress(*UNANSWERED):
            own = self._process.memory_info().rss
            highest = _highest_so_far()
            rose = highest > self._process_peak
            self._process_peak = highest
            own = highest if rose else own
        for worker, shared in self._workers.items():
            with suppress(*UNANSWERED):
                workers += max(0, worker.memory_info().rss - shared)
        if torch.cuda.is_initialized():
            device = self._card()
            highest = torch.cuda.max_memory_allocated(device)  # sees peaks between samples too
            rose = highest > self._allocator_peak
            self._allocator_peak = highest
            allocated = highest if rose else torch.cuda.memory_allocated(device)
            card = (self._monitor.get_device_mem_info(device) or {}).get("used", 0) * 2**30
        sizes = (own, workers, allocated, card)
        for name, size in zip(SERIES, sizes, strict=True):
            self._unwritten[name] = max(self._unwritten[name], size / MIB)
            self.peak[name] = max(self.peak[name], size / MIB)

    def _card(self) -> int:
        # The current device is a setting of each thread, so go by where the memory is.
        if not torch.cuda.memory_reserved(self._current_card):
            cards = [self._current_card, *range(torch.cuda.device_count())]
            self._current_card = max(cards, key=torch.cuda.memory_reserved)
        return self._current_card

    def _write(self, label: str) -> None:
        self._written_at = time.monotonic()
        self._written_peak = max(self._written_peak, sum(self._unwritten.values()))
        sizes = [round(size, 1) for size in self._unwritten.values()]
        self._unwritten = dict.fromkeys(SERIES, 0.0)
        row = format_csv([[round(self._written_at - self._started, 3), label, *sizes]])
        with suppress(OSError), self.path.open("ab") as file:  # not worth ending a run for
            file.write(row.encode())

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._monitor.close()

    def __enter__(self) -> "MemoryRecorder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def plot(self) -> Path:
        picture = self.path.with_suffix(".png")
        plot_memory(memory_rows(self.path), picture)
        return picture
