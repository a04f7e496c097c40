"""The `quantization_config` of AWQ, GPTQ and FP8. What cannot be run raises ValueError."""

from typing import Any

from yoke.quantization.scheme import HEAD, Kind, Quantization, Scheme, any_of

Options = dict[str, Any]


def awq(options: Options) -> Quantization:
    require(options, "bits", 4)
    require(options, "w_bit", 4)
    for key in ("version", "format", "checkpoint_format"):
        require(options, key, "gemm")
    if options.get("backend") == "llm-awq":
        raise ValueError("backend = llm-awq is not supported.")
    group = group_size(options.get("group_size", options.get("q_group_size", 128)))
    scheme = Scheme("awq", "int4", group, symmetric=False)
    ignored = f".*{any_of(options.get('modules_to_not_convert', []))}"
    return Quantization("awq", scheme, ignored=(HEAD, ignored))


def gptq(options: Options) -> Quantization:
    """GPTQModel's `dynamic` maps "+:pattern" to other options, and "-:pattern" leaves modules out."""
    dynamic = options.get("dynamic", {})
    rules = [(key.removeprefix("+:"), _gptq(options | dynamic[key])) for key in dynamic if key[:2] != "-:"]
    ignored = [key[2:] for key in dynamic if key[:2] == "-:"]
    if not options.get("lm_head"):
        ignored.append(HEAD)
    if steps := options.get("modules_in_block_to_quantize"):
        ignored.append(f"(?!{HEAD}|.*{any_of(name for step in steps for name in step)}$)")
    return Quantization("gptq", _gptq(options), rules=tuple(rules), ignored=tuple(ignored))


def fp8(options: Options) -> Quantization:
    """Without blocks, the shape of a projection's scale says whether it is by tensor or by channel."""
    require(options, "fmt", "e4m3")
    require(options, "expert_dtype", "fp8")
    rows, group = block_size(options, "weight_block_size") if "weight_block_size" in options else (1, None)
    names = [*options.get("modules_to_not_convert", []), *options.get("ignored_layers", [])]
    ignored = rf"(.*\.)?{any_of(names)}(\.|$)"
    scheme = Scheme("bytes", "fp8", group, rows)
    tables = tuple((rf".*{any_of([name])}$", scheme) for name in options.get("modules_to_convert", []))
    return Quantization(options["quant_method"], scheme, rules=tables, ignored=(HEAD, ignored))


def require(options: Options, key: str, *supported: object) -> Any:
    """An option's value, in lower case. The first that is supported is the default."""
    value = options.get(key, supported[0])
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise ValueError(f"{key} = {value} is not supported. Yoke reads {', '.join(map(str, supported))}.")
    return value


def refuse(options: Options, *keys: str) -> None:
    for key in keys:
        if options.get(key):
            raise ValueError(f"{key} is not supported.")


def group_size(size: int | None) -> int | None:
    return None if size == -1 else size


def block_size(options: Options, key: str) -> tuple[int, int]:
    sizes = options[key].split("x") if isinstance(options[key], str) else options[key]
    if len(sizes) != 2:
        raise ValueError(f"{key} = {options[key]} is not two sizes.")
    return int(sizes[0]), int(sizes[1])


def integers(options: Options, key: str, default: int) -> Kind:
    return "int4" if require({key: default} | options, key, 4, 8) == 4 else "int8"


def _gptq(options: Options) -> Scheme:
    refuse(options, "is_marlin_format", "adapter", "rotation")
    require(options, "pack_dtype", "int32")
    key = "checkpoint_format" if "checkpoint_format" in options else "format"
    return Scheme(
        require(options, key, "gptq", "gptq_v2"),
        integers(options, "bits", 4),
        group_size(options.get("group_size", 128)),
        symmetric=options.get("sym", True),
        act_order=options.get("desc_act", False) and not options.get("static_groups"),
    )
