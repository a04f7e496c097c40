"""The settings of vLLM, old and new, that Yoke does not have under the same name.

Each is translated, ignored with a notice, or refused. The command line, `LLM` and docs/from-vllm.md
all follow this table. In it, `name?` is a switch, `name*` takes several values, and `name/-n` has a
short flag.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from yoke.errors import StartError

Settings = dict[str, Any]


@dataclass(frozen=True)
class Ignored:
    """It changes no result."""

    note: str


@dataclass(frozen=True)
class Refused:
    """It would change results or drop a guard. The `idle` values ask for nothing, nor do empty ones."""

    note: str
    idle: tuple[object, ...] = ()


@dataclass(frozen=True)
class Translated:
    """`apply` takes the value and Yoke's settings, which it adds to. It returns False if it had no use."""

    note: str
    apply: Callable[[Any, Settings], bool]


Rule = Ignored | Refused | Translated


@dataclass(frozen=True)
class Foreign:
    rule: Rule
    switch: bool
    several: bool
    short: str


def _object(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise StartError(f"{name} must be a JSON object, not {value!r}.")
    return value


def _speculate(value: object, settings: Settings) -> bool:
    options = _object("--speculative-config", value)
    if options.get("method", options.get("model", "ngram")) not in ("ngram", "[ngram]", "ngram_gpu"):
        return False
    settings.setdefault("speculation", True)
    if "num_speculative_tokens" in options:
        settings.setdefault("num_speculative_tokens", options["num_speculative_tokens"])
    return True


def _override(settings: Settings, **values: object) -> bool:
    settings["hf_overrides"] = {**_object("--hf-overrides", settings.get("hf_overrides", {})), **values}
    return True


def _scale_rope(value: object, settings: Settings) -> bool:
    return bool(value) and _override(settings, rope_scaling=_object("--rope-scaling", value))


def _set_theta(value: object, settings: Settings) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise StartError(f"--rope-theta must be a number above 0, not {value!r}.")
    return _override(settings, rope_theta=value)


def _use_ray(value: object, settings: Settings) -> bool:
    if value:
        settings.setdefault("distributed_executor_backend", "ray")
    return True


def _structure(value: object, settings: Settings) -> bool:
    if parser := _object("--structured-outputs-config", value).get("reasoning_parser"):
        settings.setdefault("reasoning_parser", parser)
    return bool(parser)


def _share_revision(value: object, settings: Settings) -> bool:
    if str(value) != ("main" if settings.get("tokenizer") else settings.get("revision", "main")):
        raise StartError(
            "--tokenizer-revision is supported only where it equals --revision. Download that tokenizer, "
            "and give its folder as --tokenizer."
        )
    return True


_TABLE: list[tuple[str, Rule]] = [
    (
        "speculative_config/-sc",
        Translated(
            "the ngram method sets --num-speculative-tokens; any other is replaced by drafts from the "
            "request's own text",
            _speculate,
        ),
    ),
    ("rope_scaling", Translated("sets rope_scaling in --hf-overrides", _scale_rope)),
    ("rope_theta", Translated("sets rope_theta in --hf-overrides", _set_theta)),
    ("worker_use_ray?", Translated("sets --distributed-executor-backend ray", _use_ray)),
    ("structured_outputs_config", Translated("only its reasoning_parser is read", _structure)),
    ("tokenizer_revision", Translated("must equal --revision", _share_revision)),
    # The model
    ("trust_remote_code? code_revision", Ignored("no code from a checkpoint is ever run")),
    (
        "tokenizer_mode config_format model_impl model_loader_extra_config safetensors_load_strategy "
        "ignore_patterns* use_tqdm_on_load? max_parallel_loading_workers skip_tokenizer_init?",
        Ignored("the checkpoint's config.json, tokenizer and safetensors are read in one way"),
    ),
    ("runner task", Refused("Yoke only generates text", ("auto", "generate"))),
    ("convert", Refused("Yoke only generates text", ("auto", "none"))),
    ("pooler_config override_pooler_config io_processor_plugin", Refused("Yoke only generates text")),
    ("hf_config_path", Refused("use --hf-overrides")),
    ("hf_token", Refused("set HF_TOKEN in the environment", (True,))),
    ("disable_sliding_window?", Refused("attention follows the checkpoint's config.json")),
    (
        "enable_lora? lora_modules* default_mm_loras enable_prompt_adapter? prompt_adapters* "
        "qlora_adapter_name_or_path",
        Refused("adapters must be merged into the checkpoint"),
    ),
    (
        "max_loras max_lora_rank max_cpu_loras lora_dtype lora_extra_vocab_size fully_sharded_loras? "
        "long_lora_scaling_factors max_prompt_adapters max_prompt_adapter_token",
        Ignored("no adapter is loaded"),
    ),
    # Memory
    (
        "swap_space preemption_mode kv_offloading_size kv_offloading_backend",
        Ignored("KV that does not fit is computed again, and never moved to the host"),
    ),
    ("cpu_offload_gb enable_sleep_mode?", Ignored("weights stay on their device")),
    ("kv_cache_dtype", Refused("the KV cache has the model's precision", ("auto", "bfloat16", "float16"))),
    ("calculate_kv_scales? quantization_param_path", Ignored("the KV cache is not quantized")),
    ("kv_transfer_config ec_transfer_config", Refused("prefill and decode run in one engine")),
    (
        "prefix_caching_hash_algo use_v2_block_manager? num_lookahead_slots kv_events_config "
        "disable_hybrid_kv_cache_manager?",
        Ignored("there is one manager of KV blocks"),
    ),
    # Scheduling and kernels
    (
        "enable_chunked_prefill? max_num_partial_prefills max_long_partial_prefills "
        "long_prefill_token_threshold disable_chunked_mm_input?",
        Ignored("long prompts are always chunked, by --max-num-batched-tokens"),
    ),
    ("scheduling_policy", Ignored("requests run by their priority, then in order of arrival")),
    (
        "async_scheduling? num_scheduler_steps multi_step_stream_outputs? scheduler_delay_factor "
        "disable_async_output_proc? max_paddings stream_interval",
        Ignored("there is one step loop"),
    ),
    (
        "compilation_config/-cc optimization_level/-O performance_mode max_seq_len_to_capture "
        "max_context_len_to_capture cuda_graph_sizes* cudagraph_capture_sizes* max_cudagraph_capture_size",
        Ignored("torch.compile is not used, and Yoke sizes its own CUDA graphs"),
    ),
    (
        "attention_backend attention_config/-ac disable_cascade_attn? kernel_config moe_backend "
        "enable_flashinfer_autotune? mm_encoder_attn_backend",
        Ignored("Yoke runs its own kernels"),
    ),
    (
        "speculative_model speculative_draft_tensor_parallel_size/-spec-draft-tp speculative_max_model_len "
        "speculative_disable_by_batch_size ngram_prompt_lookup_max ngram_prompt_lookup_min",
        Ignored("drafts come from the request's own text"),
    ),
    # Devices
    (
        "data_parallel_size/-dp data_parallel_size_local/-dpl data_parallel_address/-dpa "
        "data_parallel_rpc_port/-dpp data_parallel_backend/-dpb data_parallel_rank/-dpn "
        "data_parallel_start_rank/-dpr data_parallel_hybrid_lb? decode_context_parallel_size/-dcp",
        Ignored("one replica runs, on -tp times -pp devices, and others stay idle; raise -tp to use them"),
    ),
    (
        "enable_expert_parallel?/-ep enable_eplb? eplb_config all2all_backend",
        Ignored("ranks always hold whole experts"),
    ),
    (
        "disable_custom_all_reduce? distributed_timeout_seconds",
        Ignored("the collectives are tested at start, and chosen by that"),
    ),
    (
        "engine_use_ray? api_server_count/-asc disable_frontend_multiprocessing? tokenizer_pool_size "
        "tokenizer_pool_type tokenizer_pool_extra_config ray_workers_use_nsight?",
        Ignored("one process holds the API and the scheduler"),
    ),
    ("worker_cls", Refused("Yoke loads no plug-ins", ("auto",))),
    (
        "worker_extension_cls scheduler_cls logits_processors* logits_processor_pattern tool_parser_plugin "
        "reasoning_parser_plugin tool_server middleware",
        Refused("Yoke loads no plug-ins"),
    ),
    # Requests and replies
    (
        "enable_auto_tool_choice? enable_reasoning? enable_prompt_tokens_details? "
        "exclude_tools_when_tool_choice_none?",
        Ignored("this is always on"),
    ),
    (
        "guided_decoding_backend guided_decoding_disable_fallback? guided_decoding_disable_any_whitespace?",
        Ignored("llguidance enforces every constraint"),
    ),
    ("chat_template_content_format", Ignored("the chat template shows which form it takes")),
    ("trust_request_chat_template?", Ignored("a request that brings a template is refused")),
    ("logprobs_mode", Refused("logprobs are those of the raw logits", ("raw_logprobs",))),
    ("response_role", Refused("replies come from the assistant", ("assistant",))),
    ("return_tokens_as_token_ids? enable_force_include_usage?", Refused("each request says this for itself")),
    ("enable_prompt_embeds? enable_mm_embeds?", Refused("prompts are text, token ids and images")),
    ("allowed_media_domains*", Refused("images are fetched from any public address")),
    ("allowed_local_media_path", Ignored("a request that names a file is refused")),
    (
        "mm_processor_cache_gb mm_processor_cache_type disable_mm_preprocessor_cache? mm_encoder_tp_mode "
        "skip_mm_profiling? media_io_kwargs",
        Ignored("images take one path, and there is no video or audio"),
    ),
    # The server
    (
        "host port uds root_path served_model_name* api_key* ssl_certfile ssl_keyfile ssl_ca_certs "
        "ssl_cert_reqs allowed_origins* allowed_methods* allowed_headers* allow_credentials? "
        "nul_delimiter? disable_log_stats? enable_log_requests? shutdown_timeout",
        Ignored("`yoke serve` uses it, but `LLM` and the other commands run no server"),
    ),
    (
        "disable_log_requests? max_log_len enable_log_outputs? uvicorn_log_level log_config_file "
        "disable_uvicorn_access_log? disable_access_log_for_endpoints log_error_stack?",
        Ignored("requests are logged only with --enable-log-requests"),
    ),
    (
        "otlp_traces_endpoint collect_detailed_traces* show_hidden_metrics_for_version profiler_config "
        "enable_server_load_tracking? aggregate_engine_logging? kv_cache_metrics? enable_mfu_metrics?",
        Ignored("/metrics has all the figures there are"),
    ),
    (
        "disable_fastapi_docs? enable_offline_docs? enable_request_id_headers? "
        "enable_tokenizer_info_endpoint? h11_max_incomplete_event_size h11_max_header_count",
        Ignored("the server has no such option"),
    ),
    ("enable_metrics? output_tmp_dir", Ignored("run-batch listens nowhere, and writes only its output")),
    (
        "enable_ssl_refresh?",
        Ignored("certificates are read once, so restart the server when they are renewed"),
    ),
    ("ssl_ciphers", Refused("TLS uses Python's default ciphers")),
]

FOREIGN = {
    name.rstrip("?*"): Foreign(rule, name.endswith("?"), name.endswith("*"), short)
    for entries, rule in _TABLE
    for name, _, short in (entry.partition("/") for entry in entries.split())
}

# vLLM lacks these, so a prefix such as --tensor that is unique there must not become ambiguous by them.
YOKE_ONLY = {
    "allow_long_max_model_len",
    "allow_private_media",
    "join_timeout",
    "max_restarts",
    "node_devices",
    "rejoin_timeout",
    "speculation",
    "tensor_split",
    "worker_timeout",
}

# Values of a shared setting that change no result. The setting keeps its default, with this notice.
IGNORED_VALUES: dict[str, tuple[tuple[object, ...], str]] = {
    "block_size": ((1, 8), "blocks hold a multiple of 16 tokens"),
    "load_format": (
        ("hf", "mistral", "fastsafetensors", "instanttensor", "runai_streamer"),
        "the checkpoint's safetensors are read in one way",
    ),
}
