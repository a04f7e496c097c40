"""What each kind of constraint lets through, token by token, without a model."""

import json
import threading
import time

import numpy as np
import psutil
import pydantic
import pytest
from folders import SMOL, folder_of
from tokenizers.normalizers import NFC
from transformers import LlamaTokenizer

from yoke import RequestError, StructuredOutputsParams
from yoke.frontend import grammar_trial, lark, limits
from yoke.frontend.grammars import Grammars
from yoke.frontend.structured import from_fields
from yoke.frontend.tokenizer import Tokenizer, load_pretrained

EOS, VOCAB = [0, 2], 49216  # more than the tokenizer has
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TAG = {
    "structures": [
        {"begin": "<call=a>", "schema": CITY, "end": "</call>"},
        {"begin": "<call=b>", "schema": {"type": "integer"}, "end": "</call>"},
        {"begin": "<|im_start|>c", "schema": {"type": "null"}, "end": ""},
    ],
    "triggers": ["<call", "<|im_start|>"],
}
GBNF = """\ufeff
    # A sum\r
    root ::= term ("+" term)*\r
    term ::= [0-9]+ | "(" root ")"\r
"""


class Pet(pydantic.BaseModel):
    age: int = pydantic.Field(ge=0, le=30)
    friend: "Pet | None" = None


@pytest.fixture(scope="module")
def words():
    """SmolLM2's tokenizer, with plain added tokens and a normalizer as Qwen's has them."""
    pretrained = load_pretrained(folder_of(SMOL))
    pretrained.add_tokens(["<think>", "</think>"])
    pretrained.backend_tokenizer.normalizer = NFC()
    return Tokenizer(pretrained)


@pytest.fixture(scope="module")
def grammars(words):
    return Grammars(words, VOCAB, frozenset([*EOS, VOCAB]))


@pytest.fixture
def accepts(grammars, words):
    def accepts(text, start=None, end=None, **shape):
        matcher = grammars.matcher(StructuredOutputsParams(**shape), start, end).deep_copy()
        tokens = words.encode(text, False)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return accepts


def allowed(matcher):
    return np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0].tolist()


@pytest.mark.parametrize(
    ("shape", "good", "bad"),
    [
        (
            {"json": CITY},
            ['{"city":"Köln"}', '{\n    "city": "a"\n}'],
            ["{}", '{"city":"","b":1}', '{"city": 1}'],
        ),
        ({"json": CITY}, [], ['{"city":  "a"}', '{\n\n"city":"a"}', "{\n" + " " * 33 + '"city":"a"}']),
        ({"json": "\ufeff" + json.dumps(CITY)}, ['{"city":""}'], ['{"city":""} ']),
        ({"json": Pet}, ['{"age":3,"friend":{"age":0}}'], ['{"age":31}']),
        ({"json": CITY, "disable_any_whitespace": True}, ['{"city":""}'], ['{"city": ""}']),
        ({"json": CITY, "whitespace_pattern": "\t"}, ['{"city":\t""}'], ['{"city": ""}']),
        (
            {"json": {"items": CITY | {"minProperties": 1}}, "disable_additional_properties": True},
            ['[{"city":""}]'],
            ['[{"city":"","b":1}]'],
        ),
        ({"json": CITY, "disable_additional_properties": False}, ['{"city":"","b":1}'], []),
        ({"json": CITY | {"additionalProperties": {"type": "null"}}}, ['{"city":"","b":null}'], []),
        ({"json": CITY | {"additionalProperties": True}}, ['{"city":"","b":[]}'], []),
        (
            {"json": CITY | {"patternProperties": {"^x": {"type": "null"}}}},
            ['{"city":"","x1":null}'],
            ['{"city":"","x1":1}', '{"city":"","b":null}'],
        ),
        ({"json": CITY | {"minProperties": 2}}, ['{"city":"","b":1}'], ['{"city":""}']),
        ({"json": CITY | {"required": [], "minProperties": 1}}, ['{"city":""}'], ["{}"]),
        ({"json": CITY | {"const": {"city": "", "b": 1}}}, ['{"city":"","b":1}'], ['{"city":""}']),
        ({"json": CITY | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}}, ['{"city":"","b":1}'], []),
        ({"json": {"$ref": "#/$defs/a", "$defs": {"a": CITY}, "properties": {"b": {}}}}, ['{"city":""}'], []),
        ({"json": CITY | {"required": ["b"]}}, ['{"city":"","b":1}'], []),
        ({"json": {"allOf": [CITY, {"properties": {"b": {}}}]}}, ['{"city":"","b":1}'], []),
        (
            {"json": {"properties": {"properties": {"const": {"properties": 1}}}}},
            ['{"properties":{"properties":1}}'],
            ['{"a":1}'],
        ),
        ({"json": {"propertyNames": {"type": "string"}}}, ['{"a":1}'], []),
        ({"json": {"type": "integer", "minimum": -(2**63), "maximum": 2**64 - 1}}, ["-7"], ["1" + "0" * 20]),
        ({"json": {"type": "number", "exclusiveMinimum": 0, "maximum": 3.4e38}}, ["0.5", "12"], ["-1"]),
        ({"json_object": True}, ["{}", '{"a": [null]}'], ["[]", "1"]),
        ({"regex": r"^\d+/\w\n?$"}, ["12/é", "1/a\n"], ["1/", "a/a"]),
        ({"regex": r"\d[\d.-]"}, ["1.", "12"], ["\uff11.", "1\uff11"]),
        ({"json": {"type": "string", "pattern": r"^\d$"}}, ['"1"'], ['"\uff11"']),
        ({"regex": "a\nb"}, ["a\nb"], ["ab"]),
        ({"regex": ""}, [""], ["a"]),
        (
            {"choice": ["yes", "yes!", 'a"\\\n\x7f🦩', ".*", ""]},
            ["yes", "yes!", 'a"\\\n\x7f🦩', ""],
            ["ye", "no"],
        ),
        ({"choice": [f"label {n}" for n in range(5000)]}, ["label 4999"], ["label 5000"]),
        ({"grammar": GBNF}, ["1+(2+3)"], ["1+", "(1"]),
        (
            {"grammar": '\r\n  ?start: "(" start ")" | NUMBER\r\n  %import common.NUMBER\r\n'},
            ["((1.5))"],
            ["(1"],
        ),
        ({"grammar": 'start: <|im_start|> %json {"type": "null"}'}, ["<|im_start|>null"], ["null"]),
        (
            {"structural_tag": TAG},
            ["", "a < b", 'So <call=a>{"city": "x"}</call>, <call=b>1</call>.', "a<|im_start|>cnull b"],
            ["<call=c>", "<call=b>x</call>", "<call=b>1", "<|im_start|>x"],
        ),
    ],
)
def test_a_constraint_takes_its_texts_and_no_others(accepts, shape, good, bad):
    assert [text for text in good + bad if accepts(text, **shape)] == good


