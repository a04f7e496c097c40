"""The output path, fed with chosen tokens."""

import random

import pytest

from yoke import SamplingParams
from yoke.core.messages import Update
from yoke.frontend.choice import Choice
from yoke.frontend.defaults import Defaults
from yoke.frontend.validator import Validator
from yoke.sampling import Score

EOS = 2


@pytest.fixture
def choose(tokenizer):
    validator = Validator(tokenizer, Defaults({}, None, frozenset([EOS])), 49152, 1000, 20)

    def choose(markers=(), **params):
        [request] = validator.requests(["Hi"], SamplingParams(max_tokens=None, **params), markers=markers)
        return Choice(request, 0, 0, tokenizer)

    return choose


def test_steps_of_any_size_read_at_any_time_add_up_to_the_whole(choose, tokenizer):
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(["a", " the", "b", "🦩", "é", "\n", "你"], k=15))
        tokens = tokenizer.encode(text, False)
        start = rng.randrange(len(text))
        stop = rng.choice([text[start : start + rng.randint(1, 4)], text[-2:] + "never"])
        choice, deltas, sent = choose(stop=stop, logprobs=0), [], 0
        while not choice.finish_reason:
            step = tokens[sent : sent + rng.randint(0, 3)]
            scores = [Score(-1.0, token, [], []) for token in step]
            sent += len(step)
            choice.extend(Update(choice.id, step, scores, finish="length" if sent == len(tokens) else None))
            if choice.finish_reason or rng.random() < 0.5:
                deltas.append(choice.take())
        assert "".join(delta.text for delta in deltas) == text.split(stop)[0]
        assert deltas[-1].finish_reason == ("stop" if stop in text else "length")
        used = [token for delta in deltas for token in delta.tokens]
        ends = (end for end in range(len(tokens)) if stop in tokenizer.decode(tokens[:end]))
        assert used == tokens[: next(ends, None)]
        assert [score.rank for delta in deltas for score in delta.scores] == used
        assert choice.length == len(used)


@pytest.mark.parametrize(("include", "text"), [(False, "one"), (True, "one two")])
def test_a_stop_token_is_counted_but_shown_only_on_request(choose, tokenizer, include, text):
    tokens = tokenizer.encode("one two", False)
    choice = choose(stop_token_ids=tokens[1:], include_stop_str_in_output=include)
    choice.extend(Update(choice.id, tokens, finish="stop"))
    delta = choice.take()
    assert (delta.text, delta.tokens, delta.stop_reason) == (text, tokens, tokens[1])


def test_stop_strings_wait_for_min_tokens(choose, tokenizer):
    choice = choose(stop=",", min_tokens=2)
    choice.extend(Update(choice.id, tokenizer.encode("a, b, c", False)))
    assert choice.take().text == "a, b"


def test_special_tokens_are_skipped_unless_a_parser_needs_them(choose, tokenizer):
    choice = choose(markers=["<|im_start|>[", "plain"])
    choice.extend(Update(choice.id, tokenizer.encode("a<|im_start|>b<|endoftext|>c", False)))
    assert choice.take().text == "a<|im_start|>bc"
