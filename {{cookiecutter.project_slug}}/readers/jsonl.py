"""Texts in a JSONL file, tokenized for a language model from the Hugging Face hub."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from readers.data import PADDING, Data, Holdout, Info, existing, guess_encoding
from utils.base.errors import UserError, did_you_mean, needs_extra, require
from utils.base.text import with_progress

MAX_BYTES = 1 << 30


def load_tokenizer(name: str) -> Any:
    with needs_extra("hub"):
        from transformers import AutoTokenizer
    try:
        return AutoTokenizer.from_pretrained(name)
    except OSError as error:
        raise UserError(f"cannot load the tokenizer {name}: {error}") from error


def read(
    path: str,
    tokenizer: str,
    holdout: Holdout,
    fitted: Info | None = None,
    field: str = "text",
    context: int = 128,
) -> Data:
    require(context > 1, f"data.context={context} must be 2 or more")
    texts, encode = list(_texts(existing(path), field)), load_tokenizer(tokenizer)
    examples = []
    for start in with_progress(range(0, len(texts), 1000), "tokenizing"):
        encoded = encode(texts[start : start + 1000], truncation=True, max_length=context)
        ended = ([*tokens, encode.eos_token_id][:context] for tokens in encoded["input_ids"])
        examples += [np.array([t for t in tokens if t is not None], np.int32) for tokens in ended]
    require(examples, f"{path} has no text")
    rows = holdout.split(np.zeros(len(examples)))
    train, val, test = ([examples[i] for i in rows[name]] for name in ("train", "val", "test"))
    info = fitted or {
        "input_kind": "tokens",
        "target_kind": "token",
        "input_shape": [context],
        "num_outputs": len(encode),
        "end_token": encode.eos_token_id,
        "tokenizer": tokenizer,
        "read_inputs": "readers.jsonl.read_inputs",
        "write_outputs": "readers.jsonl.write_outputs",
    }
    return Data(train, val, test, info, collate)


def collate(examples: list[np.ndarray]) -> tuple[Tensor, Tensor]:
    """Each token's target is the next. Padding comes last, so a causal model needs no mask."""
    tokens = pad_sequence([torch.from_numpy(e).long() for e in examples], True, PADDING)
    return tokens[:, :-1].clamp(min=0), tokens[:, 1:]


def _texts(path: Path, field: str) -> Iterator[str]:
    require(
        path.stat().st_size <= MAX_BYTES, f"{path} is over 1 GiB; stream it, or use data=tokens"
    )
    encoding = guess_encoding(path)
    try:
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(file, start=1):
                if line.strip() and (text := _field(line, field, f"{path}, line {number}")):
                    yield text
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding} text ({error}); save it as UTF-8") from error


def _field(line: str, field: str, where: str) -> str:
    try:
        entry = json.loads(line.lstrip("\ufeff"))
    except ValueError as error:
        raise UserError(f"{where} is not JSON ({error}); each line must be one object") from error
    require(isinstance(entry, dict), f"{where} is not a JSON object")
    has_text = isinstance(entry.get(field), str)
    require(
        has_text, f"{where} has no text in {field!r}{did_you_mean(field, entry)}; set data.field"
    )
    return entry[field]


def read_inputs(source: str, info: Info) -> Iterator[tuple[dict[str, object], Tensor]]:
    require(source, "the prompt is empty; give at least one character")
    yield {"prompt": source}, torch.tensor(load_tokenizer(info["tokenizer"])(source)["input_ids"])


def write_outputs(tokens: list[int], tokenizer: str) -> str:
    return load_tokenizer(tokenizer).decode(tokens, skip_special_tokens=True)
