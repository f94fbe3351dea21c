"""Chats and instructions as a model reads them: messages, their tokens, and which are answers."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from readers.data import PADDING
from utils.base.errors import UserError, require

Messages = list[dict[str, Any]]
Keys = tuple[list[str], str | None]  # those of the question, and that of the answer
USUAL_KEYS: list[Keys] = [
    (["messages"], None),
    (["conversations"], None),
    (["prompt"], "completion"),
    (["instruction", "input"], "output"),
    (["instruction", "input", "context"], "response"),
]
ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "ai", "model", "bot"), "assistant")
ROLES |= dict.fromkeys(("function", "observation", "ipython"), "tool")
KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
DATE_CALL = r"""strftime_now\((["'])(.*?)\1\)"""
TODAY = date(2025, 1, 1)  # for a template that writes the date; the real one would spoil a resume


def usual_keys(entry: Mapping[str, Any], needs_answer: bool = True) -> Keys | None:
    for questions, answer in USUAL_KEYS:
        if entry.get(questions[0]) is not None and (not needs_answer or answer in (None, *entry)):
            return questions, answer
    return None


def messages_of(entry: Mapping[str, Any], keys: Keys, where: str) -> Messages:
    """Each key holds a text or a list of messages. The texts of a question are joined."""
    messages: Messages = []
    questions, answer = keys
    roles = {"system": "system"} | dict.fromkeys(questions, "user") | {answer: "assistant"}
    for key, role in roles.items():
        value = entry.get(key or "")
        is_lone = key in questions and not answer
        require(
            not is_lone or isinstance(value, list), f"{where}: {key!r} must be a list of messages"
        )
        if isinstance(value, list):
            given = (
                {"weight": 0} if answer and role == "user" else {}
            )  # earlier answers are context
            messages += [_message(one, f"{where}: a message in {key!r}") | given for one in value]
        elif text := _text(value, f"{where}: {key!r}"):
            is_continued = messages and role == "user" == messages[-1]["role"]
            text = f"{messages.pop()['content']}\n\n{text}" if is_continued else text
            messages.append({"role": role, "content": text})
    if messages and (tools := entry.get("tools")):  # the first message carries them to the template
        messages[0] = messages[0] | {"tools": _decoded(tools, f"{where}: 'tools'")}
    return messages


def _decoded(value: Any, where: str) -> Any:
    """OpenAI's files hold JSON in a string, where a chat template expects the object itself."""
    try:
        return json.loads(value or "{}") if isinstance(value, str) else value
    except ValueError as error:
        raise UserError(f"{where} is not JSON ({error})") from error


def _call(given: Any, where: str) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else {}
    require("name" in function, f"{where} has a tool call without a name")
    arguments = _decoded(function.get("arguments", {}), f"{where}: the call of {function['name']}")
    call = {key: value for key, value in given.items() if key not in ("name", "arguments")}
    return call | {"type": "function", "function": function | {"arguments": arguments}}


def is_answer(message: Mapping[str, Any]) -> bool:
    """Whether it is to be learnt. OpenAI's files give a weight of 0 to one that is not."""
    is_said = message["content"] or message.get("tool_calls")
    return bool(message["role"] == "assistant" and is_said and message.get("weight") != 0)


def _message(given: Any, where: str) -> dict[str, Any]:
    role = given.get("role", given.get("from")) if isinstance(given, dict) else None
    is_message = isinstance(role, str) and given.keys() & {"content", "value", "tool_calls"}
    require(is_message, f'{where} is not like {{"role": "user", "content": "..."}}')
    role = ROLES.get(spelt := str(role).strip().lower(), spelt)
    known = ", ".join(KNOWN_ROLES)
    require(role in KNOWN_ROLES, f"{where} has the role {spelt!r}, which is none of {known}")
    content = given.get("content", given.get("value"))
    require(content is not None or role != "user", f"{where} is a question that is null; write it")
    message = given | {"role": role, "content": _text(content, where)}
    if given.get("tool_calls"):
        message["tool_calls"] = [_call(one, where) for one in given["tool_calls"]]
    return message


def _text(value: Any, where: str) -> str:
    if isinstance(value, list) and all(isinstance(p, dict) and "text" in p for p in value):
        return "".join(_text(part["text"], where) for part in value)  # a message in parts
    require(not isinstance(value, list | dict), f"{where} holds more than text; make it a string")
    require(value == value, f"{where} is NaN; make it a string, which may be empty")
    text = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    return whole_text(text, where)


def whole_text(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeError as error:
        raise UserError(
            f"{where} has half of a character, such as a cut emoji; delete it"
        ) from error
    return text


@dataclass
class Template:
    """The tokenizer's own chat template, or else lines such as `User: ...` and `Assistant: ...`."""

    tokenizer: Any

    def __post_init__(self) -> None:
        self.text = ""
        self.ending = ""
        if self.tokenizer.chat_template:
            own = self.tokenizer.get_chat_template()
            self.text = re.sub(DATE_CALL, lambda call: repr(TODAY.strftime(call[2])), own)
        special = {n for n, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        # An answer's end token is the first special one after the place where two answers differ.
        yes, no = (self.tokens(_exchange(answer), "a chat") for answer in ("yes", "no"))
        self.end_token = next(
            (token for token in yes[_shared(yes, no) :] if token in special), None
        )
        if self.end_token is None:  # without one, the model could never learn to stop
            self.ending = self.tokenizer.eos_token
            self.end_token = self.tokenizer.eos_token_id
            require(self.ending, "the tokenizer has no end token; choose a language model's")

    def tokens(self, messages: Messages, where: str, is_asking: bool = False) -> list[int]:
        """`is_asking` adds what comes before an answer."""
        has_calls = any(one.get("tool_calls") for one in messages)
        problem = f"{where} has tool_calls, which the tokenizer's chat template would leave out"
        require("tool_calls" in self.text or not has_calls, f"{problem}; write them as content")
        tools = messages[0].get("tools") if messages else None
        problem = f"{where} has tools, which the tokenizer's chat template would leave out"
        require("tools" in self.text or not tools, f"{problem}; describe them in a system message")
        messages = [{key: one[key] for key in one if key != "tools"} for one in messages]
        ended = [
            one | {"content": one["content"] + self.ending} if one["role"] == "assistant" else one
            for one in messages
        ]
        if not self.text:
            lines = [f"{one['role'].capitalize()}: {one['content']}" for one in ended]
            if is_asking:
                lines.append("Assistant:")
            return self.tokenizer("\n".join(lines), verbose=False)["input_ids"]
        try:
            return self.tokenizer.apply_chat_template(
                ended,
                tools=tools,
                chat_template=self.text,
                add_generation_prompt=is_asking,
                return_dict=True,
            )["input_ids"]
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(
                f"{where} does not fit the tokenizer's chat template: {error}"
            ) from error

    def example(self, messages: Messages, where: str) -> tuple[np.ndarray, int]:
        """A row of tokens, and a row with only the answers'. Also how many answers were not found.

        An answer is what its message adds to the tokens of the chat so far, end token included.
        """
        tokens = np.array(self.tokens(messages, where), np.int32)
        lost = 0
        targets = np.full_like(tokens, PADDING)
        for turn, message in enumerate(messages):
            if turn and is_answer(message):
                start = _shared(tokens, self.tokens(messages[:turn], where, is_asking=True))
                is_last = turn + 1 == len(messages)
                end = _shared(
                    tokens, tokens if is_last else self.tokens(messages[: turn + 1], where)
                )
                targets[start:end] = tokens[start:end]
                lost = lost + (end <= start)
        return np.stack([tokens, targets]), lost


def _exchange(answer: str) -> Messages:
    return [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": answer}]


def _shared(tokens: Any, others: Any) -> int:
    """How many tokens the two begin with alike."""
    size = min(len(tokens), len(others))
    return int(np.append(np.not_equal(tokens[:size], others[:size]), True).argmax())


def collate(examples: list[np.ndarray]) -> tuple[Tensor, Tensor]:
    """Each token's target is the next. Padding comes last, so a causal model needs no mask."""
    rows = pad_sequence([torch.from_numpy(one).long().T for one in examples], True, PADDING)
    return rows[:, :-1, 0].clamp(min=0), rows[:, 1:, 1].contiguous()
