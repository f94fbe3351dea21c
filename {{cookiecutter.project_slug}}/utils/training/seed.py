"""Random generators: seeding them, and saving and restoring their states."""

import hashlib
import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
GLOBAL = {
    "torch": torch.default_generator,
    "numpy": np.random.mtrand._rand,
    "python": random.random.__self__,  # type: ignore[attr-defined]
}

log = logging.getLogger(__name__)


def derive_seed(*parts: object) -> int:
    """32 bits, since NumPy and torch's CPU generator take no more."""
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=4).digest(), "little")


def seed_host(*parts: object) -> None:
    """Seed Python, NumPy and torch's CPU generator. Safe in a loader's worker.

    All three are Mersenne Twisters, so with one seed they would flip the same coins.
    """
    seed = derive_seed(*parts)
    random.seed(seed)  # which spreads it over the state in a way of its own
    np.random.seed(derive_seed(*parts, "numpy"))
    torch.default_generator.manual_seed(seed)  # 200 times quicker than torch.manual_seed


def seed_everything(device: torch.device, *parts: object) -> None:
    seed_host(*parts)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(derive_seed(*parts))


def seed_all_devices(*parts: object) -> int:
    """Without starting CUDA, whose cards the script may yet choose. Returns torch's seed."""
    seed_host(*parts)
    return torch.manual_seed(derive_seed(*parts)).initial_seed()


def generator_states() -> dict[str, Any]:
    """Those of the global generators, in a form that a checkpoint can hold."""
    kind, keys, *rest = np.random.get_state()
    states = {
        "python": random.getstate(),
        "numpy": (kind, keys.tolist(), *rest),  # type: ignore[attr-defined]
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        states["cards"] = [torch.cuda.get_rng_state(card) for card in _cards()]
    if torch.backends.mps.is_available():
        states["mps"] = torch.mps.get_rng_state()
    return states


def set_generator_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if "cards" in states and torch.cuda.is_available():
        for card, state in zip(_cards(), states["cards"], strict=False):
            torch.cuda.set_rng_state(state, card)
    if "mps" in states and torch.backends.mps.is_available():
        torch.mps.set_rng_state(states["mps"])


def _cards() -> list[int]:
    """The current one comes first, since a resume may be given another card."""
    count = torch.cuda.device_count()
    return [(torch.cuda.current_device() + n) % count for n in range(count)]


@contextmanager
def generators_kept() -> Iterator[None]:
    states = generator_states()
    try:
        yield
    finally:
        set_generator_states(states)


def set_deterministic(deterministic: bool | None) -> None:
    """Choose between kernels that repeat their bits and the fastest ones. None chooses neither."""
    if deterministic is None:
        return
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if "torch._inductor.config" in sys.modules:
        torch.use_deterministic_algorithms(deterministic)
    else:  # which that call would import, for over a second, to set what this variable sets
        os.environ["TORCHINDUCTOR_DETERMINISTIC"] = str(int(deterministic))
        torch.set_deterministic_debug_mode("error" if deterministic else "default")
    torch.set_num_threads(torch.get_num_threads())  # from then on MKL uses them all, every time
    torch.backends.cudnn.benchmark = not deterministic
    # Filling every new tensor costs time, and only matters to code that reads torch.empty().
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


@contextmanager
def any_kernels() -> Iterator[None]:
    """For work on the CPU that is exact anyway, such as counting."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("default")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def switches_in_force() -> dict[str, bool]:
    """torch's choices between exact kernels and fast ones."""
    cudnn = torch.backends.cudnn
    switches = {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "cudnn_deterministic": cudnn.deterministic,
        "cudnn_benchmark": cudnn.benchmark,
    }
    for name, backend in (("tf32", torch.backends.cuda.matmul), ("cudnn_tf32", cudnn)):
        try:
            switches[name] = backend.allow_tf32
        except RuntimeError:  # the script uses torch's newer switch
            switches[name] = backend.fp32_precision == "tf32"
    return switches


def is_private(value: Any) -> bool:
    """Whether it is a generator, and none of the global ones."""
    is_saveable = isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)
    return is_saveable and not any(value is shared for shared in GLOBAL.values())


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return {**generator.bit_generator.state, "spawned": _spawned(generator)}
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
        if (missing := state.get("spawned", 0) - _spawned(generator)) > 0:
            generator.spawn(missing)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _spawned(generator: np.random.Generator) -> int:
    return getattr(getattr(generator.bit_generator, "seed_seq", None), "n_children_spawned", 0)


def state_digest(state: Any) -> int:
    if isinstance(state, dict | tuple):
        parts = state.values() if isinstance(state, dict) else state
        return derive_seed(*(p if type(p) is int else state_digest(p) for p in parts))
    return derive_seed(np.asarray(state).tobytes() if hasattr(state, "shape") else state)


def warn_of_own_generator(dataset: Any) -> None:
    """For a dataset that workers read, if reading an item moves a generator that it holds."""
    owners = [dataset]
    for owner in owners:  # such as a Subset's dataset, or a transform
        held = getattr(owner, "__dict__", {}).items()
        owners += [v for n, v in held if n in ("dataset", "transform") and len(owners) < 10]
    found = [v for o in owners for v in getattr(o, "__dict__", {}).values() if is_private(v)]
    if not found or isinstance(dataset, IterableDataset) or hasattr(dataset, "get_batch"):
        return
    before = [generator_state(generator) for generator in found]
    with generators_kept():
        dataset[0]
    has_drawn = [*map(state_digest, before)] != [state_digest(generator_state(g)) for g in found]
    for generator, state in zip(found, before, strict=True):
        set_generator_state(generator, state)
    if has_drawn:
        log.warning(
            "the dataset draws from a random generator of its own. Each worker gets a copy of it, "
            "so the workers repeat each other's draws, and a resume can differ. Draw from the "
            "global generators, as with np.random.normal(), which are seeded for each batch."
        )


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
