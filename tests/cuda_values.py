"""Shapes and numbers for the CUDA back end's tests, and the closeness that 16 bits allow."""

import torch
from rigs import LLAMA

from yoke.backends.cuda.packing import Packed
from yoke.backends.weights import Quantized

MOE = LLAMA | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 1,
    "head_dim": 32,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
}


def noise(card, dtype, *shape):
    """The same numbers, on the card and in float32."""
    values = torch.randn(shape).to(getattr(torch, dtype))
    return values.to(card.device, copy=True), values.float()


def assert_close(got, expected):
    tolerance = 4 * torch.finfo(got.dtype).eps
    torch.testing.assert_close(got.float().cpu(), expected, atol=tolerance, rtol=tolerance)


def random_weight(kind, outputs, inputs, group=128, *, zeros=False, padding=None):
    """Products with it are about 1 in size. With `padding`, the columns are shuffled among that many more."""
    if kind == "dense":
        return torch.randn(outputs, inputs).bfloat16() / 2 ** round(inputs.bit_length() / 2)
    columns = inputs + (padding or 0)
    order = None if padding is None else (torch.randperm(columns) - padding).clamp(min=-1)
    codes = torch.randint(256, (outputs, columns), dtype=torch.uint8)
    groups = (outputs, -(-columns // group))
    if kind == "int4":
        codes, spread, points = codes % 16, 8, torch.randint(17, groups)
    elif kind == "int8":
        codes, spread, points = codes.view(torch.int8), 128, torch.randint(-128, 128, groups)
    else:  # all but the two codes of NaN
        codes, spread, points = (codes * (codes % 128 != 127)).view(torch.float8_e4m3fn), 128, None
    scales = ((torch.rand(groups) + 0.5) / spread / inputs**0.5).bfloat16().float()
    return Quantized(kind, codes, scales, group, points.float() if zeros else None, order)


def packed(card, dtype, weight):
    matrix = Packed(weight, 1, getattr(torch, dtype), card.device)
    matrix.put(0, weight)
    return matrix
