"""What only the user can know about the data. A run asks all of it at once, before it trains."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from utils.base.errors import require


class Question(NamedTuple):
    text: str  # the evidence, and what it would mean for the score
    answers: dict[str, str]  # for each answer in words, the overrides that give it


def ask(questions: list[Question]) -> None:
    lines = ["the data leaves open how it should be scored. Add one answer to each question:"]
    for number, (text, answers) in enumerate(questions, start=1):
        lines.append(f"\n{number}. {text}")
        lines += [f"   {words}:\n     {overrides}" for words, overrides in answers.items()]
    keys = Counter(key for _, answers in questions for key in _list_keys(answers.values()))
    for key in (key for key, count in keys.items() if count > 1):
        lines.append(f"\nIf two of your answers set {key}, join their lists, as only one counts.")
    require(not questions, "\n".join(lines))


def _list_keys(overrides: Iterable[str]) -> set[str]:
    return {key for text in overrides for key in re.findall(r"^'([\w.]+)=\[", text)}


def override(key: str, value: object) -> str:
    """Ready to paste into a shell, whatever a column's name holds."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return shlex.quote(f"{key}=[{','.join(map(_quoted, value))}]")
    return shlex.quote(f"{key}={_quoted(value)}")


def _quoted(value: object) -> str:
    if isinstance(value, bool) or value is None:
        return json.dumps(value)
    is_plain = re.fullmatch(r"(?!(?i:null|true|false|inf|nan)$)[A-Za-z_][\w.]*", str(value))
    if is_plain or not isinstance(value, str):
        return str(value)
    return '"' + value.replace('"', '\\"').replace("${", "\\${") + '"'