@pytest.mark.parametrize(
    ("start", "end"), [("<think>", "</think>"), ("[a]", "[/a]"), ("<|im_start|>", "<repo_name>")]
)
def test_reasoning_is_free_until_its_marker(accepts, start, end):
    answer = '{"city": "a"}'
    texts = [
        answer,
        f"hm\n{end}\n\n{answer}",
        f"{start}hm{end}{answer}",
        f"{start}{end}no{end}{answer}",
        "hm",
    ]
    assert [accepts(text, start, end, json=CITY) for text in texts] == [True, False, True, False, False]
    assert [accepts(text, None, end, json=CITY) for text in texts[:2]] == [False, True]
    assert accepts(f"{start}a\nb{end}c", start, end, regex=".*")


@pytest.mark.parametrize("text", ["a<think>b", "x<|im_end|>y", "Cafe\u0301 au lait", " two  words", "🦩你"])
def test_fixed_text_comes_out_exactly_and_then_only_eos(grammars, words, text):
    matcher, tokens = grammars.matcher(StructuredOutputsParams(choice=[text])).deep_copy(), []
    while (options := allowed(matcher)) != EOS:
        assert matcher.consume_token(options[-1])
        tokens.append(options[-1])
    assert b"".join(map(words.spelling(True), tokens)).decode() == text
    assert not matcher.is_error()


def test_fixed_text_has_its_usual_tokens(grammars, words):
    text = "Tokenization is unsurprisingly ambiguous."
    forced = grammars.matcher(StructuredOutputsParams(choice=[text])).deep_copy().compute_ff_tokens()
    assert forced == words.encode(text, False)


def test_a_tokenizer_that_puts_a_space_first_adds_none_to_fixed_text():
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab", "bb"]
    merges = [("b", "b"), ("▁", "a"), ("a", "b")]
    ids = {piece: token for token, piece in enumerate(pieces)}
    pretrained = LlamaTokenizer(vocab=ids, merges=merges, unk_token="</s>", bos_token="</s>")
    words = Tokenizer(pretrained)
    matcher = Grammars(words, len(pieces), frozenset([0])).matcher(StructuredOutputsParams(choice=["abb aé"]))
    assert words.pieces(matcher.deep_copy().compute_ff_tokens()) == ["a", "bb", "▁a", "<0xC3>", "<0xA9>"]


def test_free_text_has_no_special_or_padding_tokens(grammars, words):
    options = set(allowed(grammars.matcher(StructuredOutputsParams(regex="(?s).+")).deep_copy()))
    assert len(options) > 48_000
    assert not options & {*words.special, *range(49154, VOCAB)}


