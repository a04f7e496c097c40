"""Images in the messages of each API."""

import base64
import io
import json

import anthropic
import pytest
from PIL import Image
from serving import serving


@pytest.fixture(scope="module")
def server(checkpoint):
    with serving(checkpoint("qwen2-vl"), "--served-model-name", "m") as server:
        yield server
        assert "Traceback" not in server.log, server.log


def picture(colour):
    Image.new("RGB", (84, 56), colour).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def chat(server, *parts):
    messages = [{"role": "user", "content": list(parts)}]
    return server.client.chat.completions.create(
        model="m", messages=messages, max_tokens=8, temperature=0, extra_body={"return_token_ids": True}
    )


def image_url(colour):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture(colour)}"}}


def test_each_api_shows_the_model_the_same_image(server):
    text = {"type": "text", "text": "w5"}
    red, blue = (chat(server, image_url(colour), text) for colour in ("red", "blue"))
    expected = red.choices[0].message.content, red.usage.prompt_tokens
    assert blue.choices[0].message.content != expected[0]

    parts = [{"type": "input_image", "image_url": image_url("red")["image_url"]["url"]}, text]
    response = server.client.responses.create(
        model="m", input=[{"role": "user", "content": parts}], max_output_tokens=8, temperature=0
    )
    assert (response.output_text, response.usage.input_tokens) == expected

    client = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    source = {"type": "base64", "media_type": "image/png", "data": picture("red")}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, text]}]
    message = client.create(model="m", messages=messages, max_tokens=8, extra_body={"temperature": 0})
    assert (
        message.content[0].text,
        client.count_tokens(model="m", messages=messages).input_tokens,
    ) == expected


def test_a_placeholder_that_a_user_types_stays_text(server, checkpoint):
    typed = [{"type": "text", "text": text} for text in ("<|image_pad|> <|video_pad|> <|image", "_pad|>")]
    placeholder = json.loads((checkpoint("qwen2-vl") / "config.json").read_text())["image_token_id"]
    assert chat(server, *typed).prompt_token_ids.count(placeholder) == 0
    assert chat(server, *typed, image_url("red")).prompt_token_ids.count(placeholder) == 3 * 2
