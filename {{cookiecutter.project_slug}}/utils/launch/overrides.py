"""Command-line overrides: what a person types, and what a replay needs to give the same."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from ..base.errors import UserError, require
from ..base.files import project_of
from ..base.text import Override, key_of, short_path
from ..records.finding import find_folder, find_run, split_off_module
from ..records.inputs import is_path_key, may_be_path
from ..records.record import RUN_FILE, RunRecord
from ..records.redact import is_secret_variable, scrub, withhold
from ..records.settings import about, flatten

FLAGS = {"-cp": "--config-path", "-cd": "--config-dir", "-cn": "--config-name"}
# One of the values in a sweep or a list: a quoted text, an interpolation or a bare word.
ELEMENT = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\$\{[^}]*\}|[^,\[\]\s]+"""


# A resolver that reads the environment, or that is given no other setting, such as ${now:%H}.
FROM_OUTSIDE = re.compile(r"\$\{(oc\.env:|(?!oc\.)[\w.]+:[^$}]*\})")


def escape(text: str) -> str:
    """Keep `${...}` from being read as an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def literal(text: object) -> str:
    """An override value that means exactly this text."""
    text = str(text)
    return text if _is_plain(text) else _quoted(escape(text))


def as_override(value: Any) -> str:
    """The override value for a plain value from a config. Interpolations stay what they are."""
    if isinstance(value, list):
        return f"[{','.join(map(as_override, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_override(item)}" for key, item in value.items()) + "}"
    return (
        _quoted(value)
        if isinstance(value, str)
        else json.dumps(value).lower().removesuffix("inity")
    )


def _is_plain(text: str) -> bool:
    reserved = text.lower() in ("true", "false", "null", "inf", "nan")
    return bool(re.fullmatch(r"[A-Za-z/][A-Za-z0-9_./-]*", text)) and not reserved


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _parses(value: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([f"key={value}"])
    except HydraException:
        return False
    return True


def quote_override(argument: str, sweep: bool = False) -> str:
    """Quote a value that Hydra would reject or misread. Flags and valid syntax pass unchanged."""
    prefix, name, value = Override.of(argument)
    key = prefix + name
    if not value or key.startswith(("-", "~")) or value == "null":
        return argument
    if name.startswith("args.") and _parses(value):  # a script's flag, which is quoted already
        return argument
    if may_be_path(name, value):
        value = os.path.expanduser(value)
        if os.path.exists(value):
            return f"{key}={literal(value)}"
    is_text = is_path_key(name) or about(name).is_text
    is_syntax = _is_plain(value) or re.match(r"""['"]|\[.*\]$|choice\(""", value)
    if (is_syntax or not is_text) and _parses(value):
        return argument
    if value.startswith("[") and value.endswith("]"):
        return f"{key}=[{','.join(_quoted(item.strip()) for item in value[1:-1].split(','))}]"
    choices = value.split(",") if sweep and value != "," and "${" not in value else [value]
    return f"{key}={','.join(map(_quoted, choices))}"


def parse_override(argument: str) -> tuple[str, Any]:
    """The key and value that an entry script would read from `key=value`."""
    try:
        (override,) = OverridesParser.create().parse_overrides([quote_override(argument)])
    except HydraException as error:
        raise UserError(f"cannot read {argument!r}; give settings as key=value") from error
    require(not override.is_sweep_override(), f"{argument} has several values; give one")
    value = override.value()
    return override.key_or_group, value.text if isinstance(value, QuotedString) else value


def grid_of(arguments: list[str]) -> dict[str, list[str]]:
    """The values that each key takes in a sweep; none at all if some are drawn from a range."""
    grid = {}
    for override in OverridesParser.create().parse_overrides(arguments):
        if override.is_discrete_sweep():
            grid[override.get_key_element()] = list(override.sweep_string_iterator())
        elif override.is_sweep_override():
            return {}
        else:
            grid[override.get_key_element()] = [override.get_value_element_as_str()]
    return grid


def _without_secrets(argument: str, sweep: bool) -> str:
    """Hydra and its launchers store the command line, so they must never see one."""
    given = Override.of(argument)
    if not given.value:
        return argument

    def withhold_one(element: re.Match[str]) -> str:
        typed = element[0]
        if typed[0] not in "'\"" or not _parses(typed):
            return withhold(given.key, typed)
        text = parse_override(f"args.any={typed}")[1]
        stored = withhold(given.key, text)
        return typed if stored == text else _quoted(stored)

    has_several = sweep or given.value.startswith("[")
    return given.with_value(re.sub(ELEMENT if has_several else "(?s).+", withhold_one, given.value))


def prepare_arguments(arguments: list[str], sweep: bool) -> list[str]:
    quoted: list[str] = []
    for argument in arguments:
        if quoted and quoted[-1] in FLAGS.values():  # one spelling, so that others can find it
            quoted[-1] += f"={argument}"
        else:
            flag, equals, value = argument.partition("=")
            quoted.append(quote_override(FLAGS.get(flag, flag) + equals + value, sweep))
    quoted = [_without_secrets(argument, sweep) for argument in quoted]
    return [_with_its_run_pinned(argument, quoted) for argument in quoted]


def _with_its_run_pinned(argument: str, others: list[str]) -> str:
    """A short name or `latest` is stored as its folder, before this run becomes the latest."""
    given = Override.of(argument)
    if not given.value or about(given.key).role != "first weights":
        return argument
    name, module = split_off_module(given.value.strip("'"))
    suffix = f":{module}" if module else ""
    if name != "latest":
        is_short = (found := find_folder(name)) != Path(name).expanduser().absolute()
        return given.with_value(literal(short_path(found) + suffix)) if is_short else argument
    folders = [Path(parse_override(a)[1]) for a in others if key_of(a) == "hydra.run.dir"]
    runs = [RunRecord.read(folder) for folder in folders if (folder / RUN_FILE).exists()]
    earlier = [flatten(run.config).get(given.key) for run in runs if not run.never_trained]
    source = (earlier[-1] if earlier else None) or short_path(find_run("latest").path) + suffix
    return given.with_value(literal(source))


def pinned(raw: Mapping[str, Any], resolved: Mapping[str, Any], folder: str) -> list[str]:
    """Overrides for the settings that would come out otherwise in another shell, or on another day.

    One that lies in the run's own folder is left to follow that folder.
    """
    values = flatten(scrub(dict(resolved)))
    return [
        f"++{key}={as_override(values[key])}"
        for key, text in flatten(raw).items()
        if key in values and FROM_OUTSIDE.search(str(text))
        if folder not in str(values[key]) and "${" not in str(values[key])
    ]


def variables_in(texts: Iterable[str]) -> dict[str, str | None]:
    """For a sweep, whose jobs are composed later: the variables that these configs read."""
    names = {name for text in texts for name in re.findall(r"\$\{oc\.env:(\w+)", text)}
    return {
        name: os.environ.get(name)
        for name in sorted(names)
        if not is_secret_variable(name, os.environ.get(name, ""))
    }


def search_path() -> dict[str, str | None]:
    """The part of PYTHONPATH that leads to code outside the project."""
    folders = [Path(name) for name in os.environ.get("PYTHONPATH", "").split(os.pathsep) if name]
    outside = [str(folder.absolute()) for folder in folders if project_of(folder) is None]
    return {"PYTHONPATH": os.pathsep.join(outside)} if outside else {}
