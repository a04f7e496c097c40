"""Small chat templates in the manner of each family, and what its models say."""

import json
from typing import NamedTuple

WEATHER = {
    "name": "weather",
    "description": "The forecast for a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}, "days": {"enum": [1, 2, 3]}},
        "required": ["city", "days"],
    },
}
CLOCK = {"name": "clock"}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]


def template(call, before="", after="", between="", opening=""):
    """`call` is Jinja for the function `f` of the call `c`."""
    return (
        "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.tool_call_id }}"
        "{% if m.reasoning_content %}(after {{ m.reasoning_content }}){% endif %}{{ m.content }}"
        f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}{{% endif %}}"
        "<|im_end|>{% endfor %}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant: {opening}{{% endif %}}"
    )


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def _xml(name, arguments):
    values = {key: dumps(each) if isinstance(each, dict | list) else each for key, each in arguments.items()}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


class Family(NamedTuple):
    template: str
    write: object  # from (name, arguments) pairs to what a model of the family would say


HERMES_CALL = '<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}</tool_call>'
FAMILIES = {
    "hermes": Family(
        template(HERMES_CALL),
        lambda calls: "\n".join(
            f"<tool_call>\n{dumps({'name': name, 'arguments': given})}\n</tool_call>" for name, given in calls
        ),
    ),
    "qwen3_coder": Family(
        template(
            "<tool_call><function={{ f.name }}>{% for key in f.arguments %}<parameter={{ key }}>"
            "{{ f.arguments[key] }}</parameter>{% endfor %}</function></tool_call>"
        ),
        lambda calls: "\n".join(_xml(*call) for call in calls),
    ),
    "llama3_json": Family(
        template('{# ipython #}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        lambda calls: "; ".join(dumps({"name": name, "parameters": given}) for name, given in calls),
    ),
    "mistral": Family(
        template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
        lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{dumps(given)}" for name, given in calls),
    ),
    "mistral-array": Family(
        template("{{ f | tojson }}", before="[TOOL_CALLS][", after="]", between=", "),
        lambda calls: "[TOOL_CALLS]" + dumps([{"name": name, "arguments": given} for name, given in calls]),
    ),
}
