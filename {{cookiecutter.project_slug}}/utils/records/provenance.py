"""Where a run comes from: its packages, its machine and its start."""

import importlib.metadata
import json
import os
import platform
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from .redact import scrub, without_credentials


def installed_packages() -> dict[str, str]:
    """Name -> version. An editable one is marked, since its version says little."""
    return {name: version for name, (version, _) in _packages().items()}


def _packages() -> dict[str, tuple[str, str | None]]:
    """With where each came from, if that was not an index."""
    packages: dict[str, tuple[str, str | None]] = {}
    for package in importlib.metadata.distributions():
        header = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
        name, version = (re.search(rf"^{key}: (.+)", header, re.M) for key in ("Name", "Version"))
        if name and version:
            direct = json.loads(package.read_text("direct_url.json") or "{}")
            is_in_place = package.read_text("SOURCES.txt") and not package.read_text("RECORD")
            is_editable = is_in_place or direct.get("dir_info", {}).get("editable")
            key = f"# editable: {name[1]}" if is_editable else name[1]
            packages.setdefault(key, (version[1], _origin(direct)))
    return dict(sorted(packages.items(), key=lambda item: item[0].lower()))


def _origin(direct: dict[str, Any]) -> str | None:
    """From a direct_url.json, as pip would take it, without any password or query."""
    if "url" not in direct:
        return None
    url = without_credentials(direct["url"].partition("?")[0])
    if vcs := direct.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return url + (f"#subdirectory={direct['subdirectory']}" if "subdirectory" in direct else "")


def requirements(torch_version: str) -> str:
    """For `pip install -r`. Every line ends in name==version, which is what is read back."""
    build = torch_version.partition("+")[2]
    is_published = re.fullmatch(r"cpu|cu\d+|rocm[\d.]+|xpu", build)
    lines = [f"--extra-index-url https://download.pytorch.org/whl/{build}"] if is_published else []
    for name, (version, origin) in _packages().items():
        version = torch_version if name == "torch" and is_published and not origin else version
        is_editable = name.startswith("#")
        source = f"-e {origin}  " if is_editable else f"{name} @ {origin}  # "
        lines.append(f"{source if origin else ''}{name}=={version}")
    return "".join(f"{line}\n" for line in lines)


def recorded_packages(run: Path) -> dict[str, str]:
    with suppress(OSError):
        text = (run / "requirements.txt").read_text("utf-8", "replace")
        return dict(re.findall(r"((?:# editable: )?[\w.-]+)==(\S+)$", text, re.MULTILINE))
    return {}


def changed_packages(run: Path) -> list[str]:
    recorded = recorded_packages(run)
    installed = installed_packages()
    if recorded.get("torch", "").partition("+")[0] == installed.get("torch"):
        installed["torch"] = recorded["torch"]  # PyPI's metadata leaves the build out
    return list(differences(recorded, installed).values())


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return {key: f"{key}: {old.get(key)} -> {new.get(key)}" for key in changed}


def describe_start() -> dict[str, Any]:
    return {
        "argv": scrub(sys.argv),
        "cwd": os.getcwd(),
        "time": datetime.now().astimezone().isoformat(timespec="milliseconds"),
        "host": platform.node(),
    }


def processor_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()
