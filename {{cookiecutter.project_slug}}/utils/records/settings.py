"""One table of what the machinery knows about each setting, and what makes two runs the same."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from utils.errors import UserError, require
from utils.files import ROOT
from utils.records.redact import is_secret
from utils.text import detect_encoding

Rule = tuple[str, Callable[[Any], bool]]


def whole(least: int) -> Rule:
    return f"a whole number, {least} or more", lambda value: type(value) is int and value >= least


def one_of(*choices: str) -> Rule:
    return f"one of {', '.join(choices)}", lambda value: value in choices


def optional(rule: Rule) -> Rule:
    return f"{rule[0]}, or null", lambda value: value is None or rule[1](value)


def _is_folder_name(value: Any) -> bool:
    return bool(value) and ".." not in Path(str(value)).parts and str(value)[0] != "/"


ANYTHING: Rule = "anything", lambda value: True
POSITIVE: Rule = "above 0", lambda value: type(value) in (int, float) and 0 < value < math.inf
SHARE: Rule = "at least 0 and below 1", lambda value: type(value) in (int, float) and 0 <= value < 1
SWITCH: Rule = "true or false", lambda value: type(value) is bool
TEXT: Rule = "text", lambda value: type(value) is str


@dataclass(frozen=True)
class Setting:
    rule: Rule = ANYTHING
    resume: str = "fixed"  # or free, or grows: what may happen to it when a run is continued
    changes_bits: bool = False  # it is free, but the run then differs from a straight one
    before: Any = None  # stands for it in a run or config from before it existed
    is_text: bool = False  # on the command line, 007 is not 7
    is_fitted: bool = False  # settled in training, so eval.py and predict.py cannot change it
    is_optional: bool = False  # a config that lacks it is left without it


# The keys of configs/base.yaml. An entry also covers the keys below it, such as tracker.mode.
CORE = {
    "name": Setting(("usable as a folder name", _is_folder_name), "free", is_text=True),
    "seed": Setting(whole(0), before=0),
    "max_steps": Setting(optional(whole(1)), "grows"),
    "best.metric": Setting(optional(TEXT)),
    "best.mode": Setting(optional(one_of("max", "min"))),
    "device": Setting(resume="free", before="auto"),
    "deterministic": Setting(SWITCH, "free", changes_bits=True, before=True),
    "tf32": Setting(SWITCH, "free", changes_bits=True, before=False),
    "log_every": Setting(whole(1), "free", before=50),
    "profile": Setting(SWITCH, "free", before=False),
    "stop_at_step": Setting(optional(whole(1)), "free"),
    "checkpoint.every_steps": Setting(optional(whole(1)), "free"),
    "checkpoint.every_minutes": Setting(optional(POSITIVE), "free"),
    "checkpoint.keep": Setting(optional(whole(1)), "free"),
    "checkpoint.trainable_only": Setting(SWITCH, "free", before=False),
    "tracker": Setting(resume="free"),
}
# The keys that configs/train.yaml adds, for a loop in rounds.
ROUNDS = {
    "epochs": Setting(whole(1), "grows"),
    "batch_size": Setting(whole(1)),
    "drop_last": Setting(SWITCH, before=False),
    "clip_norm": Setting(optional(POSITIVE)),
    "precision": Setting(one_of("fp32", "bf16", "fp16"), before="fp32"),
    "init_from": Setting(optional(("a run or a file", TEXT[1]))),
    "freeze": Setting(("a list, such as [body]", lambda value: type(value) is list), before=[]),
    "overfit": Setting(SWITCH, before=False),
    "holdout.val": Setting(SHARE, is_fitted=True),
    "holdout.test": Setting(SHARE, is_fitted=True),
    "holdout.seed": Setting(whole(0), is_fitted=True),
    "holdout.folds": Setting(optional(whole(2)), is_fitted=True, is_optional=True),
    "holdout.fold": Setting(optional(whole(0)), is_fitted=True, is_optional=True),
    "eval_every": Setting(optional(whole(1))),
    "patience": Setting(optional(whole(1)), "grows"),
    "workers": Setting(whole(0), "free", before=0),
    "accumulate": Setting(whole(1), "free", changes_bits=True, before=1),
    "parallel": Setting(one_of("ddp", "fsdp"), "free", changes_bits=True, before="ddp"),
    "compile": Setting(resume="free", changes_bits=True, before=False),
}
# The keys of a script that `runs.py start` runs, and the usual names of its flags.
STARTED = {
    "start.script": Setting(is_text=True),
    "start.form": Setting(resume="free", is_text=True),
    **{f"args.{name}": Setting(resume="free") for name in ("workers", "num_workers")},
    **{
        f"args.{n}": Setting(resume="grows") for n in ("epochs", "num_epochs", "max_steps", "steps")
    },
}
LENGTH = ("epochs", "max_steps")
REPEATS = ("seed", "holdout.fold")  # runs that differ only in these are samples of one setting
# A released view of the table above.
HARMLESS = {key.partition(".")[0] for key, one in (CORE | ROUNDS).items() if one.resume == "free"}


@cache
def table() -> dict[str, Setting]:
    """The entries above, and the project's own from configs/keys.yaml."""
    file = ROOT / "configs" / "keys.yaml"
    names = [field.name for field in fields(Setting) if field.name != "rule"]
    try:
        entries = yaml.safe_load(file.read_text(detect_encoding(file))) if file.exists() else None
        own = {key: Setting(**entry) for key, entry in (entries or {}).items()}
    except (yaml.YAMLError, TypeError, AttributeError) as error:
        fix = f"each line is like `key: {{resume: free}}`, with any of {', '.join(names)}"
        raise UserError(f"cannot read {file} ({error}); {fix}") from error
    for key, entry in own.items():
        is_known = entry.resume in ("fixed", "free", "grows")
        require(is_known, f"{file}: the resume of {key} must be fixed, free or grows")
    return STARTED | own | CORE | ROUNDS


