import pytest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of /v1/completions

PROMPT = "The capital of France is"
PATH = "/v1/completions"
KEYS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def complete(server, prompt=PROMPT, max_tokens=8, **fields):
    extra = {"return_token_ids": True, "temperature": 0, "ignore_eos": True} | fields
    return server.client.completions.create(
        model="smol", prompt=prompt, max_tokens=max_tokens, extra_body=extra
    )


def test_a_whole_reply(server, reference):
    reply = complete(server)
    [choice] = reply.choices
    assert (reply.object, reply.model, reply.id[:5]) == ("text_completion", "smol", "cmpl-")
    assert choice.text.startswith(" Paris") and choice.text == reference.decode(choice.token_ids)
    assert choice.prompt_token_ids == reference.encode(PROMPT) and choice.finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (5, 8, 13)


def test_a_stream_sends_the_same_text_as_it_is_made(server):
    chunks = list(
        server.client.completions.create(
            model="alias",
            prompt=PROMPT,
            max_tokens=8,
            temperature=0,
            stream=True,
            extra_body={"ignore_eos": True},
        )
    )
    assert len(chunks) > 1 and {chunk.usage for chunk in chunks} == {None}
    assert "".join(chunk.choices[0].text for chunk in chunks) == complete(server).choices[0].text


def test_only_a_prompt_is_needed_and_null_means_left_out(server):
    body = {
        "prompt": PROMPT,
        "ignore_eos": True,
        "top_k": None,
        "stop": None,
        "tools": None,
        "user": "u",
        "new": 1,
    }
    assert server.call(PATH, body)[1]["usage"]["completion_tokens"] == 16


def test_prompts_as_text_ids_and_lists_of_either(server, reference):
    texts = [PROMPT, "One, two,"]
    ids = [reference.encode(text) for text in texts]
    alone = [complete(server, each, 2).choices[0].text for each in ids]
    for prompts in (texts, ids):
        reply = complete(server, prompts, 2, n=2, echo=True)
        expected = [(place, texts[place // 2] + alone[place // 2]) for place in range(4)]
        assert [(choice.index, choice.text) for choice in reply.choices] == expected
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 8)


def test_a_stream_finishes_each_index_once_and_then_gives_usage(server):
    body = {"prompt": PROMPT, "n": 3, "max_tokens": 4, "ignore_eos": True}
    *events, last = server.stream(PATH, body | {"stream_options": {"include_usage": True}})
    for index in range(3):
        reasons = [
            each["finish_reason"] for event in events for each in event["choices"] if each["index"] == index
        ]
        assert reasons == [None] * (len(reasons) - 1) + ["length"]
    assert not any("usage" in event for event in events)
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == 12


def test_usage_can_run_through_a_stream_and_tokens_be_named_by_id(server):
    body = {"prompt": PROMPT, "max_tokens": 3, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    body |= {"return_tokens_as_token_ids": True, "stream_options": {"continuous_usage_stats": True}}
    tokens = []
    for event in server.stream(PATH, body):
        [choice] = event["choices"]
        tokens += choice["token_ids"]
        assert event["usage"]["completion_tokens"] == len(tokens)
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
    assert len(tokens) == 3


def test_a_stop_across_tokens_is_never_sent(server):
    whole = complete(server).choices[0].text
    stop = whole[3:9]
    events = server.stream(
        PATH, {"prompt": PROMPT, "temperature": 0, "stop": ["never", stop], "max_tokens": 400}
    )
    assert "".join(event["choices"][0]["text"] for event in events) == whole[:3]
    assert (events[-1]["choices"][0]["finish_reason"], events[-1]["choices"][0]["stop_reason"]) == (
        "stop",
        stop,
    )
    assert complete(server, stop=stop, include_stop_str_in_output=True).choices[0].text == whole[:9]


def test_a_stop_token_is_reported(server):
    tokens = complete(server).choices[0].token_ids
    [choice] = complete(server, stop_token_ids=[tokens[1]]).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" Paris", "stop", tokens[1])


def test_broken_bytes_become_replacement_characters(server, reference):
    lead = reference.convert_tokens_to_ids("ð")  # the byte 0xF0, which begins an emoji
    body = {"prompt": PROMPT, "max_tokens": 3, "logit_bias": {lead: 100}, "logprobs": 0}
    [choice] = server.call(PATH, body)[1]["choices"]
    assert choice["text"] == "\ufffd" * 3 and choice["logprobs"]["tokens"] == ["bytes:\\xf0"] * 3
    assert "".join(event["choices"][0]["text"] for event in server.stream(PATH, body)) == choice["text"]


@pytest.mark.parametrize("fields", [{"temperature": 1e-4}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}])
def test_settings_that_leave_one_candidate_are_greedy(server, fields):
    reply = complete(server, max_tokens=2, **{"temperature": 1.5, "logprobs": 20} | fields)
    assert reply.choices[0].text == complete(server, max_tokens=2).choices[0].text
    assert all(
        -9999 <= value <= 0 for top in reply.choices[0].logprobs.top_logprobs for value in top.values()
    )


def test_seeded_choices_differ_and_repeat_even_in_waves(server):
    def texts(seed):  # six choices, on a server that runs four at once
        reply = complete(server, "Once", 6, n=6, seed=seed, temperature=1.3, top_k=9999999, top_p=1)
        return [choice.text for choice in reply.choices]

    first = texts(-5)
    assert len(set(first)) == 6 and first == texts(-5) != texts(6)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_with_logprobs_scores_every_prompt_token(server, reference, max_tokens):
    prompt = "Ça va 🦩 bien"
    [choice] = complete(server, prompt, max_tokens, echo=True, logprobs=1).choices
    logprobs, count = choice.logprobs, len(reference.encode(prompt))
    assert choice.text.startswith(prompt) and len(logprobs.tokens) == count + max_tokens
    assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
    for token, logprob, top, offset in list(zip(*(logprobs.model_dump()[key] for key in KEYS), strict=True))[
        1:
    ]:
        assert top[token] == logprob < 0 and len(top) <= 2
        assert token.startswith("bytes:") or choice.text[offset:].startswith(token)


def test_streamed_logprobs_add_up_for_every_choice(server):
    body = {"prompt": ["Hi", PROMPT], "n": 2, "seed": 3, "max_tokens": 3, "echo": True, "logprobs": 2}
    events = server.stream(PATH, body)
    for whole in server.call(PATH, body)[1]["choices"]:
        parts = [each for event in events for each in event["choices"] if each["index"] == whole["index"]]
        assert "".join(part["text"] for part in parts) == whole["text"]
        assert {key: [x for part in parts for x in part["logprobs"][key]] for key in KEYS} == whole[
            "logprobs"
        ]


def test_prompt_logprobs_are_keyed_by_token_id(server, reference):
    [choice] = complete(server, max_tokens=1, prompt_logprobs=0).choices
    expected = [{str(token): reference.decode(token)} for token in reference.encode(PROMPT)[1:]]
    first, *tables = choice.prompt_logprobs
    assert first is None
    assert [{key: entry["decoded_token"] for key, entry in table.items()} for table in tables] == expected


def test_a_prompt_one_short_of_the_context_gets_one_token(server):
    reply = complete(server, [100] * 511, 50)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (1, "length")


def test_cached_tokens_are_shared_only_within_a_salt(server):
    def cached(salt):
        return complete(server, [200] * 70, 1, cache_salt=salt).usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 64, 0]
