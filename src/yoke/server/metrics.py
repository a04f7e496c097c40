"""GET /metrics, under vLLM's names. The families are built only when they are scraped."""

import math
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.responses import Response

from yoke.core.messages import Counters, Snapshot
from yoke.frontend.frontend import Frontend
from yoke.server.pace import Pace
from yoke.server.tally import Histogram, Tally

_STEP_POWERS = (0, *range(3, 15))  # vLLM's bounds for the tokens in a step, as powers of two


class Metrics(Collector):
    def __init__(self, frontend: Frontend, tally: Tally, pace: Pace, model_name: str) -> None:
        self._frontend, self._tally, self._pace = frontend, tally, pace
        self._labels = {"model_name": model_name, "engine": "0"}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def response(self, accept: str) -> Response:
        encode, kind = choose_encoder(accept)
        return Response(encode(self._registry), headers={"content-type": kind})

    def collect(self) -> Iterator[Metric]:
        engine = self._frontend.engine.snapshot()
        yield from self._gauges(engine)
        yield from self._counters(engine.counters)
        yield from self._histograms(engine.counters)
        yield from self._health(engine)

    def _gauges(self, engine: Snapshot) -> Iterator[Metric]:
        gauge, pace, config = self._gauge, self._pace, self._frontend.config
        usage = engine.blocks_used / max(engine.blocks, 1)
        yield gauge("vllm:num_requests_running", "Sequences that hold a seat.", engine.running)
        yield gauge("vllm:num_requests_waiting", "Sequences in the queue.", engine.waiting)
        yield gauge("vllm:kv_cache_usage_perc", "The share of KV blocks in use, from 0 to 1.", usage)
        yield gauge(
            "vllm:cache_config_info",
            "The KV cache's settings.",
            1,
            block_size=str(config.block_size),
            num_gpu_blocks=str(engine.blocks),
            enable_prefix_caching=str(config.enable_prefix_caching),
            gpu_memory_utilization=str(config.gpu_memory_utilization),
        )
        # vLLM has dropped these, but older dashboards and autoscalers read them.
        hit_rate = engine.counters.prefix_hits / max(engine.counters.prefix_queries, 1)
        yield gauge("vllm:gpu_cache_usage_perc", "The same as kv_cache_usage_perc.", usage)
        yield gauge("vllm:gpu_prefix_cache_hit_rate", "Prefix hits over queries, since the start.", hit_rate)
        yield gauge("vllm:cpu_cache_usage_perc", "Always 0: nothing is swapped.", 0)
        yield gauge("vllm:num_requests_swapped", "Always 0: nothing is swapped.", 0)
        yield gauge("vllm:avg_prompt_throughput_toks_per_s", "Over the last 10 s.", pace.prompt_rate)
        yield gauge("vllm:avg_generation_throughput_toks_per_s", "Over the last 10 s.", pace.generation_rate)

    def _counters(self, core: Counters) -> Iterator[Metric]:
        tally = self._tally
        for name, help, value in (
            ("vllm:prompt_tokens", "Prompt tokens, cached ones included.", tally.prompt_tokens),
            ("vllm:generation_tokens", "Tokens generated.", tally.generated_tokens),
            ("vllm:num_preemptions", "Times that a sequence gave up its seat.", core.preemptions),
            ("vllm:prefix_cache_queries", "Prompt tokens sought in the prefix cache.", core.prefix_queries),
            ("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache.", core.prefix_hits),
            ("vllm:gpu_prefix_cache_queries", "The same as prefix_cache_queries.", core.prefix_queries),
            ("vllm:gpu_prefix_cache_hits", "The same as prefix_cache_hits.", core.prefix_hits),
            ("vllm:spec_decode_num_drafts", "Drafts tried.", core.drafts),
            ("vllm:spec_decode_num_draft_tokens", "Tokens in those drafts.", core.draft_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted.", core.accepted_tokens),
            ("yoke:worker_restarts", "Restarts of the workers.", core.restarts),
        ):
            family = Metric(name, help, "counter")
            family.add_sample(f"{name}_total", self._labels, value)
            yield family
        family = Metric("vllm:request_success", "Sequences that have ended, by the reason.", "counter")
        for reason, count in tally.endings.items():
            family.add_sample(f"{family.name}_total", self._labels | {"finished_reason": reason}, count)
        yield family

    def _histograms(self, core: Counters) -> Iterator[Metric]:
        tally = self._tally
        for name, help, histogram in (
            ("time_to_first_token_seconds", "From arrival to the first token.", tally.first_token),
            (
                "inter_token_latency_seconds",
                "Between steps that give a sequence tokens.",
                tally.between_tokens,
            ),
            ("time_per_output_token_seconds", "The same as inter_token_latency.", tally.between_tokens),
            ("request_time_per_output_token_seconds", "Decode time for each later token.", tally.per_token),
            ("e2e_request_latency_seconds", "From arrival to the last token.", tally.whole),
            ("request_queue_time_seconds", "The wait for the first admission.", tally.queued),
            ("request_prefill_time_seconds", "From admission to the first token.", tally.prefill),
            ("request_decode_time_seconds", "From the first token to the last.", tally.decode),
            ("request_inference_time_seconds", "From admission to the last token.", tally.inference),
            ("request_params_n", "Choices for each prompt.", tally.choices),
            ("iteration_tokens_total", "Tokens computed in a step.", _step_tokens(core)),
        ):
            yield self._histogram(f"vllm:{name}", help, histogram)
        for name, help, histogram in (
            ("request_prompt_tokens", "Tokens in a prompt.", tally.prompt_lengths),
            ("request_generation_tokens", "Tokens in a reply.", tally.reply_lengths),
            (
                "request_max_num_generation_tokens",
                "The same as request_generation_tokens.",
                tally.reply_lengths,
            ),
            ("request_params_max_tokens", "Tokens that a reply may have.", tally.max_tokens),
        ):
            yield self._histogram(f"vllm:{name}", help, histogram, self._frontend.validator.max_model_len)

    def _health(self, engine: Snapshot) -> Iterator[Metric]:
        yield self._gauge("yoke:engine_ready", "1 unless it is recovering.", self._frontend.health == "ready")
        family = Metric("yoke:rank_ready", "1 while the rank's worker serves.", "gauge")
        for rank in engine.ranks:
            labels = {"rank": str(rank.rank), "node": str(rank.node), "device": rank.device}
            family.add_sample(family.name, self._labels | labels, rank.health == "ready")
        yield family

    def _gauge(self, name: str, help: str, value: float, **labels: str) -> Metric:
        family = Metric(name, help, "gauge")
        family.add_sample(name, self._labels | labels, value)
        return family

    def _histogram(self, name: str, help: str, histogram: Histogram, highest: float = math.inf) -> Metric:
        family, totals = Metric(name, help, "histogram"), list(accumulate(histogram.counts))
        for bound, total in zip((*histogram.bounds, math.inf), totals, strict=True):
            if bound <= highest or bound == math.inf:
                labels = self._labels | {"le": str(bound).replace("inf", "+Inf")}
                family.add_sample(f"{name}_bucket", labels, total)
        family.add_sample(f"{name}_count", self._labels, totals[-1])
        family.add_sample(f"{name}_sum", self._labels, histogram.sum)
        return family


def _step_tokens(core: Counters) -> Histogram:
    histogram = Histogram([2**power for power in _STEP_POWERS])
    for power, count in enumerate(core.step_sizes):
        histogram.counts[sum(power > bound for bound in _STEP_POWERS)] += count
    histogram.sum = core.step_tokens
    return histogram
