"""One table of what the machinery knows about each setting."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from ..base.errors import UserError, require
from ..base.files import CONFIGS
from ..base.text import detect_encoding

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
    # What the machinery may use it for. "repeat": runs that differ in it are averaged. "first
    # weights": it names a run to start from. "early stop": validations without a better score.
    # "parts of a batch": micro-batches in a step. "names the data": it tells data sets apart.
    role: str | None = None
    is_secret: bool | None = None  # whether it is withheld, if its name misleads
    mistakes: Any = None  # advice, by a part of the error's text that it takes the place of
    only_with: str | None = None  # the key that a config must have for the rule to apply


# The keys of configs/base.yaml. An entry also covers the keys below it, such as tracker.mode.
CORE = {
    "name": Setting(("usable as a folder name", _is_folder_name), "free", is_text=True),
    "seed": Setting(whole(0), before=0),
    "max_steps": Setting(optional(whole(1)), "grows"),
    "best.metric": Setting(optional(TEXT)),
    "best.mode": Setting(optional(one_of("max", "min"))),
    "device": Setting(resume="free", before="auto"),
    "deterministic": Setting(optional(SWITCH), "free", changes_bits=True, before=True),
    "tf32": Setting(optional(SWITCH), "free", changes_bits=True, before=False),
    "log_every": Setting(whole(1), "free", before=50),
    "profile": Setting(SWITCH, "free", before=False),
    "stop_at_step": Setting(optional(whole(1)), "free"),
    "checkpoint.every_steps": Setting(optional(whole(1)), "free"),
    "checkpoint.every_minutes": Setting(optional(POSITIVE), "free"),
    "checkpoint.keep": Setting(optional(whole(1)), "free"),
    "checkpoint.trainable_only": Setting(SWITCH, "free", before=False),
    "skip_finished": Setting(SWITCH, "free", before=False, is_optional=True),
    "tracker": Setting(resume="free"),
}
# The keys of a script that `runs.py start` runs, and the usual names of its flags.
STARTED = {
    "start.script": Setting(is_text=True),
    "start.module": Setting(is_text=True),
    "start.form": Setting(resume="free", is_text=True),
    **{f"args.{name}": Setting(resume="free") for name in ("workers", "num_workers", "j")},
    **{
        f"args.{n}": Setting(resume="grows") for n in ("epochs", "num_epochs", "max_steps", "steps")
    },
}
LENGTH = ("epochs", "max_steps")
# What `must_be` may say in configs/keys.yaml, besides a list of choices.
KINDS = {"whole": whole(0), "count": whole(1), "several": whole(2), "positive": POSITIVE}
KINDS |= {"share": SHARE, "switch": SWITCH, "text": TEXT, "run": ("a run or a file", TEXT[1])}
KINDS |= {"list": ("a list, such as [body]", lambda value: type(value) is list)}
USUAL = {"epochs": Setting(resume="grows"), "workers": Setting(resume="free")}


@cache
def table() -> dict[str, Setting]:
    """The entries above, and the project's own from configs/keys.yaml."""
    return USUAL | STARTED | _read_keys(CONFIGS / "keys.yaml") | CORE


def _read_keys(file: Path) -> dict[str, Setting]:
    """A section named `with KEY` holds entries whose rules apply only to a config with that key."""
    try:
        entries = yaml.safe_load(file.read_text(detect_encoding(file))) if file.exists() else None
        own: dict[str, Setting] = {}
        for key, entry in (entries or {}).items():
            if key.startswith("with "):
                own |= {name: _entry(**one, only_with=key[5:]) for name, one in entry.items()}
            else:
                own[key] = _entry(**entry)
    except (yaml.YAMLError, TypeError, AttributeError, KeyError) as error:
        names = ["must_be", "or_null", *(one.name for one in fields(Setting)[1:-1])]
        fix = f"each line is like `key: {{resume: free}}`, with any of {', '.join(names)}"
        raise UserError(f"cannot read {file} ({error}); {fix}") from error
    for key, entry in own.items():
        is_known = entry.resume in ("fixed", "free", "grows")
        require(is_known, f"{file}: the resume of {key} must be fixed, free or grows")
    return own


def _entry(must_be: Any = None, or_null: bool = False, **facts: Any) -> Setting:
    rule = one_of(*must_be) if isinstance(must_be, list) else KINDS[must_be] if must_be else None
    return Setting(optional(rule) if rule and or_null else rule or ANYTHING, **facts)


def key_with_role(role: str) -> str:
    """The project's name for it, or else no text, which is no setting's key."""
    return next((key for key, entry in table().items() if entry.role == role), "")


@cache
def repeats() -> tuple[str, ...]:
    """Runs that differ only in these are samples of one setting."""
    return "seed", *(key for key, entry in table().items() if entry.role == "repeat")


@cache
def about(key: str) -> Setting:
    """The entry for a key, or for the nearest key above it."""
    if key in table():
        return table()[key]
    return about(key.rpartition(".")[0]) if "." in key else Setting()


def may_fork(key: str) -> bool:
    """A fork keeps its parent's splits, and has no first step to load other weights at."""
    return not about(key).is_fitted and about(key).role != "first weights"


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
    return CORE | {
        key: entry
        for key, entry in table().items()
        if (entry.only_with in settings if entry.only_with else entry.rule is not ANYTHING)
    }


def absent(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What stands for the keys that these settings are too old to have."""
    flat = flatten(settings)
    present = {*settings, *flat, *(key.rpartition(".")[0] for key in flat)}
    binding = (item for item in ruled(settings).items() if item[0] in CORE or item[1].only_with)
    needed = {key: entry for key, entry in binding if not entry.is_optional}
    return {key: entry.before for key, entry in needed.items() if key not in present}
