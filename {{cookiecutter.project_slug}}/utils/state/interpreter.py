"""Every trick that depends on how Python or torch works inside.

Most of them read the script's variables off the stack, and tell which of those it will read again.
"""

import ctypes
import dis
import gc
import inspect
import os
import re
import sys
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType, FrameType, GeneratorType
from typing import Any, NamedTuple

import torch

from ..base.files import ROOT
from .code_watch import is_installed

MACHINERY = str(Path(__file__).parents[1]) + os.sep
ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
JUMPS = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
bottom: FrameType | None = None  # the frame that started the run; those below it are not looked at


@cache
def is_the_users(file: str) -> bool:
    return not (file.startswith((MACHINERY, "<frozen")) or is_installed(file))


def script_frames() -> list[FrameType]:
    """The innermost first."""
    frames = []
    frame = inspect.currentframe()
    while frame is not None:
        if is_the_users(frame.f_code.co_filename):
            frames.append(frame)
        frame = None if frame is bottom else frame.f_back
    return frames


def project_modules() -> dict[str, dict[str, Any]]:
    """The globals of each module of the project, by its name."""
    spaces = {name: getattr(m, "__dict__", {}) for name, m in list(sys.modules.items())}
    files = {name: str(space.get("__file__")) for name, space in spaces.items()}
    own = (name for name, file in files.items() if file.startswith(str(ROOT)))
    running = {str(frame.f_globals.get("__name__")): frame.f_globals for frame in script_frames()}
    return {name: spaces[name] for name in own if is_the_users(files[name])} | running


@dataclass
class Scope:
    """The variables of one function call or one module."""

    variables: dict[str, Any]
    frame: FrameType | None = None

    def assign(self, name: str, value: Any) -> None:
        self.variables[name] = value
        if self.frame is not None and self.frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            self.frame.f_locals[name] = value
            if sys.version_info < (3, 13):  # until then, f_locals was only a copy
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.frame), 0)


def scopes(modules: dict[str, dict[str, Any]]) -> dict[str, Scope]:
    """By a name that is the same in every process: a module's, or a function's."""
    found = {name: Scope(space) for name, space in modules.items()}
    for frame in reversed(script_frames()):
        if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            found[str(frame.f_globals.get("__name__"))] = Scope(frame.f_globals, frame)
            continue
        name = f"{frame.f_code.co_name}()"
        variables = frame.f_locals
        while name in found:
            name += "()"
        found[name] = Scope(dict(variables), frame)
        if type(variables) is dict and sys.gettrace() is None:
            variables.clear()  # or this copy would keep a step's tensors alive
    return found


class _Step(NamedTuple):
    """One instruction of the bytecode."""

    name: str
    uses: tuple[tuple[str, str], ...]  # such as ("LOAD", "loss")
    target: int | None


@cache
def _steps_of(code: CodeType) -> tuple[list[int], list[_Step]]:
    listed = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    offsets = [one.offset for one in listed]
    steps = []
    for one in listed:
        kinds = re.findall(r"(LOAD|STORE|DELETE)_(?:FAST(?!_AND)|NAME|GLOBAL|DEREF)", one.opname)
        names = one.argval if isinstance(one.argval, tuple) else (one.argval,)
        is_jump = one.opcode in dis.hasjrel or one.opcode in dis.hasjabs
        target = bisect_right(offsets, one.argval - 1) if is_jump else None
        steps.append(_Step(one.opname, tuple(zip(kinds, names, strict=False)), target))
    return offsets, steps


def position(frame: FrameType) -> int:
    """The number of the instruction that the frame is at."""
    offsets, steps = _steps_of(frame.f_code)
    at = bisect_right(offsets, frame.f_lasti) - 1
    return at + (steps[at].name == "GET_ITER" and steps[at + 1].name == "FOR_ITER")


@cache
def read_from(code: CodeType, start: int, way: str = "any") -> frozenset[str]:
    """The variables that the code may read from there on, before it has set them anew.

    With the `way` "on", a `for` that it stands at goes round once more, and with "out" it ends.
    Both assume that any later `for` runs at least once.
    """
    steps = _steps_of(code)[1]
    first = steps[start]
    branches = {"on": start + 1, "out": first.target} if first.name == "FOR_ITER" else {}
    names = frozenset(name for step in steps for _, name in step.uses)
    waiting = [(branches.get(way, start), names)]
    seen: dict[int, frozenset[str]] = {}
    read = set()
    while waiting:
        at, unset = waiting.pop()
        if at is None or at >= len(steps) or not (unset := unset - seen.get(at, frozenset())):
            continue
        seen[at] = unset | seen.get(at, frozenset())
        step = steps[at]
        for kind, name in step.uses:
            if name in unset and (kind == "LOAD" or (kind == "DELETE" and way == "any")):
                read.add(name)
            unset -= {name}
        if way != "any" and step.name == "GET_ITER" and steps[at + 1].name == "FOR_ITER":
            waiting.append((at + 2, unset))
        elif step.name not in ENDS:
            waiting += [(step.target, unset), (None if step.name in JUMPS else at + 1, unset)]
    return frozenset(read)


