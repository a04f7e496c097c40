"""Replies are taken apart alike, however their text is cut."""

import json
import random

import pytest
from dialects import FAMILIES

from yoke.frontend.replies.dialect import Dialect
from yoke.frontend.replies.reader import Reader
from yoke.frontend.replies.reasoning import Reasoning
from yoke.frontend.replies.tools import read_tools

TYPES = {"text": "string", "count": "integer", "ratio": "number", "flag": "boolean", "rows": "array"}
PROPERTIES = {key: {"type": kind} for key, kind in TYPES.items()} | {
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "code": {"$ref": "#/$defs/code"},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"code": {"type": "string"}}}
TOOLS = [{"function": {"name": name, "parameters": SCHEMA}} for name in ("f", "get.it")]
AB = {"a": 1, "b": 2}
THINK = Reasoning("<think>", "</think>")
AWKWARD = ['"', "\\", "{", "}", "[", "]", ",", ":", "<", ">", " ", "\n", "é", "😀", "a", "1", "null", "\\u"]
MARKUP = ["<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]
MARKUP += [
    "<function=f>",
    "</function>",
    "<parameter=text>",
    "</parameter>",
    '{"name": "f"',
    ', "arguments": ',
]


def read(family, pieces, finish="stop", stop=None, reasoning=None, parallel=True):
    """The reasoning, the content, the calls, and whether the reply ended in a complete call."""
    calls = Dialect.of(None, None, FAMILIES[family].template).calls
    reader = Reader(reasoning, calls, read_tools(TOOLS, parallel=parallel))
    pieces = [pieces] if isinstance(pieces, str) else pieces
    found = [each for piece in pieces[:-1] for each in reader.read(piece)]
    found += reader.read(pieces[-1], finish, stop)
    texts, made = {"reasoning": "", "content": ""}, []
    for kind, text in found:
        assert text
        if kind == "call":
            made.append([text, ""])
        elif kind == "arguments":
            made[-1][1] += text
        else:
            texts[kind] += text
    return texts["reasoning"], texts["content"], made, reader.called


def cut(rng, text):
    places = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, len(text)])))
    return [text[start:end] for start, end in zip([0, *places], [*places, len(text)], strict=True)]


def random_arguments(rng):
    text = "".join(
        rng.choices([*AWKWARD, "</tool_call>", "[TOOL_CALLS]", "a</parameter>"], k=rng.randrange(12))
    )
    values = {
        "text": rng.choice([text, "123", "true"]),
        "count": rng.randrange(-9, 10**12),
        "ratio": rng.random(),
        "flag": rng.random() < 0.5,
        "rows": [{"a": text}, [], None],
        "maybe": rng.choice([None, "12", "a b"]),
        "code": "007",
    }
    return dict(rng.sample(list(values.items()), rng.randrange(len(values))))


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_model_wrote_is_read_back(family):
    rng = random.Random(0)
    for _ in range(100):
        calls = [(rng.choice(["f", "get.it"]), random_arguments(rng)) for _ in range(rng.randint(1, 3))]
        thought = rng.choice(["", "a < b, so\n\n<tool_call> it is"])
        content = "" if family == "llama3_json" else rng.choice(["", "Let me see [1] <b>."])
        text = f"<think>\n{thought}\n</think>\n\n{content}\n{FAMILIES[family].write(calls)}\n"
        *texts, made, called = read(family, cut(rng, text), reasoning=THINK)
        assert texts == [thought, content] and called
        assert [(name, json.loads(arguments)) for name, arguments in made] == calls


