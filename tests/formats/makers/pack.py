"""Makes the files beside it: small projections, packed and read back by each format's own library.

    python pack.py autoawq|auto-gptq|gptqmodel|compressed-tensors|compressed-tensors-0.12|transformers

It needs that library, installed with --no-deps: autoawq 0.2.7.post3, auto-gptq 0.7.1, gptqmodel 7.7.0,
compressed-tensors 0.21.0, or 0.12.2 for act-order, which later versions dropped.

A case has its tensors under its name, its quantization_config in the metadata, and in `name`:product
the library's own dequantized weight times `probe`, which is far smaller than the weight.
"""

import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

INPUTS = 96


def skip_init(package):
    """These import data sets, or a transformers of their day, and their packing needs neither."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def on_a_grid(outputs, bits, groups, symmetric, least_zero=0):
    """A layer whose weights are whole steps from a zero, with its scales and zeros."""
    shape, top = (outputs, int(groups.max()) + 1), 2**bits
    scales = ((torch.rand(shape) + 0.5) / top).half().float()
    zeros = torch.full(shape, top // 2) if symmetric else torch.randint(least_zero, top, shape)
    linear = torch.nn.Linear(INPUTS, outputs, bias=False)
    linear.weight.data = (torch.randint(top, (outputs, INPUTS)) - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros.float()


def grouping(size, act_order=False):
    inputs = torch.randperm(INPUTS) if act_order else torch.arange(INPUTS)
    return (inputs // (INPUTS if size == -1 else size)).int()


def autoawq():
    skip_init("awq")
    skip_init("awq.models")
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros = on_a_grid(32, 4, grouping(32), symmetric=False)
    layer = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
    weight = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).T
    yield "gemm", AwqConfig(q_group_size=32).to_transformers_dict(), layer.state_dict(), weight


def auto_gptq():
    skip_init("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    for name, bits, size, sym, act_order in [
        ("4-act-order", 4, 32, False, True),
        ("8-row", 8, -1, True, False),
    ]:
        groups, layer = grouping(size, act_order), QuantLinear(bits, size, INPUTS, 32, bias=True)
        layer.pack(*on_a_grid(32, bits, groups, sym, least_zero=1), groups)  # it cannot store a zero of 0
        config = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": sym, "desc_act": act_order}
        weight = layer(torch.eye(INPUTS)).T
        yield name, config, layer.state_dict() | {"scales": layer.scales.half()}, weight


def gptqmodel():
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for form, bits, sym in [("gptq", 4, True), ("gptq", 4, False), ("gptq_v2", 4, False), ("gptq", 8, False)]:
        groups, layer = grouping(32, not sym), TorchLinear(bits, 32, sym, not sym, INPUTS, 16)
        linear, scales, zeros = on_a_grid(16, bits, groups, sym)
        if not sym:
            linear.weight.data[2] += (zeros * scales)[2, groups]
            zeros[2] = 0
        layer.pack_original(linear, scales, zeros, groups)
        layer.post_init()
        layer.scales = layer.scales.float()
        weight = layer.dequantize_weight().T
        config = QuantizeConfig(bits=bits, group_size=32, sym=sym, desc_act=not sym, format=form)
        if form == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, config)
        tensors = {name: getattr(layer, name) for name in ("qweight", "qzeros", "g_idx")}
        options = {key: value for key, value in config.to_dict().items() if key != "meta"}
        yield (
            f"{form}-{bits}-{'a' * (not sym)}sym",
            options,
            tensors | {"scales": layer.scales.half()},
            weight,
        )


def _compressed_case(form, grid, **options):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**options))
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=form, ignore=["lm_head"])
    scales, zeros = calculate_qparams(-1 - torch.rand(grid), 1 + torch.rand(grid), scheme.weights)
    state = {"weight": torch.randn(11, INPUTS), "weight_scale": scales, "weight_zero_point": zeros}
    return scheme, config.model_dump(mode="json"), state


def compressed_tensors():
    from compressed_tensors.compressors import BaseCompressor

    group, channel = {"strategy": "group", "group_size": 32}, {"strategy": "channel"}
    block = {"strategy": "block", "block_structure": [4, 64]}
    for name, form, grid, options in [
        ("4", "pack", (11, 3), group | {"num_bits": 4}),
        ("4-zeros", "pack", (11, 3), group | {"num_bits": 4, "symmetric": False}),
        ("4-tensor-zeros", "pack", (1,), {"num_bits": 4, "symmetric": False}),
        ("8", "pack", (11, 1), channel),
        ("8-zeros", "pack", (11, 3), group | {"symmetric": False}),
        ("channel", "int", (11, 1), channel),
        ("4", "int", (11, 3), group | {"num_bits": 4}),
        ("zeros", "naive", (11, 3), group | {"symmetric": False}),
        ("tensor", "float", (1,), {"type": "float"}),
        ("channel", "float", (11, 1), channel | {"type": "float"}),
        ("block", "float", (3, 2), block | {"type": "float"}),
    ]:
        scheme, config, state = _compressed_case(f"{form}-quantized", grid, **options)
        compressor = BaseCompressor.get_value_from_registry(f"{form}-quantized")
        tensors = compressor.compress(state, scheme)
        yield f"{form}-{name}", config, tensors, compressor.decompress(tensors, scheme)["weight"]


def compressed_tensors_0_12():
    from compressed_tensors.compressors import PackedQuantizationCompressor

    options = {"num_bits": 4, "strategy": "group", "group_size": 32, "actorder": "group"}
    scheme, config, state = _compressed_case("pack-quantized", (11, 3), **options)
    compressor, groups = PackedQuantizationCompressor(), grouping(32, act_order=True)
    tensors = compressor.compress_weight(state["weight"], state["weight_scale"], scheme.weights, g_idx=groups)
    tensors |= {"weight_scale": state["weight_scale"], "weight_g_idx": groups}
    yield "act-order", config, tensors, compressor.decompress_weight(tensors, scheme.weights)


def transformers():
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    for name, block, scale_fmt in [
        ("block", (4, 32), "float"),
        ("ue8m0", (4, 32), "ue8m0"),
        ("tensor", None, "float"),
    ]:
        config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
        quantizer = SimpleNamespace(quantization_config=config)
        codes, scales = Fp8Quantize(quantizer).convert({"x.weight": torch.randn(12, INPUTS)}).values()
        tensors = {"weight": codes, "weight_scale_inv": scales}
        yield name, config.to_dict(), tensors, Fp8Dequantize(quantizer).convert(tensors)["weight"]


@torch.no_grad()
def main(library):
    torch.manual_seed(0)
    probe = torch.randn(INPUTS, 2)
    saved, configs = {"probe": probe}, {}
    for case, config, tensors, weight in globals()[library.replace("-", "_").replace(".", "_")]():
        saved |= {f"{case}.{name}": tensor.contiguous() for name, tensor in tensors.items()}
        saved[f"{case}:product"], configs[case] = weight.float() @ probe, json.dumps(config)
    save_file(saved, Path(__file__).with_name(f"{library}.safetensors"), configs)


if __name__ == "__main__":
    main(sys.argv[1])
