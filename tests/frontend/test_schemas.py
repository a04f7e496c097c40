"""Random schemas and patterns, against jsonschema and `re`, over a vocabulary of bytes."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest

from yoke import RequestError, StructuredOutputsParams
from yoke.frontend.grammars import Grammars
from yoke.frontend.tokenizer import Tokenizer, load_pretrained

ROUNDS, EOS = 60, 256
KEYS = ["a", "b", "xé", "properties", '"']
LEAVES = [True, {"type": "null"}, {"type": "boolean"}, {"enum": [1, "a"]}, {"type": "string", "maxLength": 2}]


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    return Tokenizer(load_pretrained(tmp_path_factory.mktemp("empty"), optional=True))


@pytest.fixture(scope="module")
def grammars(words):
    return Grammars(words, EOS + 1, frozenset([EOS]))


def walk(rng, words, matcher):
    """A text that the grammar allows. Closing marks are favoured, so that it ends."""
    matcher, data, closing = matcher.deep_copy(), b"", {EOS, *words.encode('"}],:', False)}
    while not matcher.is_stopped():
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0].tolist()
        token = rng.choice((rng.random() < 0.6 and sorted(closing.intersection(allowed))) or allowed)
        assert matcher.consume_token(token), matcher.get_error()
        data += words.token_bytes(token)
    return data.decode()


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1) if depth and rng.random() < 0.6 else rng.choice(LEAVES)

    def joined():
        return [random_schema(rng, max(depth - 1, 0)) for _ in range(rng.randint(1, 2))]

    keywords = {
        "required": lambda: rng.sample(KEYS, rng.randrange(3)),
        "additionalProperties": lambda: rng.choice([False, *LEAVES]),
        "patternProperties": lambda: {"^y": inner()},
        "minProperties": lambda: 1,
        "maxProperties": lambda: rng.randint(1, 3),
    } | dict.fromkeys(("allOf", "anyOf", "oneOf") if depth else (), joined)
    chosen = rng.sample(list(keywords), rng.choice([0, 1, 1, 2]))
    properties = {key: inner() for key in rng.sample(KEYS, rng.randrange(3))}
    return {"type": "object", "properties": properties} | {name: keywords[name]() for name in chosen}


def test_closing_objects_refuses_no_schema_and_lets_no_invalid_reply_through(words, grammars):
    def compiled(schema, closed):
        try:
            return grammars.matcher(
                StructuredOutputsParams(json=schema, disable_additional_properties=closed)
            )
        except RequestError:
            return None

    rng, kept = random.Random(0), 0
    for _ in range(ROUNDS):
        schema = random_schema(rng, 2)
        if matcher := compiled(schema, None):
            jsonschema.Draft202012Validator(schema).validate(json.loads(walk(rng, words, matcher)))
            kept += 1
        else:
            assert not compiled(schema, False), schema
    assert kept > ROUNDS / 3


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_pattern_or_a_choice_is_kept_to_or_refused(words, grammars):
    rng, kept = random.Random(0), 0
    parts = [*"ab/|()?\\\"' #é🦩\n\r\t\0\x7f\u2028", r"\d", r"\/", r"\\", "[/a]", "{2}", "//"]
    for _ in range(ROUNDS):
        text = "".join(rng.choices(parts, k=rng.randrange(7)))
        assert walk(rng, words, grammars.matcher(StructuredOutputsParams(choice=[text]))) == text
        try:
            matcher = grammars.matcher(StructuredOutputsParams(regex=text))
            pattern = re.compile(text, re.ASCII)
        except (RequestError, re.error):
            continue
        assert pattern.fullmatch(walk(rng, words, matcher)), text
        kept += 1
    assert kept > ROUNDS / 3
