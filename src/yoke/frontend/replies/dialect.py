"""How a model writes tool calls and reasoning, as its chat template shows."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from yoke.errors import StartError
from yoke.frontend.replies.format import Format
from yoke.frontend.replies.hermes import Hermes
from yoke.frontend.replies.llama import Llama
from yoke.frontend.replies.mistral import Mistral, MistralArray
from yoke.frontend.replies.qwen_coder import QwenCoder
from yoke.frontend.replies.reasoning import REASONINGS, Reasoning

# By the names of vLLM's `--tool-call-parser`, in the order in which they are tried on a template.
FORMATS: dict[str, tuple[Format, ...]] = {
    "qwen3_coder": (QwenCoder(),),
    "qwen3_xml": (QwenCoder(),),
    "hermes": (Hermes(),),
    "mistral": (Mistral(), MistralArray()),
    "llama3_json": (Llama(),),
    "llama4_json": (Llama(),),
}


@dataclass(frozen=True)
class Dialect:
    calls: Format
    reasoning: Reasoning | None
    # What the template does not show is written into the messages' text.
    shows_tools: bool  # and asks for calls in a format that can be read
    shows_calls: bool  # past ones

    @classmethod
    def of(cls, tool_call_parser: str | None, reasoning_parser: str | None, template: str) -> Self:
        named = _named("--tool-call-parser", tool_call_parser, FORMATS)
        candidates = FORMATS[named] if named else [each for group in FORMATS.values() for each in group]
        calls = next((each for each in candidates if each.fits(template)), candidates[0] if named else None)
        if named := _named("--reasoning-parser", reasoning_parser, REASONINGS):
            reasoning: Reasoning | None = REASONINGS[named]
        else:
            found = (each for each in REASONINGS.values() if each.start in template or each.end in template)
            reasoning = next(found, None)
        return cls(
            calls or Hermes(),
            reasoning,
            shows_tools=bool(calls and re.search(r"\btools\b", template)),
            shows_calls="tool_calls" in template,
        )


def _named(flag: str, name: str | None, known: Collection[str]) -> str | None:
    if name and name.lower() not in known:
        raise StartError(
            f"{flag} {name} is not supported. Leave it out, and the chat template decides, "
            f"or give one of {', '.join(sorted(known))}."
        )
    return name and name.lower()
