"""Each container, against what its makers' library wrote and read back."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from yoke.backends.weights import Quantized, dense
from yoke.layers.linear import Axis, Projection, read_weight
from yoke.shard import Span

CONFIGS = {
    (path, case): json.loads(config)
    for path in sorted(Path(__file__).with_name("makers").glob("*.safetensors"))
    for case, config in sorted(safe_open(path, "pt").metadata().items())
}


@pytest.mark.parametrize(("path", "case"), CONFIGS, ids=[f"{path.stem}:{case}" for path, case in CONFIGS])
def test_the_weight_and_its_slices_are_the_makers(stored, path, case):
    saved = load_file(path)
    tensors = {key.removeprefix(f"{case}."): saved[key] for key in saved if key.startswith(f"{case}.")}
    context = stored(CONFIGS[path, case], {"layer": tensors})
    probe, product = saved["probe"], saved[f"{case}:product"]

    def read(rows, columns):
        return read_weight(
            context, Axis(len(probe), columns), [(Projection("layer"), Axis(len(product), rows))]
        )[0]

    whole = read(Span(0, len(product)), Span(0, len(probe)))
    assert isinstance(whole, Quantized) and not context.checkpoint.unread
    # transformers gives bfloat16 where the scales are powers of two, which is exact too.
    torch.testing.assert_close(dense(whole) @ probe, product, atol=1e-4, rtol=1e-5)
    assert torch.equal(dense(read(Span(3, 10), Span(29, 91))), dense(whole)[3:10, 29:91])
