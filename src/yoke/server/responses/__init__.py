"""POST /v1/responses, without state: each request holds its whole conversation."""

from yoke.server.responses.reply import ResponseReply

__all__ = ["ResponseReply"]
