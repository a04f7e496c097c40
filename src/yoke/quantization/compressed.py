"""The `quantization_config` of compressed-tensors."""

from yoke.jsonfile import Json, present, typed
from yoke.quantization.options import block_size, group_size, integers, names, refuse, require
from yoke.quantization.patterns import any_of
from yoke.quantization.scheme import Kind, Quantization, Scheme

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


def compressed_tensors(options: Json) -> Quantization:
    """A target is a module's name, a pattern after "re:" or a class, and they rank in that order."""
    refuse(options, "transform_config")
    # Sparse weights that are stored whole are like any others.
    if (sparsity := typed(options, "sparsity_config", Json, {}).get("format", "dense")) != "dense":
        raise ValueError(f"sparsity_config with format = {sparsity} is not supported.")
    groups = [
        (names(group, "targets"), _scheme(present(weights), options | present(group)))
        for group in typed(options, "config_groups", dict[str, Json], {}).values()
        if (weights := typed(group, "weights", Json))  # the others quantize only activations
    ]
    schemes = {target: scheme for targets, scheme in groups for target in targets}
    named = [(f"{any_of(targets)}$", scheme) for targets, scheme in reversed(groups)]
    patterns = [(target[3:], schemes[target]) for target in sorted(schemes) if target.startswith("re:")]
    ignore = names(options, "ignore")
    return Quantization(
        "compressed-tensors",
        schemes.get("Linear"),
        schemes.get("Embedding"),
        (*named, *patterns),
        (f"{any_of(ignore)}$", *(target[3:] for target in ignore if target.startswith("re:"))),
    )


def _scheme(weights: Json, group: Json) -> Scheme:
    packed = require({"format": group["format"]}, "format", *_FORMATS) == "pack-quantized"
    strategy = require(weights, "strategy", "tensor", "channel", "group", "block")
    refuse(weights, "dynamic")
    if require(weights, "type", *(("int",) if packed else ("int", "float"))) == "float":
        require(weights, "num_bits", 8)
        require(weights, "symmetric", True)
        kind: Kind = "fp8"
    else:
        kind = integers(weights, "num_bits", 8)
    rows, size = 1, group_size(weights, "group_size", None)
    if strategy == "block":
        rows, size = block_size(weights, "block_structure")
    return Scheme(
        "packed" if packed else "bytes",
        "int8" if kind == "int4" and not packed else kind,  # each code has a signed byte to itself
        size,
        rows,
        symmetric=typed(weights, "symmetric", bool, True),
        act_order=weights.get("actorder") in (True, "group", "dynamic"),
    )
