import base64
import io
import json
import signal
import subprocess
from contextlib import closing

import psutil
import pytest
from folders import windows_file
from openai.types import BatchError
from PIL import Image
from serving import YOKE, all_end, eventually

from yoke.batch import lines as lines_module
from yoke.batch import runner as runner_module
from yoke.batch.lines import read_lines
from yoke.batch.results import Results, success
from yoke.batch.runner import Runner
from yoke.cli.main import main
from yoke.config import EngineConfig
from yoke.errors import YokeError


def request(name, url="/v1/completions", **body):
    body = {"prompt": "w1 w2", "max_tokens": 4, "temperature": 0, "ignore_eos": True} | body
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def save(folder, lines):
    (path := folder / "in.jsonl").write_text("".join(f"{line}\n" for line in lines))
    return str(path)


def answer(runner, path):
    return [json.loads(each.data) for ready in runner.answer(read_lines(path, "m")) for each in ready]


def body(row):
    assert row["error"] is None and row["response"]["status_code"] == 200, row
    return row["response"]["body"]


@pytest.fixture(scope="module")
def runner(checkpoint):
    config = EngineConfig(model=str(checkpoint("qwen2-vl")), max_num_seqs=4, speculation=False)
    with closing(Runner(config, ("m",))) as runner:
        yield runner


def test_results_are_each_lines_own_in_the_inputs_order(runner, tmp_path):
    prompts, lengths = [f"w{place} w7" for place in range(1, 21)], [40, *range(1, 20)]
    lines = [request(prompt, prompt=prompt, max_tokens=n) for prompt, n in zip(prompts, lengths, strict=True)]
    rows = answer(runner, save(tmp_path, lines))
    alone = [answer(runner, save(tmp_path, [line]))[0] for line in lines]
    assert [row["custom_id"] for row in rows] == prompts and len({row["id"] for row in rows}) == len(rows)
    assert [body(row)["choices"] for row in rows] == [body(row)["choices"] for row in alone]
    assert [body(row)["usage"]["completion_tokens"] for row in rows] == lengths


def test_images_grammars_and_each_route(runner, tmp_path):
    def showing(name, colour, **fields):
        Image.new("RGB", (84, 56), colour).save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        return request(name, "/v1/chat/completions", messages=messages, logprobs=True, **fields)

    choice = {"guided_choice": [" w3 w4"], "max_tokens": 9}
    lines = [
        showing(0, "red"),
        showing(1, "blue"),
        showing(2, "red", stream=True),
        showing(3, "red", **choice),
    ]
    lines.append(json.dumps({"custom_id": 4, "url": "/v1/responses", "body": {"input": "w1"} | choice}))
    *chats, response = map(body, answer(runner, save(tmp_path, lines)))
    red, blue, again, chosen = (chat["choices"][0] for chat in chats)
    assert again == red != blue
    assert chosen["message"]["content"] == response["output"][0]["content"][0]["text"] == " w3 w4"


