"""Every trick that depends on how Python or torch works inside.

Most of them read the script's variables off the stack, or tell how it goes through a loop.
"""

import ast
import ctypes
import dis
import gc
import inspect
import linecache
import os
import re
import sys
import warnings
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType, FrameType, GeneratorType
from typing import Any

import torch

from ..base.errors import UserError, require
from ..base.files import ROOT
from ..records.written import announcing
from .code_watch import is_installed

MACHINERY = str(Path(__file__).parents[1]) + os.sep
LEFT_OTHERWISE = (
    "the script had left its loop by a `return`, or by a `break` past an `else`, and a resume "
    "cannot take that way again. Leave the loop by a plain `break`, and resume with --current-code."
)
bottom: FrameType | None = None  # the frame that started the run, where the script's own end


@cache
def is_the_users(file: str) -> bool:
    return not (file.startswith((MACHINERY, "<frozen")) or is_installed(file))


def script_frames() -> list[FrameType]:
    """The innermost first."""
    frames = []
    frame = inspect.currentframe()
    while frame is not None and frame is not bottom:
        if is_the_users(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames


def line_of_the_script() -> str:
    """Such as main.py:12, or no text if none of its code is running."""
    frames = script_frames()
    return f"{Path(frames[0].f_code.co_filename).name}:{frames[0].f_lineno}" if frames else ""


def is_called_by_the_script() -> bool:
    return is_the_users(sys._getframe(2).f_code.co_filename)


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


class _Switches(Scope):
    """Settings of the whole process that a loop may change."""

    def __init__(self) -> None:
        super().__init__({"working_folder": os.getcwd()})
        for name in ("default_dtype", "float32_matmul_precision"):
            with suppress(RuntimeError):  # torch cannot say, once its newer switches are in use
                self.variables[name] = getattr(torch, f"get_{name}")()

    def assign(self, name: str, value: Any) -> None:
        if name == "working_folder":
            os.makedirs(value, exist_ok=True)
            os.chdir(value)
        else:
            getattr(torch, f"set_{name}")(value)


def scopes(modules: dict[str, dict[str, Any]]) -> dict[str, Scope]:
    """By a name that is the same in every process: a module's, or a function's depth."""
    found: dict[str, Scope] = {}
    depth = 0
    for frame in reversed(script_frames()):
        if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            found[str(frame.f_globals.get("__name__"))] = Scope(frame.f_globals, frame)
            continue
        depth += 1
        variables = frame.f_locals
        found[f"function {depth}"] = Scope(dict(variables), frame)
        if type(variables) is dict and sys.gettrace() is None:
            variables.clear()  # or this copy would keep a step's tensors alive
    others = {name: Scope(space) for name, space in sorted(modules.items()) if name not in found}
    return found | others | {"the process": _Switches()}


@cache
def _instructions(code: CodeType) -> tuple[list[int], list[str]]:
    """Their offsets, and their names."""
    listed = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    return [one.offset for one in listed], [one.opname for one in listed]


def _instruction(frame: FrameType) -> tuple[int, str]:
    """The number and the name of the one that the frame is at."""
    offsets, names = _instructions(frame.f_code)
    at = bisect_right(offsets, frame.f_lasti) - 1
    if names[at : at + 2] == ["GET_ITER", "FOR_ITER"]:
        at += 1
    return at, names[at]


class Reader:
    """The place in the script that is asking one of our iterators for its next item."""

    def __init__(self) -> None:
        frames = script_frames()
        plain = [f for f in frames if not f.f_code.co_flags & inspect.CO_GENERATOR]
        self._frame_id = id(plain[0]) if plain else None
        at, self._instruction = _instruction(plain[0]) if plain else (0, "")
        self.place = (plain[0].f_code, at) if plain else None
        self.line = plain[0].f_lineno if plain else 0
        self.is_a_for = self._instruction == "FOR_ITER"
        self.is_a_generator = frames[:1] != plain[:1]  # of the script's own, with its own state

    def how_it_left(self) -> str | None:
        """Call this while Python drops the iterator. `break` and `return` pop it off the stack."""
        now = Reader()
        if not self.is_a_for or now._frame_id != self._frame_id or now.place == self.place:
            return None
        return "by a break" if now._instruction in ("POP_TOP", "POP_ITER") else "by an error"

    def way_out(self) -> int | None:
        """Call this as the `for` is left. Returns the number of the `return` or `break` that did
        so, or None if the script goes on just as it does after the loop's last round.
        """
        loop = self._loop()
        exits = _exits(loop) if loop else []
        line = Reader().line
        taken = [n for n, one in enumerate(exits) if one.lineno <= line <= (one.end_lineno or 0)]
        unusual = [n for n, one in enumerate(exits) if isinstance(one, ast.Return) or loop.orelse]
        return next((n for n in taken or range(len(exits)) if n in unusual), None)

    def take_the_way_out(self, number: int) -> Any:
        """Have the `for` go from its head straight there, as a debugger can. Returns its item."""
        loop = self._loop()
        exits = _exits(loop) if loop else []
        require(number < len(exits), LEFT_OTHERWISE)
        frame: Any = next(f for f in script_frames() if id(f) == self._frame_id)
        tracers = sys.gettrace(), frame.f_trace

        def jump(_frame: FrameType, event: str, _argument: Any) -> Any:
            if event != "line" or frame.f_lineno < loop.body[0].lineno:
                return jump
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # that variables without a value now hold None
                    frame.f_lineno = exits[number].lineno
            except ValueError as error:
                raise UserError(LEFT_OTHERWISE) from error
            sys.settrace(tracers[0])
            frame.f_trace = tracers[1]
            return tracers[1]

        item = eval(ast.unparse(loop.target), frame.f_globals, frame.f_locals)
        frame.f_trace = jump
        sys.settrace(lambda *_: None)
        return item

    def _loop(self) -> Any:
        """The `for` in the script's text, or None."""
        source = linecache.getlines(self.place[0].co_filename) if self.place else []
        loops = (node for node in ast.walk(ast.parse("".join(source))) if isinstance(node, ast.For))
        return next((n for n in loops if n.lineno <= self.line <= (n.iter.end_lineno or 0)), None)


def _exits(node: ast.AST, with_breaks: bool = True) -> list[ast.stmt]:
    """The statements that leave this loop, in order."""
    found: list[ast.stmt] = []
    inner = node.body if isinstance(node, ast.For | ast.While) else ast.iter_child_nodes(node)
    for one in inner:
        if isinstance(one, ast.Return) or (with_breaks and isinstance(one, ast.Break)):
            found.append(one)
        elif not isinstance(one, ast.FunctionDef):
            found += _exits(one, with_breaks and not isinstance(one, ast.For | ast.While))
    return found


def is_at_a_for(frame: FrameType) -> bool:
    return _instruction(frame)[1] == "FOR_ITER"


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


def iterators_behind(items: Any) -> set[int]:
    """The ids of an iterator, and of all those that it reads from."""
    found = [items] if hasattr(type(items), "__next__") else []
    for one in found:  # which grows on the way
        found += [inner for inner in held_iterators(one) if id(inner) not in map(id, found)]
    return set(map(id, found))


def held_iterators(iterator: Any) -> list[Any]:
    held = gc.get_referents(iterator, getattr(iterator, "gi_frame", None))
    held += [one for pack in held if type(pack) is tuple for one in pack]
    return list({id(one): one for one in held if hasattr(type(one), "__next__")}.values())


def only_hands_on(generator: Any, batch: Any) -> bool:
    """Whether a generator such as `cycle(loader)` keeps nothing of its own but the latest batch."""
    code = generator.gi_code
    if any(re.match("STORE_(?!FAST)", name) for name in _instructions(code)[1]):
        return False
    parts = [batch, *batch] if isinstance(batch, list | tuple) else [batch]
    variables = generator.gi_frame.f_locals
    assigned = code.co_varnames[code.co_argcount :]
    return {id(variables[name]) for name in assigned if name in variables} <= set(map(id, parts))


def generator_state(generator: Any) -> dict[str, Any] | None:
    """Its variables, unless it stands inside a `for`, whose place cannot be set."""
    frame = generator.gi_frame
    has_one_yield = _instructions(generator.gi_code)[1].count("YIELD_VALUE") == 1
    if frame is None or not has_one_yield or held_iterators(generator):
        return None
    return dict(frame.f_locals)


def set_generator_state(generator: Any, variables: dict[str, Any]) -> None:
    """What its first round does to other variables and to the generators is undone afterwards."""
    if inspect.getgeneratorstate(generator) == inspect.GEN_CREATED:
        next(generator)
    scope = Scope({}, generator.gi_frame)
    for name, value in variables.items():
        scope.assign(name, value)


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
    """torch opens these files where Python's audit hooks cannot see it, so we tell them."""
    serialization: Any = torch.serialization
    serialization._open_zipfile_writer = announcing(serialization._open_zipfile_writer, 0)
    scripted: Any = torch.jit.RecursiveScriptModule
    scripted.save = announcing(scripted.save, 1)
