"""Quantizes the random checkpoints. The makers' own packing is in formats/makers.

A quantizer takes a module's name and weight, and gives its tensors and the weight that they stand for.
"""

import json
import shutil
import zlib

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad


def awq(size):
    def quantize(name, weight):
        codes, scales, zeros, _, exact = _round(name, weight, 4, size)
        qweight, qzeros = (_pack(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, exact

    return quantize


def gptq(bits, size, act_order=False):
    """The second version, whose zeros are stored as they are."""

    def quantize(name, weight):
        codes, scales, zeros, groups, exact = _round(name, weight, bits, size, act_order)
        tensors = {"qweight": _pack(codes, bits).T, "qzeros": _pack(zeros.T, bits), "scales": scales.T}
        return tensors | {"g_idx": groups.int()}, exact

    return quantize


def packed(bits, size):
    def quantize(name, weight):
        codes, scales, zeros, _, exact = _round(name, weight, bits, size)
        tensors = {"packed": _pack(codes, bits), "zero_point": _pack(zeros.T, bits).T, "scale": scales}
        tensors["shape"] = torch.tensor(weight.shape)
        return {f"weight_{key}": tensor for key, tensor in tensors.items()}, exact

    return quantize


def fp8(block=None, suffix="weight_scale_inv"):
    """By block, or else by tensor."""

    def quantize(name, weight):
        rows, columns = block or weight.shape
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
        spread = scales.kron(torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        tensors = {"weight": codes, suffix: scales if block else scales[0, 0], "input_scale": torch.ones(())}
        return tensors, codes.float() * spread

    return quantize


def gptq_config(bits, size, act_order=False, **extra):
    options = {"bits": bits, "group_size": size, "desc_act": act_order, "sym": False}
    return {"quant_method": "gptq", "checkpoint_format": "gptq_v2"} | options | extra


def config_group(targets, form="pack-quantized", **weights):
    return {"targets": targets, "format": form, "weights": weights}


def packed_group(targets, bits, size):
    return config_group(targets, num_bits=bits, strategy="group", group_size=size, symmetric=False)


def compressed_config(*groups, **extra):
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": named} | extra


def quantize_folder(source, target, config, choose):
    """A quantized copy of a checkpoint, and a plain one with the weights that it stands for.

    `choose` gives a module's quantizer, or None.
    """
    quantized, exact = {}, load_file(source / "model.safetensors")
    for key, weight in exact.items():
        name, turned = key.removesuffix(".weight"), ".c_" in key  # GPT-2's
        if weight.dim() == 2 and (quantize := choose(name)):
            tensors, values = quantize(name, (weight.T if turned else weight).float())
            quantized |= {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}
            exact[key] = values.T if turned else values
        else:
            quantized[key] = weight
    for name, tensors in (("quantized", quantized), ("exact", exact)):
        shutil.copytree(source, target / name)
        write(target / name, tensors)
    path = target / "quantized" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    return target / "quantized", target / "exact"


def write(folder, tensors):
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")


def _round(name, weight, bits, size, act_order=False):
    """Modules with one parent have one order."""
    inputs, top = weight.shape[1], 2**bits - 1
    generator = torch.Generator().manual_seed(zlib.crc32(name.rpartition(".")[0].encode()))
    order = torch.randperm(inputs, generator=generator) if act_order else torch.arange(inputs)
    groups = order // (inputs if size == -1 else size)
    members = [weight[:, groups == group] for group in groups.unique()]
    least = torch.stack([each.amin(1) for each in members], 1).clamp(max=0)
    scales = ((torch.stack([each.amax(1) for each in members], 1).clamp(min=0) - least) / top).half()
    zeros = (-least / scales).round().clamp(0, top)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups]


def _pack(codes, bits, places=slice(None)):
    each = 32 // bits
    fields = pad(codes.long(), (0, -codes.shape[1] % each)).unflatten(1, (-1, each))[..., places]
    return (fields << bits * torch.arange(each)).sum(2).int()
