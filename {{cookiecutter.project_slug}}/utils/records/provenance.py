"""Where a run comes from: its packages, its machine, its start and its git commit."""

import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Container, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any

from .redact import blank_source, scrub, scrub_yaml, without_credentials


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


def _git(root: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(root), *arguments]
    try:
        output = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):  # no git, no repository or no commit
        return None
    return output.decode(errors="replace")


def tracked_paths(root: Path) -> set[str]:
    """Tracked files and their folders: as in git, .gitignore does not apply to them."""
    files = (_git(root, "ls-files", "-z") or "").split("\0")
    return {*files, *(f"{parent}/" for name in files for parent in PurePosixPath(name).parents)}


def outer_ignore_files(root: Path) -> list[tuple[Path, Path]]:
    """The ignore files that git applies from outside `root`, each with the folder it speaks of."""
    top = Path((_git(root, "rev-parse", "--show-toplevel") or str(root)).rstrip("\n"))
    personal = _git(root, "config", "--path", "core.excludesFile") or "~/.config/git/ignore"
    files = [(Path(os.path.expanduser(personal.strip())), top), (top / ".git/info/exclude", top)]
    parents = [parent for parent in reversed(root.parents) if parent.is_relative_to(top)]
    return files + [(parent / ".gitignore", parent) for parent in parents]


def git_state(root: Path, snapshot: Container[str]) -> dict[str, Any] | None:
    """The diff covers only files in the snapshot, so it cannot carry what that leaves out."""
    commit = _git(root, "rev-parse", "--verify", "HEAD")
    if commit is None:
        return None
    diff = ("diff", "HEAD", "--relative", "--no-renames", "--no-color", "--no-ext-diff")
    changed = (_git(root, *diff, "--name-only", "-z") or "").split("\0")[:-1]
    untracked = _git(root, "ls-files", "-z", "--others", "--exclude-standard") or ""
    added = [name for name in untracked.split("\0") if name in snapshot]
    shown = [name for name in changed if name in snapshot]
    patches = (_git(root, *diff, "--no-textconv", "--", *shown) if shown else None) or ""
    by_file = re.split(r"^(?=diff --git )", patches, flags=re.MULTILINE)
    remote = _git(root, "remote", "get-url", "origin")
    return {
        "commit": commit.strip(),
        "branch": (_git(root, "branch", "--show-current") or "").strip() or None,
        "remote": remote and without_credentials(remote.strip().partition("?")[0]),
        "dirty": bool(changed or added),
        "changed": changed + added,
        "diff": "".join(map(_without_secrets, by_file)),
    }


def _without_secrets(patch: str) -> str:
    heading = patch.partition("\n")[0]  # which ends with the file's name
    if heading.endswith(".yaml"):
        patch = scrub_yaml(patch)
    return blank_source(heading, patch.encode()).decode()
