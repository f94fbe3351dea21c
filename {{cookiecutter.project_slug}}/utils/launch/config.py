"""Checks on the composed config, made before any folder exists."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from utils.errors import UserError, did_you_mean, require
from utils.launch.config_source import TextConfigSource
from utils.records import flatten

Rule = tuple[str, Callable[[Any], bool]]


def whole(least: int) -> Rule:
    return f"a whole number, {least} or more", lambda value: type(value) is int and value >= least


def one_of(*choices: str) -> Rule:
    return f"one of {', '.join(choices)}", lambda value: value in choices


def optional(rule: Rule) -> Rule:
    return f"{rule[0]}, or null", lambda value: value is None or rule[1](value)


POSITIVE: Rule = "above 0", lambda value: type(value) in (int, float) and 0 < value < math.inf
SHARE: Rule = "at least 0 and below 1", lambda value: type(value) in (int, float) and 0 <= value < 1
SWITCH: Rule = "true or false", lambda value: type(value) is bool
RULES: dict[str, Rule] = {
    "name": (
        "usable as a folder name",
        lambda value: bool(value) and ".." not in Path(str(value)).parts and str(value)[0] != "/",
    ),
    "seed": whole(0),
    "epochs": whole(1),
    "max_steps": optional(whole(1)),
    "batch_size": whole(1),
    "accumulate": whole(1),
    "drop_last": SWITCH,
    "clip_norm": optional(POSITIVE),
    "precision": one_of("fp32", "bf16", "fp16"),
    "init_from": optional(("a run or a file", lambda value: type(value) is str)),
    "freeze": ("a list, such as [body]", lambda value: type(value) is list),
    "holdout.val": ("above 0 and below 1", lambda value: SHARE[1](value) and value > 0),
    "holdout.test": SHARE,
    "holdout.seed": whole(0),
    "eval_every": optional(whole(1)),
    "best.mode": one_of("max", "min"),
    "patience": optional(whole(1)),
    "workers": whole(0),
    "parallel": one_of("ddp", "fsdp"),
    "deterministic": SWITCH,
    "log_every": whole(1),
    "profile": SWITCH,
    "stop_at_step": optional(whole(1)),
    "checkpoint.every_steps": optional(whole(1)),
    "checkpoint.every_minutes": optional(POSITIVE),
    "checkpoint.keep": optional(whole(1)),
}
USUAL_DIRECTIONS = {
    "min": r"loss|err|mse|mae|mape|nll|perplexity|ppl|brier|(^|_)(wer|cer|ece|fid)($|_)",
    "max": r"acc|f1|auc|auroc|precision|recall|iou|dice|bleu|rouge|psnr|ssim|r2",
}


def direction(metric: str) -> str:
    """For best.mode: whether a metric of this name is better low or high."""
    for mode, names in USUAL_DIRECTIONS.items():
        if re.search(names, str(metric).lower()):
            return mode
    raise ValueError(f"is a high or a low {metric} better? Set best.mode=max or best.mode=min")


OmegaConf.register_new_resolver("direction", direction, replace=True)


def resolve(cfg: DictConfig) -> dict[str, Any]:
    """Plain values, without Hydra's own section."""
    keys = [str(key) for key in cfg if key != "hydra"]
    try:
        values: Any = OmegaConf.to_container(OmegaConf.masked_copy(cfg, keys), resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    return values


def config_folder(config: DictConfig) -> Path:
    return Path(next(s.path for s in config.hydra.runtime.config_sources if s.provider == "main"))


def check_config(config: DictConfig) -> dict[str, Any]:
    """Returns the resolved settings of a job's full config, or names what is wrong with them."""
    settings = resolve(config)
    name = config.hydra.job.config_name
    declared = _declared(TextConfigSource("main", f"text://{config_folder(config)}"), name)
    for key in _undeclared(settings, declared):
        others = (flatten(declared) | flatten(settings)).keys() - {key}
        hint = did_you_mean(key, (other for other in others if not other.startswith(f"{key}.")))
        raise UserError(
            f"unknown setting {key}{hint}. A new one needs a line in configs/{name}.yaml."
        )
    check_values(settings)
    return settings


def check_values(settings: Mapping[str, Any]) -> None:
    values = flatten(settings)
    for key, (wanted, holds) in RULES.items():
        require(key in values, f"the setting {key} is missing; it must be {wanted}")
        require(holds(values[key]), f"{key}={values[key]} must be {wanted}")
    held_out = values["holdout.val"] + values["holdout.test"]
    require(held_out < 1, "holdout.val and holdout.test leave nothing to train on; lower them")


def _declared(source: TextConfigSource, name: str) -> dict[str, Any]:
    """The keys of a primary config. What is inside a group is checked when that is built."""
    declared: Any = OmegaConf.to_container(source.load_config(name).config)
    for entry in declared.pop("defaults", []):
        if not isinstance(entry, str):
            declared.setdefault(next(iter(entry)).split()[-1].split("@")[-1].split("/")[0], None)
        elif source.is_config(entry):
            declared |= _declared(source, entry)
    return declared


def _undeclared(settings: Mapping[str, Any], declared: Mapping[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if key not in declared:
            yield key
        elif isinstance(value, dict) and "_target_" not in value and declared[key]:
            known = declared[key] if isinstance(declared[key], dict) else {}
            yield from (f"{key}.{inner}" for inner in _undeclared(value, known))
