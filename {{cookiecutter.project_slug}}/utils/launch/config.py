"""Checks on the composed config, made before any folder exists."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from ..base.errors import UserError, did_you_mean, require
from ..base.files import MANIFEST, ROOT, project_of
from ..base.text import key_of, quoting_hint
from ..records.score_names import usual_direction
from ..records.settings import absent, flatten, key_with_role, ruled
from .config_source import TextConfigSource, config_groups, inline_config, shared_configs
from .entry import INLINE


def direction(metric: str | None) -> str | None:
    """For best.mode: whether a metric of this name is better low or high."""
    if metric is None:
        return None
    if mode := usual_direction(str(metric)):
        return mode
    raise ValueError(f"is a high or a low {metric} better? Set best.mode=max or best.mode=min")


OmegaConf.register_new_resolver("direction", direction, replace=True)


def resolve(cfg: DictConfig) -> dict[str, Any]:
    """Plain values, without Hydra's own section."""
    keys = [str(key) for key in cfg if key != "hydra"]
    try:
        values: Any = OmegaConf.to_container(OmegaConf.masked_copy(cfg, keys), resolve=True)
    except OmegaConfBaseException as error:
        key = str(error.full_key)
        problem = str(error).splitlines()[0]
        if unset := re.search(r"Environment variable '(\w+)' not found", problem):
            problem = f"it is read from {unset[1]}. Set that variable, or give {key}=..."
        raise UserError(f"{key}: {problem}") from error
    return values


def config_folder(config: DictConfig) -> Path:
    return Path(next(s.path for s in config.hydra.runtime.config_sources if s.provider == "main"))


def more_config_folders(config: DictConfig) -> list[Path]:
    """Those from --config-dir and hydra.searchpath."""
    sources = config.hydra.runtime.config_sources
    folders = (Path(s.path) for s in sources if s.provider not in ("main", "project"))
    return [folder.absolute() for folder in folders if folder.name and folder.is_dir()]


def fill_in(cfg: DictConfig, values: Mapping[str, Any]) -> None:
    with open_dict(cfg):
        for key, value in values.items():
            OmegaConf.update(cfg, key, value)


def check_config(config: DictConfig) -> dict[str, Any]:
    """Returns the resolved settings of a job's full config, or names what is wrong with them."""
    check_nothing_is_ignored(config)
    settings = resolve(config)
    folder = config_folder(config)
    name = config.hydra.job.config_name
    declared = declared_in(folder / name)
    is_replay = _is_replay(config)  # which adds what today's code has gained, with ++
    added = [key_of(o) for o in config.hydra.overrides.task if o.startswith("++")]
    home = (
        "a default in @experiment"
        if name == INLINE.name
        else f"a line in {folder.name}/{name}.yaml"
    )
    for key in _undeclared(settings, declared):
        others = (flatten(declared) | flatten(settings)).keys() - {key}
        hint = did_you_mean(key, (other for other in others if not other.startswith(f"{key}.")))
        require(
            is_replay and any(f"{other}.".startswith(f"{key}.") for other in added),
            f"unknown setting {key}{hint}. A new one needs {home}.",
        )
    check_values(settings)
    require(
        not (settings.get("max_steps") and "start.script" in flatten(settings)),
        "max_steps does not reach a script that `runs.py start` runs. Use a flag of the script's "
        "own, or give stop_at_step to stop it early.",
    )
    return settings


def _is_replay(config: DictConfig) -> bool:
    return ((project_of(config_folder(config)) or ROOT) / MANIFEST).exists()


