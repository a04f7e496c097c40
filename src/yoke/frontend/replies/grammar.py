"""The constraint that holds a reply to its tools."""

from yoke.frontend import lark
from yoke.frontend.replies.format import Format
from yoke.frontend.replies.tools import Tools
from yoke.frontend.structured import StructuredOutputsParams
from yoke.frontend.tokenizer import Tokenizer


def constrain(
    calls: Format, tools: Tools, answer: StructuredOutputsParams | None, tokenizer: Tokenizer
) -> StructuredOutputsParams | None:
    """Calls alone if they are required. Otherwise valid calls, or the `answer` that the request asked for."""

    def fixed(text: str) -> str:
        return lark.literal(text, tokenizer) if text else ""

    opening = calls.OPENINGS[0]
    start = f"start: {fixed(opening)} calls"
    if not tools.required:
        if answer and answer.kind in ("json", "json_object") and tools.functions:
            start += f" | {lark.json({'type': 'object'} if answer.json_object else answer.json, answer)}"
        elif not answer and tools.strict:
            start = _free_text_or_calls(opening, tokenizer)
        else:
            return answer
    first, between, last = calls.FRAME
    more = f"({fixed(between)} call)*" if between is not None and tools.parallel else ""
    habit = f"({fixed(calls.HABIT)})?" if calls.HABIT else ""
    rules = [
        start,
        f"calls: {habit} {fixed(first)} call {more} {fixed(last)}",
        f"call: {' | '.join(calls.grammar(function, fixed) for function in tools.functions.values())}",
        calls.RULES,
    ]
    return StructuredOutputsParams(grammar="\n".join(rules))


def _free_text_or_calls(opening: str, tokenizer: Tokenizer) -> str:
    if not opening:
        return r"start: calls | /\s*[^{\s](?s:.*)/"
    return f"start: {lark.TEXT} | lead calls\n{lark.until('lead', opening, tokenizer)}"