@cache
def about(key: str) -> Setting:
    """The entry for a key, or for the nearest key above it."""
    if key in table():
        return table()[key]
    return about(key.rpartition(".")[0]) if "." in key else Setting()


def may_fork(key: str) -> bool:
    """A fork keeps its parent's splits, and has no first step for init_from to act on."""
    return not about(key).is_fitted and key != "init_from"


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def ruled(settings: Mapping[str, Any]) -> dict[str, Setting]:
    """The entries that bind a config. One of your own may mean anything by `precision`."""
    extends_train_yaml = "target_kind" in settings
    return CORE | ROUNDS if extends_train_yaml else CORE


def absent(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What stands for the keys that these settings are too old to have."""
    flat = flatten(settings)
    present = {*settings, *flat, *(key.rpartition(".")[0] for key in flat)}
    needed = {key: entry for key, entry in ruled(settings).items() if not entry.is_optional}
    return {key: entry.before for key, entry in needed.items() if key not in present}


def identity(settings: Mapping[str, Any], attempt: Mapping[str, Any]) -> dict[str, Any]:
    """What makes an experiment: its settings that are not free, and its files wherever they lie.

    Secrets are no part of it, and nor is the place of the run's own folder.
    """
    inputs, folder = attempt.get("inputs", {}), attempt.get("folder")

    def placeless(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [placeless(f"{key}.{index}", item) for index, item in enumerate(value)]
        if isinstance(value, dict):
            return {name: placeless(f"{key}.{name}", item) for name, item in value.items()}
        if key in inputs:
            return f"contents {inputs[key]}"
        return value.replace(folder, "RUN") if folder and isinstance(value, str) else value

    return {
        key: placeless(key, value)
        for key, value in flatten(settings).items()
        if about(key).resume != "free" and value != about(key).before
        if not is_secret(key, value) and not str(value).startswith("${oc.env:")
    }
