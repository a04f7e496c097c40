"""GET /status: what the page draws. Its counts are totals, and the page takes their differences."""

import time

from yoke.frontend.frontend import Frontend
from yoke.server.reply import Json
from yoke.server.tally import Histogram, Tally
from yoke.version import __version__


def status(frontend: Frontend, tally: Tally, model_name: str) -> Json:
    engine = frontend.engine.snapshot()
    return {
        "version": __version__,
        "model": model_name,
        "chat": frontend.chat.available,
        "health": frontend.health,
        "clock": time.monotonic(),
        "ranks": engine.ranks,
        "restarts": engine.counters.restarts,
        "running": engine.running,
        "waiting": engine.waiting,
        "cache_tokens": engine.blocks * frontend.config.block_size,
        "cache_tokens_used": engine.blocks_used * frontend.config.block_size,
        "prompt_tokens": tally.prompt_tokens,
        "generated_tokens": tally.generated_tokens,
        "first_token": _totals(tally.first_token),
        "between_tokens": _totals(tally.between_tokens),
    }


def _totals(histogram: Histogram) -> Json:
    return {"count": sum(histogram.counts), "seconds": histogram.sum}
