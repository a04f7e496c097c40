"""/metrics against what a client counts."""

import math
import time
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families
from serving import eventually
from streams import open_streams, texts

PATH = "/v1/completions"


def samples(server):
    with closing(server.open("/metrics")) as connection:
        text = connection.getresponse().read().decode()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def scrape(server):
    """Each value by its name, less `vllm:`, and by any label that tells its series apart."""
    values = {}
    for name, labels, value, *_ in samples(server):
        own = [labels[key] for key in ("le", "finished_reason", "rank") if key in labels]
        values[" ".join([name.removeprefix("vllm:"), *own])] = value
    return values


@pytest.fixture
def growth(proxied):
    """Gives how much each value has grown during the test."""
    assert eventually(lambda: proxied.call("/load")[1] == {"server_load": 0})
    before = scrape(proxied)
    return lambda: {name: value - before.get(name, 0) for name, value in scrape(proxied).items()}


def test_names_labels_and_buckets_are_those_of_vllm(proxied):
    ours = [sample for sample in samples(proxied) if not sample.name.startswith("process_")]
    assert {(each.labels["model_name"], each.labels["engine"]) for each in ours} == {('<b>"tiny"</b>', "0")}
    [info] = [each.labels for each in ours if each.name == "vllm:cache_config_info"]
    assert int(info["block_size"]) * int(info["num_gpu_blocks"]) == proxied.call("/status")[1]["cache_tokens"]

    def bounds(name):
        return " ".join(each.labels["le"] for each in ours if each.name == f"vllm:{name}_bucket")

    assert bounds("request_prompt_tokens") == "1.0 2.0 5.0 10.0 20.0 50.0 100.0 200.0 500.0 1000.0 +Inf"
    assert bounds("iteration_tokens_total").startswith("1.0 8.0 16.0 32.0")
    assert bounds("time_to_first_token_seconds").startswith("0.001 0.005 0.01 0.02")
    assert bounds("time_per_output_token_seconds") == bounds("inter_token_latency_seconds") != ""
    assert {
        "gpu_cache_usage_perc",
        "num_requests_swapped",
        "avg_generation_throughput_toks_per_s",
        "num_preemptions_total",
        "spec_decode_num_accepted_tokens_total",
    } < scrape(proxied).keys()


def test_counts_and_times_are_the_clients(proxied, growth):
    long = {"prompt": list(range(1, 151)), "max_tokens": 20, "ignore_eos": True, "cache_salt": "counts"}
    bodies = [
        long,
        long,
        {"prompt": [[1, 2, 3], [4, 5]], "n": 2, "max_tokens": 7, "ignore_eos": True},
        {"prompt": [1], "logit_bias": {9: 100}, "stop_token_ids": [9]},
        {"prompt": [1, 2, 3, 4], "max_tokens": 0, "echo": True},
    ]
    began = time.monotonic()
    usages = [proxied.call(PATH, body)[1]["usage"] for body in bodies]
    seconds = time.monotonic() - began
    assert proxied.call(PATH, {"prompt": [-1]})[0] == 400
    grown = growth()

    generated = sum(usage["completion_tokens"] for usage in usages)
    assert grown["generation_tokens_total"] == grown["request_generation_tokens_sum"] == generated == 69
    assert grown["prompt_tokens_total"] == sum(usage["prompt_tokens"] for usage in usages) == 310
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert grown["prefix_cache_hits_total"] == cached == 128
    reasons = ("length", "stop", "abort", "error")
    assert [grown[f"request_success_total {reason}"] for reason in reasons] == [7, 1, 0, 0]
    lengths = [grown[f"request_generation_tokens_bucket {bound}"] for bound in (1.0, 5.0, 10.0, 20.0, "+Inf")]
    assert lengths == [2, 2, 6, 8, 8]
    assert (grown["time_to_first_token_seconds_count"], grown["e2e_request_latency_seconds_count"]) == (7, 8)
    assert 0 < grown["inter_token_latency_seconds_count"] <= generated - 7
    assert grown["iteration_tokens_total_bucket 256.0"] - grown["iteration_tokens_total_bucket 128.0"] == 1

    queue, prefill, decode = (
        grown[f"request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode")
    )
    assert min(queue, prefill, decode) > 0
    assert math.isclose(decode, grown["inter_token_latency_seconds_sum"], abs_tol=1e-6)
    assert math.isclose(queue + prefill + decode, grown["e2e_request_latency_seconds_sum"], abs_tol=1e-6)
    assert queue + prefill + decode < 4 * seconds  # at most four ran at once
    assert "ended by length" in proxied.log and "150 prompt tokens, 20 generated" in proxied.log


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_seats_and_its_cache(proxied, growth, stream):
    body = {"prompt": [1], "n": 300, "max_tokens": 1000, "ignore_eos": True, "stream": stream}
    with closing(proxied.open(f"/llm/a{PATH}", body)):
        assert eventually(lambda: growth()["generation_tokens_total"] > 0, 60)
        now = scrape(proxied)
        assert now["num_requests_running"] + now["num_requests_waiting"] == 300
        assert now["num_requests_running"] <= 256 and 0 < now["kv_cache_usage_perc"] <= 1
    assert eventually(lambda: scrape(proxied)["kv_cache_usage_perc"] == 0, 60)
    grown = growth()
    assert (grown["request_success_total abort"], grown["e2e_request_latency_seconds_count"]) == (300, 0)
    assert grown["num_requests_running"] <= 0 and grown["generation_tokens_total"] < 300 * 1000


def test_a_killed_worker_shows_and_no_token_is_counted_twice(proxied, growth):
    def ready():
        now = scrape(proxied)
        return [now["yoke:engine_ready"], now["yoke:rank_ready 0"], now["yoke:rank_ready 1"]]

    def pids():
        return [rank["pid"] for rank in proxied.call("/status")[1]["ranks"]]

    workers = {worker.pid: worker for worker in proxied.workers()}
    assert ready() == [1, 1, 1] and sorted(pids()) == sorted(workers)
    victim, streams = workers[pids()[1]], open_streams(proxied, 800, count=4)
    victim.kill()
    assert eventually(lambda: ready() == [0, 0, 0])
    texts(streams)
    grown = growth()
    assert (grown["yoke:worker_restarts_total"], grown["generation_tokens_total"]) == (1, 4 * 800)
    assert grown["prompt_tokens_total"] == sum(len(stream.request["prompt"]) for stream in streams)
    assert grown["request_success_total length"] == grown["time_to_first_token_seconds_count"] == 4
    assert ready() == [1, 1, 1] and not workers.keys() & pids()


def test_the_log_gets_a_line_of_throughput(proxied):
    proxied.call(PATH, {"prompt": [1]})
    assert eventually(lambda: "tokens/s. Running:" in proxied.log, 30)
