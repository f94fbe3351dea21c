"""The files that a script writes belong to its run.

Each save notes what they hold. A resume first takes them away, so that the set-up finds what the
first attempt found, and at the saved place it puts them back. files/ shows their latest state.
"""

import gc
import io
import logging
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..base.errors import UserError
from ..base.files import checkpoint_steps, link_or_copy, write_json, writing
from ..base.text import short_path
from . import versions
from .file_notes import LIKE_DATA, NOTES, RUN, SMALL, FileNotes, read_notes, unheard
from .record import read_json
from .versions import IS_A_FOLDER, LINK, UNCOPIED, Version

log = logging.getLogger(__name__)
SHOWN = "files"  # the folder in the run's
WORKS_APART = "WORKS_APART"  # environment variable: the run that this one repeats
END = "end"
EARLIER_END = "earlier end"
FOUND = "found"  # by a resume, before it took them away
Files = dict[str, Version]


def shown_at(run: Path, name: str) -> Path | None:
    """None for a file that lies in the run's folder anyway, or in a temporary one."""
    if name.startswith("<"):
        return None
    is_outside = name.startswith("../") or os.path.isabs(name)
    inner = name.replace("../", "up/").replace(":", "").lstrip("/")
    return run / SHOWN / ("outside" if is_outside else "") / inner


def files_at(run: Path, moment: int | str) -> Files:
    """At a saved step, or at the END of the latest attempt."""
    return _state(run, moment).get("files", {})


def latest_files(run: Path) -> dict[str, Path]:
    """By name, the files that the script has left, where the run's folder shows them."""
    places = {name: shown_at(run, name) or run / name[len(RUN) + 1 :] for name in read_notes(run)}
    return {name: path for name, path in places.items() if path.is_file()}


def _state(run: Path, moment: int | str) -> dict[str, Any]:
    file = run / versions.FOLDER / f"{moment}.json"
    return read_json(file) if file.exists() else {}


def of_other_jobs(job: Path) -> set[str]:
    """The files that a sweep's other jobs have written outside their workplaces."""
    notes = (read_notes(other) for other in job.parent.iterdir() if other.is_dir() and other != job)
    return {name for own in notes for name in own if os.path.isabs(name) and "was" in own[name]}


def inherit(parent: Path, child: Path, steps: Collection[int]) -> None:
    """For a fork or a reproduction. Files outside the working folder stay the parent's."""
    notes = FileNotes(child, child, works_apart=False)
    for name, note in read_notes(parent).items():
        if not os.path.isabs(name):
            notes.add(name, **note)
    needed = set(notes.originals.values())
    for step in steps:
        if state := _state(parent, step):
            state["files"] = {n: v for n, v in state["files"].items() if n in notes.notes}
            needed |= {*state["files"].values()}
            write_json(notes.versions.folder / f"{step}.json", state)
    for file in (parent / versions.FOLDER).glob("*"):
        if file.name in needed:
            link_or_copy(file, notes.versions.folder / file.name)


