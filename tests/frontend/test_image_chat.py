"""Images in the messages of each API."""

import base64
import io
import subprocess
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import pytest
import torch
from checkpoints import IMAGE_TOKEN
from oracle import exact_logprobs
from PIL import Image
from serving import eventually, serving
from transformers import Qwen2VLImageProcessorPil
from website import web

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """For 127.0.0.1, with its key."""
    path = tmp_path_factory.mktemp("tls") / "site.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=site"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout - -out -"
    path.write_bytes(subprocess.run(command.split(), check=True, capture_output=True).stdout)
    return path


@pytest.fixture(scope="module")
def server(checkpoint, certificate):
    flags = ["--allow-private-media", "--block-size", 16, "--mm-processor-kwargs", '{"max_pixels": 40000}']
    with serving(checkpoint("qwen2.5-vl"), *flags, env={"SSL_CERT_FILE": str(certificate)}) as server:
        yield server
        assert "Traceback" not in server.log, server.log


def picture(seed, width=200, height=150):
    coarse = np.random.default_rng(seed).integers(256, size=(12, 12, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def inline(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*urls, **fields):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    content = [*parts, {"type": "text", "text": "w1 w2 w3"}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 8, "ignore_eos": True} | fields


def test_two_images_agree_with_transformers_and_a_slow_one_holds_up_nobody(server, checkpoint):
    folder, pictures = checkpoint("qwen2.5-vl"), [picture(0), picture(1, 300, 700)]
    with ThreadPoolExecutor() as pool, web("127.0.0.1") as site:
        site.files["b"] = png(pictures[1])
        request = asking(
            inline(png(pictures[0])), f"{site.url}/file/b", logprobs=True, return_token_ids=True, seed=0
        )
        slow = pool.submit(server.call, CHAT, request)
        assert eventually(lambda: site.reached)
        assert server.call(CHAT, asking(inline(png(picture(2)))))[0] == 200
        site.release.set()
        status, body = slow.result()
    assert status == 200, body
    [choice] = body["choices"]
    tokens = body["prompt_token_ids"] + choice["token_ids"]
    inputs = Qwen2VLImageProcessorPil.from_pretrained(folder, max_pixels=40000)(pictures, return_tensors="pt")
    kinds = (torch.tensor([tokens]) == IMAGE_TOKEN).int()
    expected = exact_logprobs(folder, tokens, mm_token_type_ids=kinds, **inputs)[-8:]
    got = torch.tensor([entry["logprob"] for entry in choice["logprobs"]["content"]])
    assert (got - expected).abs().mean() < 0.02


def test_each_api_and_scheme_shows_the_model_the_same_image(server, certificate):
    def reply(url):
        body = server.call(CHAT, asking(url, temperature=0, ignore_eos=False))[1]
        return body["choices"][0]["message"]["content"], body["usage"]["prompt_tokens"]

    file, text = png(picture(5)), {"type": "text", "text": "w1 w2 w3"}
    expected = reply(inline(file))
    assert reply(inline(png(picture(6)))) != expected

    with web("127.0.0.1") as plain, web("127.0.0.1", certificate) as secure:
        secure.files["a"] = file
        secure.release.set()
        url = f"{secure.url}/file/a"
        assert reply(url) == reply(f"{plain.url}/to/{url.replace('://', '@')}") == expected
        status, body = server.call(CHAT, asking(url.replace("127.0.0.1", "localhost")))
        assert status == 400 and "certificate" in body["error"]["message"]

    parts = [{"type": "input_image", "image_url": inline(file)}, text]
    response = server.client.responses.create(
        model="", input=[{"role": "user", "content": parts}], max_output_tokens=8, temperature=0
    )
    assert (response.output_text, response.usage.input_tokens) == expected

    client = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, text]}]
    message = client.create(model="", messages=messages, max_tokens=8, extra_body={"temperature": 0})
    count = client.count_tokens(model="", messages=messages).input_tokens
    assert (message.content[0].text, count) == expected


def test_a_placeholder_that_a_user_types_stays_text(server):
    def placeholders(*urls):
        body = asking(*urls)
        typed = ("<|image_pad|> <|video_pad|> <|image", "_pad|>")
        body["messages"][0]["content"] += [{"type": "text", "text": text} for text in typed]
        return server.call("/tokenize", body)[1]["tokens"].count(IMAGE_TOKEN)

    assert (placeholders(), placeholders(inline(png(picture(0, 84, 56))))) == (0, 3 * 2)


def test_the_prefix_cache_knows_an_image_by_its_pixels(server):
    def cached(seed, **fields):
        usage = server.call(CHAT, asking(inline(png(picture(seed))), cache_salt="own", **fields))[1]["usage"]
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(3), cached(4), cached(3)] == [(45, 0), (45, 0), (45, 32)]
    assert cached(3, mm_processor_kwargs={"max_pixels": 20000}) == (30, 0)
    assert server.call("/tokenize", asking(inline(png(picture(3)))))[1]["count"] == 45


def test_bad_media_is_a_400_that_names_the_cause(server):
    video = {"role": "user", "content": [{"type": "video_url", "video_url": {"url": inline(b"a")}}]}
    refused = {
        "truncated": asking(inline(png(picture(0))[:500])),
        "must be a data:": asking("file:///photo.png"),
        "maximum context length": asking(*[inline(png(picture(0)))] * 40),
        "video": {"messages": [video]},
    }
    for cause, request in refused.items():
        status, body = server.call(CHAT, request)
        assert status == 400, cause
        assert cause in body["error"]["message"]