def test_a_model_may_have_fewer_tokens_than_its_tokenizer(words):
    matcher = Grammars(words, 300, frozenset(EOS)).matcher(StructuredOutputsParams(regex="Hello")).deep_copy()
    assert words.decode(tokens := matcher.compute_ff_tokens()) == "Hello"
    assert max(tokens) < 300


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"json": "{"}, "not valid JSON"),
        ({"json": [1]}, "must be an object"),
        ({"json": {"const": float("nan")}}, "malformed"),
        ({"json": {"const": "\ud800"}}, "surrogate"),
        ({"json": {"type": "strin"}}, "strin"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"oneOf": [{"type": "number"}, {"type": "integer"}]}}, "oneOf"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json": {"oneOf": [CITY, {"type": "object", "properties": {"b": {}}}]}}, "oneOf"),
        ({"json": {"$ref": "#"}}, "No text"),
        ({"json": {"description": "a" * limits.MAX_GRAMMAR_LENGTH}}, "limit"),
        ({"json": CITY, "whitespace_pattern": "("}, "regex"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"regex": "a?" * 4097}, "4097 times"),
        ({"json": {"pattern": "a*" * 4097}}, "4097 times"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a|b | (c"}, "unclosed group"),
        ({"grammar": 'start: "a" missing'}, "missing"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": 'root ::= "a"\n' * 513}, "limits"),
        ({"grammar": ""}, "start"),
        ({"structural_tag": {"format": {}}}, "structures"),
        ({"structural_tag": TAG | {"triggers": ["<x"]}}, "none of the triggers"),
    ],
)
def test_a_constraint_that_cannot_be_kept_is_refused(grammars, shape, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        grammars.matcher(StructuredOutputsParams(**shape))
    assert "%json" not in str(caught.value)
    assert caught.value.param == "structured_outputs"


def test_a_lenient_schema_keeps_what_can_be_enforced(accepts):
    grammar = f"start: {lark.json({'type': 'array', 'uniqueItems': True}, lenient=True)}"
    assert [accepts(text, grammar=grammar) for text in ("[1,1]", "{}")] == [True, False]


def test_a_long_chain_of_rules_neither_kills_the_process_nor_holds_the_gil(grammars):
    def chain(length):
        rules = "".join(f'r{n}: ((("a" r{n + 1})?)?)?\n' for n in range(length))
        return StructuredOutputsParams(grammar=f'start: r0\n{rules}r{length}: "b"')

    with pytest.raises(RequestError, match="too hard"):
        grammars.matcher(chain(16000))
    shape, done = chain(3000), []
    thread = threading.Thread(target=lambda: done.append(grammars.matcher(shape)))
    thread.start()
    turns = 0
    while thread.is_alive():
        time.sleep(0.001)
        turns += 1
    assert done[0].is_accepting()
    assert turns > 10
    assert grammars.matcher(shape) is done[0]


def test_a_grammar_that_would_take_gigabytes_is_refused_and_the_next_compiles(grammars):
    parts = " ".join(["/" + "a?" * 4000 + "/"] * 16)
    with pytest.raises(RequestError, match="too hard"):
        grammars.matcher(StructuredOutputsParams(grammar=f"start: <|im_start|> LONG\nLONG: {parts}"))
    assert grammars.matcher(StructuredOutputsParams(regex="(after)?")).is_accepting()

    trials = [child for child in psutil.Process().children() if grammar_trial.__file__ in child.cmdline()]
    grammars.close()
    assert not all(child.is_running() for child in trials)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"response_format": {"type": "text"}, "structured_outputs": {}}, None),
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}, {"json": {}}),
        ({"response_format": {"type": "json_object"}, "guided_json": CITY}, {"json": CITY}),
        ({"guided_json": CITY, "guided_whitespace_pattern": " "}, {"json": CITY, "whitespace_pattern": " "}),
        ({"structured_outputs": {"regex": "a", "json": None, "backend": "outlines"}}, {"regex": "a"}),
        ({"guided_grammar": GBNF}, {"grammar": GBNF}),
    ],
)
def test_each_field_of_a_request_gives_its_constraint(body, expected):
    assert from_fields(body) == (expected and StructuredOutputsParams(**expected))


@pytest.mark.parametrize(
    "body",
    [
        {"response_format": "json"},
        {"response_format": {"type": "xml"}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
        {"guided_regex": "a", "structured_outputs": {"regex": "b"}},
        {"guided_choice": []},
        {"guided_choice": [1]},
        {"guided_regex": "("},
    ],
)
def test_an_error_names_the_field_that_was_sent(grammars, body):
    with pytest.raises(RequestError) as caught:
        grammars.matcher(StructuredOutputsParams.read(from_fields(body)))
    assert caught.value.param == next(iter(body))
