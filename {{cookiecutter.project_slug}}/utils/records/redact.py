"""Keeping secrets out of everything that a run writes.

A secret lives in an environment variable, and what is stored is the interpolation that reads it.
One that is given as a setting is moved into a variable named after its key.
"""

import os
import re
from contextlib import suppress
from functools import cache
from typing import Any

import yaml

from ..base.files import CONFIGS
from ..base.text import detect_encoding

SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|CREDENTIALS?|AUTH)(_|$)", re.I)
SECRET_KEY = re.compile(
    r"(^|[._-])(secret|password|passwd|passphrase|credentials?"
    r"|(api|access|secret|private|auth|licen[cs]e|wandb|openai|hf|aws)[_-]?key"
    r"|(api|access|auth|bearer|bot|git(hub|lab)|hf|hub|refresh|session|slack|wandb)[_-]?token)$"
    r"|(^|\.)token$"
)
# Any other token, such as d_token or pool_token, is a secret only if its value looks like one.
TOKEN_KEY = re.compile(r"[_-]token$")
TOKEN_VALUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w.:/+=-]{12,}")
URL_WITH_PASSWORD = re.compile(r"://[^/\s]*:[^/\s]*@")
YAML_ENTRY = re.compile(r"""([\w.-]+)(:[ \t]+)("[^"\n]*"|'[^'\n]*'|[^\s{\[#|>][^\s,}]*)""")
URL_PARAMETER = re.compile(r"(?i)(token|key|secret|password|pwd|auth|sig|signature|credential)=")
_moved: dict[str, str] = {}  # secret -> its variable


def without_credentials(url: str) -> str:
    """The URL without its login and its token parameters. SSH needs its user, who is no secret."""
    url = re.sub(r"^((?:git\+)?ssh://[^/:@]*):[^/]*@", r"\1@", url)
    url = re.sub(r"^((?!ssh:|git\+ssh:)[\w+.-]+://)[^/]*@|^[^/:]*:[^/]*@", r"\1", url)
    url, hash_sign, fragment = url.partition("#")
    address, _, query = url.partition("?")
    kept = "&".join(pair for pair in query.split("&") if not URL_PARAMETER.search(pair))
    return (f"{address}?{kept}" if kept else address) + hash_sign + fragment


def is_secret(key: str, value: object) -> bool:
    if type(value) not in (str, int) or not ((kind := _kind_of_name(key)) or "@" in str(value)):
        return False
    if kind == "setting" or re.match(r"\$\{|[<\[]|(null|true|false|~|\?+|)$", str(value)):
        return False
    is_named = kind == "secret" or (kind == "token" and TOKEN_VALUE.fullmatch(str(value)))
    return bool(is_named and not os.path.exists(str(value)) or URL_WITH_PASSWORD.search(str(value)))


@cache
def _kind_of_name(key: str) -> str | None:
    """In a YAML file's text only the last part of a key is known, so that is enough."""
    for name, verdict in _declared().items():
        if key in (name, name.rpartition(".")[2]):
            return "secret" if verdict else "setting"
    key = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
    return "secret" if SECRET_KEY.search(key) else "token" if TOKEN_KEY.search(key) else None


@cache
def _declared() -> dict[str, bool]:
    """The `is_secret` of keys.yaml. A fault in that file is reported where the rest is read."""
    file = CONFIGS / "keys.yaml"
    with suppress(OSError, yaml.YAMLError, AttributeError, TypeError):
        entries = yaml.safe_load(file.read_text(detect_encoding(file)))
        return {key: entry["is_secret"] for key, entry in entries.items() if "is_secret" in entry}
    return {}


def stand_in(key: str, secret: str) -> str:
    """The interpolation that gives this secret, here and in the processes started from here."""
    if secret not in _moved:
        name = re.sub(r"\W", "_", key).upper()
        while name in _moved.values():
            name += "_2"
        known = (n for n, value in os.environ.items() if value == secret and SECRET_NAME.search(n))
        _moved[secret] = next(known, name)
        os.environ[_moved[secret]] = secret
    return f"${{oc.env:{_moved[secret]}}}"


def scrub(value: Any, shortest: int = 8) -> Any:
    """Replace the settings that are named like secrets, and any known secret wherever it stands.

    A text that is shorter than `shortest` could stand anywhere by chance, and is left there.
    """
    value = _by_name(value, "")
    secrets = {
        secret: name
        for name, secret in os.environ.items()
        if len(secret) >= 8 and (SECRET_NAME.search(name) or URL_WITH_PASSWORD.search(secret))
        if not os.path.exists(secret)  # such as the path of a key file
    }
    secrets |= {secret: name for secret, name in _moved.items() if len(secret) >= shortest}

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: clean(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [clean(inner) for inner in item]
        for secret in secrets if isinstance(item, str) else ():
            item = item.replace(secret, f"${{oc.env:{secrets[secret]}}}")
        return item

    return clean(value)


def _by_name(item: Any, key: str) -> Any:
    if isinstance(item, dict):
        return {name: _by_name(v, f"{key}.{name}".lstrip(".")) for name, v in item.items()}
    if isinstance(item, list):
        return [_by_name(inner, key) for inner in item]
    if isinstance(item, str) and (override := re.fullmatch(r"(\+*)([\w.-]+)=(.+)", item)):
        plus, name, text = override.groups()
        text = _unquoted(text)
        return f"{plus}{name}={stand_in(name, text)}" if is_secret(name, text) else item
    return stand_in(key, str(item)) if key and is_secret(key, item) else item


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def scrub_yaml(text: str) -> str:
    """A config file's text, or a diff of one, with all else left as it was written."""

    def replace(entry: re.Match[str]) -> str:
        key, gap, value = entry[1], entry[2], _unquoted(entry[3])
        return f'{key}{gap}"{stand_in(key, value)}"' if is_secret(key, value) else entry[0]

    return YAML_ENTRY.sub(replace, text)
