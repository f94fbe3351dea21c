"""A folder of checkpoints: step_00000040.pt, ..., with last.pt and best.pt pointing at them."""

import errno
import filecmp
import logging
import os
import pickle
import zipfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .base.errors import HINTS, OUT_OF_MEMORY, UserError, advice, require
from .base.files import (
    atomic_open,
    checkpoint_path,
    checkpoint_steps,
    flush_to_disk,
    point_at,
    stale_mark,
    writing,
)
from .base.files import make_symlink as make_symlink  # one of the documented helpers
from .training.distributed import is_main_process
from .training.model import frozen_stand_ins, get_model_obj, weights_left_out
from .training.parallel import load_full_state

log = logging.getLogger(__name__)
FORMAT = 1
State = dict[str, Any]


class DamagedCheckpoint(UserError):
    pass


def list_checkpoints(directory: str | Path) -> list[Path]:
    """Oldest step first."""
    return [checkpoint_path(directory, step) for step in checkpoint_steps(directory)]


def save_checkpoint(
    state: State, directory: str | Path, is_best: bool = False, keep: int | None = None
) -> Path:
    """Write `state` under its `step`, move the links, then drop all but `keep` and the best.

    Of several ranks, only the first writes.
    """
    require("step" in state, "a checkpoint needs a 'step', which names its file; add one")
    path = checkpoint_path(directory, state["step"])
    if not is_main_process():
        return path
    _write(state, path)
    if (newest := list_checkpoints(directory)[-1]) != path:
        log.warning(f"{newest} has a later step, so a resume takes that; give each run a folder")
    point_at(path, "last.pt")
    if is_best:
        point_at(path, "best.pt")
    if keep is not None:
        prune_checkpoints(directory, keep)
    return path


def _write(state: State, path: Path) -> None:
    with atomic_open(path) as file:
        try:
            torch.save({"format": FORMAT, **state}, file)
        except RuntimeError as error:  # torch hides a failed write behind an error of its own
            raise error.__context__ or error from None
        file.flush()
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(file.name)
        require(
            not unsafe,
            f"the checkpoint could not be loaded again, since it holds {', '.join(unsafe)}. "
            "Keep to tensors, numbers, strings, lists and dicts in every state_dict().",
        )
    flush_to_disk(path.parent)  # the new name must be safe before an old file goes


def prune_checkpoints(directory: str | Path, keep: int, spared: Collection[int] = ()) -> None:
    """Drop all but the newest `keep`, the best, and those of the `spared` steps.

    One also stays if a link in this folder, the one above or the working folder leads to it.
    """
    require(keep >= 1, f"cannot keep {keep} checkpoints; keep at least 1")
    links = [Path(directory) / "best.pt", Path(directory) / "last.pt"]
    if stale_mark(links[0]).exists():  # so it does not show which one is the best
        return
    for place in (Path(directory), Path(directory).parent, Path()):
        links += [path for path in place.glob("*") if path.is_symlink()]
    for path in [*list_checkpoints(directory)[:-keep], *Path(directory).glob("scored_*.pt")]:
        is_spared = path.stem.partition("_")[2] in {f"{step:08d}" for step in spared}
        if not is_spared and not any(_stands_for(link, path) for link in links):
            with writing(path), suppress(PermissionError):  # open on Windows; the next save retries
                path.unlink()


def _stands_for(link: Path, path: Path) -> bool:
    if link.is_symlink():
        return os.path.realpath(link) == os.path.realpath(path)
    return link.exists() and filecmp.cmp(link, path, shallow=False)


def _check_crcs(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(2) == b"\x80\x02":  # a plain pickle, as torch wrote before 1.6, has none
            return
    with zipfile.ZipFile(path) as archive:
        # torch's reader skips a member whose attributes say "folder", and returns garbage.
        if archive.testzip() or any(m.external_attr & 0x10 for m in archive.infolist()):
            raise zipfile.BadZipFile("its checksum does not match")


def _is_for_lack_of_memory(error: Exception, path: Path) -> bool:
    """The CPU's allocator raises a plain RuntimeError in words of its own, so it is tried again."""
    try:
        torch.empty(path.stat().st_size, dtype=torch.uint8)
    except (RuntimeError, MemoryError):
        return isinstance(error, RuntimeError | MemoryError)
    return isinstance(error, MemoryError) or advice(str(error), HINTS) == OUT_OF_MEMORY


def load_checkpoint(path: str | Path) -> State:
    """Load onto the CPU, after checking the CRCs that torch.load itself does not look at."""
    require(Path(path).is_file(), f"there is no checkpoint {path}")
    try:
        _check_crcs(Path(path))
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # damage shows up as nearly any kind of error
        unreadable = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
        if unreadable or _is_for_lack_of_memory(error, Path(path)):
            raise UserError(f"could not read {path}: {error!r}") from error  # no fault of the file
        reason = str(error).partition("\n")[0][:100]
        if isinstance(error, pickle.UnpicklingError):
            reason = "it holds more than tensors; save a model's state_dict(), not the model"
            if not zipfile.is_zipfile(path):  # the newest torch refuses even a sound one
                reason += ", with torch.save's present format"
        raise DamagedCheckpoint(f"{path} is damaged or not a checkpoint ({reason})") from error
    require(isinstance(state, dict), f"{path} holds no dictionary of weights")
    require(
        state.get("format", FORMAT) <= FORMAT,
        f"{path} has checkpoint format {state.get('format')}, newer than this code's {FORMAT}; "
        "use the code that wrote it, or update the template",
    )
    return state


def load_newest(directory: str | Path) -> State | None:
    """The newest good checkpoint, or None if there never was one. Damaged ones are set aside."""
    damaged: dict[Path, DamagedCheckpoint] = {}
    for path in reversed(list_checkpoints(directory)):
        try:
            state = load_checkpoint(path)
        except DamagedCheckpoint as error:
            damaged[path] = error
            continue
        for bad, problem in damaged.items():
            set_aside(bad, problem)
        return state
    require(
        not damaged,
        f"no checkpoint in {directory} is good: {', '.join(path.name for path in damaged)} "
        "damaged. Nothing was changed. Restore one from a backup, or start in a new folder.",
    )
    return None


def set_aside(path: Path, problem: Exception) -> None:
    with writing(path):
        path.replace(f"{path}.damaged")
    log.warning(f"{problem}; set aside as {path.name}.damaged")


def restore(state: State, **owners: Any) -> None:
    """Load each entry of `state` into the model, optimizer, ... of the same name."""
    restore_each(state, owners)


def restore_each(state: State, owners: Mapping[str, Any]) -> None:
    """`restore` for names that a user chose, of which `state` may be one."""
    has_model = "model" in state or "model" not in owners
    require(has_model, f"the checkpoint has {list(state)}; save the weights as 'model'")
    for name, owner in owners.items():
        if name not in state:
            log.warning(f"the checkpoint holds no {name!r}, so it starts afresh")
            continue
        if hashes := weights_left_out(state, name):
            module = owner if isinstance(owner, torch.nn.Module) else owner.value  # if tracked
            state[name].update(frozen_stand_ins(get_model_obj(module), hashes))
        try:
            load_full_state(owner, state[name])
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"the checkpoint's {name} does not fit this code: {' '.join(str(error).split())} "
                "Use the run's own snapshot and model settings, or start a run from its weights."
            ) from error


def auto_load_model(directory: str | Path, model: torch.nn.Module, **others: Any) -> State | None:
    """Restore `model` and the others (`optimizer=...`) from the newest good checkpoint, if any."""
    state = load_newest(directory)
    if state is not None:
        restore_each(state, {"model": model, **others})
    return state
