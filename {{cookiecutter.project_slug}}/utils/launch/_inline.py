"""Settings that a script declares in its code, and so without a YAML file.

They are kept in Hydra's ConfigStore, which a launcher hands on to its workers.
"""

import json
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from ..base.errors import UserError
from ..records.settings import flatten
from .entry import INLINE
from .overrides import as_override

_ON_BASE = {"defaults": ["base", "_self_"]}


def declare(defaults: dict[str, Any]) -> None:
    for key, value in defaults.items():
        try:
            json.dumps(value)
        except (TypeError, ValueError) as error:
            kinds = "a number, text, True, False, None, or a list or dict of those"
            raise UserError(f"@experiment({key}={value!r}): a setting must be {kinds}") from error
    ConfigStore.instance().store(INLINE.name, _ON_BASE | defaults)


def declared() -> dict[str, Any]:
    """As a primary config. A process that has not started the script knows only base.yaml."""
    stored = ConfigStore.instance().repo.get(f"{INLINE.name}.yaml")
    config: Any = OmegaConf.to_container(stored.node) if stored else dict(_ON_BASE)
    return config


def as_overrides() -> list[str]:
    """They keep a run's defaults as they were when it goes on with an edited script."""
    own = {key: value for key, value in declared().items() if key not in ("defaults", "hydra")}
    return [f"++{key}={as_override(value)}" for key, value in flatten(own).items()]
