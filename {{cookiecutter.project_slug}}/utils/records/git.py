"""What git knows of the project. Each answer is empty where there is no git."""

import os
import re
import subprocess
from collections.abc import Container
from pathlib import Path, PurePosixPath
from typing import Any

from .redact import blank_source, scrub_yaml, without_credentials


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
