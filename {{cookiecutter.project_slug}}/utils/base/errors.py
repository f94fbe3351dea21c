"""Mistakes in the input, which get one line and no traceback, and advice for errors in torch."""

import difflib
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# Errors from inside torch have no type to tell them by. If torch rewords one, only its advice is
# lost, so nothing else may depend on these patterns.
OUT_OF_MEMORY = "a smaller batch takes less memory, and so does one that is split into more parts"
HINTS = {
    "use_deterministic_algorithms": (
        "deterministic=false allows this operation, and gives up exact resume"
    ),
    "MemoryError|out of memory|allocate memory|not enough memory": OUT_OF_MEMORY,
}


class UserError(Exception):
    """The message names the cause and the fix."""


class CannotResume(UserError):
    """Going on would not give a straight run's result. The job adds the command for each way on."""

    def __init__(self, reasons: list[str], may_go_on: bool = True) -> None:
        super().__init__(reasons, may_go_on)
        self.reasons = reasons
        self.may_go_on = may_go_on  # with --inexact

    def __str__(self) -> str:
        return "this run cannot go on exactly: " + "\nAlso, ".join(self.reasons)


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


def advice(message: str, table: dict[str, str]) -> str | None:
    return next((text for pattern, text in table.items() if re.search(pattern, message)), None)
