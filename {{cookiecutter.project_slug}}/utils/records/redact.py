"""Keeping secrets out of everything that a run writes.

A secret lives in an environment variable, and what is stored is the interpolation that reads it.
One that is given as a setting is moved into a variable named after its key.
"""

import os
import re
from functools import cache
from typing import Any

SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|CREDENTIALS?|AUTH)(_|$)", re.I)
SECRET_KEY = re.compile(
    r"(^|[._-])(secret|password|passwd|passphrase|credentials?|(api|auth|access)?token"
    r"|(api|access|secret|private|auth|licen[cs]e|wandb|openai|hf|aws)[_-]?key)$"
)
# Tokens of a vocabulary.
ORDINARY_KEY = re.compile(
    r"(^|[._])(pad|padding|[bes]o[st]|unk|unknown|cls|class|sep|mask|start|end|stop|blank|image|"
    r"special|prefix|first|last|next|per)_token$"
)
URL_WITH_PASSWORD = re.compile(r"://[^/\s]*:[^/\s]*@")
YAML_ENTRY = re.compile(r"""([\w.-]+)(:[ \t]+)("[^"\n]*"|'[^'\n]*'|[^\s{\[#|>][^\s,}]*)""")
_moved: dict[str, str] = {}  # secret -> its variable


def is_secret(key: str, value: object) -> bool:
    if type(value) not in (str, int) or not (_is_named_like_one(key) or "@" in str(value)):
        return False
    if re.match(r"\$\{|[<\[]|(null|true|false|~|\?+|)$", str(value)):
        return False
    is_named = _is_named_like_one(key) and not os.path.exists(str(value))
    return is_named or bool(URL_WITH_PASSWORD.search(str(value)))


@cache
def _is_named_like_one(key: str) -> bool:
    key = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
    return bool(SECRET_KEY.search(key) and not ORDINARY_KEY.search(key))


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
