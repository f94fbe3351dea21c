"""Running averages and accuracy. Updating a meter never waits for the device; reading one does."""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from .base.text import format_duration
from .training.distributed import gather

T = TypeVar("T")


def total_and_count(value: Any, n: float | None) -> tuple[Any, float]:
    """One number is a mean over `n` items. Several are one per item, and zero for padding."""
    if not isinstance(value, Tensor):
        if getattr(value, "size", 1) == 1:
            n = 1 if n is None else n
            return float(value.item() if hasattr(value, "item") else value) * n, n
        value = torch.tensor(value)
    value = value.detach() if value.requires_grad else value
    total = value.sum(dtype=torch.float32 if value.is_mps else torch.float64)
    size = value.numel()
    n = size if n is None else n
    return (total * n if size == 1 and n != 1 else total), n


def _mean(total: Any, count: float) -> float:
    return float(total) / count if count else 0.0


class AverageMeter:
    """The latest value, and the average since the last reset."""

    def __init__(self, name: str, fmt: str = ":f") -> None:
        self.name = name
        self.fmt = fmt
        self.reset()

    def reset(self) -> None:
        self._latest: tuple[Any, float] = (0.0, 0)
        self._total: Any = 0.0
        self.count: float = 0

    def update(self, val: Any, n: float | None = None) -> None:
        total, n = total_and_count(val, n)
        if n:
            self._latest = total, n
            self._total = self._total + total
            self.count += n

    @property
    def val(self) -> float:
        return _mean(*self._latest)

    @property
    def sum(self) -> float:
        return float(self._total)

    @property
    def avg(self) -> float:
        return _mean(self._total, self.count)

    def __str__(self) -> str:
        spec = self.fmt.removeprefix(":")
        return f"{self.name} {self.val:{spec}} ({self.avg:{spec}})"


class SmoothedValue:
    """Statistics over a window of recent updates, and the average of all of them."""

    def __init__(self, window_size: int = 20, fmt: str | None = None) -> None:
        self.fmt = fmt or "{median:.4f} ({global_avg:.4f})"
        self._window: deque[tuple[Any, float]] = deque(maxlen=window_size)
        # (total, count) pairs. Keeping them apart makes a second synchronisation harmless.
        self.local: tuple[Any, float] = (0.0, 0)
        self._shared: tuple[float, float] = (0.0, 0)

    def update(self, value: Any, n: float | None = None) -> None:
        self.add(*total_and_count(value, n))

    def add(self, total: Any, n: float) -> None:
        """The sum over `n` items."""
        if n:
            self._window.append((total, n))
            self.local = (self.local[0] + total, self.local[1] + n)

    def synchronize_between_processes(self) -> None:
        """Makes `total`, `count` and `global_avg` cover all ranks; the window stays local."""
        self._share(gather((float(self.local[0]), self.local[1])))

    def _share(self, parts: Sequence[tuple[float, float]]) -> None:
        totals, counts = zip(self._shared, *parts, strict=True)
        self._shared = (sum(totals), sum(counts))
        self.local = (0.0, 0)

    def _recent(self) -> list[float]:
        return [_mean(*entry) for entry in self._window] or [0.0]

    @property
    def total(self) -> float:
        return self._shared[0] + float(self.local[0])

    @property
    def count(self) -> float:
        return self._shared[1] + self.local[1]

    @property
    def global_avg(self) -> float:
        return _mean(self.total, self.count)

    @property
    def avg(self) -> float:
        return _mean(sum(total for total, _ in self._window), sum(n for _, n in self._window))

    @property
    def median(self) -> float:
        return statistics.median(self._recent())

    @property
    def max(self) -> float:
        return max(self._recent())

    @property
    def value(self) -> float:
        return self._recent()[-1]

    def __str__(self) -> str:
        names = ("median", "avg", "global_avg", "max", "value")
        return self.fmt.format(**{name: getattr(self, name) for name in names})


class ProgressMeter:
    """Prints a position such as `Epoch: [3][  7/100]`, then the meters."""

    def __init__(self, num_batches: int | None, meters: Iterable[object], prefix: str = "") -> None:
        self.num_batches = num_batches
        self.meters = list(meters)
        self.prefix = prefix

    def line(self, batch: int) -> str:
        total = "?" if self.num_batches is None else str(self.num_batches)
        return "\t".join([f"{self.prefix}[{batch:{len(total)}d}/{total}]", *map(str, self.meters)])

    def display(self, batch: int) -> None:
        print(self.line(batch), flush=True)


