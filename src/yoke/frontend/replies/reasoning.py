"""The markers around a model's reasoning, which comes first in a reply."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Reasoning:
    start: str
    end: str
    opened: bool = False  # by the prompt, so that the reply begins inside it
    shown: bool = True

    def after(self, prompt: str, begun: str) -> Self | None:
        """How the reply to a prompt stands; None if it cannot reason. `begun` is a message to continue."""
        tail = prompt.rstrip()
        if tail.endswith(self.start) or begun.rfind(self.start) > begun.rfind(self.end):
            return replace(self, opened=True)
        return None if begun or tail.endswith(self.end) else self


_THINK = Reasoning("<think>", "</think>")

# By the names of vLLM's `--reasoning-parser`.
REASONINGS = dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "olmo3"), _THINK) | {
    "mistral": Reasoning("[THINK]", "[/THINK]")
}
