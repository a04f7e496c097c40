"""On `cpu`, how a request is batched, chunked, cached or preempted changes no bit, in any instruction set."""

import dataclasses
import os
import platform
import subprocess
import sys

import pytest
from checkpoints import random_prompts
from folders import SMOL
from oracle import SCORED, logprobs, mean_errors
from prose import PROSE

from yoke import LLM

LONG = dataclasses.replace(SCORED, max_tokens=40, top_p=0.9, repetition_penalty=1.2)


def assert_same_bits(name, prompts, check=lambda llm: None):
    def run(llm, batch, params=LONG):
        outputs = llm.generate(batch, params, use_tqdm=False)
        return [(output.outputs[0].token_ids, *logprobs(output)) for output in outputs], outputs

    with LLM(name) as llm:
        check(llm)
        alone = [run(llm, [prompt])[0][0] for prompt in prompts]
        together, outputs = run(llm, prompts)
        assert together == alone
        cached, outputs = run(llm, prompts, dataclasses.replace(LONG, prompt_logprobs=None))
        assert outputs[0].num_cached_tokens >= 256
        assert cached == [(tokens, [], generated) for tokens, _, generated in alone]

    # The prompts fill the cache, so the replies can grow only by preempting one another.
    blocks = sum(-(-len(output.prompt_token_ids) // 16) for output in outputs)
    with LLM(name, block_size=16, num_gpu_blocks_override=blocks, max_num_batched_tokens=37) as llm:
        assert run(llm, prompts)[0] == alone
        assert llm._frontend.engine.snapshot().counters.preemptions


def test_a_real_model():
    assert_same_bits(SMOL, PROSE)


# avx512 has the panels of the first form and the arithmetic of the last.
@pytest.mark.parametrize("isa", ["avx512bf16", "avx2", "portable"])
def test_every_instruction_set(checkpoint, monkeypatch, isa):
    """Where this processor lacks an instruction, the same kernels run with its definition in its place."""

    def check(llm):
        assert max(mean_errors(llm, checkpoint("llama-80"), random_prompts(300, 9))) < 0.015

    monkeypatch.setenv("YOKE_CPU_ISA", isa)
    assert_same_bits(checkpoint("llama-80"), random_prompts(301, 5, 64, 17, 1, 95, 30), check)


ASSEMBLE = """
import sys
import llvmlite.binding as llvm
from yoke.backends.cpu.product import product
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
triple, cpu = sys.argv[1:]
module = llvm.parse_assembly(product.code.inspect_llvm())
machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=3)
module.triple, module.data_layout = triple, str(machine.target_data)
print(machine.emit_assembly(module))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Numba builds x86 code only on x86")
@pytest.mark.parametrize(
    ("features", "triple", "cpu", "instruction"),
    [
        ("+avx512f,+avx512bw,+avx512bf16,+avx512vnni", "x86_64-linux-gnu", "znver4", "vdpbf16ps"),
        ("", "aarch64-linux-gnu", "neoverse-n1", "fmla"),
    ],
)
def test_the_product_compiles_for_other_processors(tmp_path, features, triple, cpu, instruction):
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    assembly = subprocess.check_output([sys.executable, "-c", ASSEMBLE, triple, cpu], env=os.environ | target)
    assert assembly.count(instruction.encode()) > 80
