"""Where a run comes from: its packages, its machine and its start."""

import importlib.metadata
import os
import platform
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from utils.records.redact import scrub


def installed_packages() -> dict[str, str]:
    """Names and versions only: an install URL can hold a token."""
    packages: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        header = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
        name, version = (re.search(rf"^{key}: (.+)", header, re.M) for key in ("Name", "Version"))
        if name and version:
            # An editable install, such as this project, cannot be had by its name.
            editable = '"editable": true' in (package.read_text("direct_url.json") or "")
            if editable or (package.read_text("SOURCES.txt") and not package.read_text("RECORD")):
                packages.setdefault(f"# editable: {name[1]}", version[1])
            else:
                packages.setdefault(name[1], version[1])
    return dict(sorted(packages.items(), key=lambda item: item[0].lower()))


def recorded_packages(run: Path) -> dict[str, str]:
    with suppress(OSError):
        lines = (run / "requirements.txt").read_text("utf-8", "replace").splitlines()
        return {line.partition("==")[0]: line.partition("==")[2] for line in lines}
    return {}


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
