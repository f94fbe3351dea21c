"""The data of a stored run, for eval.py and predict.py. `script` is the one that trained it."""

from collections.abc import Callable, Mapping
from typing import Any

from omegaconf import DictConfig

from readers.data import TARGET_KEYS, Data, unpack
from readers.holdout import Holdout
from utils.batching.batches import stack_items
from utils.batching.streams import first_items, is_stream


def read_data(script: Any, cfg: DictConfig, info: dict[str, Any], whole: bool = False) -> Data:
    """With the run's own classes and statistics. `whole` is for other data, which is not split."""
    return script.load_data(cfg, Holdout(**cfg.holdout, whole=whole), info)


def collator(script: Any, cfg: DictConfig, info: dict[str, Any]) -> Callable[[list[Any]], Any]:
    """A dataset's own collate function takes whole items, so the inputs borrow a target."""
    if not info.get("needs_collate"):
        return stack_items
    data: Any = read_data(script, cfg, info)
    example = first_items(data.train, 1)[0] if is_stream(data.train) else data.train[0]

    def as_item(inputs: Any) -> Any:
        if isinstance(example, Mapping):
            return {key: example[key] for key in TARGET_KEYS if key in example} | dict(inputs)
        parts = inputs if isinstance(inputs, tuple) else (inputs,)
        return (*parts, *example[len(parts) :])

    return lambda chunk: unpack(data.collate([as_item(inputs) for inputs in chunk]))[0]
