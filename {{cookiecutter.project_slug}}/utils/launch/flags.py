"""A foreign script's command line as settings, and back again.

`main.py --lr=0.1 -b 32 --fast` is `start.script=main.py +args.lr=0.1 +args.b=32 +args.fast=true`
with `start.form='--lr= -b --fast'`. The form keeps each flag's spelling and place. A flag with
several values has a list, and one that is repeated has a list with an item for each time. A
word such as `lr=0.1`, for a script with a Hydra of its own, counts as a flag without dashes.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ..base.text import Override, key_of
from .overrides import grid_of, literal, parse_override

SCRIPT = "start.script"
MODULE = "start.module"  # if the script was named as `python -m` takes it
FORM = "start.form"
NO_FLAG = "ARG"  # in the form, for values that follow no flag
SWEEP_FUNCTION = re.compile(r"(choice|range|interval|tag|int|float|sort|shuffle)\(.*\)")
OVERRIDE = re.compile(r"[+~]*[A-Za-z_][\w./@]*=")
COMMA = re.compile(r"(?<!\\),(?![^\[\]]*\])")  # between a sweep's values, and so in no brackets
Flag = tuple[str, list[str]]  # its spelling and its values


def is_flag(word: str) -> bool:
    """A negative number is none, and nor is a sentence."""
    return word == "--" or bool(re.fullmatch(r"--?(?![\d.]+([,e].*)?$)\w[^\s=]*(=.*)?", word, re.S))


def name_of(spelling: str) -> str:
    if spelling in (NO_FLAG, "--"):
        return "positional"
    return re.sub(r"\W|^(?=\d)", "_", spelling.lstrip("-+~").removesuffix("="), flags=re.ASCII)


def _split(words: Sequence[str]) -> list[Flag]:
    flags: list[Flag] = []
    for word in words:
        is_a_first_value = flags and not flags[-1][1]
        is_an_override = OVERRIDE.match(word) and not is_a_first_value
        if (is_flag(word) or is_an_override) and not (flags and flags[-1][0] == "--"):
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
    return literal(text).replace("\\${oc.env:", "${oc.env:")


def _value(texts: Sequence[str]) -> str:
    if len(texts) == 1:
        return _single(texts[0])
    return f"[{','.join(map(_single, texts))}]" if texts else "true"


def _choices(text: str, spelling: str) -> str:
    """After `--flag=` or `key=` they are texts. Elsewhere they may be switches or lists too."""
    if SWEEP_FUNCTION.fullmatch(text):
        return text
    texts = [one.replace("\\,", ",") for one in COMMA.split(text)]
    if spelling.endswith("=") or spelling == NO_FLAG:
        return ",".join(map(_single, texts))
    if sorted(texts) == ["false", "true"]:
        return text
    return ",".join(map(_list_or_single, texts))


def _list_or_single(text: str) -> str:
    if not re.fullmatch(r"\[[^\[\]]*\]", text):
        return _single(text)
    return f"[{','.join(_single(item.strip()) for item in text[1:-1].split(',') if item)}]"


def as_overrides(words: Sequence[str], is_sweep: bool = False, form: str = "") -> list[str]:
    """With the `form` of an earlier command line, these flags replace its own or join them."""
    flags = _split(words)
    uses_by_name = defaultdict(list)
    for flag in flags:
        uses_by_name[name_of(flag[0])].append(flag)
    overrides = [_override(name, uses, is_sweep) for name, uses in uses_by_name.items()]
    if spellings := _merged(form.split(), [spelling for spelling, _ in flags]):
        overrides.append(f"{FORM}={literal(' '.join(spellings))}")
    return overrides


def _override(name: str, uses: list[Flag], is_sweep: bool) -> str:
    """`uses` has an entry for each time that the flag was given."""
    spelling, texts = uses[0]
    if len(uses) > 1:
        value = f"[{','.join(_value(texts) for _, texts in uses)}]"
    elif is_sweep and len(texts) == 1:
        value = _choices(texts[0], spelling)
    else:
        value = _value(texts)
    if name == "seed" and re.fullmatch(r"[\d,]+|range\(.*\)", value):
        return f"seed={value}"
    return f"+args.{name}={value}"


def _merged(old: list[str], new: list[str]) -> list[str]:
    """A new flag takes the place of an old one with its name. The others come last."""
    replaced = {name_of(spelling) for spelling in new}
    unplaced = list(new)
    merged = []
    for spelling in old:
        name = name_of(spelling)
        if name not in replaced:
            merged.append(spelling)
        elif namesakes := [one for one in unplaced if name_of(one) == name]:
            merged.append(namesakes[0])
            unplaced.remove(namesakes[0])
    return _with_more_flags(merged, unplaced)


def _with_more_flags(spellings: list[str], more: list[str]) -> list[str]:
    """They go before any `--`, after which nothing counts as a flag."""
    end = spellings.index("--") if "--" in spellings else len(spellings)
    return [*spellings[:end], *more, *spellings[end:]]


def as_words(form: str, args: Mapping[str, Any], seed: object) -> list[str]:
    """The script's own command line. A setting that is false or null leaves its flag out."""
    spelt = {name_of(spelling) for spelling in form.split()}
    spellings = _with_more_flags(form.split(), [f"--{name}" for name in args if name not in spelt])
    names = [name_of(spelling) for spelling in spellings]
    values = {"seed": seed, **args}
    unused = {}  # by name, a value for each time that the flag is given
    for name in names:
        value = values.get(name)
        is_repeated = names.count(name) > 1 and isinstance(value, list)
        unused[name] = list(values[name]) if is_repeated else [value]
    words = []
    for place, (spelling, name) in enumerate(zip(spellings, names, strict=True)):
        is_last = name not in names[place + 1 :]
        while unused[name]:
            words += _words_of(spelling, unused[name].pop(0))
            if not is_last:  # the last takes all that is left
                break
    return words


