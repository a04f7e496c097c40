import math

import msgspec
import numpy as np
import pytest
from folders import SMOL, folder_of, variant, windows_file

from yoke import RequestError, SamplingParams, StartError
from yoke.frontend.defaults import Defaults, read_defaults
from yoke.frontend.validator import Validator

VOCAB, CONTEXT = 49152, 100


@pytest.fixture
def validate(tokenizer):
    validator = Validator(tokenizer, Defaults({}, 50, frozenset([2, 7, VOCAB])), VOCAB, CONTEXT, 20)
    return lambda prompt="Hi", **params: validator.requests([prompt], SamplingParams(**params))[0]


BAD = {
    "temperature": [-1, 2.5, math.nan, math.inf, "1", True, 10**400],
    "top_p": [-0.1, 1.1, math.nan],
    "top_k": [-2, 0.01, True],
    "min_p": [2],
    "presence_penalty": [3],
    "frequency_penalty": [-math.inf],
    "repetition_penalty": [0, 1e-300, 1e300],
    "n": [0, 10**7],
    "seed": [1.5, "7"],
    "max_tokens": [-1, 0, 2.0],
    "min_tokens": [-1, 17],
    "logprobs": [-1, 21, True],
    "prompt_logprobs": [21],
    "stop": ["", [1], ["a"] * 65, "a" * 1025, "\ud800", 5],
    "stop_token_ids": [[-1], [VOCAB], [True], "12", [[1]]],
    "logit_bias": [{-1: 1}, {VOCAB: 1}, {"a": 1}, {1: math.nan}, {1: 10**400}, {1.5: 1}, [1]],
    "ignore_eos": ["yes"],
    "bad_words": ["a", [""], [" "], [1], ["a" * 129], ["a"] * 1025],
    "allowed_token_ids": [[], [-1], [VOCAB], [True], 5],
    "truncate_prompt_tokens": [0, -2, 1.5, -1.0, True],
    "structured_outputs": ["{}", {"regex": "a", "choice": ["a"]}, {"schema": {}}, {"json_object": False}],
    "prompt": ["", [], [-1], [VOCAB], [2**64], [1.0], [True], "\ud800", b"ab", None, {}, [1] * CONTEXT],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_is_refused_by_name(validate, name):
    for value in BAD[name]:
        with pytest.raises(RequestError, match=name) as caught:
            validate(**{name: value})
        assert caught.value.param == name


def test_a_field_assigned_later_is_checked_too(tokenizer):
    params = SamplingParams()
    params.temperature = math.nan
    with pytest.raises(RequestError, match="temperature"):
        Validator(tokenizer, Defaults({}, None, frozenset()), VOCAB, CONTEXT, 20).requests(["Hi"], params)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"seed": -1}, {"seed": 2**64 - 1}),
        ({"seed": 2**70 + 3}, {"seed": 3}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_k": 10**30}, {"top_k": 0}),
        ({"temperature": 1e-300}, {"temperature": 0}),
        ({"top_p": 0}, {"temperature": 0, "top_p": 1}),
        ({"logit_bias": {"5": 1e300, 6: -3}}, {"logit_bias": {5: 100, 6: -3}}),
        ({"max_tokens": 10**30, "min_tokens": 10**29}, {"min_tokens": CONTEXT}),
        ({"stop_token_ids": [9]}, {"stop_tokens": {2, 7, 9}}),
        ({"stop_token_ids": [9], "ignore_eos": True}, {"stop_tokens": {9}}),
    ],
)
def test_extreme_values_reach_the_core_in_range(validate, params, expected):
    sampler = validate(**params).sampler
    assert {name: getattr(sampler, name) for name in expected} == expected


def test_numpy_values_become_plain_ones(validate):
    request = validate(
        np.arange(3), temperature=np.float32(0.5), top_k=np.int64(3), stop_token_ids=np.arange(2)
    )
    assert msgspec.json.encode(request.tokens) == b"[0,1,2]"
    assert msgspec.to_builtins(request.sampler)["temperature"] == 0.5


def test_max_tokens_is_cut_to_the_context_and_the_cap(validate):
    assert validate([1] * 99, max_tokens=1000).max_tokens == 1
    assert validate([1], max_tokens=None).max_tokens == 50
    assert validate([1] * 100, max_tokens=0, prompt_logprobs=0).max_tokens == 0