def check_nothing_is_ignored(config: DictConfig) -> None:
    """Refuse a setting that would have no effect. A stored run goes on as it began."""
    if _is_replay(config):
        return
    whole: Any = OmegaConf.to_container(config)
    _check_no_key_is_a_path(whole)
    final = flatten(whole)
    for key in ("name", key_with_role("first weights")):
        require(str(final.get(key)).strip(), f"{key} is empty (an unset variable?); give a name")
    primary = config_folder(config) / config.hydra.job.config_name
    where = "@experiment" if primary.name == INLINE.name else f"{primary.name}.yaml"
    for key, value in flatten(declared_in(primary)).items():
        group, _, inner = key.partition(".")
        choice = config.hydra.runtime.choices.get(group)
        if not choice or final.get(key) == value or (not inner and value in (None, {})):
            continue
        require(inner, f"`{key}: {value}` in {where} has no effect; put it in the defaults list")
        own = flatten(_declared(_sources_near(primary), f"{group}/{choice}"))
        require(
            key not in final or final[key] not in [own[k] for k in (inner, key) if k in own],
            f"{key}={value} in {where} has no effect, since {group}/{choice}.yaml comes later. "
            "Set it there, in an experiment's file or on the command line.",
        )


def _check_no_key_is_a_path(settings: Mapping[Any, Any], prefix: str = "") -> None:
    """In YAML, `best.metric: f1` makes a new key with a dot in its name, beside `best`."""
    for key, value in settings.items():
        first, dot, rest = str(key).partition(".")
        require(
            not (dot and first in settings and isinstance(settings[first], dict | None)),
            f"the key `{prefix}{key}` has no effect, since only the command line reads a dot as a "
            f"level. In a config, write `{first}:` with `{rest}:` indented below it.",
        )
        if isinstance(value, dict) and key != "hydra":
            _check_no_key_is_a_path(value, f"{prefix}{key}.")


def check_values(settings: Mapping[str, Any]) -> None:
    values = flatten(settings)
    for key, entry in ruled(settings).items():
        wanted, holds = entry.rule
        if key in values:
            value = values[key]
            require(holds(value), f"{key}={value} must be {wanted}{quoting_hint(value)}")
        elif key in absent(settings):
            require(holds(entry.before), f"the setting {key} is missing; it must be {wanted}")
    has_direction = values.get("best.mode") or not values.get("best.metric")
    require(has_direction, "best.mode=None must be one of max, min")


def declared_in(config: Path, without: Sequence[str] = ()) -> dict[str, Any]:
    """A primary config's keys and defaults. A group is None; it is checked when it is built."""
    return _declared(_sources_near(config), config.name, without)


def _sources_near(config: Path) -> list[TextConfigSource]:
    folders = [config.parent, *shared_configs(config.parent)]
    return [TextConfigSource("main", f"text://{folder}") for folder in folders]


def _declared(
    sources: Sequence[TextConfigSource], name: str, without: Sequence[str] = ()
) -> dict[str, Any]:
    source = next((source for source in sources if source.is_config(name.lstrip("/"))), None)
    if name == INLINE.name:
        own: Any = inline_config()
    elif source is None or name.lstrip("/") in without:  # _self_ has no source
        return {}
    else:
        own = OmegaConf.to_container(source.load_config(name.lstrip("/")).config)
    layers = []
    for entry in own.pop("defaults", []):
        if isinstance(entry, str):
            layers.append(_declared(sources, entry, without))
        else:
            group = next(iter(entry)).split()[-1].split("@")[-1].lstrip("/").split("/")[0]
            own.setdefault(group, None)
    merged: Any = OmegaConf.to_container(OmegaConf.merge({}, *layers, own))
    return merged


def gained_since(settings: Mapping[str, Any], config: Path) -> dict[str, Any]:
    """Today's defaults for the keys that a stored run's settings do not have."""
    declared = flatten({k: v for k, v in declared_in(config).items() if k != "hydra"})
    stored = flatten(settings)
    present = {key.rsplit(".", depth)[0] for key in stored for depth in range(key.count(".") + 1)}
    groups = config_groups()
    gained = {key: value for key, value in declared.items() if key not in present | groups}
    return gained | absent(settings)


def _undeclared(settings: Mapping[str, Any], declared: Mapping[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if key not in declared:
            yield key
        elif isinstance(value, dict) and "_target_" not in value and declared[key]:
            known = declared[key] if isinstance(declared[key], dict) else {}
            yield from (f"{key}.{inner}" for inner in _undeclared(value, known))
