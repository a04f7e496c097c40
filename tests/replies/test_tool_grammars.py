"""Whatever the grammar for a request's tools allows is read back as valid calls."""

import json
import random

import jsonschema
import numpy as np
import pytest
from dialects import CLOCK, FAMILIES, WEATHER

from yoke.frontend.grammars import Grammars
from yoke.frontend.replies.dialect import Dialect
from yoke.frontend.replies.grammar import constrain
from yoke.frontend.replies.reader import Reader
from yoke.frontend.replies.tools import MAX_TOOLS, read_tools
from yoke.frontend.structured import StructuredOutputsParams
from yoke.frontend.tokenizer import Tokenizer, load_pretrained

SHORT = {"type": "string", "maxLength": 3}
NOTE = {
    "properties": {
        "text": {"type": "string"},
        "zip": {"type": "string", "pattern": "^[0-9]{4}$"},
        "maybe": {"anyOf": [SHORT, {"type": "null"}]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["text", "zip"],
}
LINKED = {"properties": {"to": {"$ref": "#/$defs/to"}}, "required": ["to"], "$defs": {"to": SHORT}}
FUNCTIONS = [WEATHER, CLOCK, {"name": "note", "parameters": NOTE}, {"name": "link", "parameters": LINKED}]
TOOLS = [{"function": function} for function in FUNCTIONS]


@pytest.fixture(scope="module")
def vocabulary(reciter):
    pretrained = load_pretrained(reciter)
    tokenizer = Tokenizer(pretrained)
    return tokenizer, Grammars(tokenizer, len(pretrained), frozenset([pretrained.eos_token_id]))


def start(vocabulary, family, tools, answer=None):
    tokenizer, grammars = vocabulary
    calls = Dialect.of(None, None, FAMILIES[family].template).calls
    matcher = grammars.matcher(constrain(calls, tools, answer, tokenizer)).deep_copy()
    return matcher, Reader(None, calls, tools)


def allows(vocabulary, family, tools, text, answer=None):
    matcher, _ = start(vocabulary, family, tools, answer)
    tokens = vocabulary[0].encode(text, add_special_tokens=False)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "note"}}])
def test_random_walks_are_valid_calls(vocabulary, family, choice):
    rng, tokenizer = random.Random(0), vocabulary[0]
    schemas = {function["name"]: function.get("parameters", {"maxProperties": 0}) for function in FUNCTIONS}
    closing = b"\n</parameter>\n"
    seen = set()
    for _ in range(12):
        matcher, reader = start(vocabulary, family, read_tools(TOOLS, choice))
        data = b""
        while not matcher.is_stopped():
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            allowed = np.flatnonzero(mask).tolist()
            # Chance alone would never end a free string.
            done = max(at for at in range(len(closing)) if data.endswith(closing[:at]))
            ends = (b"<|im_end|>", closing[done : done + 1], b'"')
            ending = [token for end in ends for token in allowed if tokenizer.token_bytes(token) == end]
            token = ending[0] if ending and rng.random() < 0.85 else rng.choice(allowed)
            assert matcher.consume_token(token) and len(data) < 20_000, data
            data += tokenizer.token_bytes(token)
        pieces = reader.read(data.decode().removesuffix("<|im_end|>"), "stop")
        assert pieces and [piece.kind for piece in pieces] == ["call", "arguments"] * (len(pieces) // 2), data
        assert choice == "required" or len(pieces) == 2
        for (_, name), (_, arguments) in zip(pieces[::2], pieces[1::2], strict=True):
            jsonschema.validate(json.loads(arguments), schemas[name])
            seen.add(name)
    assert len(seen) > 2 if choice == "required" else seen == {"note"}


@pytest.mark.parametrize("family", FAMILIES)
def test_strict_tools_leave_text_free_and_hold_calls_to_their_schema(vocabulary, family):
    tools = read_tools([{"function": WEATHER | {"strict": True}}])
    good, bad = (
        FAMILIES[family].write([("weather", {"city": city, "days": 1})]) for city in ("Oslo", "Rome")
    )
    assert allows(vocabulary, family, tools, "Just text.") and allows(vocabulary, family, tools, good)
    assert not allows(vocabulary, family, tools, bad)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("llama3_json", '<|python_tag|>{"name": "clock", "parameters": {}}'),
        ("mistral-array", '[TOOL_CALLS] [{"name": "clock", "arguments": {}}]'),
    ],
)
def test_a_strict_call_may_begin_as_its_models_begin_one(vocabulary, family, text):
    assert allows(vocabulary, family, read_tools([{"function": CLOCK | {"strict": True}}]), text)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_required_call_may_hold_markup_in_a_string(vocabulary, family):
    tools = read_tools(
        [{"function": {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}}], "required"
    )
    text = FAMILIES[family].write(
        [("f", {"a": "<p>\n <parameter>é</parameter>\n</p></tool_call></parameter>"})]
    )
    assert allows(vocabulary, family, tools, text)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_in_json_may_be_a_call_instead(vocabulary, family):
    call = FAMILIES[family].write([("weather", {"city": "Oslo", "days": 1})])
    for schema in ({"properties": {"name": SHORT}}, {"type": "object"}):
        answer = StructuredOutputsParams(json=schema)
        for text in ('{"name": "web"}', '{"name":"Ada"}', "{}", call):
            assert allows(vocabulary, family, read_tools(TOOLS), text, answer), text
        assert not allows(vocabulary, family, read_tools(TOOLS), "Just text.", answer)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_of_the_most_tools_can_be_required(vocabulary, family):
    tools = read_tools([{"function": {"name": f"f{place}"}} for place in range(MAX_TOOLS)], "required")
    assert allows(vocabulary, family, tools, FAMILIES[family].write([("f102", {})]))
