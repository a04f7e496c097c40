"""Constraints on a model with random weights, which keeps to nothing of its own accord."""

import json
import re
from typing import Literal

import checkpoints
import jsonschema
import pydantic
import pytest
from folders import SMOL, folder_of

from yoke import LLM, RequestError, SamplingParams
from yoke.sampling_params import GuidedDecodingParams, StructuredOutputsParams

EOS, VOCAB = [0, 2], 49216  # more than the tokenizer has
HELLO = [{"role": "user", "content": "Hello"}]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    name: str = pydantic.Field(max_length=6)


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


WORD = {"type": "string", "minLength": 1, "maxLength": 12}
SMALL = {"type": "integer", "minimum": -40, "exclusiveMaximum": 1000, "multipleOf": 4}
SCHEMAS = [
    record(name=WORD, age=SMALL, member={"type": "boolean"}),
    record(["a", "c"], a=WORD, b={"type": ["null", "boolean"]}, c=SMALL),
    record(**{'é "quoted"\n': {"enum": ["🦩", 1.5, None, [1, {"a": 2}]]}, "": {"const": "<|im_end|>"}}),
    {"type": "array", "items": record(x=SMALL, tag=WORD), "minItems": 1, "maxItems": 3},
    {"type": "array", "prefixItems": [WORD, SMALL], "items": False, "minItems": 2},
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    record(code={"type": "string", "pattern": r"^[A-Z]{2}-\d{3}(\.[a-c])?$"}),
    {"anyOf": [WORD, record(n=SMALL), {"allOf": [SMALL, {"minimum": 500}]}]},
    {
        "$defs": {"n": record(["next"], v=SMALL, next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/n"}]})},
        "$ref": "#/$defs/n",
    },
    record(home=Home.model_json_schema()["$defs"]["Dog"], cat=Cat.model_json_schema()),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = checkpoints.llama(
        32, 2, 1, 16, 32, layers=1, vocab_size=VOCAB, eos_token_id=EOS, tie_word_embeddings=True
    )
    return checkpoints.save(tmp_path_factory.mktemp("random"), config)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, tokenizer=str(folder_of(SMOL))) as llm:
        yield llm


@pytest.fixture
def sample(llm):
    def sample(shape=None, prompt="Hello", **options):
        params = SamplingParams(**{"seed": 0, "max_tokens": 100, "structured_outputs": shape} | options)
        return llm.generate(prompt, params, use_tqdm=False)[0].outputs

    return sample


def test_200_sampled_replies_all_validate(llm):
    params = [
        SamplingParams(
            n=20, seed=seed, max_tokens=500, structured_outputs=StructuredOutputsParams(json=schema)
        )
        for seed, schema in enumerate(SCHEMAS)
    ]
    results = llm.chat([HELLO] * len(SCHEMAS), params, use_tqdm=False)
    for schema, result in zip(SCHEMAS, results, strict=True):
        assert len({output.text for output in result.outputs}) > 10
        for output in result.outputs:
            assert (output.finish_reason, output.stop_reason) == ("stop", None)
            jsonschema.validate(json.loads(output.text), schema, format_checker=jsonschema.FormatChecker())


def test_a_pydantic_class_and_the_older_spelling(sample):
    for output in sample(n=4, guided_decoding=GuidedDecodingParams(json=Home, backend="outlines")):
        Home.model_validate_json(output.text)


def test_a_grammar_outranks_the_other_settings(sample, llm):
    [x, z] = llm.get_tokenizer().convert_tokens_to_ids(["x", "z"])
    for options in ({"ignore_eos": True}, {"min_tokens": 50}, {"logit_bias": {z: 100, 0: -100, 2: -100}}):
        outputs = sample({"choice": ["yes", "no"]}, n=8, **options)
        assert {(output.text, output.finish_reason) for output in outputs} == {
            ("yes", "stop"),
            ("no", "stop"),
        }
    [long] = sample({"regex": "x+"}, min_tokens=5, logit_bias={2: 100})
    assert len(long.token_ids) == 6
    [cut] = sample({"regex": "ax+b"}, stop_token_ids=[x], logit_bias={x: 100}, allowed_token_ids=[x, x - 23])
    assert (cut.text, cut.stop_reason) == ("a", x)


def test_allowed_tokens_and_bad_words(sample, llm):
    words = llm.get_tokenizer().encode(" hot dog cat")
    for output in sample(n=4, allowed_token_ids=words, bad_words=["hot dog", "cat"], max_tokens=30):
        assert re.fullmatch("( dog)*( hot)+", output.text)
    [free] = sample(allowed_token_ids=words)
    assert set(free.token_ids) == set(words)
    assert " hot dog" in free.text


def test_masks_that_leave_no_token_midway_are_the_requests_fault(sample, llm):
    with pytest.raises(RequestError, match="No token can come next"):
        sample({"regex": "a?a?[0-9]"}, allowed_token_ids=llm.get_tokenizer().encode("a"))
