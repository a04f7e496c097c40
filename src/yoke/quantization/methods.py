"""The `quantization_config` of AWQ, GPTQ and FP8."""

from yoke.jsonfile import Json, present, typed
from yoke.quantization.options import block_size, group_size, integers, names, refuse, require
from yoke.quantization.patterns import HEAD, any_of
from yoke.quantization.scheme import Quantization, Scheme


def awq(options: Json) -> Quantization:
    require(options, "bits", 4)
    require(options, "w_bit", 4)
    for key in ("version", "format", "checkpoint_format"):
        require(options, key, "gemm")
    if options.get("backend") == "llm-awq":
        raise ValueError("backend = llm-awq is not supported.")
    group = group_size(options, "group_size" if "group_size" in options else "q_group_size", 128)
    scheme = Scheme("awq", "int4", group, symmetric=False)
    ignored = f".*{any_of(names(options, 'modules_to_not_convert'))}"
    return Quantization("awq", scheme, ignored=(HEAD, ignored))


def gptq(options: Json) -> Quantization:
    """GPTQModel's `dynamic` maps "+:pattern" to other options, and "-:pattern" leaves modules out."""
    rules, ignored = [], [] if options.get("lm_head") else [HEAD]
    for pattern, changes in typed(options, "dynamic", dict[str, Json | None], {}).items():
        if pattern.startswith("-:"):
            ignored.append(pattern[2:])
        else:
            rules.append((pattern.removeprefix("+:"), _gptq(options | present(changes or {}))))
    if steps := typed(options, "modules_in_block_to_quantize", list[list[str]]):
        ignored.append(f"(?!{HEAD}|.*{any_of(name for step in steps for name in step)}$)")
    return Quantization("gptq", _gptq(options), rules=tuple(rules), ignored=tuple(ignored))


def fp8(options: Json) -> Quantization:
    """Without blocks, the shape of a projection's scale says whether it is by tensor or by channel."""
    require(options, "fmt", "e4m3")
    require(options, "expert_dtype", "fp8")
    rows, group = block_size(options, "weight_block_size") if "weight_block_size" in options else (1, None)
    ignored = rf"(.*\.)?{any_of(names(options, 'modules_to_not_convert', 'ignored_layers'))}(\.|$)"
    scheme = Scheme("bytes", "fp8", group, rows)
    tables = tuple((rf".*{any_of([name])}$", scheme) for name in names(options, "modules_to_convert"))
    return Quantization(options["quant_method"], scheme, rules=tables, ignored=(HEAD, ignored))


def _gptq(options: Json) -> Scheme:
    refuse(options, "is_marlin_format", "adapter", "rotation")
    require(options, "pack_dtype", "int32")
    key = "checkpoint_format" if "checkpoint_format" in options else "format"
    return Scheme(
        require(options, key, "gptq", "gptq_v2"),
        integers(options, "bits", 4),
        group_size(options, "group_size", 128),
        symmetric=typed(options, "sym", bool, True),
        act_order=typed(options, "desc_act", bool, False) and not options.get("static_groups"),
    )