def test_a_huge_text_is_refused_by_its_length(validate):
    with pytest.raises(RequestError, match=r"maximum context length is 100 .* at least \d+ tokens"):
        validate("word " * 10**6)


def test_a_text_that_is_only_counted_has_a_limit_too(tokenizer):
    validator = Validator(tokenizer, Defaults({}, None, frozenset()), VOCAB, CONTEXT, 20)
    assert len(validator.tokenize(" word" * 1000, False)) == 1000
    with pytest.raises(RequestError, match="the limit is 4194304"):
        validator.tokenize(" word" * 10**6, False)


def test_truncation_keeps_the_last_tokens(validate, tokenizer):
    text = " ".join(map(str, range(20_000)))
    tokens = tokenizer.encode(text, True)
    assert validate(text, truncate_prompt_tokens=7).tokens == tokens[-7:]
    assert validate(tokens, truncate_prompt_tokens=-1, max_tokens=30).tokens == tokens[-70:]
    assert validate(text, truncate_prompt_tokens=-1, max_tokens=None).tokens == tokens[-99:]
    assert validate(text, truncate_prompt_tokens=7).text is None  # an echo must not repeat what was cut
    assert validate("Hi", truncate_prompt_tokens=7).text == "Hi"
    with pytest.raises(RequestError, match="maximum context length"):
        validate(text, truncate_prompt_tokens=CONTEXT)
    with pytest.raises(RequestError, match="no room"):
        validate(text, truncate_prompt_tokens=-1, max_tokens=CONTEXT)


def test_a_bad_word_is_banned_with_and_without_a_space_before_it(validate, tokenizer):
    words = validate(bad_words=["cat", " hot dog"]).sampler.bad_words
    assert sorted(tokenizer.decode(list(word)) for word in words) == [" cat", " hot dog", "cat", "hot dog"]


def test_settings_that_leave_no_first_token_are_refused(validate, tokenizer):
    with pytest.raises(RequestError, match="bans every one"):
        validate(allowed_token_ids=tokenizer.encode(" cat", False), bad_words=["cat"])
    with pytest.raises(RequestError, match="min_tokens cannot be reached"):
        validate(allowed_token_ids=[2, 7], min_tokens=1)


def test_generation_config_gives_defaults_and_eos_ids(tmp_path):
    text = (
        '{\n"temperature": 0.6, "top_k": 20, "top_p": null,\n"max_new_tokens": 9, "eos_token_id": [5, 6]}\n'
    )
    folder = variant(tmp_path, SMOL, {"generation_config.json": windows_file(text)})
    sampling, eos = {"temperature": 0.6, "top_k": 20, "max_tokens": 9}, {2, 5, 6}
    assert read_defaults(folder, "auto") == Defaults(sampling, None, eos)
    assert read_defaults(folder, "vllm") == Defaults({}, None, eos)
    assert read_defaults(folder_of(SMOL), str(folder)) == Defaults(sampling, 9, eos)
    override = {"temperature": 0.1, "max_new_tokens": 4, "eos_token_id": 8}
    changed = {"temperature": 0.1, "max_tokens": 4}
    assert read_defaults(folder, "auto", override) == Defaults(sampling | changed, 4, eos | {8})
    assert read_defaults(folder, "vllm", override) == Defaults(changed, 4, eos | {8})


@pytest.mark.parametrize("override", [{"temperature": 3}, {"num_beams": 4}])
def test_a_bad_override_is_named(override):
    with pytest.raises(StartError, match=f"override-generation-config.*{next(iter(override))}"):
        read_defaults(folder_of(SMOL), "auto", override)


def test_a_checkpoint_needs_no_generation_config(tmp_path):
    folder = variant(tmp_path, SMOL, {"generation_config.json": None, "config.json": {"top_k": 50}})
    assert read_defaults(folder, "auto") == Defaults({}, None, {2})
    with pytest.raises(StartError, match="Cannot read"):
        read_defaults(folder, str(folder))


@pytest.mark.parametrize("change", [{"temperature": "hot"}, {"eos_token_id": "</s>"}])
def test_a_bad_generation_config_is_named(tmp_path, change):
    with pytest.raises(StartError, match=rf"generation_config.json: {next(iter(change))}"):
        read_defaults(variant(tmp_path, SMOL, {"generation_config.json": change}), "auto")
