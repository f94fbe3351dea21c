"""What a resume does not share with the attempt that saved, and so which differences to expect."""

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from ..records.live_folder import RunFolder
from ..records.redact import scrub
from ..records.settings import flatten
from ..training import distributed

# These settings say only where and when a run is stored.
HOUSEKEEPING = ("name", "device", "stop_at_step", "checkpoint", "tracker", "profile", "start")


@dataclass
class Differences:
    settings: list[str]  # their keys
    code: bool  # or the data, which the user has accepted
    software: bool  # or the number of processes, or the kind of device
    hardware: bool  # or the threads
    kernels: bool  # they may not repeat their bits
    processes: bool
    only_longer: bool = False  # a setting is new only because it claims to lengthen the loop

    @property
    def by_the_user(self) -> bool:
        return bool(self.settings) or self.code

    @property
    def machine(self) -> bool:
        return self.software or self.hardware

    @property
    def may_round(self) -> bool:
        return self.machine or self.kernels


class Circumstances:
    def __init__(self, cfg: DictConfig, folder: RunFolder) -> None:
        self._folder = folder
        unresolved: Any = OmegaConf.to_container(cfg)
        flat = flatten(scrub(unresolved))  # as written, since ${now:} differs each time
        self.settings = {k: v for k, v in flat.items() if k.partition(".")[0] not in HOUSEKEEPING}

    def state(self, device: torch.device) -> dict[str, Any]:
        attempt: Any = self._folder.attempt
        attempts = [a for a in self._folder.sound_attempts if a is not attempt] + [attempt]
        packages = [change for change in attempt["changes"] if change.startswith("packages")]
        here = str(self._folder.path)
        return {
            "settings": {key: _mark(str(v).replace(here, "")) for key, v in self.settings.items()},
            "code": sum(bool(one.get("is_edited")) for one in attempts),
            "software": _mark([attempt.get("versions"), packages, device.type]),
            "hardware": _mark([attempt.get("cpu"), attempt.get("threads"), attempt["devices"]]),
            "processes": distributed.get_world_size(),
        }

    def since(self, then: dict[str, Any], device: torch.device) -> Differences:
        now = self.state(device)
        differs = {key: then[key] != now[key] for key in now}
        keys = then["settings"] | now["settings"]
        is_repeatable = device.type == "cpu" or (
            device.type == "cuda" and torch.are_deterministic_algorithms_enabled()
        )
        return Differences(
            settings=[key for key in keys if then["settings"].get(key) != now["settings"].get(key)],
            code=differs["code"],
            software=differs["software"] or differs["processes"],
            hardware=differs["hardware"],
            kernels=not is_repeatable,
            processes=differs["processes"],
        )


def _mark(value: object) -> int:
    return zlib.crc32(ascii(value).encode())
