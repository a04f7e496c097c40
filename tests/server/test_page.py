"""The page, in headless Chromium."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from serving import eventually

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def page(browser):
    """Whatever a test does, no script may fail and nothing may break the page's security policy."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "status of 40" in message.text or faults.append(message.text))
    yield page
    page.close()
    assert not faults


def unlock(page, key="secret"):
    page.get_by_label("needs its API key").fill(key)
    page.get_by_role("button", name="Connect").click()


def say(page, text, **fields):
    """`fields` are added to the request on its way. Returns the turn, and the list that gets its body."""
    sent, turn = [], page.locator(".turn").nth(page.locator(".turn").count())

    def amend(route):
        sent.append(route.request.post_data_json)
        route.fallback(post_data=json.dumps(sent[0] | fields))

    page.route("**/completions", amend, times=1)
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return turn, sent


def test_a_chat_asks_for_the_key_keeps_its_history_and_shows_markup_as_text(page, server):
    policy = page.goto(server.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    unlock(page, "wröng 🔑")
    expect(page.get_by_text("refused that key")).to_be_visible()
    unlock(page)
    expect(page.locator("#health")).to_have_text("ready")

    turn, _ = say(page, MARKUP, guided_choice=[MARKUP])
    expect(turn.locator(".note")).to_contain_text("tokens")
    assert turn.locator(".question, .answer").all_text_contents() == [MARKUP, MARKUP]
    assert turn.locator("img, b").count() == 0

    failed, _ = say(page, "word " * 600)
    expect(failed.get_by_role("alert")).to_contain_text("maximum context length")

    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("4")
    turn, sent = say(page, "Ça va?")
    expect(turn.locator(".note")).to_contain_text("tokens")
    assert [message["content"] for message in sent[0]["messages"]] == [MARKUP, MARKUP, "Ça va?"]
    body = {"messages": sent[0]["messages"], "temperature": 0, "max_tokens": 4}
    [choice] = server.call("/v1/chat/completions", body)[1]["choices"]
    assert turn.locator(".answer").text_content() == choice["message"]["content"]

    page.get_by_role("button", name="Clear").click()
    turn, sent = say(page, "Go on", max_tokens=450, ignore_eos=True, n=20)
    expect(turn.locator(".answer")).not_to_be_empty()
    assert len(sent[0]["messages"]) == 1
    page.get_by_role("button", name="Stop").click()
    expect(turn.locator(".note")).to_have_text("Stopped")
    assert eventually(lambda: server.call("/load")[1] == {"server_load": 0})


def test_reasoning_is_apart_and_a_stream_that_fails_says_why(page, server):
    deltas = [{"reasoning": "Let me "}, {"reasoning": MARKUP}, {"content": "Four."}]
    events = [{"choices": [{"delta": delta}]} for delta in deltas] + [{"error": {"message": "It broke."}}]
    stream = ": keep-alive\n\n" + "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    page.route("**/completions", lambda route: route.fulfill(body=stream))
    page.goto(server.url)
    unlock(page)
    turn, _ = say(page, "2 + 2?")
    expect(turn.get_by_role("alert")).to_have_text("It broke.")
    assert turn.locator(".reasoning p, .answer").all_text_contents() == [f"Let me {MARKUP}", "Four."]


def test_the_cluster_is_drawn_behind_a_proxy_on_a_phone(page, proxied):
    def strip_prefix(route):
        assert route.request.url.startswith(f"{proxied.url}/llm/a")
        route.continue_(url=proxied.url + (route.request.url.partition("/llm/a")[2] or "/"))

    page.route("**/*", strip_prefix)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{proxied.url}/llm/a")
    unlock(page)
    expect(page.locator("#model")).to_have_text('<b>"tiny"</b>')
    expect(page.locator(".rank .health")).to_have_text(["ready", "ready"])
    first, second = page.locator(".share", has_text="Vocabulary").locator(".range").all_text_contents()
    assert [*map(int, re.findall(r"\d+", first))] == [0, int(re.match(r"\d+", second)[0]) - 1]
    assert second.endswith("516")

    turn, sent = say(page, "w1 w2", max_tokens=40, ignore_eos=True)  # a model with no template is continued
    expect(turn.locator(".note")).to_contain_text("40 tokens")
    assert sent[0]["prompt"] == "w1 w2" and re.fullmatch(
        r"( w\d+){40}", turn.locator(".answer").text_content()
    )
    for plot in ("throughput", "cache", "first-token", "between-tokens"):
        expect(page.locator(f"#{plot} .line")).to_have_attribute("d", re.compile(r"^M[\d. L]+$"))
    generated = proxied.call("/status")[1]["generated_tokens"]
    expect(page.locator("#between-tokens .detail")).to_have_text(f"{generated:,} tokens written")
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)
