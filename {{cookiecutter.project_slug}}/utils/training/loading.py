"""What keeps a dataset's items the same, whether this process reads them or a worker does."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.data import IterableDataset

from ._generators import generator_state, is_private, set_generator_state, state_digest
from .seed import generators_kept

log = logging.getLogger(__name__)


def draws_on_its_own(dataset: Any, workers: int) -> bool:
    """Whether reading an item moves a generator that the dataset holds. With workers, say so."""
    owners = [dataset]
    for owner in owners:  # such as a Subset's dataset, or a transform
        held = getattr(owner, "__dict__", {}).items()
        owners += [v for n, v in held if n in ("dataset", "transform") and len(owners) < 10]
    found = [v for o in owners for v in getattr(o, "__dict__", {}).values() if is_private(v)]
    if not found or isinstance(dataset, IterableDataset) or hasattr(dataset, "get_batch"):
        return False
    before = [generator_state(generator) for generator in found]
    with generators_kept():
        dataset[0]
    has_drawn = [*map(state_digest, before)] != [state_digest(generator_state(g)) for g in found]
    for generator, state in zip(found, before, strict=True):
        set_generator_state(generator, state)
    if has_drawn and workers:
        log.warning(
            "the dataset draws from a random generator of its own. Each worker gets a copy of it, "
            "so the workers repeat each other's draws, and a resume can differ. Draw from the "
            "global generators, as with np.random.normal(), which are seeded for each batch."
        )
    return has_drawn


def one_thread() -> AbstractContextManager[None]:
    """As a worker has. More would round a large sum differently."""
    threads = torch.get_num_threads()
    return _lowered_from(threads) if threads > 1 else nullcontext()


@contextmanager
def _lowered_from(threads: int) -> Iterator[None]:
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
