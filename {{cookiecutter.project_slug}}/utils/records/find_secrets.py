"""Telling a secret from a setting, by its name or by its value.

Every pattern here takes time in proportion to the text, since a log line can be megabytes long.
"""

import os
import re
from contextlib import suppress
from functools import cache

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
