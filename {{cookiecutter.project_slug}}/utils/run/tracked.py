"""The objects that a run tracks, on their way into and out of its checkpoints."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from utils import checkpoint, frozen
from utils.checkpoint import State
from utils.distributed import is_main_process, on_main
from utils.errors import require
from utils.files import flush_to_disk
from utils.model import get_model_obj
from utils.parallel import full_state
from utils.run import ranks
from utils.run.divergence import ADVICE, Diverged, non_finite
from utils.run.plain import Tracked, dotted, saved_at
from utils.run.saver import BackgroundSaver
from utils.tensors import is_sharded

log = logging.getLogger(__name__)
CPU = torch.device("cpu")


class TrackedState:
    """All ranks must call each method; rank 0 alone touches the folder."""

    def __init__(
        self,
        run_folder: Path,
        keep: int | None,
        owners: dict[str, Any],
        device: torch.device = CPU,
        trainable_only: bool = False,
    ) -> None:
        reserved = sorted(owners.keys() & {"format", "step"})
        require(not reserved, f"a checkpoint needs the names {reserved} itself; choose others")
        self.run_folder, self.keep, self.owners = run_folder, keep, owners
        self.directory = run_folder / "checkpoints"
        self.saver = BackgroundSaver()
        self._tracked = {name: Tracked(name, owner, device) for name, owner in owners.items()}
        self._held: State | None = None
        # With those inside a tracked list or dict.
        self.objects = {p: o for t in self._tracked.values() for p, o in t.objects.items()}
        self._modules = {
            dotted(place): get_model_obj(one)
            for place, one in self.objects.items()
            if isinstance(one, nn.Module)
        }
        buffers = {name: dict(module.named_buffers()) for name, module in self._modules.items()}
        self._infinite_by_design = set(non_finite(buffers))  # attention masks, say
        self._frozen = {
            name: frozen.FrozenParameters(module)
            for name, module in self._modules.items()
            if trainable_only and name in owners
        }

    def _own(self, name: str) -> str:
        """The run's own entries give way to tracked objects of the same name."""
        return f"run.{name}" if name in self.owners else name

    def _collect(self) -> State:
        state = {name: tracked.state_dict() for name, tracked in self._tracked.items()}
        replaced = {name: t.replaced for name, t in self._tracked.items() if t.replaced}
        for name, parameters in self._frozen.items():
            hashes = state.setdefault(frozen.ENTRY, {})[name] = parameters.unchanged()
            for key in hashes:
                state[name].pop(key, None)
        # A loop may add up gradients over several steps.
        gradients = {name: w.grad for name, w in self._weights().items() if w.grad is not None}
        return state | {self._own("replaced"): replaced, self._own("gradients"): gradients}

    def _weights(self) -> dict[str, Tensor]:
        """Those that hold a gradient of their own."""
        weights = {dotted(p): one for p, one in self.objects.items() if isinstance(one, Tensor)}
        for name, module in self._modules.items():
            weights.update(module.named_parameters(prefix=name))
        return {name: w for name, w in weights.items() if w.is_leaf and not is_sharded(w)}

    def restore(self, edit: Callable[[State], None] | None = None) -> State | None:
        """Load the newest checkpoint into the tracked objects. Returns the run's own entries."""
        state = checkpoint.load_newest(self.directory)
        on_main(lambda: self._tidy(state))
        if state is None:
            return None
        self._load(state, edit)
        return {n.removeprefix("run."): entry for n, entry in state.items() if n not in self.owners}

    def _load(self, state: State, edit: Callable[[State], None] | None = None) -> None:
        ranks.take_own(state, state.get(self._own("ranks"), {}))
        for name, tracked in self._tracked.items():
            tracked.replaced = state.get(self._own("replaced"), {}).get(name, {})
        if edit:
            edit(state)
        checkpoint.restore_each(state, self._tracked)
        gradients = state.get(self._own("gradients"), {})
        for name, weight in self._weights().items():
            if name in gradients:
                weight.grad = gradients[name].to(weight)

    def _tidy(self, state: State | None) -> None:
        for leftover in self.directory.glob(".*.tmp"):
            with suppress(PermissionError):  # on Windows, a link to a file that is open
                leftover.unlink()
        if state is not None:
            checkpoint.point_at(
                checkpoint.checkpoint_path(self.directory, state["step"]), "last.pt"
            )

    def confirm_best(self, step: int, is_final: bool = False) -> bool:
        """Point best.pt at that step's checkpoint. False if the file is lost.

        In a copy of a run, another file may hold a pruned one's place; but not to the end.
        """

        def confirm() -> bool:
            path = checkpoint.checkpoint_path(self.directory, step)
            link = self.directory / "best.pt"
            found = _step_in(path)
            if is_final and found not in (None, step):
                path.unlink()
            if found is None and not link.is_symlink() and _step_in(link) == step:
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
        """Call after the first step: optimizers have state, and what cannot be saved shows."""
        state = self._collect()
        if is_main_process():
            self.saver.reserve(state)

    def hold(self, extra: State) -> None:
        """Copy the state as it is now. It can then be written whatever happens to the objects."""
        state = self._collect()
        if by_rank := ranks.differences(state, self.owners):
            state[self._own("ranks")] = by_rank
        state |= {self._own(name): entry for name, entry in extra.items()}
        self._held = None  # in case the copy over it fails
        self._held = self.saver.copy(state) if is_main_process() else None

    def write_held(self, is_best: bool, when_saved: Callable[[], None]) -> None:
        """Needs no other rank. `when_saved` is called from the writing thread."""

        def write(copy: State) -> None:
            learnt = {dotted(place): saved_at(copy, place) for place in self.objects}
            if bad := self._newly_non_finite(learnt):
                problem = f"{bad} non-finite at step {copy['step']}, so that step was not saved"
                raise Diverged(f"training diverged: {problem}. {ADVICE}")
            flush_to_disk(self.run_folder / "metrics.jsonl")  # the checkpoint counts on its rows
            checkpoint.save_checkpoint(copy, self.directory, is_best, self.keep)
            when_saved()

        held, self._held = self._held, None
        if held is not None:
            self.saver.submit(held, write)

    def save(self, extra: State, is_best: bool, when_saved: Callable[[], None]) -> None:
        """Returns once the state is copied."""
        self.hold(extra)
        self.write_held(is_best, when_saved)

    def _newly_non_finite(self, state: State) -> str:
        bad = [name for name in non_finite(state) if name not in self._infinite_by_design]
        return ", ".join(bad[:3])

    def non_finite_weights(self) -> str:
        """The names of some, on rank 0. Weights are modules' and tensors that need a gradient."""
        of_modules = {name: full_state(module) for name, module in self._modules.items()}
        return self._newly_non_finite(self._weights() | of_modules)

    def wait(self) -> None:
        on_main(self.saver.wait)

    def load_model(self, step: int) -> None:
        state = checkpoint.load_checkpoint(checkpoint.checkpoint_path(self.directory, step))
        checkpoint.restore(state, model=self._tracked["model"])

    def load_all(self, step: int) -> None:
        self._load(checkpoint.load_checkpoint(checkpoint.checkpoint_path(self.directory, step)))


def _step_in(path: Path) -> int | None:
    """None if the checkpoint is absent, or damaged and now set aside."""
    try:
        return checkpoint.load_checkpoint(path)["step"] if path.exists() else None
    except checkpoint.DamagedCheckpoint as problem:
        checkpoint.set_aside(path, problem)
        return None
