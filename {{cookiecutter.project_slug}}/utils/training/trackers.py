"""Mirrors of metrics.jsonl and media/.

A tracker is any class with `log(step, values)` and `close()`. It may also have
`log_image(step, name, path)`, `log_text(step, name, text)`, `mark_failed()` and `mark_stopped()`.
"""

import html
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

log = logging.getLogger(__name__)
CLOSING_SECONDS = 60  # a last upload may not hold up the run's end, or its requeue, for longer


class TensorBoard:
    def __init__(self, folder: Path, start_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Points that a killed attempt logged after its last checkpoint are dropped.
        self.writer = SummaryWriter(str(folder / "tensorboard"), purge_step=start_step + 1)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def log_image(self, step: int, name: str, path: Path) -> None:
        from PIL import Image

        pixels = np.asarray(Image.open(path).convert("RGB"))
        self.writer.add_image(name, pixels, step, dataformats="HWC")

    def log_text(self, step: int, name: str, text: str) -> None:
        self.writer.add_text(name, f"<pre>{html.escape(text)}</pre>", step)  # it reads Markdown

    def close(self) -> None:
        self.writer.close()


class WandB:
    def __init__(self, folder: Path, run_id: str, settings: dict[str, Any], **options: Any) -> None:
        import wandb

        self.run = wandb.init(
            dir=str(folder), id=run_id, resume="allow", config=settings, **options
        )
        self.wandb = wandb
        self.exit_code = 0
        self.run.define_metric("*", step_metric="step")  # W&B's own counter cannot go back

    def log(self, step: int, values: dict[str, float]) -> None:
        self.run.log({"step": step, **values})

    def log_image(self, step: int, name: str, path: Path) -> None:
        self.run.log({"step": step, name: self.wandb.Image(str(path))})

    def log_text(self, step: int, name: str, text: str) -> None:
        self.run.log({"step": step, name: self.wandb.Html(f"<pre>{html.escape(text)}</pre>")})

    def mark_failed(self) -> None:
        self.exit_code = 1

    def mark_stopped(self) -> None:
        self.run.mark_preempting()
        self.exit_code = 255  # W&B's own code for an interrupt; with 0 the run would be finished

    def close(self) -> None:
        self.run.finish(exit_code=self.exit_code)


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

    def _call(self, method: str, *arguments: Any) -> None:
        if hasattr(self._tracker, method):
            self._attempt(lambda: getattr(self._tracker, method)(*arguments))

    def log(self, row: dict[str, Any]) -> None:
        values = {f"{row['split']}/{k}": v for k, v in row.items() if isinstance(v, float)}
        self._call("log", row["step"], values)

    def log_file(self, step: int, name: str, path: Path) -> None:
        if path.suffix == ".png":
            self._call("log_image", step, name, path)
        else:
            self._call("log_text", step, name, path.read_bytes().decode())

    def close(self, succeeded: bool = True, was_stopped: bool = False) -> None:
        if not succeeded:
            self._call("mark_stopped" if was_stopped else "mark_failed")
        closing = threading.Thread(target=self._call, args=["close"], daemon=True)
        closing.start()
        closing.join(CLOSING_SECONDS)
        if closing.is_alive():
            log.warning("the tracker is slow to close, so it may lack the last rows")
