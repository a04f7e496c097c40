"""Options of OpenAI's and vLLM's APIs that would change a result and that Yoke does not implement."""

from collections.abc import Mapping
from typing import Any

from yoke.errors import RequestError

# Each with the values, beside None, that ask for nothing.
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "chat_template": (),
    "extra_args": ({},),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "lora_request": (),
    "modalities": (["text"],),
    "moderation": (),
    "prompt_embeds": (),
    "suffix": ("",),
    "thinking_token_budget": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "web_search_options": (),
}


def refuse_unsupported(options: Mapping[str, Any]) -> None:
    for name in sorted(options.keys() & _IDLE_VALUES.keys()):
        if options[name] is not None and options[name] not in _IDLE_VALUES[name]:
            raise unsupported(name)


def unsupported(name: str) -> RequestError:
    return RequestError(f"{name} is not supported. Leave it out of the request.", name)
