import asyncio
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import scripted
from folders import SMOL, variant
from serving import all_end
from transformers import AutoTokenizer

from yoke import LLM, RequestError, SamplingParams, StartError

BOS, COMMA = 1, 28
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """SmolLM2 with sampling defaults, a comma among its EOS ids, and a tokenizer that adds BOS."""
    bos = "<|im_start|>"
    template = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    add_bos = {
        "type": "TemplateProcessing",
        "single": template,
        "pair": template,
        "special_tokens": {bos: {"id": bos, "ids": [BOS], "tokens": [bos]}},
    }
    changes = {
        "generation_config.json": {"temperature": 0, "max_new_tokens": 3, "eos_token_id": [2, COMMA]},
        "tokenizer.json": {"post_processor": add_bos},
    }
    return variant(tmp_path_factory.mktemp("model"), SMOL, changes)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, max_model_len=2048, max_num_seqs=8, max_num_queued_reqs=4) as llm:
        yield llm


def test_outputs_have_vllms_shape(llm, folder, capsys):
    reference = AutoTokenizer.from_pretrained(folder)
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=2, prompt_logprobs=0)
    [output] = llm.generate("The capital of France is", params)
    [choice] = output.outputs
    assert "1/1" in capsys.readouterr().err
    assert output.finished and output.prompt_token_ids == reference.encode(output.prompt)
    assert choice.text == reference.decode(choice.token_ids)
    assert choice.finish_reason == "length" and len(choice.token_ids) == 3
    chosen = [table[token] for token, table in zip(choice.token_ids, choice.logprobs, strict=True)]
    assert [[entry.rank for entry in table.values()] for table in choice.logprobs] == [[1, 2]] * 3
    assert "".join(entry.decoded_token for entry in chosen) == choice.text
    assert choice.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in chosen))
    assert output.prompt_logprobs[0] is None
    assert [list(table) for table in output.prompt_logprobs[1:]] == [
        [id] for id in output.prompt_token_ids[1:]
    ]


def test_any_number_of_prompts_of_any_form_come_back_in_order(llm):
    prompts = ["Hello", [19556], {"prompt": "Hello"}, {"prompt_token_ids": [19556]}] * 5
    params = [SamplingParams(max_tokens=3 - place % 3, ignore_eos=True) for place in range(len(prompts))]
    outputs = llm.generate(prompts, params, use_tqdm=False)
    assert [output.prompt_token_ids for output in outputs] == [[BOS, 19556], [19556]] * 10
    assert [len(output.outputs[0].token_ids) for output in outputs] == [each.max_tokens for each in params]
    assert llm.generate([], use_tqdm=False) == []


def test_the_checkpoints_defaults_apply_only_without_params(llm):
    prompt = "The capital of France is"
    [default], [given] = llm.generate(prompt), llm.generate(prompt, GREEDY)
    assert default.outputs[0].token_ids == given.outputs[0].token_ids[:3]


def test_every_eos_id_stops_unless_ignored_or_too_early(llm):
    def reply(**options):
        [output] = llm.generate("Hi", SamplingParams(max_tokens=4, logit_bias={COMMA: 100}, **options))
        return output.outputs[0]

    stopped = reply()
    assert (stopped.text, stopped.token_ids, stopped.finish_reason, stopped.stop_reason) == (
        "",
        [COMMA],
        "stop",
        None,
    )
    assert reply(ignore_eos=True).text == ",,,,"
    assert reply(min_tokens=2).token_ids.index(COMMA) == 2


def test_a_chat_has_one_bos(llm, folder):
    messages = [{"role": "user", "content": "Hi"}]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, add_generation_prompt=True)
    outputs = llm.chat(messages, GREEDY) + llm.chat([messages, messages], GREEDY)
    assert [output.prompt_token_ids for output in outputs] == [expected["input_ids"]] * 3
    assert outputs[0].prompt_token_ids[:2].count(BOS) == 1


def test_a_chat_shows_the_model_its_tools(llm):
    [output] = llm.chat([{"role": "user", "content": "Hi"}], GREEDY, tools=[{"function": {"name": "clock"}}])
    assert '{"name": "clock"' in output.prompt


def test_a_bad_call_raises_and_leaves_the_engine_usable(llm):
    with pytest.raises(RequestError, match="999999"):
        llm.generate(["fine", [999999]])
    with pytest.raises(RequestError, match="1 entries for 2 prompts"):
        llm.generate(["a", "b"], [GREEDY])
    with pytest.raises(RequestError, match="tool needs"):
        llm.chat([{"role": "user", "content": "Hi"}], tools=[{}])
    assert len(llm.generate("Hi", GREEDY)[0].outputs[0].token_ids) == 4


def test_the_users_tokenizer_cannot_disturb_the_engines(llm):
    assert len(llm.get_tokenizer()("one two three four", truncation=True, max_length=2)["input_ids"]) == 2
    assert len(llm.generate("one two three four", GREEDY)[0].prompt_token_ids) == 5


def test_it_works_inside_a_running_loop_and_from_threads(llm):
    async def cell():
        return llm.generate("Hi", GREEDY)[0].outputs[0].text

    with ThreadPoolExecutor(3) as pool:
        texts = set(pool.map(lambda _: asyncio.run(cell()), range(3)))
    assert texts == {llm.generate("Hi", GREEDY)[0].outputs[0].text}


@pytest.mark.timeout(60, func_only=True)
def test_ctrl_c_aborts_the_call(llm):
    endless = SamplingParams(max_tokens=None, ignore_eos=True, n=64)  # minutes of work, ahead in the queue
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate("Hi", endless)
    signal.signal(signal.SIGINT, earlier)
    assert llm.generate("Hi", GREEDY)[0].finished


def test_an_unknown_keyword_is_named():
    with pytest.raises(StartError, match=r"max_model_length .* max_model_len\?"):
        LLM(SMOL, max_model_length=5)


def test_a_script_needs_no_guard_and_leaves_no_worker(tmp_path):
    (tmp_path / "script.py").write_text("""
import json, psutil, sys
from yoke import LLM, SamplingParams

collected = LLM(sys.argv[1])
del collected
assert not psutil.Process().children()
llm = LLM(sys.argv[1])
text = llm.generate("@plain", SamplingParams(temperature=0, max_tokens=1))[0].outputs[0].text
print(json.dumps([text, [child.pid for child in psutil.Process().children()]]))
""")
    command = [sys.executable, tmp_path / "script.py", scripted.save(tmp_path / "model")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    text, workers = json.loads(result.stdout)
    assert text == "Hello" and workers
    assert all_end([psutil.Process(pid) for pid in workers if psutil.pid_exists(pid)])
