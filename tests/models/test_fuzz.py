"""A damaged checkpoint is refused with a message, or else it runs, and alike on both back ends."""

import copy
import json
import random
import shutil

import msgspec
import pytest
import quantizers
import torch
from ranks import Ranks
from safetensors.torch import load_file

from yoke.config import EngineConfig
from yoke.errors import StartError
from yoke.model_config import ModelConfig, read_model_config

VALUES = [None, True, False, -1, 0, 1, 3, 40, 1025, 2**31, 2**63, 10**30, 0.5, 1e-300, 1e300]
VALUES += [
    float("nan"),
    float("inf"),
    "",
    "7",
    "linear",
    "re:(",
    [],
    [0],
    [2**70] * 3,
    ["x"],
    [[]],
    {},
    {"a": 1},
]
_BLOCKS = quantizers.config_group(
    ["re:.*down_proj"], "float-quantized", type="float", strategy="block", block_structure=[16, 32]
)
_COMPRESSED = quantizers.compressed_config(
    quantizers.packed_group(["Linear"], 4, 32),
    _BLOCKS,
    ignore=["lm_head"],
    sparsity_config={"format": "dense"},
)
_GPTQ = quantizers.gptq_config(4, 32, True, dynamic={"+:.*up_proj": {"bits": 4}, "-:.*gate$": {}})
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "modules_to_not_convert": ["visual"]}
# For each shape a quantization_config, and the quantizers of down_proj and of the other projections.
CASES = {
    "llama3-128": (_COMPRESSED, quantizers.fp8((16, 32), "weight_scale"), quantizers.packed(4, 32)),
    "qwen3-moe": (_GPTQ, *[quantizers.gptq(4, 32, True)] * 2),
    "qwen2.5-vl": (_AWQ, *[quantizers.awq(32)] * 2),
    "gemma3-nested": (
        {"quant_method": "fp8", "weight_block_size": [32, 32]},
        *[quantizers.fp8((32, 32))] * 2,
    ),
    "gpt2-48": (None, None, None),
}


def quantized_copy(source, target, shape):
    config, down, others = CASES[shape]

    def choose(name):
        if name.endswith("_proj") and ".layers." in name and "vision" not in name:
            return down if name.endswith("down_proj") else others
        return None

    return quantizers.quantize_folder(source, target, config, choose)[0]


@pytest.fixture(scope="module", params=CASES)
def intact(request, checkpoint, tmp_path_factory):
    return quantized_copy(checkpoint(request.param), tmp_path_factory.mktemp("intact"), request.param)


def places(value):
    """Every container within `value`, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def damage_json(folder, files, rng):
    files = copy.deepcopy(files)
    holder, key = rng.choice([place for content in files.values() for place in places(content)])
    near = [holder[key] + 1, holder[key] * 2, holder[key] // 2] * 4 if type(holder[key]) is int else []
    holder[key] = rng.choice(VALUES + near)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def damage_tensor(folder, tensors, rng):
    name = rng.choice(sorted(tensors))
    old = tensors[name]
    octets = torch.tensor(rng.choices(range(256), k=64), dtype=torch.uint8).repeat(old.nbytes // 64 + 1)
    damages = [
        lambda: None,
        lambda: old.flatten()[1:],
        lambda: old[None],
        lambda: old.flatten()[:0],
        lambda: old.float().to(
            rng.choice([torch.int8, torch.int32, torch.bool, torch.float8_e4m3fn, torch.half])
        ),
        lambda: torch.zeros_like(old),
        lambda: old.flip(-1) if old.dim() and old.itemsize > 1 else old,
        lambda: octets[: old.nbytes].view(old.dtype).view(old.shape),
    ]
    changed = tensors | {name: rng.choice(damages)()}
    quantizers.write(folder, {key: tensor for key, tensor in changed.items() if tensor is not None})


def outcome(folder, tp):
    """The word "refused", or the logprobs of the `cpu` back end and of the reference. NaN fails a request."""
    try:
        runs = [Ranks(folder, tp), Ranks(folder, dtype="float32")]
    except StartError:
        return "refused"
    prompt = list(range(min(40, runs[0].model.max_positions - 1)))
    try:
        return [ranks.logprobs([prompt], 0)[0][1] for ranks in runs] if len(prompt) > 1 else "refused"
    except AssertionError as error:
        assert "NaN" in str(error)
        return "refused"


def json_files(folder):
    names = ("config.json", "preprocessor_config.json")
    return {name: json.loads((folder / name).read_text()) for name in names if (folder / name).exists()}


def test_a_damaged_config_is_refused_or_can_reach_the_workers(intact, tmp_path):
    rng, files, refusals = random.Random(0), json_files(intact), 0
    for _ in range(120):
        damage_json(tmp_path, files, rng)
        try:
            config = read_model_config(tmp_path, EngineConfig())
        except StartError:
            refusals += 1
        else:
            assert msgspec.msgpack.decode(msgspec.msgpack.encode(config), type=ModelConfig) == config
    assert 20 < refusals < 115


def test_a_damaged_checkpoint_is_refused_or_runs(intact, tmp_path):
    rng, files, tensors = random.Random(0), json_files(intact), load_file(intact / "model.safetensors")
    for index in range(8):
        folder = shutil.copytree(intact, tmp_path / str(index))
        damage_json(folder, files, rng) if index % 2 else damage_tensor(folder, tensors, rng)
        if (found := outcome(folder, rng.choice([1, 3]))) != "refused":
            assert (found[0] - found[1]).abs().mean() < 0.01 * found[1].abs().mean()
