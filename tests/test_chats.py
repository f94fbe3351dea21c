"""Chats, instructions and texts for fine-tuning, against transformers' own tokens and loss."""

import csv
import json

import numpy as np
import pytest
import torch
import transformers

from helpers import assert_same_state, record
from readers import jsonl
from readers.complete import as_data
from readers.data import PADDING
from readers.holdout import Holdout
from tasks.language import Language
from tasks.scores import SplitScores
from utils.base.errors import UserError

GPT2 = "distilbert/distilgpt2"
# With the marks by which transformers itself tells the assistant's tokens.
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>"
    "{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
PAIRS = [(f"Name the colour.\n\nthing {n}", ["red", "pale blue"][n % 2]) for n in range(20)]


def chat(*texts):
    return [{"role": ["user", "assistant"][n % 2], "content": t} for n, t in enumerate(texts)]


def save_tokenizer(folder, template=TEMPLATE):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    tokenizer.add_tokens(["<|start|>", "<|end|>"], special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def read(tmp_path):
    def read(entries, tokenizer=GPT2, holdout=None, **options):
        text = entries if isinstance(entries, str | bytes) else "\n".join(map(json.dumps, entries))
        (tmp_path / "t.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode())
        holdout = holdout or Holdout(0, 0)
        data = jsonl.read(str(tmp_path / "t.jsonl"), tokenizer, holdout, **options)
        return as_data(data, holdout, None, "token")

    return read


def as_lists(data):
    return [example.tolist() for example in data.train]


def tiny_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=50259, n_embd=16, n_layer=1, n_head=1, n_positions=64
    )
    return transformers.GPT2LMHeadModel(config).eval()


CHATS = [{"messages": chat(*pair)} for pair in PAIRS]
FORMS = {
    "completions": ([{"prompt": q, "completion": a} for q, a in PAIRS], {}),
    "lists": ([{"prompt": chat(q), "completion": chat(q, a)[1:]} for q, a in PAIRS], {}),
    "instructions": (
        [{"instruction": q[:16], "input": q[18:], "output": a} for q, a in PAIRS[:10]]
        + [{"instruction": q, "input": "", "output": a} for q, a in PAIRS[10:]],
        {},
    ),
    "conversations": (
        [
            {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}
            for q, a in PAIRS
        ],
        {},
    ),
    "named": (
        [{"q": q[:16], "c": q[18:], "a": a} for q, a in PAIRS],
        {"prompt": ["q", "c"], "answer": "a"},
    ),
    "a named list": ([{"turns": chat(*pair)} for pair in PAIRS], {"field": "turns"}),
    "an array": (json.dumps(CHATS, indent=2), {}),
    "an array in an object": (json.dumps({"version": 1, "data": CHATS}, indent=2), {}),
    "the same on one line": (json.dumps({"data": CHATS}), {}),
    "roles with spaces": (json.dumps(CHATS).replace('"assistant"', '"Assistant "'), {}),
    "utf-16": (json.dumps(CHATS, indent=2).replace("\n", "\r\n").encode("utf-16"), {}),
    "a mark and blank lines": ("\ufeff" + "\r\n\r\n".join(map(json.dumps, CHATS)), {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_examples(read, form):
    entries, options = FORMS[form]
    data = read(entries, **options)
    assert as_lists(data) == as_lists(read(CHATS)) and len(data.train) == 20
    assert not data.questions


def test_tokens_and_loss_are_those_of_transformers(read, chatty):
    system = [{"role": "system", "content": "Be brief."}]
    chats = [chat("Hi", "Hello there", "Why?", "No idea, ünfortunately"), system + chat("a", "b")]
    data = read([{"messages": one} for one in chats], chatty)
    tokenizer, model = jsonl.load_tokenizer(chatty), tiny_model()
    theirs = tokenizer.apply_chat_template(
        chats, return_dict=True, return_assistant_tokens_mask=True
    )
    total = count = 0
    for ours, tokens, mask in zip(
        data.train, theirs.input_ids, theirs.assistant_masks, strict=True
    ):
        labels = np.where(mask, tokens, PADDING).tolist()
        assert ours.tolist() == [tokens, labels]
        total += model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss * sum(mask)
        count += sum(mask)
    task = Language(torch.nn.CrossEntropyLoss(reduction="none"), torch.device("cpu"))
    batch = data.collate(data.train)
    assert task.count(batch) == count
    torch.testing.assert_close(task.forward(model, batch)["loss"].sum(), total)
    assert tokenizer.decode([data.info["end_token"]]) == "<|end|>"


def test_the_plain_template_and_the_loss_on_everything(read):
    decode = jsonl.load_tokenizer(GPT2).decode
    entry = [{"messages": chat("Hi", "Hello", "Why?", "Because")}]
    tokens, targets = read(entry).train[0]
    end = "<|endoftext|>"
    assert decode(tokens) == f"User: Hi\nAssistant: Hello{end}\nUser: Why?\nAssistant: Because{end}"
    assert decode(targets[targets != PADDING]) == f" Hello{end} Because{end}"
    assert read(entry, loss_on="all").train[0].tolist() == [tokens.tolist()] * 2


def test_answers_that_are_only_context_are_not_learnt(read):
    turns = chat("Hi", "Wrong", "Again", "Right")
    weighed = {"messages": [turns[0], turns[1] | {"weight": 0}, *turns[2:]]}
    for _, targets in read([weighed, {"prompt": turns[:3], "completion": turns[3:]}]).train:
        assert jsonl.load_tokenizer(GPT2).decode(targets[targets >= 0]) == " Right<|endoftext|>"


def test_a_template_that_writes_the_date_and_no_end_token(read, tmp_path):
    template = "{{ strftime_now('%Y') }}{% for m in messages %} {{ m.content }}{% endfor %}"
    folder = save_tokenizer(tmp_path / "dated", template)
    tokens, _ = read([{"messages": chat("Hi", "Hello")}], folder).train[0]
    assert jsonl.load_tokenizer(folder).decode(tokens) == "2025 Hi Hello<|endoftext|>"


def test_exact_counts_examples_whose_every_target_is_right():
    task = Language(
        torch.nn.CrossEntropyLoss(reduction="none"), torch.device("cpu"), has_answers=True
    )
    guesses, scores = torch.tensor([[0, 1, 2]] * 4), SplitScores(task)
    targets = torch.tensor([[PADDING, 1, 2], [PADDING, 1, 0], [0, PADDING, PADDING], [1, 1, 2]])
    for batch in zip(guesses.split(3), targets.split(3), strict=True):
        scores.update(task.count(batch), task.forward(lambda tokens: torch.eye(3)[tokens], batch))
    assert scores.compute()["exact"] == pytest.approx(50)


def test_what_a_chosen_context_cuts_is_counted(read, caplog):
    caplog.set_level("INFO")
    entries = [{"prompt": "word " * n, "completion": "a b c d"} for n in (1, 2, 10, 30)]
    data = read([*entries, {"prompt": "why", "completion": None}], context=18)
    for part in ("are cut at data.context=18", "reach no answer", "have no question with"):
        assert f"1 of the 5 examples {part}" in caplog.text
    assert len(data.train) == 3 and not data.questions


@pytest.mark.parametrize("form", [{"prompt": "Why?", "completion": ""}, {"text": ""}])
def test_the_context_fits_the_longest_example_or_else_asks(read, form):
    def with_words(count):
        return [form | {[*form][-1]: "word " * count}]

    data = read(with_words(700))
    assert data.train[0].shape[-1] > 700 and data.info["input_shape"] == [1024]
    assert not data.questions
    with pytest.raises(UserError, match=r"Cut them:\s+data.context=1024"):
        read(with_words(1100))


def test_a_passage_beside_the_question_is_asked_about(read):
    entry = {"instruction": "Who won?", "output": "Ada", "id": "q 1"}
    assert not read([entry | {"text": "Below is a task. Who won? Answer it now: Ada"}]).questions
    with pytest.raises(UserError, match=r"Yes:\s+'data.prompt=\[instruction,passage\]' data.ans"):
        read([entry | {"passage": "In the end the race was won by Ada."}])


def test_tools_and_their_calls_reach_the_template_as_transformers_wants_them(read, tmp_path):
    template = (
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    folder = save_tokenizer(tmp_path / "tools", template)
    tools = [{"type": "function", "function": {"name": "tide", "description": "Tides."}}]

    def call(arguments):
        calls = [{"type": "function", "function": {"name": "tide", "arguments": arguments}}]
        return [*chat("High tide?"), {"role": "assistant", "content": "", "tool_calls": calls}]

    tokenizer = jsonl.load_tokenizer(folder)
    theirs = tokenizer.apply_chat_template(call({"port": "Hull"}), tools, return_dict=True)
    tokens, _ = read([{"messages": call('{"port": "Hull"}'), "tools": tools}], folder).train[0]
    assert tokens.tolist() == theirs["input_ids"] and "Tides." in tokenizer.decode(tokens)
    without = save_tokenizer(tmp_path / "plain", template.partition("}}")[2])
    with pytest.raises(UserError, match="has tools, which"):
        read([{"messages": chat("a", "b"), "tools": tools}], without)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (
            [{"question": "a", "reply": "b"}],
            "keys are: question, reply.*data.prompt=KEY data.answer=KEY",
        ),
        ([{"text": "a"}, {"txt": "b"}], "line 2 has no text in 'text'"),
        ([{"messages": ["hello"]}], "entry 1: a message in 'messages' is not like"),
        ([{"prompt": "a", "completion": {"b": 1}}], "'completion' holds more than text"),
        ([{"prompt": "a \ud83d", "completion": "b"}], "half of a character"),
        ([{"messages": chat("only a question")}], "nothing to train on"),
        (
            [{"messages": [{"role": "tool", "content": "x"}, *chat("a", "b")]}],
            "entry 1 .* no tools",
        ),
        ([{"messages": [*chat("a"), {"role": "assistant", "tool_calls": [1]}]}], "without a name"),
        ([{"messages": [*chat("a"), {"role": "assistent", "content": "b"}]}], "role 'assistent'"),
        ([{"messages": chat(None, "b")}], "a question that is null"),
        ([{"messages": "[]"}], "must be a list of messages"),
        ('[{"text": "a"}, 3]', "entry 2 is not a JSON object"),
        ('{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        ("", "is empty"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_entry_is_named(read, chatty, entries, message):
    with pytest.raises(UserError, match=message):
        read(entries, chatty)


def test_a_chat_is_learnt_through_a_resume_and_answered_in_its_form(project):
    tiny_model().save_pretrained(save_tokenizer(project / "tiny"))
    project.write("t.jsonl", "\n".join(json.dumps({"q": q[18:], "a": "red"}) for q, _ in PAIRS))
    args = ["experiment=finetune_lm", "data.path=t.jsonl", "data.prompt=q", "data.answer=a"]
    args += ["model.name=tiny", "model.modules=[c_attn,lm_head]", "optimizer.lr=0.05", "epochs=15"]
    project.train("a", *args)
    project.train("b", *args, "stop_at_step=3", status=143)
    project.train("b", *args)
    assert_same_state(project / "a", project / "b")
    assert record(project / "a")["metrics"]["test"]["exact"] == 100
    assert project.run("predict.py", "a", "thing 99", "task.temperature=0").out == "red\n"
    project.write("new.jsonl", '{"q": "thing 3", "a": "blue"}\n{"q": "a thing 4"}')
    project.run("predict.py", "a", "new.jsonl", "-o", "answers.csv", "task.temperature=0")
    with (project / "answers.csv").open() as file:
        assert [[*row.values()] for row in csv.DictReader(file)] == [
            ["thing 3", "blue", "red"],
            ["a thing 4", "", "red"],
        ]


def test_a_chat_that_is_saved_after_each_turn_stays_in_one_split(read):
    turns = [[f"{word} {n}" for word in ("ask", "say", "more", "yes")] for n in range(40)]
    entries = [{"messages": chat(*own[:length])} for own in turns for length in (2, 4)]
    data = read(entries, holdout=Holdout(copies_together=True))
    openings = [{one[0, :6].tobytes() for one in split} for split in data.splits.values()]
    assert [*map(len, openings)] == [32, 4, 4]


def test_dollys_context_is_a_part_of_the_question(read):
    dolly = [
        {"instruction": "Name the colour.", "context": f"thing {n}", "response": answer}
        for n, (_, answer) in enumerate(PAIRS)
    ]
    usual = [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]
    assert [*map(str, read(dolly).train)] == [*map(str, read(usual).train)]
