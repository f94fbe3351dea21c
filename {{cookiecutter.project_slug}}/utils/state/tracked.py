"""The objects that a run tracks, on their way into and out of its checkpoints."""

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from .. import checkpoint
from ..base.errors import require
from ..base.files import checkpoint_path, flush_to_disk, point_at
from ..checkpoint import State
from ..training.distributed import is_main_process, on_main
from ..training.model import FROZEN_ENTRY, FrozenParameters, get_model_obj
from ..training.parallel import full_state
from ..training.tensors import is_sharded, map_tensors
from .divergence import ADVICE, Diverged, non_finite
from .plain import Place, Tracked, dotted, saved_at
from .saver import BackgroundSaver, rank_differences, take_own_rank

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
        self.run_folder = run_folder
        self.keep = keep
        self.owners = owners
        self.device = device
        self.directory = run_folder / "checkpoints"
        self.saver = BackgroundSaver()
        self._tracked = {name: Tracked(name, owner, device) for name, owner in owners.items()}
        self.kept: list[int] = []  # steps whose checkpoints are never pruned
        self.unsaveable: list[str] = []  # what the latest copy had to leave out
        self._has_stepped = False
        self._held: tuple[State, State | None] | None = None  # with the best that it counts on
        self._scored: State | None = None  # the weights of a best validation, until they are saved
        # With those inside a tracked list or dict.
        self.objects = {p: o for t in self._tracked.values() for p, o in t.objects.items()}
        self._modules = {
            dotted(place): get_model_obj(one)
            for place, one in self.objects.items()
            if isinstance(one, nn.Module)
        }
        self._sizes = {
            place: len(one.param_groups)
            for place, one in self.objects.items()
            if isinstance(one, torch.optim.Optimizer)
        }
        weighty = (p[0] for p, one in self.objects.items() if isinstance(one, nn.Module | Tensor))
        self._with_weights = {*weighty, *(n for n, o in owners.items() if isinstance(o, Tensor))}
        buffers = {name: dict(module.named_buffers()) for name, module in self._modules.items()}
        self._infinite_by_design = set(non_finite(buffers))  # attention masks, say
        self._frozen = {
            name: FrozenParameters(module)
            for name, module in self._modules.items()
            if trainable_only and name in owners
        }

    def _own(self, name: str) -> str:
        """The run's own entries give way to tracked objects of the same name."""
        return f"run.{name}" if name in self.owners else name

    def _collect(self, names: Collection[str] | None = None) -> State:
        chosen = {n: t for n, t in self._tracked.items() if names is None or n in names}
        self.unsaveable = []
        for tracked in chosen.values():  # after the first step, it is better to save the rest
            tracked.is_strict = not self._has_stepped
        state = {name: tracked.state_dict() for name, tracked in chosen.items()}
        replaced = {name: t.replaced for name, t in chosen.items() if t.replaced}
        for name, parameters in self._frozen.items():
            hashes = state.setdefault(FROZEN_ENTRY, {})[name] = parameters.unchanged()
            for key in hashes:
                state[name].pop(key, None)
        return state | {self._own("replaced"): replaced}

    def held_in_place(self) -> set[int]:
        """The ids of the arrays whose values a load puts back."""
        arrays = [array for one in self._tracked.values() for array in one.arrays_in_place()]
        for module in self._present().values():
            for layer in module.modules() if isinstance(module, nn.Module) else ():
                unsaved = layer._non_persistent_buffers_set
                arrays += layer._parameters.values()
                arrays += [one for name, one in layer._buffers.items() if name not in unsaved]
        return set(map(id, arrays))

    def _weights(self) -> dict[str, Tensor]:
        """Those that hold a gradient of their own, by their places in a checkpoint."""
        weights = {dotted(p): one for p, one in self._present().items() if isinstance(one, Tensor)}
        for place, module in self._present().items():
            if isinstance(module, nn.Module):
                weights.update(get_model_obj(module).named_parameters(prefix=dotted(place)))
        return {name: w for name, w in weights.items() if w.is_leaf}

    def _present(self) -> dict[Place, Any]:
        """What stands in each object's place now, since a loop may swap or replace them."""
        return {place: saved_at(self.owners, place) for place in self.objects}

    def _gradients(self) -> dict[str, Tensor]:
        """A loop may add them up over several steps."""
        weights = self._weights().items()
        return {name: w.grad for name, w in weights if w.grad is not None and not is_sharded(w)}

    def _groups(self) -> dict[str, list[list[str | None]]]:
        """The weights in each optimizer's groups, by name, so that added groups can come back."""
        names = {id(weight): name for name, weight in self._weights().items()}
        return {
            dotted(place): [[names.get(id(p)) for p in g["params"]] for g in one.param_groups]
            for place, one in self._present().items()
            if isinstance(one, torch.optim.Optimizer)
            and len(one.param_groups) != self._sizes.get(place)
        }

    def schedulers(self) -> list[str]:
        return [name for name, owner in self.owners.items() if isinstance(owner, LRScheduler)]

    def load(
        self,
        step: int,
        edit: Callable[[State], None],
        is_provisional: bool,
        spared: Collection[str],
    ) -> State:
        """Load all but the `spared` objects, and return the run's own entries.

        A provisional load is followed by the top of an epoch, which may add groups itself.
        """
        state = checkpoint.load_checkpoint(checkpoint_path(self.directory, step))
        on_main(self._tidy)
        chosen = {name: one for name, one in self._tracked.items() if name not in spared}
        self._load(state, chosen, edit, is_provisional)
        return {n.removeprefix("run."): entry for n, entry in state.items() if n not in self.owners}

    def _load(
        self,
        state: State,
        chosen: dict[str, Tracked],
        edit: Callable[[State], None] | None = None,
        is_provisional: bool = False,
    ) -> None:
        take_own_rank(state, state.get(self._own("ranks"), {}))
        for name, tracked in chosen.items():
            tracked.replaced = state.get(self._own("replaced"), {}).get(name, {})
        if edit:
            edit(state)
        # Weights come first: an optimizer needs the shapes that a lazy module gets by its load.
        first = {n for n in chosen if n in self._with_weights and not self._has_optimizer(n)}
        checkpoint.restore_each(state, {n: one for n, one in chosen.items() if n in first})
        groups = state.get("run.groups", {})
        weights = self._weights()
        waiting = set()
        for place, one in self._present().items():
            if isinstance(one, torch.optim.Optimizer) and place[0] in chosen:
                if is_provisional and dotted(place) in groups:
                    waiting.add(place[0])
                else:
                    _regroup(one, groups.get(dotted(place)), self._sizes.get(place, 0), weights)
        rest = {n: one for n, one in chosen.items() if n not in first | waiting}
        checkpoint.restore_each(state, rest)
        if (gradients := state.get(self._own("gradients"))) is None:
            return
        for name, weight in self._weights().items():
            if name in gradients:
                weight.grad = gradients[name].to(weight.device, weight.dtype)
            elif name.partition(".")[0] in chosen:
                weight.grad = None

    def _has_optimizer(self, name: str) -> bool:
        return any(place[0] == name for place in self._sizes)

    def _tidy(self) -> None:
        for leftover in self.directory.glob(".*.tmp"):
            with suppress(PermissionError):  # on Windows, a link to a file that is open
                leftover.unlink()
        point_at(checkpoint.list_checkpoints(self.directory)[-1], "last.pt")

    def _best_file(self, step: int) -> Path:
        scored = checkpoint_path(self.directory, step, "scored")
        return scored if scored.exists() else checkpoint_path(self.directory, step)

    def _make_best(self, path: Path) -> None:
        point_at(path, "best.pt")
        if self.keep:
            checkpoint.prune_checkpoints(self.directory, self.keep, self.kept)

    def drop_a_stand_in(self, step: int) -> None:
        """In a copy of a run, a later checkpoint may have been written over that step's file."""

        def drop() -> None:
            path = self._best_file(step)
            if _step_in(path) not in (None, step):
                path.unlink()

        on_main(drop)

    def point_at_best(self, step: int) -> bool:
        """Point best.pt at that step's checkpoint. Returns False if the file is lost."""
        return on_main(lambda: self._point_at_best(step))

    def _point_at_best(self, step: int) -> bool:
        path = self._best_file(step)
        link = self.directory / "best.pt"
        if _step_in(path) is None and not link.is_symlink() and _step_in(link) == step:
            link.replace(path)  # a copy of the folder made the link a file of its own
        if path.exists():
            self._make_best(path)
            return True
        log.warning(f"the best checkpoint, step {step}, is lost; choosing anew from here on")
        if not link.exists():
            link.unlink(missing_ok=True)  # it points at nothing
        return False

    def reserve(self) -> None:
        """Call after the first step: optimizers have state, and what cannot be saved shows."""
        state = self._collect() | {"gradients": self._gradients()}
        self._has_stepped = True
        if is_main_process():
            self.saver.reserve(state)

    def hold(self, extra: State, per_rank: Callable[[], State] = dict) -> None:
        """Copy the state as it is now. It can then be written whatever happens to the objects."""
        state = self._collect() | {self._own("gradients"): self._gradients()}
        if groups := self._groups():
            state["run.groups"] = groups
            if any(None in group for own in groups.values() for group in own[1:]):
                fix = "Pass the module that holds them to the loop."
                self.unsaveable.append(
                    f"an optimizer has gained weights that are not tracked. {fix}"
                )
        state |= per_rank()
        if by_rank := rank_differences(state, self.owners):
            state[self._own("ranks")] = by_rank
        state |= {self._own(name): entry for name, entry in extra.items()}
        self._held = None  # in case the copy over it fails
        self._held = (self.saver.copy(state), self._scored) if is_main_process() else None

    def hold_scored(self, extra: State) -> None:
        """Copy the weights that have just earned the best score."""
        state = self._collect(self._with_weights) | {self._own(n): e for n, e in extra.items()}
        if is_main_process():
            self._scored = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), state)

    def write_scored(self) -> None:
        """For a best validation after a loop, which no checkpoint follows."""

        def write() -> None:
            assert self._scored
            last = checkpoint.load_checkpoint(checkpoint.list_checkpoints(self.directory)[-1])
            self._make_best(self._file_for(self._scored, last))

        on_main(write)
        self._scored = None

    def _file_for(self, scored: State, saved: State) -> Path:
        """A checkpoint can stand for a score only if its weights are those that earned it."""
        path = checkpoint_path(self.directory, scored["step"], "scored")
        pairs = ((_tensors_in(scored[n]), _tensors_in(saved.get(n))) for n in self._with_weights)
        is_alike = all(len(a) == len(b) and all(map(_is_alike, a, b)) for a, b in pairs)
        if is_alike and scored["step"] == saved["step"]:
            path.unlink(missing_ok=True)
            return checkpoint_path(self.directory, saved["step"])
        checkpoint._write(scored, path)
        return path

    def write_held(self, when_saved: Callable[[], None]) -> None:
        """Needs no other rank. `when_saved` is called from the writing thread."""
        if self._held is None:
            return
        held, scored = self._held
        self._held = None
        kept = self.kept
        self._scored = None if scored is self._scored else self._scored

        def write(copy: State) -> None:
            learnt = {dotted(place): saved_at(copy, place) for place in self.objects}
            if bad := self._newly_non_finite(learnt):
                problem = f"{bad} non-finite at step {copy['step']}, so that step was not saved"
                raise Diverged(f"training diverged: {problem}. {ADVICE}")
            flush_to_disk(self.run_folder / "metrics.jsonl")  # the checkpoint counts on its rows
            best = self._file_for(scored, copy) if scored else None
            checkpoint.save_checkpoint(copy, self.directory)
            if best:
                point_at(best, "best.pt")
            if self.keep:
                checkpoint.prune_checkpoints(self.directory, self.keep, kept)
            when_saved()

        self.saver.submit(held, write)

    def _newly_non_finite(self, state: State) -> str:
        masks = {
            f"{m}.{n}"
            for m, one in self._modules.items()
            for n, b in one.named_buffers()
            if "running" not in n
        }
        bad = [name for name in non_finite(state) if name not in self._infinite_by_design | masks]
        return ", ".join(bad[:3])

    def non_finite_weights(self) -> str:
        """The names of some, on rank 0. Weights are modules' and tensors that need a gradient."""
        of_modules = {name: full_state(module) for name, module in self._modules.items()}
        whole = {name: w for name, w in self._weights().items() if not is_sharded(w)}
        return self._newly_non_finite(whole | of_modules)

    def wait(self) -> None:
        on_main(self.saver.wait)

    def load_best(self, step: int, only_weights: bool) -> None:
        state = checkpoint.load_checkpoint(self._best_file(step))
        names = self._with_weights if only_weights else self.owners
        self._load(state, {name: self._tracked[name] for name in names if name in state})


def _regroup(optimizer: Any, saved: Any, first: int, weights: dict[str, Tensor]) -> None:
    """Give it the groups that it had when it was saved. `first` are those that it was made with."""
    del optimizer.param_groups[first:]
    for names in (saved or [])[len(optimizer.param_groups) :]:
        require(None not in names, "the checkpoint's optimizer has weights that were not tracked")
        optimizer.add_param_group({"params": [weights[name] for name in names]})


def _tensors_in(state: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, state)
    return found


def _is_alike(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first.to_dense(), second.to_dense())


def _step_in(path: Path) -> int | None:
    """None if the checkpoint is absent, or damaged and now set aside."""
    try:
        return checkpoint.load_checkpoint(path)["step"] if path.exists() else None
    except checkpoint.DamagedCheckpoint as problem:
        checkpoint.set_aside(path, problem)
        return None
