"""`runs.py update`: today's machinery in the place of the project's, with any edits kept."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from .. import MOVED
from ..base.errors import UserError, require
from ..base.files import PACKAGE, ROOT, atomic_open, writing
from ..base.text import first_few, printable
from ..records._pristine import LIST, known_marks, marks_of
from ..records.record import read_json
from ._installing import NAME, files_in, listed, renamed, stage

RETIRED = ("runbook", "hydra_plugins")  # folders that earlier releases had beside utils/
Files = dict[str, bytes]


def update(template: str | None, dry_run: bool, project: Path | None) -> None:
    """Bring the machinery up to date. A file that you have edited is merged or kept, and named."""
    root = project.resolve() if project else ROOT
    package = NAME if (root / NAME / LIST).exists() else "utils" if project else PACKAGE
    require((root / package / "callbacks.py").exists(), f"{root} was not made from this template")
    origin = _origin(template, [root / package / LIST, ROOT / PACKAGE / LIST])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        source = _fetch(origin, Path(scratch))
        plan = _Plan(root, package, source, Path(scratch))
        plan.make(_offered(source, origin, root, package), origin)
        _try_out(stage(Path(scratch), plan.files), package, origin)
    if not dry_run and plan.files != plan.present:
        _apply(plan)
    for what, names in plan.notes.items():
        shown = (
            first_few(names, 8) if what in ("replaced", "added", "removed") else ", ".join(names)
        )
        print(printable(f"{what} ({len(names)}): {shown}"))
    differing = {name for name, _ in plan.files.items() ^ plan.present.items()}
    state = "is updated from" if differing - {f"{package}/{LIST}"} else "is up to date with"
    print(
        printable(
            f"Nothing was changed, and {origin} is sound."
            if dry_run
            else f"{package}/ {state} {origin}"
        )
    )


def _origin(template: str | None, lists: list[Path]) -> str:
    recorded = (read_json(file)["origin"] for file in lists if file.exists())
    origin = template or next(filter(None, recorded), None)
    if origin is None:
        raise UserError("it is not on record where this came from; give the template's path or URL")
    return os.path.abspath(origin) if os.path.exists(origin) else origin


def _git(*arguments: str | Path) -> bytes | None:
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.run(["git", *map(str, arguments)], capture_output=True, check=True).stdout
    return None


def _fetch(origin: str, scratch: Path) -> Path:
    if os.path.isdir(origin):
        return Path(origin)
    fix = "Nothing was changed. Give the template's folder, a git URL or gh:ORG/NAME."
    require(
        re.match(r"[\w+]{2,}://|gh:|[\w.-]+@[\w.-]+:", origin),
        f"there is no folder {origin}. {fix}",
    )
    url = re.sub(r"^gh:(.*)", r"https://github.com/\1.git", origin).removeprefix("git+")
    is_cloned = _git("clone", "--quiet", "--", url, scratch / "template") is not None
    require(is_cloned, f"git could not clone {url}. {fix}")
    return scratch / "template"


def _offered(source: Path, origin: str, root: Path, package: str) -> Files:
    """The template's files, under the names that they have in this project."""
    top = next(source.glob("{{*}}"), source)
    files = files_in(top, "utils")
    require(
        "utils/runbook/_updating.py" in files and (top / "runs.py").is_file(),
        f"{origin} is not this template, or is older than `update`. Nothing was changed.",
    )
    had_runbook = package == "utils" and any(root.glob("runbook*"))
    for name in ["runs.py", *(["runbook.py"] if had_runbook else [])]:
        files |= {name: (top / name).read_bytes()} if (top / name).is_file() else {}
    files.pop(f"utils/{LIST}", None)
    return renamed(files, "utils", package)


