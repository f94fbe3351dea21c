"""Telling a secret from a setting, and keeping it out of everything that a run writes.

A secret among the settings moves into an environment variable, and what is stored is its stand-in,
`${oc.env:NAME}`, so that a replay can read it. In any other text a secret is blanked. Every pattern
here takes time in proportion to the text, since a log line can be megabytes long.
"""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import yaml

from ..base.files import CONFIGS
from ..base.text import detect_encoding

BLANK = "REMOVED_SECRET"
SECRET_VARIABLE = re.compile(
    r"(KEY|TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|CREDENTIALS?|AUTH|(^|_)PAT)(_|$)", re.I
)

# The end of a name says how much a value must look like a secret to be taken for one.
ANY_VALUE = re.compile(
    r"(^|[._-])(secret|password|passwd|passphrase|credentials?"
    r"|(api|access|secret|private|auth|licen[cs]e|wandb|openai|anthropic|hf|aws)[_-]?key"
    r"|(api|access|auth|bearer|bot|git(hub|lab)|hf|hub|refresh|session|slack|wandb)[_-]?token"
    r"|(admin|db|ftp|mail|proxy|smtp|ssh|user)[_-]?(pass|pwd?)|(gh|github|gitlab)[_-]?pat)$"
    r"|(^|\.)token$"
)
ANY_BUT_A_WORD = re.compile(r"(^|[._-])(auth|pass|pwd?)$")
ONLY_IF_RANDOM = re.compile(r"(^|[._-])(key|token|pat)$")
WORD_OR_NUMBER = re.compile(r"[A-Za-z_.-]{1,15}|[a-z_-]+|[\d.,e+-]+|.{1,5}")
# What stands where a secret would: a variable, a format field, no value, or the name of a file.
PLACEHOLDER = re.compile(
    r"\\?\$\\?[{(]|[<\[{%+,)]"
    rf"|(\$[A-Z_]*|null|None|[Tt]rue|[Ff]alse|~|[?*.]+|{BLANK}|.*\.(json|pem)|)$"
)

TOKEN_SHAPES = [
    r"(?:hf|gh[pousr]|gsk|npm|r8|[sr]k_live)_[A-Za-z0-9]{20,}",  # Hugging Face, GitHub, Groq, ...
    r"(?:github_pat|wandb_v1)_\w{20,}",
    r"sk-[A-Za-z0-9]{20,}",  # OpenAI, and those who copied its form
    r"(?:sk-(?:ant|or|proj|svcacct)|glpat|nvapi|xox[abeprs])-[\w-]{16,}",
    r"(?:xai|pplx)-[A-Za-z0-9]{40,}",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b",  # AWS
    r"(?:AIza|ya29\.|pypi-AgE)[\w-]{30,}",  # Google and PyPI
    r"(?<![_-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}",  # a JSON Web Token
]
BY_VALUE = [
    re.compile(pattern)
    for pattern in (
        rf"(?<![A-Za-z0-9])({'|'.join(TOKEN_SHAPES)})",
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----((?:[\w+/=\s]|\\n|-(?!-)){40,})",
        r"(?:[Bb]earer|Authorization\W{1,6}(?:Basic|[Tt]oken)) "
        r"(?![a-z]{1,15}(?![\w-]))([\w.~+/=-]{8,})",  # but not a word
        r"""://[^\s/:|'"]*:(?!\d+[?#,])([^\s/'"]+)@""",
        r"://(\w{20,})@",
        r"""(?i)[?&][\w-]{0,30}(?:token|secret|password|api_?key|sig|signature)=([^\s&#,'"\\]+)""",
        r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]{20,})",
    )
]
NAME = r"(?P<name>[\w.-]*(?:key|token|secret|pass(?:word|wd|phrase)?|pwd?|pat|auth|credentials?))"
ASSIGNS = r"""(?: *: *| += *|=(?: +(?=["']))?)(?!=)"""
VALUE = r"""(?P<quote>["'])?(?P<value>(?(quote)[^\s"']+(?=["'])|[^\s"'`,;&(){}\[\]\\]+))"""
BY_NAME = [
    re.compile(pattern + VALUE, re.I)
    for pattern in (
        rf"""(?<![\w.-]){NAME}["'\]]{{0,2}}(?:: str)?{ASSIGNS}""",
        rf"(?<![\w.-])--{NAME} +(?!-)",  # a flag
        rf"""["']--{NAME}["'],[^()]{{0,200}}?default *= *""",  # its default in argparse or click
        rf"""(?:getenv|environ\.get|setdefault)\(["']{NAME}["'], *""",
    )
]


