"""`python compile_kernels.py ARCHITECTURE SHARED_BYTES FOLDER`: run the back end, compiling each launch.

Nothing is executed, so no GPU is needed. Prints each variant's name and shared memory as JSON, and the
names of those that were first needed after the start.
"""

import json
import sys
from pathlib import Path

import triton
from rigs import GPT2, LLAMA, Rig, dummy_config, prompts
from triton.backends.compiler import GPUTarget

from yoke.backends.cuda.card import Interpreter
from yoke.protocol import Admission, Chunk, Step
from yoke.sampling import Sampler

ARCHITECTURE, SHARED_BYTES, FOLDER = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
# A variant depends on the dtype, the head size's next power of two, and whether widths divide by 16.
SHAPES = [GPT2 | {"vocab_size": 528}, LLAMA, LLAMA | {"head_dim": 256}]


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", ARCHITECTURE, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class Target(Interpreter):
    shared_bytes = SHARED_BYTES
    has_bfloat16 = True


variants, late, run = {}, [], triton.JITFunction.run


def compile_only(kernel, *args, grid, warmup, **options):
    compiled = run(kernel, *args, grid=grid, warmup=True, **options)
    launched[compiled.hash] = variants[compiled.hash] = (compiled.name, compiled.metadata.shared)


def serve(runner):
    """Steps of other sizes and options than the rehearsal's."""
    sampler = Sampler(logit_bias={1: 1}, repetition_penalty=2, logprobs=0, prompt_logprobs=2)
    for rows, length, settings in ((1, 1, sampler), (3, 16, sampler), (1, 130, Sampler())):
        admissions = [Admission(row, prompts(length)[0], length, settings) for row in range(rows)]
        scores = settings.prompt_logprobs is not None
        chunks = [Chunk(row, 0, length, [], list(range(9)), True, scores) for row in range(rows)]
        runner.launch(Step(0, 0, admissions, chunks))
    admission = Admission(0, prompts(130)[0], 130, Sampler())
    runner.launch(Step(0, 0, [admission], [Chunk(0, 129, 130, [], list(range(9)), True, False)]))


triton.runtime.driver.set_active(Driver())
triton.JITFunction.run = compile_only
for dtype in ("bfloat16", "float16"):
    for shape in SHAPES:
        launched = {}
        rig = Rig(dummy_config(FOLDER, shape, dtype=dtype), FOLDER, Target())
        at_start = set(launched)
        serve(rig.runner)
        late += [name for key, (name, _) in launched.items() if key not in at_start]
print(json.dumps({"variants": list(variants.values()), "late": late}))
