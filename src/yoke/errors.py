"""Failures that are told to the user in a sentence, with no traceback."""


class YokeError(Exception):
    """The message names the cause and, where there is one, the remedy."""


class StartError(YokeError):
    """The engine cannot start: a setting, the checkpoint or the machine is at fault."""


class RequestError(YokeError, ValueError):
    """One request is invalid. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class OverloadedError(YokeError):
    """The queue is full. The same request may succeed later."""


class EngineError(YokeError):
    """The engine could not finish a valid request."""
