"""Command-line overrides: what a person types, in the quoting that Hydra needs."""

import os
import re
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from utils.errors import UserError, require
from utils.records import RUN_FILE, RunRecord, find_run, is_path_key
from utils.text import short_path

TEXT_KEYS = ("name", "data.target", "data.separator", "data.decimal")  # name=007 is not 7


def escape(text: str) -> str:
    """Keep `${...}` from being read as an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def literal(text: object) -> str:
    """An override value that means exactly this text."""
    text = str(text)
    return text if _is_plain(text) else _quoted(escape(text))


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
    key, equals, value = argument.partition("=")
    name = key.lstrip("+")
    if not equals or key.startswith(("-", "~")) or value in ("", "null"):
        return argument
    if is_path_key(name):
        value = os.path.expanduser(value)
        if os.path.exists(value):
            return f"{key}={literal(value)}"
    is_text = is_path_key(name) or name in TEXT_KEYS
    is_syntax = _is_plain(value) or re.match(r"""['"]|\[.*\]$|choice\(""", value)
    if (is_syntax or not is_text) and _parses(value):
        return argument
    if value.startswith("[") and value.endswith("]"):
        return f"{key}=[{','.join(_quoted(item.strip()) for item in value[1:-1].split(','))}]"
    choices = value.split(",") if sweep and value != "," and "${" not in value else [value]
    return f"{key}={','.join(map(_quoted, choices))}"


def parse_override(argument: str) -> tuple[str, Any]:
    """The key and value that train.py would read from `key=value`."""
    try:
        (override,) = OverridesParser.create().parse_overrides([quote_override(argument)])
    except HydraException as error:
        raise UserError(f"cannot read {argument!r}; give settings as key=value") from error
    require(not override.is_sweep_override(), f"{argument} has several values; give one")
    value = override.value()
    return override.key_or_group, value.text if isinstance(value, QuotedString) else value


def prepare_arguments(arguments: list[str], sweep: bool) -> list[str]:
    quoted = [quote_override(argument, sweep) for argument in arguments]
    if "init_from=latest" in quoted:  # pinned now, before this run is the latest
        folders = [Path(parse_override(a)[1]) for a in quoted if a.startswith("hydra.run.dir=")]
        runs = [RunRecord.read(folder) for folder in folders if (folder / RUN_FILE).exists()]
        earlier = [run.config["init_from"] for run in runs if not run.never_trained]
        source = (earlier[-1] if earlier else None) or short_path(find_run("latest").path)
        quoted[quoted.index("init_from=latest")] = f"init_from={literal(source)}"
    return quoted
