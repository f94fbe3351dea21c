"""Which files a script has written, and what each was before. It is noted before each write."""

import json
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..base.errors import require
from ..base.files import writing
from . import versions, workplace, written
from .inputs import replayed_project
from .versions import Version, Versions
from .workplace import Workplace

NOTES = f"{versions.FOLDER}/notes.jsonl"
RUN = "<run>"  # in a file's name, for the run's folder
HERE = "<here>"  # and for the working folder
SMALL = 1 << 20  # bytes; a larger file that the set-up makes is taken for data
# What is written there is a library's business, or can be made again.
NOT_RESULTS = re.compile(
    r"(^|/)(wandb|mlruns|\.aim|\.git|torchinductor_[^/]*|gpu-claims-[^/]*|[^/]*(cache|-packages)[^/]*)/"
    r"|\.(lock|pyc(\.\d+)?)$|^/(dev|proc|sys)/|^/(.*/)?\.[^/]+/",
    re.IGNORECASE,
)
LIKE_DATA = re.compile(r"(^|/)[^/]*data[^/]*/|cache", re.IGNORECASE)
WRITES = os.O_WRONLY | os.O_RDWR
_listening: "list[FileNotes]" = []
_thread = threading.local()


def read_notes(run: Path) -> dict[str, dict[str, Any]]:
    """By name: what the file `was`, and whether the script `appends`. Or else that it is `left`."""
    notes: dict[str, dict[str, Any]] = {}
    with suppress(FileNotFoundError), (run / NOTES).open("rb") as file:
        for line in file:
            with suppress(ValueError):  # a kill has torn it
                note = json.loads(line)
                name = note.pop("name")
                if "left" in note or "was" not in notes.get(name, {}):
                    notes[name] = note
    return notes


