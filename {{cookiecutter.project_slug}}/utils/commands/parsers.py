"""Listening to a foreign script's own parser: argparse, click, absl, tyro or Hydra.

The run records the values that the parser gives the script, defaults included. The parser also
tells how a switch that a sweep turns on or off must be spelt.
"""

import argparse
import dataclasses
import functools
import importlib.util
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from ..base.errors import require
from ..base.files import ROOT
from ..launch import config_source, flags
from ..launch.config import resolve
from ..records.live_folder import RunFolder
from ..records.redact import scrub
from ..state.interpreter import is_the_users


class CommandLine:
    """The script's arguments, and the settings that its parser has made of them."""

    def __init__(self, cfg: DictConfig, folder: RunFolder) -> None:
        self.folder = folder
        self.seed = cfg.seed
        self._form = cfg.start.form
        self._given = resolve(cfg)["args"] or {}
        self._negatives: dict[str, str] = {}
        self._unknown = dict(self._given)  # to every parser so far
        self._parsed: dict[str, Any] = {}
        is_typed = any(word.startswith("seed=") for word in HydraConfig.get().overrides.task)
        self.owes_the_seed = is_typed and "seed" not in map(flags.name_of, self._form.split())

    @property
    def words(self) -> list[str]:
        return [*flags.as_words(self._form, self._given, self.seed), *self._negatives.values()]

    def note_option(
        self, spellings: Iterable[str], value: str = "none", negative: str | None = None
    ) -> None:
        """The parser has this option. The `value` that it takes is none, optional or required."""
        before = self.words
        for name in map(flags.name_of, spellings):
            self._unknown.pop(name, None)
            given = self._given.get(name)
            if given is False and negative:
                self._negatives[name] = negative
            elif (given is False and value != "none") or (given is True and value == "required"):
                self._given[name] = str(given).lower()
        if sys.argv[1:] == before:  # or else the script has edited them itself
            sys.argv[1:] = self.words

    def note_switches(self, negative: Callable[[str], str]) -> None:
        """For a parser that does not list its options, and whose switches all come in pairs."""
        for spelling in self._form.split():
            self.note_option([spelling], negative=negative(spelling))

    def default_seed(self, default: Any) -> Any:
        """For an option named seed. Otherwise `seed=0,1` would be one run twice."""
        if not self.owes_the_seed:
            return default
        self.owes_the_seed = False
        return str(self.seed) if isinstance(default, str) else self.seed

    def note_values(self, values: dict[str, Any], are_all: bool = False) -> None:
        """With `are_all`, they replace what this parser's own use of argparse has left."""
        if are_all:
            self._unknown.clear()
            self._parsed.clear()
        self._parsed.update(_plain(values))
        if self._parsed.get("seed") == self.seed:
            del self._parsed["seed"]  # so that seeds are repeats of one setting
        self.folder.note_parsed(scrub({"args": self._unknown | self._parsed})["args"])


