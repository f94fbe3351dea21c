"""Texts, chats or instructions in a JSON file, tokenized for a language model from the hub."""

import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from readers import chats
from readers.data import PADDING, Data, Info, existing
from readers.holdout import Holdout
from readers.json_file import entries
from readers.questions import Question, override
from utils.base.errors import UserError, needs_extra, require
from utils.base.text import first_few, with_progress

log = logging.getLogger(__name__)
Entries = list[tuple[str, dict[str, Any]]]
# What may happen to an example.
TROUBLES = {
    "cut": "are cut at data.context={context} tokens",
    "unanswered": "reach no answer within data.context={context} tokens, and are left out",
    "empty": "have no {wanted}, and are left out",
}
SHORTEST_CONTEXT = 128  # so that predict.py has room for a question and its answer


class Examples(list[np.ndarray]):
    @property
    def originals(self) -> list[np.ndarray]:
        return self


@cache
def load_tokenizer(name: str, revision: str | None = None) -> Any:
    with needs_extra("hub"):
        from transformers import AutoTokenizer
    try:
        return AutoTokenizer.from_pretrained(name, revision=revision)
    except OSError as error:
        raise UserError(f"cannot load the tokenizer {name}: {error}") from error


def read(
    path: str,
    tokenizer: str,
    holdout: Holdout,
    fitted: Info | None = None,
    field: str | None = None,
    context: int | None = None,
    prompt: str | Sequence[str] | None = None,
    answer: str | None = None,
    loss_on: Literal["answers", "last", "all"] = "answers",
    revision: str | None = None,
) -> Data:
    require(context is None or context > 1, f"data.context={context} must be 2 or more")
    require(bool(prompt) == bool(answer), "give both data.prompt and data.answer, or neither")
    found = list(entries(existing(path)))
    encode = load_tokenizer(tokenizer, revision)
    require(found, f"{path} is empty")
    first = found[0][1]
    troubles = Counter[str]()
    keys: chats.Keys | None = None
    if prompt or (field and isinstance(first.get(field), list)):
        keys = [prompt] if isinstance(prompt, str) else list(prompt or [str(field)]), answer
    if field is None and not keys and not chats.usual_keys(first) and "text" in first:
        field = "text"
    info: Info = {"end_token": encode.eos_token_id}
    limit = context or min(encode.model_max_length, sys.maxsize)
    # A key that was named but is not there is a slip, which the texts' reader points out.
    if is_chat := bool(keys) or (field in ("text", None) and first.get(field or "") is None):
        template = chats.Template(encode)
        examples = _chats(found, keys, template, limit, loss_on, troubles)
        info = {"end_token": template.end_token, "has_answers": loss_on != "all"}
        info |= {"chat_keys": keys, "write_outputs": "readers.jsonl.write_answer"}
    else:
        examples = _texts(found, str(field), encode, limit, troubles)
    questions = _questions(troubles, limit if context is None else None, len(found))
    questions += _about_unread_keys(first) if is_chat and not keys else []
    wanted = "question with an answer" if is_chat else f"text in {field!r}"
    lines = {name: line.format(context=limit, wanted=wanted) for name, line in TROUBLES.items()}
    said = [
        f"{troubles[n]:,} of the {len(found):,} examples {lines[n]}" for n in lines if troubles[n]
    ]
    require(examples, f"{path} has nothing to train on: {'; '.join(said)}")
    for line in [] if questions else said:
        log.info(line)
    longest = max(example.shape[-1] for example in examples)
    rows = holdout.split(np.zeros(len(examples)), originals=_openings(examples))
    train, val, test = (Examples(examples[i] for i in rows[n]) for n in ("train", "val", "test"))
    info = fitted or {
        "input_kind": "tokens",
        "target_kind": "token",
        "input_shape": [context or min(limit, max(SHORTEST_CONTEXT, 2 * longest))],
        "num_outputs": len(encode),
        "longest": longest - 1,
        "tokenizer": tokenizer,
        "tokenizer_revision": revision,
        "read_inputs": "readers.jsonl.read_inputs",
        "write_outputs": "readers.jsonl.write_outputs",
        **info,
    }
    return Data(train, val, test, info, chats.collate if is_chat else collate, questions=questions)


def _openings(examples: list[np.ndarray]) -> list[np.ndarray]:
    """For each, the shortest example that it begins with. A chat may be saved at each turn."""
    texts = [np.atleast_2d(example)[0].tobytes() for example in examples]
    openings = list(examples)
    shortest = None
    for number in sorted(range(len(texts)), key=texts.__getitem__):
        if shortest is None or not texts[number].startswith(texts[shortest]):
            shortest = number
        openings[number] = examples[shortest]
    return openings


def _questions(troubles: Counter[str], limit: int | None, count: int) -> list[Question]:
    """`limit` is the model's, unless the user has chosen a context."""
    questions = []
    if limit and (long := troubles["cut"] + troubles["unanswered"]):
        text = (
            f"{long:,} of the {count:,} examples are longer than the {limit:,} tokens that the "
            "model reads, so it would not learn their ends. Shorten them, or else say so."
        )
        questions.append(Question(text, {"Cut them": f"data.context={limit}"}))
    if troubles["rewritten"]:
        text = (
            f"In {troubles['rewritten']:,} chats the template rewrites an earlier answer, which "
            "then cannot be told from the rest. What should be learnt?"
        )
        answers = {"Only each chat's last answer": "data.loss_on=last"}
        questions.append(Question(text, answers | {"All of the text": "data.loss_on=all"}))
    return questions


