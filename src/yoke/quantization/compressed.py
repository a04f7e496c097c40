"""The `quantization_config` of compressed-tensors. What cannot be run raises ValueError."""

from typing import Any

from yoke.quantization.methods import Options, block_size, group_size, integers, refuse, require
from yoke.quantization.scheme import Kind, Quantization, Scheme, any_of

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


def compressed_tensors(options: Options) -> Quantization:
    """A target is a module's name, a pattern after "re:" or a class, and they rank in that order."""
    refuse(options, "transform_config")
    # Sparse weights that are stored whole are like any others.
    if (sparsity := options.get("sparsity_config", {}).get("format", "dense")) != "dense":
        raise ValueError(f"sparsity_config with format = {sparsity} is not supported.")
    groups = [
        (group["targets"], _scheme(present(group["weights"]), {"format": options["format"]} | present(group)))
        for group in options.get("config_groups", {}).values()
        if group.get("weights")  # the others quantize only activations
    ]
    schemes = {target: scheme for targets, scheme in groups for target in targets}
    named = [(f"{any_of(targets)}$", scheme) for targets, scheme in reversed(groups)]
    patterns = [(target[3:], schemes[target]) for target in sorted(schemes) if target.startswith("re:")]
    ignore = options.get("ignore", [])
    return Quantization(
        "compressed-tensors",
        schemes.get("Linear"),
        schemes.get("Embedding"),
        (*named, *patterns),
        (f"{any_of(ignore)}$", *(target[3:] for target in ignore if target.startswith("re:"))),
    )


def present(options: dict[str, Any]) -> Options:
    return {key: value for key, value in options.items() if value is not None}


def _scheme(weights: Options, group: Options) -> Scheme:
    packed = require(group, "format", *_FORMATS) == "pack-quantized"
    strategy = require(weights, "strategy", "tensor", "channel", "group", "block")
    refuse(weights, "dynamic")
    if require(weights, "type", *(("int",) if packed else ("int", "float"))) == "float":
        require(weights, "num_bits", 8)
        require(weights, "symmetric", True)
        kind: Kind = "fp8"
    else:
        kind = integers(weights, "num_bits", 8)
    rows, size = 1, group_size(weights.get("group_size"))
    if strategy == "block":
        rows, size = block_size(weights, "block_structure")
    return Scheme(
        "packed" if packed else "bytes",
        "int8" if kind == "int4" and not packed else kind,  # each code has a signed byte to itself
        size,
        rows,
        symmetric=weights.get("symmetric", True),
        act_order=weights.get("actorder") in (True, "group", "dynamic"),
    )
