"""A foreign script's command line as settings, and back again.

`main.py --lr=0.1 -b 32 --fast` is `start.script=main.py +args.lr=0.1 +args.b=32 +args.fast=true`
with `start.form='--lr= -b --fast'`. The form keeps each flag's spelling and place. A flag with
several values has a list, and one that is repeated has a list with an item for each time.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ..base._override import Override
from .overrides import as_override, grid_of, literal, parse_override

SCRIPT, FORM = "start.script", "start.form"
NO_FLAG = "ARG"  # in the form, for values that follow no flag
SWEEP_FUNCTION = re.compile(r"(choice|range|interval|tag|int|float|sort|shuffle)\(.*\)")
Flag = tuple[str, list[str]]  # its spelling and its values


def is_flag(word: str) -> bool:
    """A negative number is none, and nor is a sentence."""
    return word == "--" or bool(re.fullmatch(r"--?(?![\d.]+([,e].*)?$)\w[^\s=]*(=.*)?", word, re.S))


def name_of(spelling: str) -> str:
    if spelling in (NO_FLAG, "--"):
        return "positional"
    return re.sub(r"\W|^(?=\d)", "_", spelling.lstrip("-").removesuffix("="), flags=re.ASCII)


def _split(words: Sequence[str]) -> list[Flag]:
    flags: list[Flag] = []
    for word in words:
        if is_flag(word) and not (flags and flags[-1][0] == "--"):
            spelling, equals, value = word.partition("=")
            flags.append((spelling + equals, [value] if equals else []))
        elif flags and not flags[-1][0].endswith("="):
            flags[-1][1].append(word)
        else:
            flags.append((NO_FLAG, [word]))
    return flags


def _single(text: str) -> str:
    """It is a number only if that gives the same text back. A secret's stand-in stays one."""
    if re.fullmatch(r"0|-?[1-9]\d*", text):
        return text
    if re.fullmatch(r"-?\d[\d.]*(e[+-]\d+)?", text) and text.count(".") < 2:
        return text if repr(float(text)) == text else literal(text)
    return as_override(text) if re.fullmatch(r"\$\{oc\.env:\w+\}", text) else literal(text)


def _value(texts: Sequence[str]) -> str:
    if len(texts) == 1:
        return _single(texts[0])
    return f"[{','.join(map(_single, texts))}]" if texts else "true"


def _choices(text: str) -> str:
    if SWEEP_FUNCTION.fullmatch(text):
        return text
    return ",".join(_single(one.replace("\\,", ",")) for one in re.split(r"(?<!\\),", text))


def as_overrides(words: Sequence[str], is_sweep: bool = False, form: str = "") -> list[str]:
    """With the `form` of an earlier command line, these flags replace its own or join them."""
    flags, by_name = _split(words), defaultdict(list)
    for spelling, texts in flags:
        by_name[name_of(spelling)].append(texts)
    overrides = []
    for name, (first, *more) in by_name.items():
        if more:
            value = f"[{','.join(map(_value, [first, *more]))}]"
        else:
            value = _choices(first[0]) if is_sweep and len(first) == 1 else _value(first)
        is_seed = name == "seed" and re.fullmatch(r"[\d,]+|range\(.*\)", value)
        overrides.append(f"seed={value}" if is_seed else f"+args.{name}={value}")
    new, spellings = [spelling for spelling, _ in flags], []
    for old in form.split():
        if name_of(old) not in by_name:
            spellings.append(old)
        elif same := next((one for one in new if name_of(one) == name_of(old)), None):
            spellings.append(new.pop(new.index(same)))
    end = spellings.index("--") if "--" in spellings else len(spellings)
    spellings[end:end] = new
    return overrides + ([f"{FORM}={literal(' '.join(spellings))}"] if spellings else [])


def as_words(form: str, args: Mapping[str, Any], seed: object) -> list[str]:
    """The script's own command line. A setting that is false or null leaves its flag out."""
    spellings, words = form.split(), []
    unspelt = [f"--{name}" for name in args if name not in map(name_of, spellings)]
    end = spellings.index("--") if "--" in spellings else len(spellings)
    spellings[end:end] = unspelt
    names = [name_of(spelling) for spelling in spellings]
    for place, (spelling, name) in enumerate(zip(spellings, names, strict=True)):
        value = args.get(name, seed if name == "seed" else None)
        if names.count(name) > 1:  # each takes the next item, and the last takes what is left
            items, before = value if isinstance(value, list) else [value], names[:place].count(name)
            times = items[before : before + 1 if name in names[place + 1 :] else None]
        else:
            times = [value]
        for one in (one for one in times if one is not None and one is not False):
            texts = [] if one is True else [*map(str, one if isinstance(one, list) else [one])]
            if spelling.endswith("=") and len(texts) == 1:
                words.append(spelling + texts[0])
            else:
                words += texts if spelling == NO_FLAG else [spelling.removesuffix("="), *texts]
    return words


def setting_in(arguments: Sequence[str], key: str) -> str:
    """The script or the form that these overrides give, or else no text."""
    given = [argument for argument in arguments if argument.startswith(f"{key}=")]
    return str(parse_override(given[-1])[1]) if given else ""


def as_typed(arguments: Sequence[str]) -> list[str]:
    """The arguments of runs.py as a person gives them: `start`, settings, the script, its flags."""
    form, is_sweep = setting_in(arguments, FORM), bool({"-m", "--multirun"} & {*arguments})
    spelt = {f"args.{name_of(spelling)}" for spelling in form.split()}
    settings, values = [], {}
    for argument in arguments:
        _, key, text = Override.of(argument)
        if key in spelt or (key == "seed" and "args.seed" in spelt):
            values[key.removeprefix("args.")] = _typed_value(str(text), is_sweep)
        elif key not in (SCRIPT, FORM):
            settings.append(argument)
    return ["start", *settings, setting_in(arguments, SCRIPT), *as_words(form, values, None)]


def _typed_value(text: str, is_sweep: bool) -> Any:
    if is_sweep and SWEEP_FUNCTION.fullmatch(text):
        return text
    choices = grid_of([f"args.any={text}"])["args.any"] if is_sweep else [text]
    values = [parse_override(f"args.any={choice}")[1] for choice in choices]
    if is_sweep and all(type(value) in (str, int, float) for value in values):
        return ",".join(str(value).replace(",", "\\,") for value in values)
    return values[0].replace("\\${", "${") if isinstance(values[0], str) else values[0]
