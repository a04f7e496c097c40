"""Agents' conversations, in the order of roles that every chat template takes."""

from collections.abc import Iterable

from yoke.server.reply import Json


def in_turns(messages: Iterable[Json]) -> list[Json]:
    """Joins neighbours of one role. Each message's content is a list of parts.

    Many templates take a system message only at the start. A later one joins the input before it, since
    moving it to the start would change the prompt's prefix, and so empty the cache, at every turn.
    """
    turns: list[Json] = []
    for message in messages:
        role = "system" if message["role"] == "developer" else message["role"]
        before = turns[-1]["role"] if turns else None
        late = role == "system" and before not in (None, "system")
        joins = before != "assistant" if late else before == role != "tool"
        if not joins:
            turns.append(message | {"role": "user" if late else role, "content": [], "tool_calls": []})
        turns[-1]["content"] += message["content"]
        turns[-1]["tool_calls"] += message.get("tool_calls", ())
    return turns
