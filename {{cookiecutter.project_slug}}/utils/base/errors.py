"""Mistakes in the input, as opposed to bugs: one line, no traceback."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """The message names the cause and the fix."""


class JobEnded(Exception):
    """A sweep's job gave no result. Its reason has been reported already."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    choices = sorted(choices)
    inner = [choice for choice in choices if choice.endswith(f".{word}")]  # lr for optimizer.lr
    close = inner or difflib.get_close_matches(word, choices, n=1)
    return f" (did you mean {close[0]}?)" if close else ""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the import of an optional package."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(f'this needs {error.name}: pip install -e ".[{extra}]"') from error


@contextmanager
def plain_errors() -> Iterator[None]:
    """Wrap an entry point, so that a UserError ends it with its message alone."""
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
