"""The objects that a run tracks, on their way into and out of its checkpoints."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from utils import checkpoint
from utils.checkpoint import State
from utils.distributed import is_main_process, on_main
from utils.errors import require
from utils.files import flush_to_disk
from utils.model import get_model_obj
from utils.parallel import full_state
from utils.run.divergence import ADVICE, non_finite
from utils.run.saver import BackgroundSaver

log = logging.getLogger(__name__)


class TrackedState:
    """All ranks must call each method; rank 0 alone touches the folder."""

    def __init__(self, run_folder: Path, keep: int | None, owners: dict[str, Any]) -> None:
        require("model" in owners, "run.track() needs model=, the one to evaluate and keep")
        for name, owner in owners.items():
            fix = "give it state_dict() and load_state_dict(), or wrap it in a class that has them"
            require(hasattr(owner, "state_dict"), f"run.track() cannot save {name}; {fix}")
        self.run_folder, self.keep, self.owners = run_folder, keep, owners
        self.directory = run_folder / "checkpoints"
        self.saver = BackgroundSaver()
        modules = {name: get_model_obj(o) for name, o in owners.items() if isinstance(o, nn.Module)}
        buffers = {name: dict(module.named_buffers()) for name, module in modules.items()}
        self._infinite_by_design = set(non_finite(buffers))  # attention masks, say

    def restore(self) -> State | None:
        """Load the newest checkpoint, and finish whatever a kill left half done around it."""
        state = checkpoint.auto_load_model(self.directory, **self.owners)
        on_main(lambda: self._tidy(state))
        return state

    def _tidy(self, state: State | None) -> None:
        for leftover in self.directory.glob(".*.tmp"):
            leftover.unlink()
        if state is not None:
            checkpoint.point_at(
                checkpoint.checkpoint_path(self.directory, state["step"]), "last.pt"
            )

    def confirm_best(self, step: int) -> bool:
        """Point best.pt at that step's checkpoint. False if the file is lost."""

        def confirm() -> bool:
            path = checkpoint.checkpoint_path(self.directory, step)
            link = self.directory / "best.pt"
            if _step_in(path) is None and not link.is_symlink() and _step_in(link) == step:
                link.replace(path)  # a copy of the folder made the link a file of its own
            if not path.exists():
                log.warning(
                    f"the best checkpoint, step {step}, is lost; choosing anew from here on"
                )
                if not link.exists():
                    link.unlink(missing_ok=True)
                return False
            checkpoint.point_at(path, "best.pt")
            if self.keep:
                checkpoint.prune_checkpoints(self.directory, self.keep)
            return True

        return on_main(confirm)

    def reserve(self) -> None:
        """Call after a step, once the optimizer has its state."""
        state = {name: owner.state_dict() for name, owner in self.owners.items()}
        if is_main_process():
            self.saver.reserve(state)

    def save(self, extra: State, is_best: bool, when_saved: Callable[[], None]) -> None:
        """Returns once the state is copied. `when_saved` is called from the writing thread."""
        state = {name: full_state(owner) for name, owner in self.owners.items()} | extra

        def write(copy: State) -> None:
            bad = [name for name in non_finite(copy) if name not in self._infinite_by_design]
            problem = f"{', '.join(bad[:3])} non-finite at step {copy['step']}"
            require(not bad, f"training diverged: {problem}, so that step was not saved. {ADVICE}")
            flush_to_disk(self.run_folder / "metrics.jsonl")  # the checkpoint counts on its rows
            checkpoint.save_checkpoint(copy, self.directory, is_best, self.keep)
            when_saved()

        if is_main_process():
            self.saver.save(state, write)

    def wait(self) -> None:
        on_main(self.saver.wait)

    def load_model(self, step: int) -> None:
        state = checkpoint.load_checkpoint(checkpoint.checkpoint_path(self.directory, step))
        checkpoint.restore(state, model=self.owners["model"])


def _step_in(path: Path) -> int | None:
    """None if the checkpoint is absent, or damaged and now set aside."""
    try:
        return checkpoint.load_checkpoint(path)["step"] if path.exists() else None
    except checkpoint.DamagedCheckpoint as problem:
        checkpoint.set_aside(path, problem)
        return None
