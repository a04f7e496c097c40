"""Anthropic's POST /v1/messages and /v1/messages/count_tokens."""

from yoke.server.messages.reply import MessageReply, count_tokens
from yoke.server.messages.request import CountOptions

__all__ = ["CountOptions", "MessageReply", "count_tokens"]