@pytest.mark.parametrize("family", FAMILIES)
def test_any_text_reads_the_same_in_pieces_as_whole(family):
    rng = random.Random(1)
    for _ in range(300):
        parts = cut(rng, FAMILIES[family].write([("f", random_arguments(rng))] * 2))[:: rng.choice([1, 1, 2])]
        for _ in range(rng.randrange(8)):
            parts.insert(rng.randint(0, len(parts)), rng.choice(AWKWARD + MARKUP * 2))
        text = "".join(parts)[: rng.choice([None, rng.randrange(99)])]
        options = {
            "finish": rng.choice(["stop", "length"]),
            "stop": rng.choice([None, "END"]),
            "reasoning": rng.choice([None, THINK, Reasoning("<think>", "</think>", opened=True)]),
            "parallel": rng.random() < 0.8,
        }
        assert read(family, cut(rng, text), **options) == read(family, text, **options), text


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_is_cut_anywhere_leaves_no_markup(family):
    text = FAMILIES[family].write([("f", {"text": "abc", "count": 12}), ("f", {})])
    whole = read(family, text)[2]
    for end in range(len(text)):
        _, content, made, _ = read(family, text[:end], finish="length")
        assert content == ""
        assert all(
            name == "f" and full.startswith(part)
            for (name, part), (_, full) in zip(made, whole, strict=False)
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_stream_and_nothing_is_read_twice(family):
    """An unfinished call, with many arguments and a long one: the scanner never holds more than a marker."""
    arguments = {f"key{place}": place for place in range(22)} | {"text": "word " * 400 + "END"}
    text = FAMILIES[family].write([("f", arguments)]).partition("END")[0]
    reader = Reader(None, Dialect.of(None, None, FAMILIES[family].template).calls, read_tools(TOOLS))
    sent = ""
    for at in range(0, len(text), 4):
        sent += "".join(piece.text for piece in reader.read(text[at : at + 4]) if piece.kind == "arguments")
        assert len(reader._scan._text) < 32
    assert sent == json.dumps(arguments).partition("END")[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_without_parallel_calls_only_the_first_is_kept(family):
    text = FAMILIES[family].write([("f", {"count": 1}), ("get.it", {"count": 2})])
    assert read(family, text, parallel=False) == ("", "", [["f", '{"count": 1}']], True)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "text",
    [
        " Plain, with spaces. \n",
        "Write <tool_call> or [TOOL_CALLS] to call. <function= too",
        '{"name": "Ada", "age": 36}',
        '{"answer": {"name": "f"}}',
        "Ends in <tool_",
        "<tool_call>{broken}</tool_call>",
        "A tag like <function=main> opens it.",
    ],
)
def test_text_that_is_no_call_is_kept(family, text):
    assert read(family, list(text), reasoning=THINK) == ("", text, [], False)


@pytest.mark.parametrize(
    ("family", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', {"a": 1}),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', {"a": 1}),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1}}', {"a": 1}),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1}}}\n</tool_call>', {"a": 1}),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1}\n</tool_call>', {"a": 1}),
        ("hermes", '<tool_call>{"name": "f", "arguments": null}</tool_call>', {}),
        ("hermes", '<tool_call>{"name": "f"}</tool_call>', {}),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}', {"a": 1}),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}', {"a": 1}),
        ("mistral", '[TOOL_CALLS]f{"a": 1}', {"a": 1}),
        ("qwen3_coder", "<function=f><parameter=a>1</parameter> <parameter=b>2</parameter></function>", AB),
        ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "a1b2c3d4e"}]', {"a": 1}),
        ("qwen3_coder", "<function=f>\n<parameter=count>\nmany\n</parameter></function>", {"count": "many"}),
        (
            "qwen3_coder",
            "<function=f><parameter=a>1\n<parameter=text>\n x\n\n</function>",
            {"a": 1, "text": " x\n"},
        ),
    ],
)
def test_the_ways_in_which_models_stray(family, text, arguments):
    _, content, [(name, given)], called = read(family, list(text))
    assert (content, name, json.loads(given), called) == ("", "f", arguments, True)


@pytest.mark.parametrize(
    ("family", "text", "content"),
    [
        ("hermes", '<tool_call>{"name": "f"}\n{"name": "get.it"}</tool_call>', ""),
        ("hermes", 'One<tool_call>{"name": "f"} and<tool_call>{"name": "get.it"}} two', "One\nand\ntwo"),
        ("mistral", "[TOOL_CALLS]f[ARGS][TOOL_CALLS]get.it[ARGS]{}Done.", "Done."),
    ],
)
def test_a_call_that_strays_swallows_nothing_after_it(family, text, content):
    assert read(family, list(text)) == ("", content, [["f", "{}"], ["get.it", "{}"]], True)


def test_a_strict_tool_is_called_only_where_its_grammar_held():
    tools = read_tools([{"function": {"name": "f", "strict": True}}])
    reader = Reader(None, Dialect.of("qwen3_coder", None, "").calls, tools)
    text = "<function=f><parameter=a>1</parameter></function>"
    assert reader.read(text, "stop") == [("content", text)]


def test_a_stop_inside_a_call_leaves_it_incomplete():
    for stop in ("END", 7):
        assert not read("hermes", '<tool_call>{"name": "f", "arguments": {"a', stop=stop)[3]
    assert read("hermes", '<tool_call>{"name": "f", "arguments": {}}\n', stop="</tool_call>")[3]


@pytest.mark.parametrize(
    ("prompt", "begun", "text", "expected"),
    [
        ("assistant\n", "", "\n<think>\nhm\n</think>\n\nYes", ("hm", "Yes")),
        ("assistant\n", "", "Say <think>", ("", "Say <think>")),
        ("assistant\n", "", "<think>never closed ", ("never closed", "")),
        ("assistant\n<think>\n", "", "hm</think>Yes </think>", ("hm", "Yes </think>")),
        ("assistant\n<think>\n", "", "<think>hm</think>Yes", ("hm", "Yes")),
        ("assistant\n<think>\n\n</think>\n\n", "", "<think>Yes", ("", "<think>Yes")),
        ("user: <think> is a tag\nassistant\n", "", "Yes", ("", "Yes")),
        ("assistant\n<think>So", "<think>So", " on</think>Yes", ("on", "Yes")),
    ],
)
def test_reasoning_follows_from_the_prompt(prompt, begun, text, expected):
    assert read("hermes", list(text), reasoning=THINK.after(prompt, begun))[:2] == expected