class FileNotes:
    """A file's name is the same in every attempt: it starts from the working folder if it can."""

    def __init__(self, run: Path, start: Path, works_apart: bool) -> None:
        self.run = run
        self.versions = Versions(run)
        self.workplace = Workplace(run, start) if works_apart else None
        self.is_inside = False  # its workplace
        self.is_in_the_set_up = True
        self.may_append_outside = True
        self.notes = read_notes(run)
        self.touched: set[str] = set()  # by this attempt
        self.read_back: set[str] = set()
        self.of_other_jobs: set[str] = set()
        self.here = self._start = start
        self._temporary: dict[str, str] = {}  # by its name, each that the script's set-up has made
        self._unwatched: list[str] = [sysconfig.get_path("stdlib")]

    @property
    def originals(self) -> dict[str, Version]:
        return {name: note["was"] for name, note in self.notes.items() if "was" in note}

    def enter(self) -> None:
        if self.workplace and not self.is_inside and self.workplace.make():
            replayed_project()  # which is found from the folder that the job began in
            self.is_inside = True
            self.here = self.workplace.path
            os.chdir(self.here)
            written.stand_ins[f"{self.workplace.top}{os.sep}"] = self.workplace.real_top

    def leave(self) -> None:
        if self.is_inside:
            os.chdir(self._start)
            written.stand_ins.clear()

    def _places(self) -> list[tuple[str, str]]:
        """The longest first, as one may lie in another."""
        places = {RUN: str(self.run), HERE: str(self.here)} | self._temporary
        return sorted(places.items(), key=lambda place: -len(place[1]))

    def portable(self, text: str) -> str:
        """A path in a form that also fits a fork, or a run that has been moved."""
        for name, folder in self._places() if os.path.isabs(text) else ():
            if f"{text}{os.sep}".startswith(f"{folder}{os.sep}"):
                return name + text[len(folder) :]
        return text

    def local(self, text: str) -> str:
        for name, folder in self._places() if text.startswith("<") else ():
            if text.startswith(name):
                return folder + text[len(name) :]
        return text

    def name_of(self, path: str) -> str:
        name = self.portable(path)
        is_inside = self.workplace.holds(path) if self.workplace else name.startswith(HERE)
        is_near = name == path and Path(path).is_relative_to(workplace.top_of(self._start))
        if is_inside or (is_near and not self.workplace):
            name = os.path.relpath(path, self.here)
        elif name.startswith(HERE):  # the project itself, as seen by a run that works apart
            name = path
        return name.replace(os.sep, "/")

    def path_of(self, name: str) -> str:
        return os.path.normpath(self.here / self.local(name))

    def add(self, name: str, **note: Any) -> None:
        self.notes[name] = note
        with writing(self.run / NOTES):
            self.versions.folder.mkdir(exist_ok=True)
            with (self.run / NOTES).open("a") as file:
                file.write(f"\n{json.dumps({'name': name} | note)}")

    @contextmanager
    def listening(self) -> Iterator[None]:
        _start_listening()
        _listening.append(self)
        try:
            yield
        finally:
            _listening.remove(self)

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        path = arguments[0]
        if event in ("tempfile.mkdtemp", "tempfile.mkstemp"):
            self._note_a_temporary(os.fsdecode(path), event == "tempfile.mkdtemp")
        elif event == "open":
            self._note_an_open(path, arguments[2])
        elif event in ("os.rename", "shutil.rmtree"):
            self._note_a_move(path, arguments[1] if event == "os.rename" else None)
        elif event in ("os.link", "os.symlink"):
            self._note_a_write(arguments[1])
        elif event == "os.mkdir":
            self._note_a_folder(path)
        elif event in (written.UNSEEN_WRITE, "os.truncate") or arguments[1] in (None, -1):
            self._note_a_write(path, keeps_contents=event == "os.truncate")  # or it is removed

    def _note_a_temporary(self, path: str, is_a_folder: bool) -> None:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        caller = next(f for f in files if f != __file__ and not f.endswith("tempfile.py"))
        is_the_scripts = "-packages" not in caller and not caller.startswith(self._unwatched[0])
        if is_a_folder and is_the_scripts and self.is_in_the_set_up:
            rank = os.environ.get("RANK", "0")
            self._temporary[f"<temporary {rank}.{len(self._temporary)}>"] = os.path.abspath(path)
        else:
            self._unwatched[1:] = [*self._unwatched[1:][-100:], os.path.abspath(path)]

    def _note_an_open(self, path: Any, flags: int) -> None:
        is_an_update = flags & WRITES and not flags & (os.O_CREAT | os.O_TRUNC)
        if is_an_update and not self._is_small_or_own(path):
            return  # as np.memmap opens data by default, even if it only reads
        if flags & WRITES:
            self._note_a_write(path, not flags & os.O_TRUNC, appends=bool(flags & os.O_APPEND))
        elif (self.is_in_the_set_up and self.touched) or self.of_other_jobs:
            self._note_a_read(path)

    def _note_a_read(self, path: Any) -> None:
        if isinstance(path, str | os.PathLike):
            name = self.name_of(os.path.abspath(os.fsdecode(path)))
            require(name not in self.of_other_jobs, _shared(name, "read another job's file"))
            self.read_back |= {name} & self.touched

    def _is_small_or_own(self, path: Any) -> bool:
        with suppress(OSError, TypeError):
            name = self.name_of(os.path.abspath(os.fsdecode(path)))
            return "was" in self.notes.get(name, {}) or os.path.getsize(path) < SMALL
        return False

    def _note_a_folder(self, path: Any) -> None:
        """One that is there gives way too, since C code may write into it unseen."""
        whole = os.path.abspath(os.fsdecode(path))
        if not os.path.isdir(path):
            self._note_a_write(path)
        elif self.workplace and self.workplace.holds(whole) and workplace.is_small(whole):
            self.workplace.give_way(whole, keeps_contents=True)

    def _note_a_move(self, source: Any, target: Any) -> None:
        below = [] if os.path.islink(source) else Path(os.fsdecode(source)).rglob("*")
        inside = [path.relative_to(source) for path in below]
        for top in filter(None, (source, target)):
            for name in [Path(), *inside]:
                self._note_a_write(Path(os.fsdecode(top), name), keeps_contents=top is source)

    def _note_a_write(
        self, given: Any, keeps_contents: bool = False, appends: bool = False
    ) -> None:
        if not isinstance(given, str | bytes | os.PathLike):
            return
        if not os.path.isabs(given):
            self.enter()  # a script that writes nothing needs no workplace
        path = os.path.abspath(os.fsdecode(given))
        name = self.name_of(path)
        if self.is_watched(name, path):
            self._note_the_original(name, path, appends)
        if self.workplace and self.workplace.holds(path):
            self.workplace.give_way(path, keeps_contents)
        self.versions.unshare(path, keeps_contents)
        self.versions.forget(path)

    def is_watched(self, name: str, path: str) -> bool:
        if name.startswith(RUN):
            return not written.is_the_machinerys(name.removeprefix(RUN).lstrip("/"))
        left = self.notes.get(name, {}).get("left")
        is_data = self.is_in_the_set_up and (
            left or (name[0] != "/" and LIKE_DATA.search(f"{name}/"))
        )
        is_passed_over = NOT_RESULTS.search(name) or path.startswith(tuple(self._unwatched))
        return not (is_passed_over or is_data or left == "shared")

    def _note_the_original(self, name: str, path: str, appends: bool) -> None:
        self.touched.add(name)
        if "was" in self.notes.get(name, {}):
            return
        self.notes = read_notes(self.run) if self.workplace and os.path.isabs(name) else self.notes
        is_outside = self.workplace and os.path.isabs(name) and name not in self.notes
        if is_outside and os.path.isfile(path):
            require(appends and self.may_append_outside, _shared(name, "change a file of others"))
        if is_outside and appends:
            self.add(name, left="shared")
        else:
            self.add(name, was=self.versions.keep(path), appends=appends)


def _shared(name: str, act: str) -> str:
    return (
        f"the script would {act}, {name}. Each job of a sweep, each fork and each reproduction has "
        "a working folder of its own, and an absolute path leads out of it. Give the script a "
        "relative path, or one under get_run().path, or else a new place for each run."
    )


EVENTS = {"open", "os.mkdir", "os.remove", "os.rmdir", "os.rename", "os.truncate", "os.link"}
EVENTS |= {"os.symlink", "shutil.rmtree", "tempfile.mkdtemp", "tempfile.mkstemp"}
EVENTS |= {written.UNSEEN_WRITE}


@contextmanager
def unheard() -> Iterator[None]:
    """For our own work on the files."""
    before = getattr(_thread, "is_busy", False)
    _thread.is_busy = True
    try:
        yield
    finally:
        _thread.is_busy = before


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in EVENTS and _listening and not getattr(_thread, "is_busy", False):
        with unheard():
            _listening[-1].hear(event, arguments)


@cache
def _start_listening() -> None:
    sys.addaudithook(_hear)