@dataclass
class _Plan:
    root: Path
    package: str
    source: Path
    scratch: Path
    present: Files = field(default_factory=dict)
    files: Files = field(default_factory=dict)  # as they will be
    notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def make(self, offered: Files, origin: str) -> None:
        known, own_list = known_marks(self.root, self.package), f"{self.package}/{LIST}"
        self.present = files_in(self.root, self.package)
        others = (n for n in {*known, *offered} if n.partition("/")[0] != self.package)
        self.present |= {
            n: (self.root / n).read_bytes() for n in others if (self.root / n).is_file()
        }
        self.files = dict(offered)
        marks = {name: [marks_of(data)] for name, data in offered.items()}
        # runs.py is replaced after the folder, so a kill can leave the one from before.
        marks["runs.py"] += [m for m in known.get("runs.py", [])[:1] if m not in marks["runs.py"]]
        for name, data in self.present.items():
            blobs = [blob for _, blob in known.get(name, ())]
            if name == own_list or (name in offered and marks_of(data)[1] == marks[name][0][1]):
                self.files[name] = data
            elif marks_of(data)[1] in blobs:
                self.notes["replaced" if name in offered else "removed"].append(name)
            elif not blobs and name not in offered:  # the user's own
                self.files[name] = data
            elif not self._take_edit(name, data, blobs, offered):
                marks[name] = known.get(name, [])  # so that the next update tries again
        if added := [name for name in offered if name not in self.present]:
            self.notes["added"] = added
        self.files[own_list] = listed(origin, marks)

    def _take_edit(self, name: str, data: bytes, blobs: list[str], offered: Files) -> bool:
        """False if the file stays behind the template's."""
        module = name.removesuffix(".py").replace("/", ".")
        target = MOVED[module].replace(".", "/") + ".py" if module in MOVED else name
        target = f"{self.package}/{name}" if name.startswith("runbook/") else target
        if target not in offered:
            self.files[name] = data
            self.notes["edited, and kept although the template has dropped it"].append(name)
        elif target == name and marks_of(offered[name])[1] in blobs:
            self.files[name] = data
            self.notes["edited, and kept since the template has not changed it"].append(name)
        elif (merged := self._merge(data, blobs, offered[target])) is not None:
            self.files[target] = merged
            self.notes["edited, and merged"].append(target)
        elif f"{self.package}/{LIST}" in self.present and target == name:
            self.files |= {name: data, f"{name}.new": offered[name]}
            self.notes["edited, and kept; merge the .new file beside it by hand"].append(name)
            return False
        else:  # it is from another layout, and would not work in this one
            self.files[f"{target}.yours"] = data
            self.notes["edited, and replaced; carry your edit over from"].append(f"{target}.yours")
        return True

    def _merge(self, mine: bytes, blobs: list[str], theirs: bytes) -> bytes | None:
        """The file as it was before the edit is in git's history, or in a pinned release."""
        places = (self.source, self.root)
        bases = [_git("-C", place, "cat-file", "blob", blob) for blob in blobs for place in places]
        for archive in self.source.glob("tests/releases/*.tar.gz"):
            with tarfile.open(archive) as release:
                members = (release.extractfile(member) for member in release if member.isfile())
                bases += [b for b in (m.read() for m in members if m) if marks_of(b)[1] in blobs]
        text = mine.replace(b"\r\n", b"\n")
        found = [base for base in bases if base is not None]
        if not found:
            return None
        base = min(found, key=lambda one: len({*one.splitlines()} ^ {*text.splitlines()}))
        sides = {"mine": text, "base": base, "theirs": theirs.replace(b"\r\n", b"\n")}
        for side, data in sides.items():
            (self.scratch / side).write_bytes(data)
        return _git("merge-file", "--stdout", *(self.scratch / side for side in sides))


def _try_out(staged: Path, package: str, origin: str) -> None:
    """Each file must compile, and all that needs no torch must import."""
    code = (
        "import pathlib\n"
        "for file in pathlib.Path().rglob('*.py'): compile(file.read_bytes(), file, 'exec')\n"
        f"import {package}.runbook._commands, {package}.callbacks"
    )
    result = subprocess.run([sys.executable, "-B", "-c", code], cwd=staged, capture_output=True)
    problem = " ".join(" ".join(result.stderr.decode(errors="replace").splitlines()[-4:]).split())
    require(
        result.returncode == 0,
        f"the machinery from {origin} would not start here, so nothing was changed: {problem}",
    )


def _apply(plan: _Plan) -> None:
    """The project works after each of these steps, and another update finishes the rest."""
    root, inside = plan.root, f"{plan.package}/"
    staged = stage(root, {n: data for n, data in plan.files.items() if n.startswith(inside)})
    with writing(root / plan.package):
        _exchange(staged / plan.package, root / plan.package)
        for name in sorted(name for name in plan.files if not name.startswith(inside)):
            if plan.files[name] != plan.present.get(name):
                with atomic_open(root / name) as file:
                    file.write(plan.files[name])
        for name in sorted(plan.present.keys() - plan.files.keys()):  # any __init__.py first
            if not name.startswith(inside):
                (root / name).unlink()
    for folder in (root / name for name in RETIRED if plan.package == "utils"):
        shutil.rmtree(folder / "__pycache__", ignore_errors=True)
        with suppress(OSError):
            folder.rmdir()
    shutil.rmtree(staged)


def _exchange(new: Path, old: Path) -> None:
    """In one step on Linux and macOS. Elsewhere a kill can fall between the two renames."""
    names, here, swap = (os.fsencode(new), os.fsencode(old)), -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    libc = None if sys.platform == "win32" else ctypes.CDLL(None)
    if hasattr(libc, "renameat2") and not libc.renameat2(here, names[0], here, names[1], swap):  # type: ignore[union-attr]
        return
    if hasattr(libc, "renamex_np") and not libc.renamex_np(*names, swap):  # type: ignore[union-attr]
        return
    old.rename(new.with_name("before"))
    new.rename(old)
