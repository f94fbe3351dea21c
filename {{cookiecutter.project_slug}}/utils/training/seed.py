"""Random generators: seeding them, and saving and restoring their states."""

import hashlib
import os
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
MOST_OBJECTS = 1000  # so many are searched for generators
GLOBAL = {
    "torch": torch.default_generator,
    "numpy": np.random.mtrand._rand,
    "python": random.random.__self__,  # type: ignore[attr-defined]
}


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
            # Even an equal state would make cuDNN's recurrent layers draw a new dropout seed.
            if not torch.equal(state, torch.cuda.get_rng_state(card)):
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


def generators_in(owner: object) -> dict[str, Any]:
    """By the way to each, the generators that `owner` holds, as in dataset.transform.rng."""
    found = {}
    waiting = [("", owner)]
    seen = {id(owner)}
    for name, value in waiting:  # which grows on the way
        if is_private(value):
            found[name] = value
        for key, part in _held_by(value):
            if id(part) not in seen and len(waiting) < MOST_OBJECTS:
                seen.add(id(part))
                waiting.append((f"{name}.{key}", part))
    return found


def _held_by(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, list | tuple | dict):
        held = value.items() if isinstance(value, dict) else enumerate(value)
        return list(held) if len(value) <= 100 else []  # a longer one holds examples
    if isinstance(value, type | ModuleType):
        return []
    if isinstance(value, partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, MethodType):
        return [("self", value.__self__)]
    return list(getattr(value, "__dict__", {}).items())


def own_generators(dataset: Any) -> list[Any]:
    """Those that a dataset holds, and those in the module of its class."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    module = getattr(sys.modules.get(type(dataset).__module__), "__dict__", {})
    return [*generators_in(dataset).values(), *filter(is_private, list(module.values()))]


def seed_for_an_item(generators: Sequence[Any], *parts: object) -> None:
    """A dataset's own generators too, or each worker and each epoch would repeat their draws."""
    seed_host(*parts)
    for number, generator in enumerate(generators):
        seed = derive_seed(*parts, "own", number)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        else:
            generator.seed(seed)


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
