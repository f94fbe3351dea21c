"""Random generators that a script makes for itself, from torch, NumPy or Python."""

import random
from typing import Any

import numpy as np
import torch

from .seed import derive_seed

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_GLOBAL = (torch.default_generator, np.random.mtrand._rand, random.random.__self__)  # type: ignore[attr-defined]


def is_private(value: Any) -> bool:
    """Whether it is a generator, and none of the global ones, which are seeded at each step."""
    is_saveable = isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)
    return is_saveable and not any(value is shared for shared in _GLOBAL)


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


def reseed(generator: Any, *key: object) -> None:
    """From `key` and its present state, so that two generators stay unlike each other."""
    seed = derive_seed(*key, state_digest(generator_state(generator)))
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state  # type: ignore[call-arg]
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
