"""Speculation saves steps where a text repeats itself, and changes no bit of any reply."""

import inspect
import random
import re
from contextlib import closing
from types import SimpleNamespace

import llguidance
import pytest
from engines import Driver, joined
from folders import SMOL, folder_of
from prose import PROSE
from tokenizers import Tokenizer

from yoke.config import EngineConfig
from yoke.core import blocks
from yoke.core.drafts import HOST_RIDGE, Drafter
from yoke.core.ngrams import Ngrams
from yoke.sampling import Sampler

EOS = 2


@pytest.fixture(scope="module")
def words():
    return Tokenizer.from_file(str(folder_of(SMOL) / "tokenizer.json"))


def replay(prompt, reply):
    """The steps and rows that a lone request would take to write this reply."""
    drafter, text = Drafter(EngineConfig(), HOST_RIDGE), prompt + reply
    request = SimpleNamespace(
        tokens=prompt[:], ngrams=None, grammar=None, last_read=len(text) - 1, sampler=Sampler()
    )
    drafter.open(1)
    steps = rows = 0
    while len(request.tokens) < len(text):
        draft = drafter.draft(request, 8)
        steps, rows = steps + 1, rows + 1 + len(draft)
        for guess in (*draft, None):
            request.tokens.append(text[len(request.tokens)])
            if request.tokens[-1] != guess:
                break
    return steps, rows


def test_an_edit_of_code_takes_a_third_of_the_steps(words):
    code = inspect.getsource(blocks)
    prompt, reply = (words.encode(text).ids for text in (code, re.sub(r"\bblocks?\b", "kv_page", code)))
    steps, rows = replay(prompt, reply)
    assert steps < len(reply) / 3 and rows < 1.6 * len(reply)


def test_prose_takes_few_more_rows(words):
    reply = words.encode(" ".join(PROSE)).ids
    assert replay([0], reply)[1] < 1.2 * len(reply)


@pytest.mark.parametrize("stride", [1, 7, 33, 5000])
def test_a_passage_is_found_however_the_text_arrives(stride):
    rng, ngrams = random.Random(stride), Ngrams()
    text = rng.choices(range(150_000), k=3000)
    text += text[1000:1040]
    for stop in [*range(1, len(text), stride), len(text)]:
        ngrams.follow(text[:stop])
    assert ngrams.guess(text, 5) == text[1040:1045] and next(ngrams.chances(1)) > 0.8


def test_replies_are_the_same_with_drafts_as_under_a_load_that_allows_none(words):
    tokenizer = llguidance.LLTokenizer(words.to_str(), eos_token=EOS)
    pattern, text = r'(\{"name": "[A-Z][a-z]{2,5}", "age": [1-9]\}\n){4}', PROSE[0][:300]
    grammar = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_regex(pattern))
    quoting = words.encode(f"{text}\n\n{text}\n\n{text[:40]}").ids
    banned = tuple(words.encode(text).ids[25:27])

    def request(prompt=quoting, grammar=None, **settings):
        sampler = Sampler(seed=5, logprobs=2, stop_tokens=frozenset([EOS]), **settings)
        return {"prompt": prompt, "max_tokens": 90 if grammar else 40, "sampler": sampler, "grammar": grammar}

    requests = [
        request(temperature=0),
        request(temperature=0.7, top_p=0.9, frequency_penalty=0.3, bad_words=(banned,), min_tokens=9),
        request(words.encode("People:\n").ids, grammar, min_tokens=80),
    ]
    crowd = [request([1], min_tokens=90) | {"max_tokens": 90}] * HOST_RIDGE
    with closing(Driver(SMOL, max_model_len=512)) as driver:
        plain = driver.run(crowd + requests)[len(crowd) :]
        assert all(len(update.tokens) == 1 for updates in plain for update in updates)
        drafted = [*driver.run(requests[:1]), *driver.run(requests[1:])]
    assert list(map(joined, drafted)) == list(map(joined, plain))
    assert len(drafted[0]) <= 10 and all(
        len(some) < len(each) for some, each in zip(drafted, plain, strict=True)
    )
    assert str(banned)[1:-1] in str(joined(plain[0])[0]) and str(banned)[1:-1] not in str(joined(plain[1])[0])
    assert re.fullmatch(pattern, words.decode(joined(drafted[2])[0])) and drafted[2][-1].finish == "stop"
