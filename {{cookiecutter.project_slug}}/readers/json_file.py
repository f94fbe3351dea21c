"""The objects of a JSONL file or of a JSON array, each with its place for an error to name."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from readers.data import guess_encoding
from utils.base.errors import UserError, require

MAX_BYTES = 1 << 30


def entries(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    is_small = path.stat().st_size <= MAX_BYTES
    require(is_small, f"{path} is over 1 GiB; stream it, or use data=tokens")
    for where, entry in _values(path):
        require(isinstance(entry, dict), f'{where} is not a JSON object, such as {{"text": "..."}}')
        yield where, entry


def _values(path: Path) -> Iterator[tuple[str, Any]]:
    encoding = guess_encoding(path)
    try:
        with path.open(encoding=encoding) as file:
            first, second = islice(chain(filter(str.strip, file), ["", ""]), 2)
            is_whole = (
                first.lstrip().startswith("[")
                or (first and not second)
                or first.strip()[-1:] in "{[,"
            )
            file.seek(0)
            if first and is_whole:
                whole = _parse(file.read(), str(path))
                for number, value in enumerate(_listed(whole), start=1):
                    yield f"{path}, entry {number}", value
            for number, line in enumerate(file, start=1):
                if line := line.lstrip("\ufeff").strip():
                    yield (where := f"{path}, line {number}"), _parse(line, where)
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding} text ({error}); save it as UTF-8") from error


def _listed(whole: Any) -> list[Any]:
    """The array itself, or the one that an object such as {"data": [...]} holds."""
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else [whole]
    lists = [
        one for one in whole.values() if isinstance(one, list) and one and isinstance(one[0], dict)
    ]
    is_one_chat = "messages" in whole or "conversations" in whole
    return lists[0] if len(lists) == 1 and not is_one_chat else [whole]


def _parse(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        fix = "the file must have one object on each line, or be one array of objects"
        raise UserError(f"{where} is not JSON ({error}); {fix}") from error
