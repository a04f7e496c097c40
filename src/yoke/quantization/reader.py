"""Finds a checkpoint's method of quantization, and squares it with --quantization."""

from pathlib import Path

from yoke.errors import StartError
from yoke.jsonfile import Json, present, read_json, typed
from yoke.quantization.compressed import compressed_tensors
from yoke.quantization.methods import awq, fp8, gptq
from yoke.quantization.patterns import HEAD, compiled
from yoke.quantization.scheme import Kind, Quantization, Scheme

_READERS = {"awq": awq, "gptq": gptq, "fp8": fp8, "fbgemm_fp8": fp8, "compressed-tensors": compressed_tensors}
# Where older checkpoints keep their options, and the method that the file implies.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# vLLM names a method by the kernel that it prefers, too.
_ALIASES = {
    "awq": ("awq_marlin", "marlin", "auto_awq", "moe_wna16"),
    "gptq": ("gptq_marlin", "marlin", "auto_gptq", "moe_wna16"),
    "compressed-tensors": ("compressed_tensors",),
}
_AT_LOAD: dict[str, Kind] = {"int8": "int8", "fp8": "fp8"}
_GROUP = 128


def read_quantization(
    raw: Json, folder: Path, wanted: str | None, *, dummy: bool = False
) -> Quantization | None:
    """`raw` is the whole of config.json, and `wanted` is --quantization.

    `dummy` weights can be in any format, so AWQ or GPTQ may be wanted of a plain config.
    """
    wanted = wanted and wanted.lower()
    try:
        options = _options(raw, folder)
        found = _read(options) if options else None
    except KeyError as error:
        raise StartError(f"The quantization_config of {folder} lacks {error}.", "model-unsupported") from None
    except ValueError as error:
        raise StartError(f"The quantization_config of {folder}: {error}", "model-unsupported") from None
    if found and wanted and not _names(wanted, found.method):
        raise StartError(
            f"--quantization is {wanted}, but the checkpoint is quantized by {found.method}. Drop the flag."
        )
    if found or not wanted:
        return found
    if wanted in _AT_LOAD:
        return _at_load(_AT_LOAD[wanted], raw.get("model_type"))
    for method in ("awq", "gptq"):
        if dummy and _names(wanted, method):
            return _read({"quant_method": method})
    raise StartError(
        f"--quantization is {wanted}, but the checkpoint is not quantized. "
        f"Yoke quantizes at load to {' or '.join(_AT_LOAD)}."
    )


def _options(raw: Json, folder: Path) -> Json | None:
    for holder in (raw, typed(raw, "text_config", Json, {})):
        if options := typed(holder, "quantization_config", Json):
            return present(options)
    if options := typed(raw, "compression_config", Json):  # the first versions of compressed-tensors
        nested = typed(options, "quantization_config", Json, {})
        return present(options | nested) | {"quant_method": "compressed-tensors"}
    for name, method in _SIDE_FILES.items():
        # An export to ONNX leaves a file of the same name beside plain weights. It has no bits.
        if (folder / name).exists() and (options := read_json(folder / name)).keys() & {"bits", "w_bit"}:
            return {"quant_method": method} | present(options)
    return None


def _read(options: Json) -> Quantization:
    old_bitsandbytes = options.get("load_in_4bit") or options.get("load_in_8bit")
    method = "bitsandbytes" if old_bitsandbytes else str(options["quant_method"]).lower()
    if method not in _READERS:
        raise ValueError(f"quant_method = {method} is not supported. Yoke reads {', '.join(_READERS)}.")
    quantization = _READERS[method](options | {"quant_method": method})
    for pattern in (*quantization.ignored, *dict(quantization.rules)):
        compiled(pattern)  # a faulty one is refused before any weight is downloaded
    return quantization


def _names(wanted: str, method: str) -> bool:
    return wanted == method or wanted in _ALIASES.get(method, ())


def _at_load(kind: Kind, model_type: str | None) -> Quantization:
    """A head's errors reach the logits directly, so the vocabulary is never fp8, the coarser kind."""
    linear, vocabulary = Scheme("plain", kind, _GROUP), Scheme("plain", "int8", _GROUP)
    if model_type == "gpt2":  # a few of its head's inputs are so large that even int8 costs 2% in perplexity
        return Quantization(kind, linear, ignored=(HEAD,))
    return Quantization(kind, linear, vocabulary, rules=((HEAD, vocabulary),))
