"""`yoke chat`, `complete` and `bench serve`: against the real server, and one that follows a script."""

import json
import os
import pty
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from serving import YOKE, free_port

from yoke.cli.main import main

ENV = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
HOSTILE = "a\x1b]52;c;eA==\x07\x9b2J\rb\x08\u202ec"
SPELT = r"a\x1b]52;c;eA==\x07\x9b2Jb\x08\u202ec"


def yoke(*words, lines="", env=None):
    return subprocess.run(
        [*YOKE, *words], input=lines, capture_output=True, encoding="utf-8", env=ENV | (env or {})
    )


def test_a_conversation_is_what_openais_client_gets(server):
    messages, expected = [{"role": "system", "content": "Be brief."}], ""
    for question in ("My name is Ada.", "What is my name?"):
        messages.append({"role": "user", "content": question})
        reply = server.client.chat.completions.create(
            model="smol", messages=messages, temperature=0, max_tokens=8
        )
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        expected += messages[-1]["content"].removesuffix("\n") + "\n"
    flags = ["--url", server.url, "--system-prompt", "Be brief.", "--temperature=0", "--max_tokens=8"]
    result = yoke(
        "chat", *flags, lines="My name is Ada.\r\n\nWhat is my name?", env={"VLLM_API_KEY": "secret"}
    )
    assert (result.returncode, result.stdout) == (0, expected)


def test_a_quick_completion(server):
    text = server.client.completions.create(model="alias", prompt="One, two,", temperature=0).choices[0].text
    flags = ["--url", f"{server.url}/v1/", "--model-name", "alias", "--api-key", "secret", "--temperature=0"]
    assert yoke("complete", *flags, "-q", "One, two,").stdout == text.removesuffix("\n") + "\n"


def test_failures_name_their_cause(server):
    for flags, words in [
        (["--url", server.url], "--api-key"),
        (["--url", server.url, "--api-key", "secret", "--model-name", "other"], "`other` does not exist"),
        (["--url", f"127.0.0.1:{free_port()}"], "Nothing listens"),
        (["--url", "ftp://127.0.0.1"], "http://"),
    ]:
        result = yoke("chat", *flags, "-q", "Hello")
        assert result.returncode == 1 and words in result.stderr and "Traceback" not in result.stderr


def test_a_benchmark_counts_as_the_server_does(server, capsys):
    line = f"bench serve --base-url {server.url}/v1 --num-prompts 3 --input-len 8 --output-len 4 --json"
    wrapping = server.call("/tokenize", {"messages": [{"role": "user", "content": ""}]})[1]["count"]
    for endpoint, length in (("/v1/completions", 8), ("/v1/chat/completions", 8 + wrapping)):
        flags = f"--api-key=secret --endpoint {endpoint} --max-concurrency=2 --request-rate=99"
        assert main(f"{line} {flags}".split()) == 0
        figures = json.loads(capsys.readouterr().out)
        assert (figures["completed"], figures["input_tokens"], figures["output_tokens"]) == (
            3,
            3 * length,
            12,
        )
        assert 0 < figures["ttft_ms"]["p50"] < figures["e2e_ms"]["p50"]
        assert "api_key" not in figures["settings"]
    assert main(line.split()) == 1 and "401" in capsys.readouterr().err


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"]
        self.server.conversations.append([message["content"] for message in messages])
        script = messages[-1]["content"]
        self.send_response(400 if script == "refuse" else 200)
        self.end_headers()
        if script == "refuse":
            self.wfile.write(json.dumps({"error": {"message": HOSTILE}}).encode())
        elif script == "hostile":
            for name in ("reasoning_content", "content"):
                for character in HOSTILE:
                    self.event({name: character})
            self.event({}, "stop")
        else:
            self.event({"content": "so far\n"})
            if script == "hang":
                self.rfile.read()
                self.server.left.set()

    def event(self, delta, finish=None):
        chunk = {"choices": [{"delta": delta, "finish_reason": finish}]}
        self.wfile.write(f": keep-alive\n\ndata: {json.dumps(chunk)}\n\n".encode())


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as mock:
        mock.conversations, mock.left = [], threading.Event()
        mock.command = ["chat", "--url", f"127.0.0.1:{mock.server_port}", "--model-name", "m"]
        threading.Thread(target=mock.serve_forever, args=(0.02,)).start()
        yield mock
        mock.shutdown()


def test_reasoning_is_apart_and_no_text_commands_the_terminal(scripted):
    result = yoke(*scripted.command, "-q", "hostile")
    assert (result.stdout, result.stderr) == (SPELT + "\n", SPELT + "\n")
    assert SPELT in yoke(*scripted.command, "-q", "refuse").stderr


def test_a_stream_that_is_cut_is_a_failure(scripted):
    result = yoke(*scripted.command, "-q", "cut")
    assert (result.returncode, result.stdout) == (1, "so far\n") and "hung up" in result.stderr


def test_at_a_terminal_ctrl_c_and_errors_end_only_the_reply(scripted):
    keyboard, terminal = pty.openpty()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen([*YOKE, *scripted.command], stdin=terminal, env=ENV, **pipes) as process:
        try:
            os.write(keyboard, b"hang\n")
            assert process.stdout.readline() == "so far\n"
            process.send_signal(signal.SIGINT)
            assert scripted.left.wait(30)
            os.write(keyboard, b"refuse\nhostile\n/clear\nhostile\n\x04")
            assert process.wait(30) == 0
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
    assert scripted.conversations == [
        ["hang"],
        ["hang", "so far\n", "refuse"],
        ["hang", "so far\n", "hostile"],
        ["hostile"],
    ]
