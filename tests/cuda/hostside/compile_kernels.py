"""`python compile_kernels.py ARCHITECTURE SHARED_BYTES DTYPE FOLDER`: compile what the back end launches.

Nothing is executed, so no GPU is needed. Prints as JSON what each variant needs of a card, and the names of
those that were first launched after the start.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import triton
from cuda_values import MOE
from rigs import GPT2, LLAMA, Rig, dummy_config, prompts
from triton.backends.compiler import GPUTarget

from yoke.backends.cuda.card import Interpreter
from yoke.protocol import Admission, Chunk, Step
from yoke.sampling import Sampler

ARCHITECTURE, SHARED_BYTES, DTYPE, FOLDER = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], Path(sys.argv[4])
# A variant depends on the format, on the next power of two of the head size and of the number of experts,
# and on whether widths divide by 16. In all of these, the cases are like real models. The width is enough
# for a product to be split.
REAL = {"vocab_size": 528, "hidden_size": 640, "intermediate_size": 256, "moe_intermediate_size": 256}
EXPERTS = MOE | REAL | {"num_experts": 65}
GPTQ = {"quantization_config": {"quant_method": "gptq", "desc_act": True}}
CASES = [  # a shape, and --quantization
    (GPT2 | {"n_embd": 128, "vocab_size": 528}, "fp8"),
    (EXPERTS | {"head_dim": 256}, None),
    (EXPERTS | {"head_dim": 128} | GPTQ, None),
    (LLAMA | REAL | {"head_dim": 128, "num_hidden_layers": 1}, "int8"),
]


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", ARCHITECTURE, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class Target(Interpreter):
    processors = 100
    shared_bytes = SHARED_BYTES
    has_bfloat16 = True
    largest_rehearsal = sys.maxsize


def compile_only(kernel, *args, grid, warmup, **options):
    compiled = run(kernel, *args, grid=grid, warmup=True, **options)
    launched[compiled.hash] = variants[compiled.hash] = compiled


def serve(runner):
    """Steps of other sizes and options than the rehearsal's."""
    sampler = Sampler(logit_bias={1: 1}, repetition_penalty=2, logprobs=0, prompt_logprobs=2)
    for rows, length, settings in (
        (1, 1, sampler),
        (3, 16, sampler),
        (1, 130, Sampler()),
        (3, 99, Sampler()),
    ):
        admissions = [Admission(row, prompts(length)[0], length, settings) for row in range(rows)]
        scores = settings.prompt_logprobs is not None
        chunks = [Chunk(row, 0, length, (), tuple(range(9)), 1, scores) for row in range(rows)]
        runner.launch(Step(0, 0, admissions, chunks))
    admission = Admission(0, prompts(130)[0], 130, Sampler())
    runner.launch(Step(0, 0, [admission], [Chunk(0, 129, 130, (), tuple(range(9)), 1, False)]))


def describe(compiled):
    (binary := FOLDER / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    spilled = int(re.search(r"STACK:(\d+)", usage)[1])
    return {"name": compiled.name, "shared": compiled.metadata.shared, "spilled": spilled}


variants, late, run = {}, [], triton.JITFunction.run
triton.runtime.driver.set_active(Driver())
triton.JITFunction.run = compile_only
for shape, quantization in CASES:
    launched = {}
    with mock.patch("torch.nn.functional.linear", lambda x, weight, bias: x.new_empty(len(x), len(weight))):
        rig = Rig(dummy_config(FOLDER, shape, dtype=DTYPE, quantization=quantization), FOLDER, Target())
        at_start = set(launched)
        serve(rig.runner)
    late += [compiled.name for key, compiled in launched.items() if key not in at_start]
print(json.dumps({"variants": list(map(describe, variants.values())), "late": late}))