def _plain(value: Any) -> Any:
    """Fit for JSON, and the same in every process and snapshot."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    is_a_number = type(value) in (bool, int) or (type(value) is float and math.isfinite(value))
    if value is None or is_a_number:
        return value
    text = str(getattr(value, "__name__", value))
    return type(value).__name__ if " at 0x" in text else text.replace(str(ROOT), ".")


@contextmanager
def listening(line: CommandLine) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_argparse(line))
        stack.enter_context(_hydra(line))
        for name, listen in {"click": _click, "absl.flags": _absl, "tyro": _tyro}.items():
            action = functools.partial(_enter, stack, listen, line)
            stack.enter_context(AfterImport(name, action).waiting())
        yield


def _enter(stack: ExitStack, listen: Callable[..., Any], line: CommandLine, module: Any) -> None:
    stack.enter_context(listen(line, module))


class AfterImport(MetaPathFinder):
    """Calls `action` with a module once it is imported, so no script pays for one that it lacks."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name: str | None = name
        self._action = action

    @contextmanager
    def waiting(self) -> Iterator[None]:
        if self._name in sys.modules:
            self._action(sys.modules[self._name])
            self._name = None
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            with suppress(ValueError):
                sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        with patch.object(self, "_name", None):  # or this search would come back to us
            spec: Any = importlib.util.find_spec(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                self._action(module)

            spec.loader.exec_module = execute_and_act
        return spec


def _argparse(line: CommandLine) -> Any:
    parse = argparse.ArgumentParser.parse_known_args
    depth = 0

    def note_options(parser: argparse.ArgumentParser) -> None:
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for inner in action.choices.values():
                    note_options(inner)
            is_a_pair = isinstance(action, argparse.BooleanOptionalAction)
            line.note_option(
                action.option_strings or [flags.NO_FLAG],
                value={0: "none", None: "required"}.get(action.nargs, "optional"),  # type: ignore[arg-type]
                negative=action.option_strings[-1] if is_a_pair else None,
            )

    def parse_and_note(parser: argparse.ArgumentParser, *given: Any, **options: Any) -> Any:
        nonlocal depth
        note_options(parser)
        for action in parser._actions:
            if action.dest == "seed":
                action.default = line.default_seed(action.default)
        depth += 1  # a subcommand has a parser within the parser
        try:
            namespace, rest = parse(parser, *given, **options)
        finally:
            depth -= 1
        if not depth:
            line.note_values(vars(namespace))
        return namespace, rest

    def fail(parser: argparse.ArgumentParser, message: str) -> None:
        parser.print_usage(sys.stderr)
        sys.exit(message)

    return patch.multiple(argparse.ArgumentParser, parse_known_args=parse_and_note, error=fail)


def _click(line: CommandLine, click: Any) -> Any:
    main = click.Command.main
    invoke = click.Command.invoke

    def note_options(command: Any) -> None:
        for inner in getattr(command, "commands", {}).values():
            note_options(inner)
        for one in command.params:
            if one.name == "seed":
                one.default = line.default_seed(one.default)
            if isinstance(one, click.Argument):
                line.note_option([flags.NO_FLAG])
            else:
                value = "none" if one.is_flag or one.count else "required"
                line.note_option(one.opts, value, next(iter(one.secondary_opts), None))
                line.note_option(one.secondary_opts)

    def main_with_switches(command: Any, *args: Any, **options: Any) -> Any:
        note_options(command)
        return main(command, *args, **options)

    def note_and_invoke(command: Any, context: Any) -> Any:
        line.note_values(context.params)
        return invoke(command, context)

    return patch.multiple(click.Command, main=main_with_switches, invoke=note_and_invoke)


def _absl(line: CommandLine, absl_flags: Any) -> Any:
    parse = absl_flags.FlagValues.__call__

    def parse_and_note(values: Any, argv: Sequence[str], *args: Any, **options: Any) -> Any:
        by_module = values.flags_by_module_dict().items()
        own = [flag for module, defined in by_module if _is_own(module) for flag in defined]
        is_the_command = list(argv) == sys.argv
        for flag in own:
            if flag.name == "seed":
                values.set_default("seed", line.default_seed(flag.default))
            if flag.boolean:
                line.note_option([flag.name, f"no{flag.name}"], negative=f"--no{flag.name}")
            else:
                line.note_option([flag.name], "required")
        rest = parse(values, sys.argv if is_the_command else argv, *args, **options)
        line.note_values({flag.name: flag.value for flag in own})
        return rest

    return patch.object(absl_flags.FlagValues, "__call__", parse_and_note)


def _is_own(module: str) -> bool:
    """absl knows the main module by the name of its file."""
    return is_the_users(getattr(sys.modules.get(module), "__file__", None) or module)


def _tyro(line: CommandLine, tyro: Any) -> Any:
    cli = tyro.cli

    def negative(spelling: str) -> str:
        group, dot, name = spelling.lstrip("-").rpartition(".")
        return f"--{group}{dot}no-{name}"

    @functools.wraps(cli)
    def cli_and_note(*args: Any, **options: Any) -> Any:
        line.note_switches(negative)
        result = cli(*args, **options)
        if dataclasses.is_dataclass(result):
            line.note_values(_plain(result), are_all=True)
        return result

    return patch.object(tyro, "cli", cli_and_note)


def _hydra(line: CommandLine) -> Any:
    """The script gets a Hydra that knows nothing of the one around it."""
    GlobalHydra.instance().clear()
    config_source.stand_aside()
    main = hydra.main

    def main_and_note(*args: Any, **options: Any) -> Any:
        require(
            not {"-m", "--multirun"} & {*sys.argv},
            "all jobs of the script's own sweep would be one run; put -m before the script's name",
        )

        def decorate(task: Callable[..., Any]) -> Any:
            @functools.wraps(task)
            def note_and_call(cfg: Any) -> Any:
                settings: Any = OmegaConf.to_container(cfg)  # unresolved, or it may hold the time
                line.folder.attempt["takes_overrides"] = True
                line.note_values(settings, are_all=True)
                return task(cfg)

            return main(*args, **options)(note_and_call)

        return decorate

    return patch.object(hydra, "main", main_and_note)