def test_each_bad_line_gets_an_error_and_harms_no_other(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(lines_module, "MOST_BYTES", 30_000)
    cases = [
        ("{", None, "not valid JSON"),
        ("[]", None, "Expected `object`"),
        ('{"url": "/v1/completions", "body": {}}', None, "custom_id"),
        ('{"custom_id": "a", "url": "/v1/completions"}', "a", "`body`"),
        ('{"custom_id": "b", "url": "/v1/completions", "body": 1}', "b", "JSON object"),
        (
            '{"custom_id": "c", "url": "/v1/completions", "body": %s}' % ("[" * 9999 + "]" * 9999),
            None,
            "JSON",
        ),
        ('{"custom_id": "caf\udce9"}', None, "UTF-8"),
        (request("d", "/v1/embeddings"), "d", "url must be one of"),
        (request("e").replace("POST", "GET"), "e", "POST"),
        (request("f", model="other"), "f", "--served-model-name"),
        (request("g", temperature=-1), "g", "temperature"),
        (request("h", prompt="w1 " * 5000), "h", "maximum context length"),
        (request("i", prompt="w1 " * 20_000), None, "limit of 30000 bytes"),
        (request("j", prompt=["w1"] * 5, n=1000, temperature=1), "j", "--max-num-queued-reqs"),
        (request("k", guided_choice=["w1 w2"], allowed_token_ids=[9]), "k", "No token"),
        (request("good 0"), "good 0", "Line 1 has the same custom_id"),
    ]
    text = "".join(f"{request(f'good {place}')}\n{case[0]}\n" for place, case in enumerate(cases))
    (path := tmp_path / "in.jsonl").write_text(text, errors="surrogateescape")
    rows = answer(runner, str(path))
    assert [row["response"]["status_code"] for row in rows[::2]] == [200] * len(cases)
    for place, (row, (_, name, words)) in enumerate(zip(rows[1::2], cases, strict=True)):
        assert (row["custom_id"], BatchError.model_validate(row["error"]).line) == (name, 2 * place + 2)
        assert row["response"]["status_code"] in (400, 404)
        assert words in row["error"]["message"] == row["response"]["body"]["error"]["message"]


def test_a_slow_line_leaves_the_engine_full_until_the_memory_bound(runner, tmp_path, monkeypatch):
    path = save(tmp_path, [request("slow", max_tokens=1000), *(request(n, max_tokens=1) for n in range(100))])

    def read_before_the_first_result():
        read = []
        answers = runner.answer(read.append(line) or line for line in read_lines(path, "m"))
        first, count = next(answers), len(read)
        assert len(first) + sum(map(len, answers)) == 101
        return count

    assert read_before_the_first_result() > 30
    monkeypatch.setattr(runner_module, "MOST_HELD_BYTES", 4000)
    assert read_before_the_first_result() < 30


def test_files_saved_on_windows_read_like_clean_ones(tmp_path):
    lines = [request("a", prompt="x"), request("b").replace("w1", "é\u2028")]
    clean = [(line.id, line.custom_id) for line in read_lines(save(tmp_path, lines), "m")]
    (path := tmp_path / "windows.jsonl").write_bytes(windows_file("\n" + " \n\n".join(lines)))
    assert [(line.id, line.custom_id) for line in read_lines(str(path), "m")] == clean and len(clean) == 2
    path.write_text(lines[0], "utf-16")
    with pytest.raises(YokeError, match="UTF-16"):
        next(read_lines(str(path), "m"))


def finish(source, target, model="m"):
    with closing(Results(str(target))) as results:
        results.write([success(line, b"{}") for line in results.resume(read_lines(source, model))])
    return target.read_bytes()


def test_an_output_cut_at_any_byte_is_completed(tmp_path):
    source, target = save(tmp_path, [request("a"), "{", "{"]), tmp_path / "out.jsonl"
    whole = finish(source, target)
    assert whole.count(b"\n") == 3
    for length in range(len(whole) + 1):
        target.write_bytes(whole[:length])
        assert finish(source, target) == whole


def test_an_unrelated_output_is_left_alone(tmp_path):
    source, target = save(tmp_path, [request("a"), request("b")]), tmp_path / "out.jsonl"
    first, second = finish(source, target).splitlines(keepends=True)
    of_another_model = finish(source, tmp_path / "other.jsonl", "other")
    for data in (
        b"notes",
        b'{\n"a": 1}\n',
        request("a").encode(),
        of_another_model,
        second,
        first + second + b"notes",
        first[:80] + b"\n" + second,
    ):
        target.write_bytes(data)
        with pytest.raises(YokeError, match="left as it is"):
            finish(source, target)
        assert target.read_bytes() == data
    with closing(Results(str(target))), pytest.raises(YokeError, match="Another run"):
        Results(str(target))


def test_mistakes_are_found_before_the_model_is_looked_at(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    source, target = save(tmp_path, [request("a")]), str(tmp_path / "out.jsonl")
    for flags, words in [
        (["-i", source], "--output-file"),
        (["-i", "missing.jsonl", "-o", target], "Cannot read missing.jsonl"),
        (["-i", "http://127.0.0.1/in.jsonl", "-o", target], "local file"),
        (["-i", source, "-o", str(tmp_path)], "Cannot write"),
        (["-i", source, "-o", source], "left as it is"),
    ]:
        assert main(["run-batch", "./missing", *flags]) == 1 and words in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_a_run_goes_on_after_an_interruption_but_not_with_another_setup(checkpoint, tmp_path):
    lines = [request(number, max_tokens=60) for number in range(10_000)]
    source, target = save(tmp_path, lines), tmp_path / "out.jsonl"
    flags = ["--model", checkpoint("llama-256"), "--max-num-seqs=1", "--max-restarts=0"]
    command = [*YOKE, "run-batch", "-i", source, "-o", target, *flags]
    target.touch()
    for stop, status in [
        (lambda process, workers: process.send_signal(signal.SIGINT), 130),
        (lambda process, workers: workers[0].kill(), 1),
    ]:
        before = target.read_bytes()
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert eventually(lambda size=len(before): target.stat().st_size > size, 240)  # noqa: B008
            stop(process, workers := psutil.Process(process.pid).children())
            assert "Traceback" not in process.communicate()[1] and process.returncode == status
        assert all_end(workers) and target.read_bytes().startswith(before)

    count = target.read_bytes().count(b"\n") + 5
    save(tmp_path, lines[:count])
    assert "left as it is" in subprocess.run([*command, "-q", "int8"], capture_output=True, text=True).stderr
    log = subprocess.run([*command, "--max-num-seqs=2"], capture_output=True, text=True, check=True).stderr
    rows = [json.loads(line) for line in target.read_text().splitlines()]
    assert [row["custom_id"] for row in rows] == list(range(count)) and f"{count}/{count}" in log
    assert len({row["response"]["body"]["choices"][0]["text"] for row in rows}) == 1