STAND_IN = re.compile(r"\$\{oc\.env:(\w+)\}")
URL_PARAMETER = re.compile(r"(?i)(token|key|secret|password|pwd|auth|sig|signature|credential)=")
YAML_ENTRY = re.compile(
    r"""(?<![\w.-])([\w.-]+)(:[ \t]+)("[^"\n]*"|'[^'\n]*'|[^\s{\[#|>$"'][^\s,}]*)"""
)
_stand_ins: dict[str, str] = {}  # by the secret that this process has moved
_in_source: set[str] = set()  # the secrets that it has seen in source files


def is_secret(key: str, value: object) -> bool:
    """Whether a setting is a secret as a whole, as its name says."""
    if type(value) not in (str, int) or PLACEHOLDER.match(text := str(value)):
        return False
    if (verdict := declared(key)) is not None:
        return verdict
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower().lstrip("-")
    is_named = (
        ANY_VALUE.search(name)
        or (ANY_BUT_A_WORD.search(name) and not WORD_OR_NUMBER.fullmatch(text))
        or (ONLY_IF_RANDOM.search(name) and _looks_random(text))
    )
    return bool(is_named) and not os.path.exists(text)


def _looks_random(text: str) -> bool:
    """Names such as layer1.conv2 have short parts, and seldom go from letters to digits."""
    if len(text) < 12 or not re.fullmatch(r"[\w.:/+=-]+", text):
        return False
    changes = re.findall(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])", text)
    return len(changes) >= 5 or bool(changes and re.search(r"[A-Za-z0-9]{16}", text))


def secrets_in(text: str, is_python: bool = False) -> list[tuple[int, int]]:
    """Where each secret in a text starts and ends, in order."""
    found = [match.span(1) for pattern in BY_VALUE for match in pattern.finditer(text)]
    named = (match for pattern in BY_NAME for match in pattern.finditer(text))
    found += [match.span("value") for match in named if _names_a_secret(match, is_python)]
    spans: list[tuple[int, int]] = []
    for start, end in sorted(found):
        if spans and start < spans[-1][1]:
            spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
        elif not PLACEHOLDER.match(text[start:end]):
            spans.append((start, end))
    return spans


def _names_a_secret(match: re.Match[str], is_python: bool) -> bool:
    """Code, prose and a language model's output use these names too, so this asks for more."""
    name, value = match.group("name", "value")
    if not is_secret(name, value) or len(value) < 4 or re.fullmatch(r"[\d.e+-]+", value):
        return False
    if is_python and not match["quote"]:  # probably a variable
        return _looks_random(value)
    is_prose = match.string[match.start("value") - 1] == " " and re.match(
        r" [a-z]", match.string[match.end() : match.end() + 2]
    )
    may_be_text = is_prose or name.lower().rpartition(".")[2] == "token"
    return not (may_be_text and WORD_OR_NUMBER.fullmatch(value))


def declared(key: str) -> bool | None:
    """What keys.yaml says. The last part of a key is enough, as a file's text shows no more."""
    verdicts = _declarations().items()
    return next((v for name, v in verdicts if key in (name, name.rpartition(".")[2])), None)


@cache
def _declarations() -> dict[str, bool]:
    """A fault in keys.yaml is reported where the rest of it is read."""
    file = CONFIGS / "keys.yaml"
    with suppress(OSError, yaml.YAMLError, AttributeError, TypeError):
        entries = yaml.safe_load(file.read_text(detect_encoding(file)))
        return {key: entry["is_secret"] for key, entry in entries.items() if "is_secret" in entry}
    return {}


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