def _words_of(spelling: str, value: Any) -> list[str]:
    if value is None or value is False:
        return []
    if value is True:
        texts = []
    elif isinstance(value, list):
        texts = [str(item) for item in value]
    else:
        texts = [str(value)]
    if spelling == NO_FLAG:
        return texts
    if spelling.endswith("=") and len(texts) == 1:
        return [spelling + texts[0]]
    return [spelling.removesuffix("="), *texts]


def setting_in(arguments: Sequence[str], key: str) -> str:
    """The script or the form that these overrides give, or else no text."""
    given = [argument for argument in arguments if key_of(argument) == key]
    return str(parse_override(given[-1])[1]) if given else ""


def as_typed(arguments: Sequence[str]) -> list[str]:
    """The arguments of runs.py as a person gives them: `start`, settings, the script, its flags."""
    form = setting_in(arguments, FORM)
    is_sweep = "-m" in arguments or "--multirun" in arguments
    spelt = {f"args.{name_of(spelling)}" for spelling in form.split()}
    settings = []
    values = {}
    for argument in arguments:
        _, key, text = Override.of(argument)
        is_a_flag = key in spelt or (key == "seed" and "args.seed" in spelt)
        is_on = str(text).lower() != "false"
        if is_a_flag and is_on:  # the script's parser knows how a switch is turned off
            values[key.removeprefix("args.")] = _typed_value(str(text), is_sweep)
        elif key not in (SCRIPT, MODULE, FORM):
            settings.append(argument)
    script = setting_in(arguments, MODULE) or setting_in(arguments, SCRIPT)
    return ["start", *settings, script, *as_words(form, values, None)]


def _typed_value(text: str, is_sweep: bool) -> Any:
    if is_sweep and SWEEP_FUNCTION.fullmatch(text):
        return text
    choices = grid_of([f"args.any={text}"])["args.any"] if is_sweep else [text]
    values = [parse_override(f"args.any={choice}")[1] for choice in choices]
    if is_sweep and (len(values) > 1 or type(values[0]) is str):
        return ",".join(map(_typed_choice, values))
    return values[0].replace("\\${", "${") if isinstance(values[0], str) else values[0]


def _typed_choice(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value).replace(",", "\\,")