@cache
def read_by_functions(code: CodeType) -> frozenset[str]:
    """The variables of this code that a function defined in it reads, whenever that is called."""
    names: set[str] = set()
    for inner in (one for one in code.co_consts if isinstance(one, CodeType)):
        is_module = not code.co_flags & inspect.CO_OPTIMIZED
        names.update(_globals_in(inner) if is_module else inner.co_freevars)
    return frozenset(names)


def _globals_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names  # with some attributes among them, which does no harm
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_in(inner)


@cache
def set_in_a_loop(code: CodeType) -> frozenset[str]:
    steps = _steps_of(code)[1]
    bodies = (steps[at : step.target] for at, step in enumerate(steps) if step.name == "FOR_ITER")
    return frozenset(n for body in bodies for s in body for kind, n in s.uses if kind == "STORE")


class Reader:
    """The place in the script that is asking one of our iterators for its next item."""

    def __init__(self) -> None:
        frames = script_frames()
        plain = [f for f in frames if not f.f_code.co_flags & inspect.CO_GENERATOR]
        self._frame_id = id(plain[0]) if plain else None
        self.place = (plain[0].f_code, position(plain[0])) if plain else None
        self.is_a_for = self._instruction() == "FOR_ITER"
        self.is_a_generator = frames[:1] != plain[:1]  # of the script's own, with its own state

    def _instruction(self) -> str:
        return _steps_of(self.place[0])[1][self.place[1]].name if self.place else ""

    def how_it_left(self) -> str | None:
        """Call this while Python drops the iterator. `break` and `return` pop it off the stack."""
        now = Reader()
        if not self.is_a_for or now._frame_id != self._frame_id or now.place == self.place:
            return None
        return "by a break" if now._instruction() in ("POP_TOP", "POP_ITER") else "by an error"


def is_at_a_for(frame: FrameType) -> bool:
    return _steps_of(frame.f_code)[1][position(frame)].name == "FOR_ITER"


def is_a_bare_for(caller: FrameType) -> bool:
    """Whether this caller of an `__iter__` is a `for` of the script's, with nothing in between."""
    return is_the_users(caller.f_code.co_filename) and is_at_a_for(caller)


def wrappers(iterator: object = None) -> list[Any]:
    """The `enumerate`, `zip` and the like that now stand between `iterator` and the script.

    Each has a position of its own, which a resume would set back to the start.
    """
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if "__next__" in vars(kind)}
    iterators = [one for one in objects if type(one) in kinds]
    chain = {id(iterator)} | {id(g) for g in iterators if type(g) is GeneratorType and g.gi_running}
    found = []
    for one in (one for one in iterators if type(one).__module__ in ("builtins", "itertools")):
        held = (x for r in gc.get_referents(one) for x in (r if type(r) is tuple else [r]))
        members = [member for member in held if type(member) in kinds or _is_a_counter(member)]
        if type(one) is not GeneratorType and chain & set(map(id, members)):
            others = [m for m in members if id(m) not in chain and not is_ours(m)]
            if others or type(one) not in (zip, map, filter):
                found.append(one)
    return found


def _is_a_counter(value: object) -> bool:
    return "range_iterator" in type(value).__name__  # which the collector does not list


def is_ours(value: object) -> bool:
    """A generator of the machinery's, such as `Batches.steps`, is told where to start."""
    return isinstance(value, GeneratorType) and value.gi_code.co_filename.startswith(MACHINERY)


def only_hands_on(generator: Any, batch: Any) -> bool:
    """Whether a generator such as `cycle(loader)` keeps nothing of its own but the latest batch."""
    steps = _steps_of(generator.gi_code)[1]
    if any(re.match("STORE_(?!FAST)", step.name) for step in steps):
        return False
    parts = [batch, *batch] if isinstance(batch, list | tuple) else [batch]
    variables = generator.gi_frame.f_locals
    assigned = {name for step in steps for kind, name in step.uses if kind == "STORE"}
    return {id(variables[name]) for name in assigned & {*variables}} <= set(map(id, parts))


def next_unlabelled(batches: Any) -> Any:
    """A DataLoader labels each fetch for the profiler, which takes 2% of a small step."""
    return next(batches) if torch.autograd.profiler._is_profiler_enabled else batches._next_data()


def deal_indices_from(batches: Any, worker: int) -> None:
    """Have a DataLoader's iterator, which has found no index so far, begin with that worker."""
    for _ in range(worker):
        next(batches._worker_queue_idx_cycle)
    for _ in range(batches._prefetch_factor * batches._num_workers):
        batches._try_put_index()


@cache
def announce_torch_saves() -> None:
    """torch.save opens its file where Python's audit hooks cannot see it, so we tell them."""
    open_writer = torch.serialization._open_zipfile_writer

    def announce_and_open(name_or_buffer: Any) -> Any:
        sys.audit("torch.save", name_or_buffer)
        return open_writer(name_or_buffer)

    torch.serialization._open_zipfile_writer = announce_and_open