class MetricLogger:
    """Meters by name, made on first use."""

    def __init__(self, delimiter: str = "\t", window_size: int = 20) -> None:
        self.meters: dict[str, SmoothedValue] = defaultdict(partial(SmoothedValue, window_size))
        self.delimiter = delimiter

    def update(self, n: float | None = None, **values: Any) -> None:
        """Each value is a mean over `n` items, or a tensor with one entry per item."""
        for name, value in values.items():
            if value is not None:
                self.meters[name].update(value, n)

    def add_meter(self, name: str, meter: SmoothedValue) -> None:
        self.meters[name] = meter

    def __getattr__(self, name: str) -> SmoothedValue:
        if not name.startswith("_") and name != "meters" and name in self.meters:
            return self.meters[name]
        raise AttributeError(f"MetricLogger has no meter or attribute {name!r}")

    def __str__(self) -> str:
        return self.delimiter.join(f"{name}: {meter}" for name, meter in self.meters.items())

    def state_dict(self) -> dict[str, Any]:
        """What each rank has not yet synchronised. All ranks must call it."""
        mine = {name: (float(m.local[0]), m.local[1]) for name, m in self.meters.items()}
        return {"ranks": gather(mine)}

    def load_state_dict(self, state: dict[str, Any], rank: int = 0, ranks: int = 1) -> None:
        for saved in state["ranks"][rank::ranks]:
            for name, (total, count) in saved.items():
                meter = self.meters[name]
                meter.local = (meter.local[0] + total, meter.local[1] + count)

    def synchronize_between_processes(self) -> None:
        ranks = self.state_dict()["ranks"]
        for name in dict.fromkeys(name for saved in ranks for name in saved):
            self.meters[name]._share([saved[name] for saved in ranks if name in saved])

    def averages(self) -> dict[str, float]:
        """Every meter's average over all ranks. All ranks must call it."""
        self.synchronize_between_processes()
        return {name: meter.global_avg for name, meter in self.meters.items() if meter.count}

    def log_every(
        self, iterable: Iterable[T], print_freq: int, header: str | None = None
    ) -> Iterator[T]:
        total = len(iterable) if isinstance(iterable, Sized) else None
        step_time = SmoothedValue(fmt="{avg:.4f}")
        data_time = SmoothedValue(fmt="{avg:.4f}")
        started = last = time.perf_counter()
        for done, item in enumerate(iterable, start=1):
            data_time.update(time.perf_counter() - last)
            yield item
            step_time.update(time.perf_counter() - last)
            if (done - 1) % print_freq == 0 or done == total:
                eta = format_duration(step_time.global_avg * (total - done)) if total else "?"
                parts = [header, ProgressMeter(total, []).line(done), f"eta: {eta}", str(self)]
                parts += [f"time: {step_time}", f"data: {data_time}"]
                if torch.cuda.is_initialized():
                    parts.append(f"max mem: {torch.cuda.max_memory_allocated() / 2**20:.0f}")
                print(self.delimiter.join(filter(None, parts)), flush=True)
            last = time.perf_counter()
        elapsed = format_duration(time.perf_counter() - started)
        print(f"{header or ''} Total time: {elapsed} ({step_time.global_avg:.4f} s / it)".strip())


def topk_hits(
    output: Tensor, target: Tensor, topk: Sequence[int] = (1,), may_be_nan: bool = True
) -> list[Tensor]:
    """For each k, 100 for the examples whose class is among the k highest scores, else 0."""
    if output.ndim == 2 and target.shape == output.shape:  # soft targets
        if output.shape[1] == 1:
            raise ValueError("expected scores for each class, not a single logit")
        target = target.argmax(1)
    if output.ndim != 2 or target.shape not in ((len(output),), (len(output), 1)):
        raise ValueError(
            "expected scores [batch, classes] and targets [batch], "
            f"not {list(output.shape)} and {list(target.shape)}"
        )
    scores, classes = output.topk(min(max(topk), output.shape[1]))
    hits = classes.eq_(target.reshape(-1, 1))
    if may_be_nan:  # which sorts first
        hits.masked_fill_(scores.isnan(), 0)
    within = hits.cumsum_(1).mul_(100).unbind(1)
    return [within[min(k, len(within)) - 1] for k in topk]


def accuracy(output: Tensor, target: Tensor, topk: Sequence[int] = (1,)) -> list[Tensor]:
    """Top-k accuracy in percent, as a one-element tensor for each k."""
    return [h.sum(0, keepdim=True) / max(len(h), 1) for h in topk_hits(output, target, topk)]
