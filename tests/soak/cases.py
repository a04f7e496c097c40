"""Seeded requests of every kind, and one small model that can answer them all."""

import base64
import io
from typing import NamedTuple

import checkpoints
from dialects import WEATHER
from folders import SMOL, folder_of
from PIL import Image
from prose import PROSE
from tokenizers import Tokenizer

COMPLETIONS, CHAT, RESPONSES, MESSAGES, GENERATE = ROUTES = (
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/generate",
)
_WORDS = " ".join(PROSE).split()


class Case(NamedTuple):
    route: str
    body: dict
    bad: bool = False  # it must get a 400


def save_model(folder):
    """A random Qwen2-VL with SmolLM2's tokens. Its draws are so even that one wrong bit changes the text."""
    tokenizer = Tokenizer.from_file(str(folder_of(SMOL) / "tokenizer.json"))
    tokenizer.add_special_tokens(checkpoints.MARKERS)
    config = checkpoints.CONFIGS["qwen2-vl"]()
    config.text_config.vocab_size = tokenizer.get_vocab_size()
    for name, marker in zip(
        ("vision_start", "vision_end", "image", "video"), checkpoints.MARKERS[-4:], strict=True
    ):
        setattr(config, f"{name}_token_id", tokenizer.token_to_id(marker))
    checkpoints.save(folder, config)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def make_cases(rng, count):
    """They share a few beginnings and pictures. One in ten is bad."""
    stems, pictures = ["", _text(rng, 30), _text(rng, 80)], [_picture(rng) for _ in range(3)]
    good = [_case(rng, ROUTES[index % len(ROUTES)], stems, pictures) for index in range(count - count // 10)]
    return good + [_bad_case(rng) for _ in range(count // 10)]


def _case(rng, route, stems, pictures):
    passage = _text(rng, rng.choice([2, 10, 30]))
    text = rng.choice(stems) + rng.choice([passage, passage, passage * 4, _text(rng, 350)])
    body = _sampling(rng) | {"max_output_tokens" if route == RESPONSES else "max_tokens": rng.randint(1, 120)}
    talks = route in (CHAT, RESPONSES, MESSAGES)
    if talks and rng.random() < 0.25:
        body |= _forced_tool(route)
    else:
        body |= _constraint(rng)
    if talks:
        shown = rng.choices(pictures, k=rng.choice([0, 0, 1, 2]))
        body |= _conversation(route, text, shown)
    else:
        body["prompt"] = text
    if route in (COMPLETIONS, CHAT, GENERATE):
        body["n"] = rng.choice([1, 1, 1, 3])
    if route == COMPLETIONS:
        body |= rng.choice([{}, {"logprobs": 2}, {"logprobs": 0, "echo": True}, {"prompt": [text, passage]}])
    if route == CHAT:
        body |= rng.choice([{}, {}, {"logprobs": True, "top_logprobs": 3}, {"prompt_logprobs": 0}])
    if route != RESPONSES and rng.random() < 0.2:
        body["stop_sequences" if route == MESSAGES else "stop"] = ["ing", "s a"]
    return Case(route, body)


def _sampling(rng):
    """A greedy random model soon repeats itself, which gives speculation something to copy."""
    draws = [
        {"temperature": 0},
        {"temperature": 1},
        {"temperature": 0.7, "top_p": 0.9},
        {"temperature": 0.2, "top_k": 3, "min_p": 0.05},
    ]
    extras = [
        {},
        {},
        {"frequency_penalty": 0.4, "presence_penalty": -0.5},
        {"repetition_penalty": 1.2},
        {"logit_bias": {str(token): 12 for token in rng.sample(range(1000, 9000), 3)}},
    ]
    return {"seed": rng.getrandbits(32)} | rng.choice(draws) | rng.choice(extras)


def _constraint(rng):
    name = {"type": "string", "maxLength": rng.randint(1, 99)}
    schema = {
        "type": "object",
        "properties": {"name": name, "old": {"type": "boolean"}},
        "required": ["name"],
    }
    grammars = [
        {"json": schema},
        {"json_object": True},
        {"regex": rf"(the answer is (yes|no), [0-9]\n){{{rng.randint(1, 99)}}}"},
        {"choice": rng.sample(_WORDS, 5)},
    ]
    few = rng.sample(range(1000, 9000), 4)
    others = [{"allowed_token_ids": few}, {"bad_words": ["the answer", " of"], "min_tokens": 1}]
    return rng.choice([{}, {}, {"structured_outputs": rng.choice(grammars)}, rng.choice(others)])


def _forced_tool(route):
    if route == MESSAGES:
        tool = {"name": WEATHER["name"], "input_schema": WEATHER["parameters"]}
        return {"tools": [tool], "tool_choice": {"type": "any"}}
    tool = {"type": "function"} | (WEATHER if route == RESPONSES else {"function": WEATHER})
    return {"tools": [tool], "tool_choice": "required"}


def _conversation(route, text, pictures):
    def part(data):
        url = f"data:image/png;base64,{data}"
        return {
            CHAT: {"type": "image_url", "image_url": {"url": url}},
            RESPONSES: {"type": "input_image", "image_url": url},
            MESSAGES: {
                "type": "image",
                "source": {"type": "base64", "media_type": "image/png", "data": data},
            },
        }[route]

    content = [*map(part, pictures), {"type": "input_text" if route == RESPONSES else "text", "text": text}]
    return {"input" if route == RESPONSES else "messages": [{"role": "user", "content": content}]}


def _bad_case(rng):
    dead_end = {"structured_outputs": {"regex": "one two three"}, "allowed_token_ids": [rng.randint(20, 30)]}
    route, body = rng.choice(
        [
            (COMPLETIONS, {"prompt": "a", "top_p": 2}),
            (COMPLETIONS, {"prompt": [10**6]}),
            (COMPLETIONS, {"prompt": "a", "n": 2} | dead_end),  # found out only in a worker
            (GENERATE, {"prompt": _text(rng, 2000)}),
            (GENERATE, {"prompt": "a", "structured_outputs": {"regex": "("}}),
            (CHAT, _conversation(CHAT, "a", [_picture(rng)[:80]])),
            (RESPONSES, {"input": 7}),
            (MESSAGES, {"messages": [], "max_tokens": 1}),
        ]
    )
    return Case(route, body, bad=True)


def _text(rng, words):
    return " ".join(rng.choices(_WORDS, k=words)) + "\n"


def _picture(rng):
    coarse = Image.frombytes("RGB", (8, 8), rng.randbytes(8 * 8 * 3))
    coarse.resize((rng.randint(30, 200), rng.randint(30, 200))).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
