"""A run's figures, as a table and as JSON."""

from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from rich.console import Console
from rich.table import Table

from yoke.bench.load import Run
from yoke.bench.settings import Output
from yoke.errors import YokeError

_PERCENTILES = (50, 90, 99)
_TOTALS = {
    "completed": "Requests completed",
    "failed": "Requests failed",
    "duration_s": "Duration (s)",
    "input_tokens": "Input tokens",
    "output_tokens": "Output tokens",
    "requests_per_s": "Requests/s",
    "output_tokens_per_s": "Output tokens/s",
    "total_tokens_per_s": "Total tokens/s",
}
_LATENCIES = {
    "ttft_ms": "To first token",
    "itl_ms": "Between chunks",
    "tpot_ms": "Per later token",
    "e2e_ms": "End to end",
}


def summarize(run: Run) -> dict[str, Any]:
    good = [timing for timing in run.timings if timing.error is None]
    inputs, outputs = sum(each.input_tokens for each in good), sum(each.output_tokens for each in good)
    return {
        "completed": len(good),
        "failed": len(run.timings) - len(good),
        "duration_s": run.seconds,
        "input_tokens": inputs,
        "output_tokens": outputs,
        "requests_per_s": len(good) / run.seconds,
        "output_tokens_per_s": outputs / run.seconds,
        "total_tokens_per_s": (inputs + outputs) / run.seconds,
        "ttft_ms": _spread([each.arrivals[0] - each.start for each in good]),
        "itl_ms": _spread([after - before for each in good for before, after in pairwise(each.arrivals)]),
        # Unlike the gaps between chunks, this does not depend on how many tokens a chunk carries.
        "tpot_ms": _spread(
            [
                (each.arrivals[-1] - each.arrivals[0]) / (each.output_tokens - 1)
                for each in good
                if each.output_tokens > 1
            ]
        ),
        "e2e_ms": _spread([each.end - each.start for each in good]),
        "errors": dict(Counter(timing.error for timing in run.timings if timing.error).most_common()),
    }


def publish(run: Run, settings: dict[str, Any], output: Output) -> None:
    """Show the figures, and then raise if any request failed."""
    figures = summarize(run)
    settings = {name: value for name, value in settings.items() if name != "api_key"}
    text = msgspec.json.format(msgspec.json.encode({"settings": settings, **figures})).decode()
    if output.json:
        print(text)
    else:
        Console().print(*_tables(figures))
    if output.output_json:
        try:
            Path(output.output_json).write_text(text + "\n", encoding="utf-8")
        except OSError as error:
            raise YokeError(f"Cannot write {output.output_json}: {error.strerror}.") from None
    if figures["failed"]:
        raise YokeError(
            f"{figures['failed']} requests failed, most often with: {next(iter(figures['errors']))}"
        )


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    values = np.array(seconds) * 1000
    percentiles = {f"p{rank}": float(np.percentile(values, rank)) for rank in _PERCENTILES}
    return {"mean": float(values.mean()), **percentiles, "max": float(values.max())}


def _tables(figures: dict[str, Any]) -> tuple[Table, Table]:
    totals = Table(show_header=False)
    totals.add_column()
    totals.add_column(justify="right")
    for key, label in _TOTALS.items():
        value = figures[key]
        totals.add_row(label, f"{value:,}" if isinstance(value, int) else f"{value:,.2f}")
    latencies = Table("Latency (ms)")
    for heading in ("mean", *(f"p{rank}" for rank in _PERCENTILES), "max"):
        latencies.add_column(heading, justify="right")
    for key, label in _LATENCIES.items():
        if figures[key]:
            latencies.add_row(label, *(f"{value:,.1f}" for value in figures[key].values()))
    return totals, latencies
