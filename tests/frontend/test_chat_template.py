import re

import pytest
from dialects import FAMILIES, TOOLS
from folders import SMOL, folder_of, variant, windows_file

from yoke import RequestError, StartError
from yoke.frontend.chat import ChatTemplate
from yoke.frontend.tokenizer import load_pretrained

PLAIN = "{% for m in messages %}\n{{ m.role }}:{{ m.content }}\n{% endfor %}\n"
HELLO = [{"role": "user", "content": "hello"}]


def test_text_parts_are_all_joined(pretrained):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    assert (
        ChatTemplate(pretrained, PLAIN).render([{"role": "user", "content": parts}])["prompt"]
        == "user:one\ntwo\n"
    )


def test_developer_is_system_unless_the_template_knows_it(pretrained):
    messages = [{"role": "developer", "content": "x"}]
    assert ChatTemplate(pretrained, PLAIN).render(messages)["prompt"] == "system:x\n"
    assert (
        ChatTemplate(pretrained, "{{ messages[0].role == 'developer' }}").render(messages)["prompt"] == "True"
    )


def test_a_past_tool_call_has_empty_text_and_parsed_arguments(pretrained):
    template = "[{{ messages[0].content }}]{{ messages[0].tool_calls[0].function.arguments.city }}"
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"city": "Oslo"}'}}
    assert (
        ChatTemplate(pretrained, template).render([{"role": "assistant", "tool_calls": [call]}])["prompt"]
        == "[]Oslo"
    )


@pytest.mark.parametrize("text", ['{"city": "Os', "[1]"])
def test_past_arguments_that_are_no_object_are_shown_as_they_were(pretrained, text):
    template = ChatTemplate(pretrained, "{{ messages[0].tool_calls[0].function.arguments.arguments }}")
    call = {"function": {"name": "f", "arguments": text}}
    assert template.render([{"role": "assistant", "tool_calls": [call]}])["prompt"] == text


def test_variables_and_continuation_reach_the_template(pretrained):
    assert (
        ChatTemplate(pretrained, "{{ mood }}").render(HELLO, variables={"mood": "calm"})["prompt"] == "calm"
    )
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    text = ChatTemplate(pretrained, None).render(
        messages, add_generation_prompt=False, continue_final_message=True
    )["prompt"]
    assert text.endswith("assistant\nWell")


def test_a_template_file_from_windows_renders_the_same(pretrained, tmp_path):
    (tmp_path / "t.jinja").write_bytes(windows_file(PLAIN))
    assert ChatTemplate(pretrained, str(tmp_path / "t.jinja")).render(HELLO)["prompt"] == "user:hello\n"


def test_chat_template_jinja_is_loaded_and_may_use_the_generation_tag(tmp_path):
    source = windows_file("{% generation %}\n{{ messages[0].content }}\n!{% endgeneration %}")
    folder = variant(
        tmp_path, SMOL, {"chat_template.jinja": source, "tokenizer_config.json": {"chat_template": None}}
    )
    assert ChatTemplate(load_pretrained(folder), None).render(HELLO)["prompt"] == "hello\n!"


def test_a_model_without_a_template_says_what_to_do():
    with pytest.raises(RequestError, match="--chat-template"):
        ChatTemplate(load_pretrained(folder_of("gpt2")), None).render(HELLO)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ 1 // 0 }}", "zero"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_fails_the_request(pretrained, template, words):
    with pytest.raises(RequestError, match=words):
        ChatTemplate(pretrained, template).render(HELLO)


@pytest.mark.parametrize(("setting", "words"), [("missing.jinja", "missing.jinja"), ("{% for %}", "line 1")])
def test_a_bad_template_setting_stops_the_start(pretrained, setting, words):
    with pytest.raises(StartError, match=words):
        ChatTemplate(pretrained, setting)


def calling(*ids):
    calls = [
        {"id": each, "function": {"name": "weather", "arguments": f'{{"city": "{each}"}}'}} for each in ids
    ]
    results = [{"role": "tool", "tool_call_id": each, "content": f"Sun in {each}"} for each in ids]
    return [*HELLO, {"role": "assistant", "tool_calls": calls}, *results]


def test_a_template_without_tools_gets_them_as_text_in_alternating_turns(pretrained):
    text = ChatTemplate(pretrained, PLAIN).render([*calling("Oslo", "Lima"), *HELLO], tools=TOOLS)["prompt"]
    assert re.findall("^(user|assistant|tool):", text, re.MULTILINE) == ["user", "assistant", "user"]
    order = [
        "The forecast for a city.",
        "hello",
        '{"city": "Lima"}}\n</tool_call>',
        "Sun in Oslo",
        "Sun in Lima",
    ]
    assert sorted(order, key=text.index) == order


def test_a_named_parser_decides_the_format_that_is_asked_for(pretrained):
    template = ChatTemplate(pretrained, PLAIN, tool_call_parser="Qwen3_Coder")
    assert "<function=function_name>" in template.render(HELLO, tools=TOOLS)["prompt"]


@pytest.mark.parametrize("setting", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_parser_stops_the_start(pretrained, setting):
    with pytest.raises(StartError, match=r"parser kimi is not supported.*mistral"):
        ChatTemplate(pretrained, None, **{setting: "kimi"})


def test_mistral_gets_ids_of_nine_characters_that_still_pair_up(pretrained):
    text = ChatTemplate(pretrained, FAMILIES["mistral"].template).render(calling("toolu_1", "a1b2c3d4e"))[
        "prompt"
    ]
    ids = re.findall(r"\[CALL_ID\](\w{9})\[ARGS\]", text)
    assert ids == re.findall(r"tool: (\w{9})Sun", text) and ids[1] == "a1b2c3d4e"


def test_mistral_gets_its_tools_once_however_often_a_message_repeats(pretrained):
    source = "{% for m in messages if m == messages[-1] %}{{ tools | length }}{% endfor %}"
    template = ChatTemplate(pretrained, source + "{# [TOOL_CALLS] tool_calls #}")
    assert template.render(HELLO * 3, tools=TOOLS)["prompt"] == "2"


@pytest.mark.parametrize("cities", [("Oslo", "Lima"), ("Oslo", "Oslo")])
def test_llama_gets_one_call_in_a_turn(pretrained, cities):
    text = ChatTemplate(pretrained, FAMILIES["llama3_json"].template).render(calling(*cities))["prompt"]
    assert re.findall(r"(assistant|tool): [^<]*?(Oslo|Lima)", text) == [
        (role, city) for city in cities for role in ("assistant", "tool")
    ]


def test_a_checkpoints_template_for_tools_is_used_only_with_them(tmp_path):
    sources = {"default": PLAIN, "tool_use": FAMILIES["hermes"].template}
    listed = [{"name": name, "template": source} for name, source in sources.items()]
    pretrained = load_pretrained(
        variant(tmp_path, SMOL, {"tokenizer_config.json": {"chat_template": listed}})
    )
    assert ChatTemplate(pretrained, None).render(HELLO)["prompt"] == "user:hello\n"
    assert ChatTemplate(pretrained, None).render(HELLO, tools=TOOLS)["prompt"].startswith("Tools: [")


def test_documents_and_default_variables_reach_the_template(pretrained):
    template = ChatTemplate(pretrained, "{{ a }}{{ b }}{{ documents[0].text }}", variables={"a": 1, "b": 2})
    assert template.render(HELLO, variables={"b": 3}, documents=[{"text": "!"}])["prompt"] == "13!"
