"""Where the engine's log lines go."""

import logging


def show_logs() -> None:
    """Print the `yoke` loggers on stderr, unless the application has set up logging itself."""
    logger = logging.getLogger("yoke")
    if logger.hasHandlers():
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger.addHandler(handler)
    logger.propagate = False  # or a root handler added later would print each line again
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
