"""Failures that are told to the user in a sentence, with no traceback."""


class YokeError(Exception):
    """`cause` is an id in `yoke.causes`, for the failures that have a remedy there."""

    cause: str | None = None

    @property
    def __notes__(self) -> list[str]:  # type: ignore[override]
        """What follows the message. Python prints it too, if the error is never caught."""
        if self.cause is None:
            return []
        from yoke.causes import CAUSES

        known = CAUSES.get(self.cause)  # a head of another version may name a cause that this one lacks
        return [f"Cause: {known.id}", f"Remedy: {known.remedy}"] if known else []


class StartError(YokeError):
    """The engine cannot start: a setting, the checkpoint or the machine is at fault."""

    cause: str

    def __init__(self, message: str, cause: str = "bad-setting") -> None:
        super().__init__(message)
        self.cause = cause


class CheckpointError(StartError):
    """A file of the model is missing or damaged."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "model-files-bad")

    @classmethod
    def unreadable(cls, path: object, error: Exception) -> "CheckpointError":
        return cls(f"Cannot read {path}: {error}. The file may be incomplete or damaged.")


class RequestError(YokeError, ValueError):
    """One request is invalid. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class OverloadedError(YokeError):
    """The queue is full. The same request may succeed later."""


class EngineError(YokeError):
    """The engine could not finish a valid request."""

    def __init__(self, message: str | None, cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause
