"""Keeping secrets out of everything that a run writes.

A secret among the settings moves into an environment variable, and what is stored is its stand-in,
`${oc.env:NAME}`, so that a replay can read it. In any other text a secret is blanked.
"""

import json
import os
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from .find_secrets import BLANK, SECRET_VARIABLE, declared, is_secret, secrets_in

STAND_IN = re.compile(r"\$\{oc\.env:(\w+)\}")
URL_PARAMETER = re.compile(r"(?i)(token|key|secret|password|pwd|auth|sig|signature|credential)=")
YAML_ENTRY = re.compile(
    r"""(?<![\w.-])([\w.-]+)(:[ \t]+)("[^"\n]*"|'[^'\n]*'|[^\s{\[#|>$"'][^\s,}]*)"""
)
_stand_ins: dict[str, str] = {}  # by the secret that this process has moved
_in_source: set[str] = set()  # the secrets that it has seen in source files


def without_credentials(url: str) -> str:
    """The URL without its login and its token parameters. SSH needs its user, who is no secret."""
    url = re.sub(r"^((?:git\+)?ssh://[^/:@]*):[^/]*@", r"\1@", url)
    url = re.sub(r"^((?!ssh:|git\+ssh:)[\w+.-]+://)[^/]*@|^[^/:]*:[^/]*@", r"\1", url)
    url, hash_sign, fragment = url.partition("#")
    address, _, query = url.partition("?")
    kept = "&".join(pair for pair in query.split("&") if not URL_PARAMETER.search(pair))
    return (f"{address}?{kept}" if kept else address) + hash_sign + fragment


def scrub(settings: Any) -> Any:
    """Settings or overrides, however nested, with a stand-in for each secret."""

    def withhold_one(key: str, value: Any) -> Any:
        if override := re.fullmatch(r"(\+*(\w[\w.-]*)=)(.+)", str(value), re.DOTALL):
            text = _unquoted(override[3])
            if not is_secret(key, value):
                return override[1] + override[3].replace(text, withhold(override[2], text))
        return withhold(key, value)

    settings = map_values(settings, withhold_one)
    # One setting may repeat another's secret, alone or within a longer text.
    known = {secret: name for secret, name in _known().items() if len(secret) >= 8}
    unique = {secret: name for secret, name in known.items() if _is_unique(secret)}

    def replace_known(_: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return known.get(value) or _replace_known(value, unique)

    return map_values(settings, replace_known)


def withhold(key: str, value: Any) -> Any:
    """One setting as it is stored. If it only holds a secret, as a URL may, the rest stays."""
    if is_secret(key, value):
        return _stand_in(key, str(value))
    if not isinstance(value, str) or declared(key) is False or not secrets_in(value):
        return value
    if value in (known := _known()):
        return known[value]
    return _replace_found(value, lambda secret: _stand_in(key, secret))


def scrub_yaml(text: str) -> str:
    """A config file's text, or a diff of one, with all else left as it was written."""

    def replace(entry: re.Match[str]) -> str:
        value = _unquoted(entry[3])
        stored = withhold(entry[1], value)
        if stored == value:
            return entry[0]
        quoted = json.dumps(stored) if value == entry[3] else entry[3].replace(value, stored)
        return entry[1] + entry[2] + quoted

    return _replace_found(YAML_ENTRY.sub(replace, text), lambda secret: _stand_in("", secret))


def blank(texts: Any) -> Any:
    """A text for people, or nested ones, without any secret."""
    known = {secret: name for secret, name in _known().items() if len(secret) >= 4}
    known = dict.fromkeys(_in_source, BLANK) | known

    def blank_one(_: str, text: Any) -> Any:
        if not isinstance(text, str):
            return text
        return _replace_found(_replace_known(text, known), lambda _: BLANK)

    return map_values(texts, blank_one)


def blank_source(name: str, data: bytes) -> bytes:
    """A source file without its secrets. From now on `blank` knows them, should they be printed."""

    def note(secret: str) -> str:
        if _is_unique(secret):
            _in_source.add(secret)
        return BLANK

    text = data.decode(errors="surrogateescape")
    text = _replace_found(text, note, is_python=name.endswith(".py"))
    known = dict.fromkeys(filter(_is_unique, [*_known(), *_in_source]), BLANK)
    return _replace_known(text, known).encode(errors="surrogateescape")


def masked(text: str) -> str:
    """A setting's text in a form that is the same for any secret, and for any stand-in."""
    return STAND_IN.sub(BLANK, _replace_found(text, lambda _: BLANK))


def map_values(item: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    """`change` gets each value within the dicts and lists, and its dotted key."""
    if isinstance(item, dict):
        return {k: map_values(v, change, f"{key}.{k}".lstrip(".")) for k, v in item.items()}
    if isinstance(item, list):
        return [map_values(inner, change, key) for inner in item]
    return change(key, item)


def _stand_in(key: str, secret: str) -> str:
    """It gives this secret here, and in the processes that are started from here."""
    if secret not in (known := _known()):
        name = re.sub(r"\W", "_", key).upper()
        name = (name if SECRET_VARIABLE.search(name) else f"{name}_SECRET").lstrip("_")
        while os.environ.get(name, secret) != secret:
            name += "_2"
        os.environ[name] = secret
        known[secret] = f"${{oc.env:{name}}}"
    return _stand_ins.setdefault(secret, known[secret])


def _known() -> dict[str, str]:
    """The stand-in of each secret that is in the environment."""
    variables = (item for item in os.environ.items() if is_secret_variable(*item))
    known = {value: f"${{oc.env:{name}}}" for name, value in variables if len(value) >= 8}
    return known | _stand_ins


@cache
def is_secret_variable(name: str, value: str) -> bool:
    is_named = SECRET_VARIABLE.search(name) or is_secret(name, value)
    return bool(is_named or secrets_in(value)) and not os.path.exists(value)  # not a key's file


def _is_unique(secret: str) -> bool:
    """A short secret, or one that may be a word, could stand in any text by chance."""
    return len(secret) >= (16 if secret.isalpha() else 8)


def _replace_known(text: str, known: dict[str, str]) -> str:
    for secret in sorted(known, key=len, reverse=True):
        text = text.replace(secret, known[secret])
    return text


def _replace_found(text: str, replacement: Callable[[str], str], is_python: bool = False) -> str:
    pieces = []
    done = 0
    for start, end in secrets_in(text, is_python):
        pieces += [text[done:start], replacement(text[start:end])]
        done = end
    return "".join(pieces) + text[done:]


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