class OwnFiles(FileNotes):
    """Every process notes its writes and flushes its handles. Only the main one does the rest."""

    def __init__(self, run: Path, start: Path, works_apart: bool = False) -> None:
        super().__init__(run, start, works_apart)
        self.new_stamps: list[str] = []  # names from this set-up, which gave way to the first's
        self._has_taken_away = False
        self._before_the_loop: Files = {}
        self._shown: Files = {}
        self._names = ""

    def are_named_by(self, text: str) -> bool:
        """Whether that is a part of a file's path, as a time stamp may be."""
        part = self.name_of(text) if os.path.isabs(text) else os.path.normpath(text)
        return len(part) > 3 and part.replace(os.sep, "/") in self._names

    @contextmanager
    def _working(self) -> Iterator[None]:
        with unheard():
            self.notes = read_notes(self.run)  # with those of workers and other ranks
            self._names = "\n".join(self.originals)
            yield

    def _present(self, open_names: Collection[str] = ()) -> Files:
        names = (name for name in self.originals if not self.local(name).startswith("<"))
        return {name: self.versions.keep(self.path_of(name), name in open_names) for name in names}

    def _put(self, files: Files) -> list[str]:
        """Returns the names of those whose contents are lost."""
        lost = []
        for name in sorted(files, reverse=True):  # what a folder holds comes before it
            path = self.path_of(name)
            if self.local(name).startswith("<") or self.versions.keep(path) == files[name]:
                continue
            if self.workplace and self.workplace.holds(path):
                self.workplace.give_way(path, keeps_contents=False)
            if not self.versions.put_back(path, files[name]):
                lost.append(name)
        return lost

    def take_away(self, last_sign: float) -> None:
        """Before the script starts. The attempt before wrote nothing after `last_sign`."""
        with self._working():
            if not self.originals:
                return
            self._spare_the_work_of_others(last_sign)
            self._write(FOUND, self._present())
            self._rename(END, EARLIER_END)
            self._has_taken_away = True
            self._put(self.originals)

    def _rename(self, moment: str, other: str) -> None:
        with suppress(FileNotFoundError):
            (self.versions.folder / f"{moment}.json").replace(
                self.versions.folder / f"{other}.json"
            )

    def _spare_the_work_of_others(self, last_sign: float) -> None:
        """Another run, or the user, may have written to a file since this run last did."""
        ended = files_at(self.run, END)
        for name, version in self._present().items():
            path = self.path_of(name)
            is_private = name.startswith("<") or (self.workplace and self.workplace.holds(path))
            if is_private or not os.path.isfile(path) or version == self.originals[name]:
                continue
            is_newer = os.path.getmtime(path) > last_sign
            if not (version != ended.get(name) if ended else is_newer):
                continue
            if self.notes[name]["appends"]:
                self.add(name, left="shared")
                log.info(f"others have added to {name} since the stop, so it stays as it is")
                continue
            aside = self.run / SHOWN / "set_aside" / str(version)[:8] / os.path.basename(name)
            with writing(aside):
                aside.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, aside)
            log.warning(f"{name} was changed after the stop. That is kept as {short_path(aside)}")

    def end_the_set_up(self) -> None:
        """What it has downloaded or prepared is data, and stays where it is."""
        if not self.is_in_the_set_up:
            return
        with self._working():
            open_names = self._handles()
            looped = {
                n for s in checkpoint_steps(self.run / "checkpoints") for n in self._looped(s)
            }
            for name in (self.touched & {*self.originals}) - {*open_names} - looped:
                path = self.path_of(name)
                is_large = os.path.isfile(path) and os.path.getsize(path) >= SMALL
                if is_large or name in self.read_back:
                    self.add(name, left="data")
            self._note_unseen_files(left="data")
        self.is_in_the_set_up = False

    def _looped(self, step: int) -> set[str]:
        state = _state(self.run, step)
        return {*state.get("files", ())} - {*state.get("unchanged", ())}

    def _note_unseen_files(self, **note: Any) -> None:
        """In a workplace, whatever C code or a subprocess has made is the run's too."""
        for path in self.workplace.own_files() if self.workplace and self.is_inside else ():
            name = self.name_of(path)
            if (
                name not in self.notes
                and self.is_watched(name, path)
                and not LIKE_DATA.search(name)
            ):
                self.add(name, **note)

    def begin_loop(self) -> None:
        with self._working():
            self._before_the_loop = self._present(self._handles())

    def _handles(self) -> dict[str, list[Any]]:
        """By name, in the order of the notes, the script's files that are open. It flushes them."""
        inodes = {}
        for name in self.originals:
            with suppress(OSError):
                stat = os.stat(self.path_of(name))
                inodes[stat.st_dev, stat.st_ino] = name
        found: dict[str, list[Any]] = {}
        for one in gc.get_objects() if inodes else ():
            with suppress(OSError, ValueError):  # it is closed
                if type(one).__name__ == "SummaryWriter":
                    one.flush()
                elif (raw := _raw_file(one)) and raw.writable():
                    stat = os.fstat(raw.fileno())
                    if own := inodes.get((stat.st_dev, stat.st_ino)):
                        one.flush()
                        found.setdefault(own, []).append(one)
        return {name: found[name] for name in inodes.values() if name in found}

    def flush(self) -> list[str]:
        """Returns the names of the files that are open."""
        with self._working():
            return list(self._handles())

    def save(self, moment: int | str, open_names: list[str]) -> bool:
        """Returns whether there are any files."""
        with self._working():
            self._note_unseen_files(was=None, appends=False)
            if not self.originals:
                return False
            files = self._present(open_names)
            before = self._before_the_loop
            unchanged = [name for name in before if files.get(name) == before[name]]
            self._write(moment, files, open=open_names, unchanged=unchanged)
            self._show(files)
            self._prune(moment)
        return True

    def _write(self, moment: int | str, files: Files, **facts: list[str]) -> None:
        write_json(self.versions.folder / f"{moment}.json", {"files": files} | facts)

    def _show(self, files: Files) -> None:
        """A hard link to a file outside the run would change with it, so it is not shown."""
        for name in sorted(self.notes, reverse=True):
            version = files.get(name)
            shown = shown_at(self.run, name)
            if shown is None or (name in self._shown and self._shown[name] == version):
                continue
            kept = self.versions.folder / str(version)
            is_shown = kept.is_file() and (self.is_inside or not kept.name.startswith(UNCOPIED))
            with writing(shown):
                if _is_a_file_or_link(shown):
                    shown.unlink()
                if is_shown:
                    shown.parent.mkdir(parents=True, exist_ok=True)
                    link_or_copy(kept, shown)
                elif _leads_nearby(version):
                    self.versions.put_back(str(shown), version)
                elif shown.is_dir() and not any(shown.iterdir()):
                    shown.rmdir()
            self._shown[name] = version

    def _prune(self, latest: int | str) -> None:
        """The newest two states stay, since their checkpoints may be on their way."""
        steps = sorted(int(f.stem) for f in self.versions.folder.glob("*.json") if f.stem.isdigit())
        earlier = [step for step in steps if type(latest) is not int or step <= latest]
        kept: set[int | str] = {*checkpoint_steps(self.run / "checkpoints"), *earlier[-2:]}
        for step in {*steps} - kept:
            (self.versions.folder / f"{step}.json").unlink()
        states = [files_at(self.run, moment) for moment in {*kept, FOUND, END, EARLIER_END}]
        states += [self.originals, self._before_the_loop]
        self.versions.prune({version for files in states for version in files.values()})

    def put_back(self, step: int) -> list[str]:
        """As they were at that save. Returns the names of those that are lost."""
        with self._working():
            if not (state := _state(self.run, step)):
                return [NOTES]
            fresh = self.touched & {*state["unchanged"]}  # as this attempt's settings have them
            files = {
                n: v for n, v in state["files"].items() if n in self.originals and n not in fresh
            }
            stamps = [
                self.name_of(s) if os.path.isabs(s) else os.path.normpath(s)
                for s in self.new_stamps
            ]
            litter = [n for n in self.touched - {*state["files"]} if any(s in n for s in stamps)]
            # TensorBoard opens its file anew for each write, and reads several as one.
            litter = [name for name in litter if "tfevents" not in name and name in self.originals]
            return self._put(files | {name: self.originals[name] for name in litter})

    def handles_for(self, step: int) -> list[tuple[Any, str]]:
        """Call this before `put_back`: each open file, with the name that it had at that save.

        The names differ if they hold a time stamp. They are then paired in the order of opening.
        """
        with self._working():
            state = _state(self.run, step)
            handles = self._handles()
        new = [name for name in handles if name not in state.get("files", ())]
        old = [name for name in state.get("open", ()) if name not in handles]
        names = dict(zip(new, old, strict=False))
        self.new_stamps += names
        return [(one, names.get(name, name)) for name, own in handles.items() for one in own]

    def go_to_the_ends(self, handles: list[tuple[Any, str]]) -> None:
        """And this afterwards, so that the script writes on where it had stopped."""
        with unheard():
            for one, name in handles:
                with suppress(OSError):
                    descriptor = os.open(self.path_of(name), os.O_RDWR)
                    if not os.path.sameopenfile(descriptor, one.fileno()):
                        os.dup2(descriptor, one.fileno())
                    os.close(descriptor)
                    one.seek(0, os.SEEK_END)

    def end(self, is_false_start: bool, has_finished: bool) -> None:
        """A resume that has trained no step leaves the files as it found them."""
        with suppress(UserError):  # a full disk has been reported already
            open_names = self.flush()
            if is_false_start and self._has_taken_away:
                with self._working():
                    self._put(self.originals | files_at(self.run, FOUND))
                    self._rename(EARLIER_END, END)
            else:
                self.save(END, open_names)
                (self.versions.folder / f"{EARLIER_END}.json").unlink(missing_ok=True)
        if self.workplace:
            with unheard():
                self._clear(has_finished)

    def _clear(self, has_finished: bool) -> None:
        """files/ has all that a finished run has left in its workplace, apart from data."""
        assert self.workplace
        for name, version in self._shown.items() if has_finished else ():
            path = self.path_of(name)
            shown = shown_at(self.run, name)
            is_kept = (shown and _is_a_file_or_link(shown)) or str(version).startswith(LINK)
            if self.workplace.holds(path) and is_kept and version != IS_A_FOLDER:
                os.remove(path)
        self.workplace.clear()


def _is_a_file_or_link(path: Path) -> bool:
    return path.is_file() or path.is_symlink()


def _leads_nearby(version: Version) -> bool:
    """Whether it is a link to something in or below its own folder, which files/ then has too."""
    target = Path(str(version).removeprefix(LINK))
    return str(version).startswith(LINK) and not target.is_absolute() and ".." not in target.parts


def _raw_file(one: Any) -> io.FileIO | None:
    """Of a plain file object. A flush would change the bytes of a compressed one."""
    if type(one) is io.TextIOWrapper:
        one = one.buffer
    if type(one) in (io.BufferedWriter, io.BufferedRandom):
        one = one.raw
    return one if type(one) is io.FileIO else None