def _about_unread_keys(entry: dict[str, Any]) -> list[Question]:
    """A long text beside the question, such as a passage, may be what the answer comes from."""
    questions, answer = chats.usual_keys(entry) or ([], None)
    texts = {key: value for key, value in entry.items() if isinstance(value, str)}
    asked = [key for key in questions if key in entry]
    unread = [
        key
        for key, text in texts.items()
        if key not in ("system", "tools", *questions, answer) and len(text.split()) >= 5
        if texts.get(questions[0], text) not in text  # or else it is the whole example again
    ]
    if not unread or answer is None:
        return []
    answers = {
        words: f"{override('data.prompt', keys)} {override('data.answer', answer)}"
        for words, keys in (("Yes", [*asked, *unread]), ("No", asked))
    }
    return [
        Question(
            f"The entries also have a text in {unread[0]!r}. Is it a part of the question?", answers
        )
    ]


def _texts(
    found: Entries, field: str, encode: Any, context: int, troubles: Counter[str]
) -> list[np.ndarray]:
    for where, entry in found:
        require(isinstance(entry.get(field), str), _unknown(where, entry, f"text in {field!r}"))
    texts = [chats.whole_text(entry[field], where) for where, entry in found if entry[field]]
    examples = []
    troubles["empty"] = len(found) - len(texts)
    for start in with_progress(range(0, len(texts), 1000), "tokenizing"):
        encoded = encode(texts[start : start + 1000], verbose=False)
        troubles["cut"] += sum(len(tokens) >= context for tokens in encoded["input_ids"])
        ended = ([*tokens, encode.eos_token_id][:context] for tokens in encoded["input_ids"])
        examples += [np.array([t for t in tokens if t is not None], np.int32) for tokens in ended]
    return examples


def _chats(
    found: Entries,
    named: chats.Keys | None,
    template: chats.Template,
    context: int,
    loss_on: str,
    troubles: Counter[str],
) -> list[np.ndarray]:
    examples = list[np.ndarray]()
    for where, entry in with_progress(found, "tokenizing"):
        keys = _keys_of(entry, named, where)
        messages = chats.messages_of(entry, keys, where)
        if loss_on == "last":
            messages = [one | {"weight": 0} for one in messages[:-1]] + messages[-1:]
        if not any(map(chats.is_answer, messages[1:])):
            troubles["empty"] += 1
            continue
        example, lost = template.example(messages, where)
        if loss_on == "all":
            example[1] = example[0]
            lost = 0
        if (example[1, 1:context] == PADDING).all():
            troubles["unanswered"] += 1
            continue
        troubles.update(cut=example.shape[1] > context, rewritten=lost > 0)
        if not examples:
            form = "the tokenizer's chat template" if template.text else "a plain chat template"
            log.info(
                f"the first example, in {form}: {template.tokenizer.decode(example[0, :128])!r}"
            )
        examples.append(example[:, :context].copy())
    return examples


def _keys_of(
    entry: dict[str, Any], named: chats.Keys | None, where: str, needs_answer: bool = True
) -> chats.Keys:
    keys = named or chats.usual_keys(entry, needs_answer)
    if keys is None:
        usual = "text, messages, prompt and completion, or instruction and output"
        raise UserError(_unknown(where, entry, usual))
    for key in [*keys[0], keys[1]] if named and needs_answer else ():
        require(key is None or key in entry, _unknown(where, entry, repr(key)))
    return keys


def _unknown(where: str, entry: dict[str, Any], wanted: str) -> str:
    keys = [f"{key} (null)" if value is None else key for key, value in entry.items()]
    return (
        f"{where} has no {wanted}. Its keys are: {first_few(keys, 20)}. Name the question "
        "and the answer with data.prompt=KEY data.answer=KEY, or a text with data.field=KEY."
    )


def collate(examples: list[np.ndarray]) -> tuple[Tensor, Tensor]:
    """For texts, in which every token is a target."""
    tokens = pad_sequence([torch.from_numpy(e).long() for e in examples], True, PADDING)
    return tokens[:, :-1].clamp(min=0), tokens[:, 1:].contiguous()


def read_inputs(source: str, info: Info) -> Iterator[tuple[dict[str, object], Tensor]]:
    """A prompt. After training on chats it is a question, or a file like that of the training."""
    require(source, "the prompt is empty; give at least one character")
    encode = load_tokenizer(info["tokenizer"], info.get("tokenizer_revision"))
    if "chat_keys" not in info:
        yield {"prompt": source}, torch.tensor(encode(source)["input_ids"])
        return
    template = chats.Template(encode)
    found = [("INPUT", {"prompt": source})]
    keys = None
    if os.path.isfile(source) or re.fullmatch(r"\S+( \S+)?\.(jsonl?|txt|csv)", source):
        found = list(entries(existing(source, "INPUT")))
        keys = info["chat_keys"]
    for where, entry in with_progress(found, "answering"):
        messages = chats.messages_of(entry, _keys_of(entry, keys, where, False), where)
        is_answered = messages and messages[-1]["role"] == "assistant"
        expected = {"expected": messages.pop()["content"]} if is_answered else {}
        require(messages, f"{where} has no question; give it the keys that the training file has")
        tokens = torch.tensor(template.tokens(messages, where, is_asking=True))
        origin = {"question": messages[-1]["content"]} | expected
        if len(tokens) >= (context := info["input_shape"][0]):
            origin["problem"] = f"the model sees only the last {context} tokens (data.context)"
        yield origin, tokens


def write_outputs(tokens: list[int], tokenizer: str, revision: str | None = None) -> str:
    return load_tokenizer(tokenizer, revision).decode(tokens, skip_special_tokens=True)


def write_answer(tokens: list[int], tokenizer: str, revision: str | None = None) -> str:
    return write_outputs(tokens, tokenizer, revision).strip()
