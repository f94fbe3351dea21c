"""What a constant guess would score: a model that does no better has learnt nothing."""

import numpy as np


def constant_guess(targets: dict[str, np.ndarray], kind: str) -> dict[str, dict[str, float]]:
    """On each held-out split, for the training split's commonest class or mean value."""
    held_out = {name: values for name, values in targets.items() if name != "train" and len(values)}
    if kind == "class":
        guess = np.bincount(_labels(targets["train"])).argmax()
        return {n: {"acc1": 100 * float(np.mean(_labels(t) == guess))} for n, t in held_out.items()}
    mean = targets["train"].mean(0, dtype=np.float64)
    errors = {name: values - mean for name, values in held_out.items()}
    return {
        name: {"mae": float(np.abs(error).mean()), "rmse": float(np.sqrt(np.mean(error**2)))}
        for name, error in errors.items()
    }


def _labels(targets: np.ndarray) -> np.ndarray:
    rows = targets.reshape(len(targets), -1)
    return rows.argmax(1) if rows.shape[1] > 1 else rows[:, 0].astype(np.int64)
