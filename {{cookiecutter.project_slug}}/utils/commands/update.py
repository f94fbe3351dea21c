"""`runs.py update`: today's version of each of the template's files, with any edits kept."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from ..base.errors import require
from ..base.files import ROOT, atomic_open, writing
from ..base.text import first_few, printable, shell_line
from ..records.migrate import UNLISTED_IN_VERSION_1
from ..records.redact import without_credentials
from ..records.template_files import (
    COMMANDS,
    RECORD,
    Marks,
    blob_name,
    format_template_record,
    marks_of,
    read_template_record,
)
from .install import NAME, STAGE, Files, files_in, renamed, write_files

BESIDE = (*COMMANDS, "tests/test_resume.py")  # the template's files outside the machinery's folder


def update(template: str | None, project: Path | None, dry_run: bool, yes: bool) -> None:
    """Bring the machinery up to date. A file that you have edited is merged or kept, and named."""
    root = project.resolve() if project else ROOT
    package = NAME if (root / NAME / RECORD).exists() else "utils"
    require(
        (root / package / RECORD).exists(),
        f"{root} has no {package}/{RECORD}, which says what the template wrote there. "
        "Put it back, or generate a new project and move your own files into that.",
    )
    record = read_template_record(root, package)
    known = record["files"]
    if record["version"] == 1 and package == "utils":
        known = UNLISTED_IN_VERSION_1 | known
    origin = template or read_template_record(ROOT)["origin"] or record["origin"]
    require(origin, "it is not on record where this came from; give the template's path or URL")
    if os.path.exists(origin):
        origin = os.path.abspath(origin)
    shown = without_credentials(origin)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        source = _fetch(origin, Path(scratch, "template"))
        steps = _upgrade_steps(source)
        version = max(steps, default=0)
        require(
            version >= record["version"],
            f"{shown} is not this template, or is older than this project. Nothing was changed.",
        )
        beside = [name for name in BESIDE if name in known and (root / name).exists()]
        offered = renamed(_template_files(source, beside), package)
        plan = Plan(root, source, known, offered)
        for number in sorted(steps):
            if number > record["version"]:
                print(printable(f"Upgrade steps for version {number}:\n\n{steps[number]}\n"))
        _try_out(offered, Path(scratch, "trial"), shown)

    plan.show()
    if dry_run:
        print("Nothing was changed: this was a dry run.")
        return
    if plan.changes:
        require(yes or _is_confirmed(), "nothing was changed; answer y, or give --yes")
        _leave_a_spare(offered, root, shown)
        plan.apply()
    # Until the record is written, another update finds the same work, less what is done.
    _write(root / package / RECORD, format_template_record(origin, version, plan.marks))
    shutil.rmtree(root / STAGE, ignore_errors=True)
    state = "is updated from" if plan.changes else "is up to date with"
    print(printable(f"{package}/ {state} {shown}"))


def _git(*arguments: str | Path) -> bytes | None:
    """What it prints, or None if it fails."""
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.run(["git", *map(str, arguments)], capture_output=True, check=True).stdout
    return None


def _fetch(origin: str, clone: Path) -> Path:
    if os.path.isdir(origin):
        return Path(origin)
    shown = without_credentials(origin)
    fix = "Nothing was changed. Give the template's folder, a git URL or gh:ORG/NAME."
    is_url = re.match(r"[\w+]{2,}://|gh:|[\w.-]+@[\w.-]+:", origin)
    require(is_url, f"there is no folder {shown}. {fix}")
    url = re.sub(r"^gh:(.*)", r"https://github.com/\1.git", origin).removeprefix("git+")
    is_cloned = _git("clone", "--quiet", "--", url, clone) is not None
    require(is_cloned, f"git could not clone {shown}. {fix}")
    return clone


def _upgrade_steps(source: Path) -> dict[int, str]:
    """By version, from the template's changelog. A folder that is no template has none."""
    changelog = source / "CHANGELOG.md"
    if not changelog.is_file() or not any(source.glob("{{*}}/runs.py")):
        return {}
    pattern = r"^## Version (\d+).*?^### Upgrade steps$(.*?)(?=^###? |\Z)"
    found = re.findall(pattern, changelog.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return {int(number): text.strip() for number, text in found}


def _template_files(source: Path, beside: list[str]) -> Files:
    top = next(source.glob("{{*}}"))
    names = [name for name in ["runs.py", *beside] if (top / name).is_file()]
    return files_in(top, "utils") | {name: (top / name).read_bytes() for name in names}


class Plan:
    """What an update would do to each file. Only those of the template are looked at."""

    def __init__(self, root: Path, source: Path, known: Marks, offered: Files) -> None:
        self.root = root
        self.source = source
        self.known = known
        self.changes: dict[str, bytes | None] = {}  # None removes the file
        self.marks: Marks = {}  # for the new record
        self.notes: dict[str, list[str]] = defaultdict(list)
        for name, theirs in offered.items():
            self._offer(name, theirs)
        for name in known:
            if name not in self.marks:
                self._drop(name)

    def _read(self, name: str) -> bytes | None:
        path = self.root / name
        return path.read_bytes() if path.is_file() else None

    def _is_edited(self, name: str) -> bool:
        mine = self._read(name)
        return mine is not None and blob_name(mine) not in _blobs(self.known.get(name, []))

    def _change(self, name: str, data: bytes | None, note: str) -> None:
        path = self.root / name
        require(
            path.resolve() == path,
            f"{name} has to change, but it is a link or lies in a linked folder. "
            "Nothing was changed. Put a copy in the link's place, and update again.",
        )
        self.changes[name] = data
        self.notes[note].append(name)

    def _offer(self, name: str, theirs: bytes) -> None:
        self.marks[name] = [marks_of(theirs)]
        mine = self._read(name)
        bases = self._bases(name)
        if mine is None:
            self._change(name, theirs, "added")
        elif blob_name(mine) == blob_name(theirs):
            return
        elif blob_name(mine) in _blobs(bases):
            self._change(name, theirs, "replaced")
        elif blob_name(theirs) in _blobs(bases):
            self.notes["edited, and kept since the template has not changed it"].append(name)
        elif (merged := self._merge(mine, bases, theirs)) is not None:
            self._change(name, merged, "edited, and merged")
        else:
            self.marks[name] = bases  # so that the next update tries again
            self._put_beside(f"{name}.new", theirs)

    def _bases(self, name: str) -> list[list[str]]:
        """The versions that the file may stem from. Once NAME.new is gone, it has been merged."""
        new = f"{name}.new"
        is_merged = new in self.known and self._read(new) in (None, self._read(name))
        earlier = self.known.get(name, [])
        return self.known[new] + earlier if is_merged else earlier

    def _merge(self, mine: bytes, bases: list[list[str]], theirs: bytes) -> bytes | None:
        """The file as it was before the edit is in the template's history, or in the project's."""
        places = (self.source, self.root)
        found = (_git("-C", p, "cat-file", "blob", blob) for blob in _blobs(bases) for p in places)
        base = next(filter(None, found), None)
        if base is None:
            return None
        sides = {"mine": mine, "base": base, "theirs": theirs}
        with tempfile.TemporaryDirectory() as scratch:
            for side, data in sides.items():
                Path(scratch, side).write_bytes(data.replace(b"\r\n", b"\n"))
            return _git("-C", scratch, "merge-file", "--stdout", *sides)

    def _put_beside(self, name: str, theirs: bytes) -> None:
        """The copy goes on record, so that it is removed once it has no purpose."""
        note = "edited, and kept; merge the template's version by hand, and then delete it"
        self.marks[name] = [marks_of(theirs)]
        if self._read(name) == theirs:
            self.notes[note].append(name)
        else:
            require(
                not self._is_edited(name),
                f"the template's version has to go to {name}, but you have written to that file. "
                "Nothing was changed. Rename or delete it, and update again.",
            )
            self._change(name, theirs, note)

    def _drop(self, name: str) -> None:
        if self._is_edited(name):
            self.notes["edited, and kept although the template no longer uses it"].append(name)
        elif self._read(name) is not None:
            self._change(name, None, "removed")

    def show(self) -> None:
        for note, names in sorted(self.notes.items()):
            most = len(names) if note.startswith("edited") else 8
            print(printable(f"{note} ({len(names)}): {first_few(names, most)}"))

    def apply(self) -> None:
        for name, data in self.changes.items():
            if data is None:
                _remove(self.root / name)
            else:
                _write(self.root / name, data)


def _blobs(versions: list[list[str]]) -> list[str]:
    return [blob for _, blob in versions]


def _try_out(files: Files, folder: Path, origin: str) -> None:
    """Each file must compile, and runs.py must start."""
    write_files(folder, files)
    for arguments in (["-m", "compileall", "-q", "."], ["runs.py", "--help"]):
        command = [sys.executable, *arguments]
        result = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
        problem = "\n".join((result.stdout + result.stderr).strip().splitlines()[-4:])
        require(
            result.returncode == 0,
            f"the machinery from {origin} would not start here, so nothing was changed:\n{problem}",
        )


def _is_confirmed() -> bool:
    with suppress(EOFError):
        return input("Make these changes? [y/N] ").strip().lower() in ("y", "yes")
    return False


def _leave_a_spare(files: Files, root: Path, origin: str) -> None:
    """A machinery that is half replaced may not start, so a whole one stays until the end."""
    spare = root / STAGE / f"update_{os.getpid()}"  # this process may run from an earlier one
    write_files(spare, files)
    command = shell_line(["python", spare / "runs.py", "update", origin, "--project", root])
    print(printable(f"If this is interrupted, finish it with:\n  {command}"), flush=True)


def _write(path: Path, data: bytes) -> None:
    with atomic_open(path) as file:
        file.write(data)
        if path.exists():
            shutil.copymode(path, file.name)


def _remove(path: Path) -> None:
    """Its folders go too, if nothing but bytecode is left in them."""
    with writing(path):
        path.unlink()
        for folder in path.parents:
            if any(entry.name != "__pycache__" for entry in folder.iterdir()):
                break
            shutil.rmtree(folder)
