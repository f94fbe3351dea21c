"""One text file, for predicting the next character. Its last parts validate and test."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from readers.data import UNMARKED_UTF16, Data, Info, existing, guess_encoding
from readers.holdout import Holdout
from readers.windows import Windows
from utils.base.errors import UserError, require
from utils.base.text import detect_encoding


def _chunks(path: Path, encoding: str) -> Iterator[np.ndarray]:
    """Code points, a little at a time, with every kind of line end as \\n."""
    try:
        with path.open(encoding=encoding) as file:
            while text := file.read(1 << 18):
                require("\0" not in text, f"{path} is not a text file. {UNMARKED_UTF16}")
                yield np.frombuffer(text.encode("utf-32-le"), "<u4")
    except (UnicodeError, LookupError) as error:
        raise UserError(f"{path} is not {encoding} text ({error}); set data.encoding") from error


def read(
    path: str,
    holdout: Holdout,
    fitted: Info | None = None,
    context: int = 64,
    encoding: str | None = None,
) -> Data:
    require(context > 0, f"data.context={context} must be 1 or more")
    file = existing(path)
    encoding = encoding or guess_encoding(file)
    seen = np.zeros(0x110000, bool)
    length = 0
    for chunk in _chunks(file, encoding):
        seen[chunk] = True
        length = length + len(chunk)
    found = "".join(map(chr, seen.nonzero()[0]))
    alphabet = fitted["alphabet"] if fitted else found
    _check_known(found, alphabet, path)
    points = np.array([ord(character) for character in alphabet])
    tokens = np.empty(length, np.min_scalar_type(len(alphabet)))
    done = 0
    for chunk in _chunks(file, encoding):
        tokens[done : done + len(chunk)] = points.searchsorted(chunk)
        done = done + len(chunk)
    if not holdout.whole and holdout.val + holdout.test:
        holdout.note_cut(length)
    cuts = [int(length * (1 - share)) for share in (holdout.val + holdout.test, holdout.test)]
    train, val, test = [tokens] * 3 if holdout.whole else np.split(tokens, cuts)
    is_enough = len(train) > 1 and (len(val) > 1 or not holdout.val)
    require(is_enough, f"{path} has {length} characters: too few to split")
    info = fitted or {
        "input_kind": "tokens",
        "target_kind": "token",
        "input_shape": [context],
        "num_outputs": len(alphabet),
        "alphabet": alphabet,
        "read_inputs": "readers.text.read_inputs",
    }
    return Data(Windows(train, context, True), Windows(val, context), Windows(test, context), info)


def _check_known(text: str, alphabet: str, where: str) -> None:
    unknown = "".join(sorted(set(text) - set(alphabet)))
    require(not unknown, f"{where} has characters that the run never saw: {unknown[:40]!r}")


def read_inputs(source: str, info: Info) -> Iterator[tuple[dict[str, object], Tensor]]:
    """The prompt itself, or a file that holds it."""
    prompt = source
    if os.path.isfile(source):
        prompt = Path(source).read_text(detect_encoding(Path(source)), errors="replace")
    require(prompt, "the prompt is empty; give at least one character")
    _check_known(prompt, info["alphabet"], "the prompt")
    yield {"prompt": prompt}, torch.tensor([info["alphabet"].index(letter) for letter in prompt])
