"""Where Hydra finds the settings: in our YAML files, or declared in a script's code.

We read the files ourselves, since Hydra's reader misses `# @package` after a byte-order mark.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from ..base.errors import UserError
from ..base.files import CONFIGS, OUR_CONFIGS, PACKAGE, ROOT, project_of
from ..base.text import detect_encoding
from ..records.code_files import configs_read
from ..records.migrate import with_todays_targets
from ..records.settings import flatten
from .entry import INLINE
from .overrides import as_override

# Without its @package line, such a file's settings would land under a key that nothing reads.
ALWAYS_GLOBAL = ("experiment/", "launch/")


_ON_BASE = {"defaults": ["base", "_self_"]}


def choices(group: str) -> list[str]:
    return sorted(
        {file.stem for top in shared_configs(ROOT) for file in (top / group).glob("*.yaml")}
    )


def shared_configs(near: Path) -> list[Path]:
    """Where base.yaml and the groups are looked for: in that path's project, and then in ours."""
    project = project_of(near) or ROOT
    return [*dict.fromkeys([project / CONFIGS.relative_to(ROOT), OUR_CONFIGS])]


def config_groups(near: Path = ROOT) -> set[str]:
    return {path.name for top in shared_configs(near) for path in top.glob("*") if path.is_dir()}


class TextConfigSource(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "text"

    def _file(self, config_path: str) -> Path:
        return Path(self.path, config_path.removesuffix(".yaml") + ".yaml")

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        configs_read.add(file)
        try:
            text = file.read_text(detect_encoding(file))
            if Path(self.path).match(f"{PACKAGE}/configs"):  # which may go by another name
                text = text.replace("_target_: utils.", f"_target_: {PACKAGE}.")
            config = OmegaConf.create(with_todays_targets(text))
        except (yaml.YAMLError, UnicodeError) as error:
            raise UserError(f"{file} is not valid YAML: {error}") from error
        package = re.search(r"^(?:---)?[ \t]*#+[ \t]*@package\b[: \t]*(\S+)", text, re.MULTILINE)
        is_global = config_path.startswith(ALWAYS_GLOBAL) and "_target_" not in config
        header = {"package": package[1] if package else "_global_" if is_global else None}
        return ConfigResult(self.provider, self.full_path(), config, header)

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        folder = Path(self.path, config_path)
        groups = [path.name for path in folder.iterdir() if path.is_dir()]
        configs = [path.stem for path in folder.glob("*.yaml")]
        kinds = {ObjectType.GROUP: groups, ObjectType.CONFIG: configs, None: groups + configs}
        return sorted(kinds[results_filter])


class UseTextSource(SearchPathPlugin):
    is_on = True

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for entry in list(search_path.get_path()) if self.is_on else ():
            folder = entry.path.removeprefix("file://")
            if Path(folder).is_dir():
                entry.path = f"text://{folder}"
                for shared in shared_configs(Path(folder)) if entry.provider == "main" else ():
                    if shared.is_dir() and Path(folder).resolve() != shared:
                        search_path.append("project", f"text://{shared}")


def stand_aside() -> None:
    """A foreign script's own Hydra reads its files in the usual way."""
    UseTextSource.is_on = False


def register() -> None:
    UseTextSource.is_on = True
    Plugins.instance().register(TextConfigSource)
    Plugins.instance().register(UseTextSource)


def declare_inline(defaults: dict[str, Any]) -> None:
    """Keep settings that a script gives in its code where Hydra's launchers hand them on."""
    for key, value in defaults.items():
        try:
            json.dumps(value)
        except (TypeError, ValueError) as error:
            kinds = "a number, text, True, False, None, or a list or dict of those"
            raise UserError(f"@experiment({key}={value!r}): a setting must be {kinds}") from error
    ConfigStore.instance().store(INLINE.name, _ON_BASE | defaults)


def inline_config() -> dict[str, Any]:
    """As a primary config. A process that has not started the script knows only base.yaml."""
    stored = ConfigStore.instance().repo.get(f"{INLINE.name}.yaml")
    config: Any = OmegaConf.to_container(stored.node) if stored else dict(_ON_BASE)
    return config


def inline_overrides() -> list[str]:
    """They keep a run's defaults as they were when it goes on with an edited script."""
    own = {key: value for key, value in inline_config().items() if key not in ("defaults", "hydra")}
    return [f"++{key}={as_override(value)}" for key, value in flatten(own).items()]
