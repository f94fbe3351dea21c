"""Randomness that is derived from (seed, step, ...), so that none of it has to be saved."""

import hashlib
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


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


def seed_step(device: torch.device, seed: int, step: int, rank: int) -> None:
    """For dropout. A new seed makes cuDNN's RNNs wait for the card, so that is the price of exact
    resume; where cuDNN may pick its fastest kernels, the card's generator mostly just runs on.
    """
    if device.type == "cuda" and torch.backends.cudnn.benchmark and step % 100:
        device = torch.device("cpu")
    seed_everything(device, seed, "model", step, rank)


def generator_states() -> dict[str, Any]:
    """Those of the global generators, in a form that a checkpoint can hold."""
    kind, keys, *rest = np.random.get_state()
    states = {"python": random.getstate(), "numpy": (kind, keys.tolist(), *rest)}  # type: ignore[attr-defined]
    card = {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}
    return states | {"torch": torch.get_rng_state()} | card


def set_generator_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])


@contextmanager
def generators_kept() -> Iterator[None]:
    states = generator_states()
    try:
        yield
    finally:
        set_generator_states(states)


def set_deterministic(deterministic: bool) -> None:
    """Choose between kernels that give the same bits every time and the fastest ones."""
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
