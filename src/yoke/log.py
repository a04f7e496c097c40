"""Where the engine's log lines go."""

import logging
import os

from yoke.errors import StartError


def show_logs() -> None:
    """Print the `yoke` loggers on stderr, unless the application has set up logging itself."""
    logger = logging.getLogger("yoke")
    if logger.hasHandlers() or os.environ.get("VLLM_CONFIGURE_LOGGING") == "0":
        return
    if logger.level == logging.NOTSET:
        logger.setLevel(_level())
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger.addHandler(handler)
    logger.propagate = False  # or a root handler added later would print each line again


def _level() -> str:
    level = os.environ.get("VLLM_LOGGING_LEVEL", "").strip().upper() or "INFO"
    if level not in logging.getLevelNamesMapping():
        raise StartError(f"VLLM_LOGGING_LEVEL must be DEBUG, INFO, WARNING or ERROR, not {level!r}.")
    return level
