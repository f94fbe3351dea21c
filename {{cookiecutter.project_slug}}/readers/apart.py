"""No example is both trained on and scored, by this run or by those that it started from."""

import base64
import logging
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from readers.copies import are_among, keys_of, pieced_together
from readers.data import Arrays, Data, Info
from readers.holdout import Holdout
from utils.base.errors import require

log = logging.getLogger(__name__)
KEY_BYTES = 6  # two of a million examples share a key by chance once in some hundred runs


def keep_apart(data: Data, holdout: Holdout, originals: dict[str, Any]) -> dict[str, np.ndarray]:
    """Leaves examples out of `data`. Returns, for each split that has lost some, those it keeps.

    `originals` are by split. A new run's `info` gains the keys of all that it trains on.
    """
    if "train" in originals and not holdout.has_judged:
        holdout.judge_the_copies(keys_of(originals["train"]), pieced_together(originals["train"]))
    if not holdout.compares:
        return {}
    keys = {name: _short(keys_of(own)) for name, own in originals.items()}
    earlier = [decode(entry["keys"]) for entry in holdout.trained]
    trained = np.concatenate([*earlier, _short(holdout.also_trained)])
    scored = [name for name in keys if name != "train" or holdout.whole]
    kept = {name: ~are_among(keys[name], trained) for name in scored}
    if not holdout.whole and "train" in keys:
        held_out = np.concatenate([trained[:0], *(keys[name][kept[name]] for name in scored)])
        kept["train"] = ~are_among(keys["train"], held_out)
        own = {"keys": encode(keys["train"][kept["train"]]), "columns": data.info.get("compared")}
        data.info = {"trained": [own, *holdout.trained]} | data.info
    kept = {name: np.flatnonzero(mask) for name, mask in kept.items() if not mask.all()}
    for name, rows in kept.items():
        _leave_out(
            data, name, rows, is_scored=name in scored, is_said=name == "test" or not holdout.whole
        )
    return kept


def _leave_out(data: Data, name: str, rows: np.ndarray, is_scored: bool, is_said: bool) -> None:
    dataset = data.splits[name]
    why = "were trained on" if is_scored else "are also held out"
    how_many = f"{len(dataset) - len(rows):,} of the {len(dataset):,} {name} examples"
    require(
        len(rows), f"all {len(dataset):,} {name} examples {why}; give other data for that split"
    )
    if is_said:
        log.info(f"{how_many} {why}, so they are left out")
    part = (
        dataset.some(torch.from_numpy(rows))
        if isinstance(dataset, Arrays)
        else Subset(dataset, rows.tolist())
    )
    if name in data.others:
        data.others[name] = part
    else:
        setattr(data, name, part)


def trained_by(checkpoint: Any) -> list[Info]:
    """What the run of this checkpoint and its own ancestors trained on."""
    info = checkpoint.get("data") if "step" in checkpoint else None
    if isinstance(info, dict) and info.get("cut") and "trained" not in info and "rules" not in info:
        log.warning(
            "the first weights are from an earlier version, which did not note the examples that "
            "it trained on. If this data holds any of them, give it a test split of its own."
        )
    return info.get("trained", []) if isinstance(info, dict) else []


def _short(keys: np.ndarray) -> np.ndarray:
    return keys >> np.uint64(64 - 8 * KEY_BYTES)


def encode(keys: np.ndarray) -> str:
    data = keys.astype("<u8").view("u1").reshape(-1, 8)[:, :KEY_BYTES]
    return base64.b64encode(data.tobytes()).decode()


def decode(text: str) -> np.ndarray:
    data = np.frombuffer(base64.b64decode(text), "u1").reshape(-1, KEY_BYTES)
    return np.pad(data, ((0, 0), (0, 8 - KEY_BYTES))).view("<u8").ravel()


def were_trained_on(keys: np.ndarray, entry: Info) -> np.ndarray:
    return are_among(_short(keys_of(keys)), decode(entry["keys"]))
