"""One word of a command line, such as `+optimizer.lr=0.1`, taken apart as it was typed."""

from typing import NamedTuple


class Override(NamedTuple):
    prefix: str  # + and ++ add the key, and ~ takes it away
    key: str
    value: str | None  # with its quotes, if it has any; None for a word without =

    @classmethod
    def of(cls, word: str) -> "Override":
        name, equals, value = word.partition("=")
        key = name.lstrip("+~")
        return cls(name.removesuffix(key), key, value if equals else None)

    def with_value(self, value: object) -> str:
        return f"{self.prefix}{self.key}={value}"


def key_of(word: str) -> str:
    return Override.of(word).key
