"""Mirrors of metrics.jsonl. A tracker is any class with `log(step, values)` and `close()`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from utils.records import Row

log = logging.getLogger(__name__)


class TensorBoard:
    def __init__(self, folder: Path, start_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Points that a killed attempt logged after its last checkpoint are dropped.
        self.writer = SummaryWriter(str(folder / "tensorboard"), purge_step=start_step + 1)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


class WandB:
    def __init__(self, folder: Path, run_id: str, settings: dict[str, Any], **options: Any) -> None:
        import wandb

        self.run = wandb.init(dir=folder, id=run_id, resume="allow", config=settings, **options)
        self.run.define_metric("*", step_metric="step")  # W&B's own counter cannot go back

    def log(self, step: int, values: dict[str, float]) -> None:
        self.run.log({"step": step, **values})

    def close(self) -> None:
        self.run.finish()


class Guarded:
    """Whatever a tracker does wrong is a warning, after which the run goes on without it."""

    def __init__(self, start: Callable[[], Any] | None = None) -> None:
        self._tracker: Any = self._attempt(start) if start else None

    def _attempt(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except Exception as error:
            extra = {"tensorboard": "tensorboard", "wandb": "wandb"}.get(getattr(error, "name", ""))
            fix = f' Install it: pip install -e ".[{extra}]"' if extra else ""
            log.warning(f"the tracker failed ({error!r}); metrics.jsonl has every row.{fix}")
            self._tracker = None

    def log(self, row: Row) -> None:
        values = {f"{row['split']}/{k}": v for k, v in row.items() if isinstance(v, float)}
        if self._tracker:
            self._attempt(lambda: self._tracker.log(row["step"], values))

    def close(self) -> None:
        if self._tracker:
            self._attempt(self._tracker.close)
