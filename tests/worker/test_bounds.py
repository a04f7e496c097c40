"""Kernels check no bounds, so a step that would lead one astray must stop before it."""

import pytest
from simulation import Simulation
from toy import VOCAB

from yoke.image import Image
from yoke.protocol import Admission, Chunk, Step
from yoke.sampling import Sampler

ADMISSION = {"row": 0, "tokens": [1, 2, 3], "prompt_length": 3, "sampler": Sampler()}
CHUNK = {"row": 0, "start": 0, "stop": 3, "tokens": (), "blocks": (0,), "draws": 1, "score_prompt": False}


def launch(admission, chunk):
    run = Simulation(4, max_num_seqs=2)
    run.salts[0] = ""
    step = Step(0, 0, [Admission(**ADMISSION | admission)], [Chunk(**CHUNK | chunk)], {b"": b""})
    return run.runners[0].launch(step).finish()


def image(start, rows, columns):
    return Image(start, rows, columns, b"", b"")


def test_a_sound_step_draws():
    assert 0 <= launch({"images": (image(0, 1, 2),)}, {}).tokens[0] < VOCAB


@pytest.mark.parametrize(
    "chunk",
    [
        {"blocks": (4,)},
        {"blocks": (-1,)},
        {"blocks": ()},
        {"blocks": (0,) * 5},
        {"stop": 4},
        {"start": 3, "stop": 4},
        {"start": 3},
        {"start": -1},
        {"stop": 4, "tokens": (VOCAB,)},
        {"draws": 4},
    ],
    ids=str,
)
def test_a_bad_chunk(chunk):
    with pytest.raises(IndexError):
        launch({}, chunk)


@pytest.mark.parametrize(
    "admission",
    [
        {"row": 2},
        {"tokens": [1, -1, 3]},
        {"images": (image(-1, 1, 2),)},
        {"images": (image(0, 0, 99),)},
        {"images": (image(0, 1, 2), image(1, 1, 2))},
        {"sampler": Sampler(logit_bias={VOCAB: 1})},
        {"sampler": Sampler(stop_tokens=frozenset([-1]))},
        {"sampler": Sampler(allowed_tokens=frozenset([VOCAB]))},
        {"sampler": Sampler(bad_words=((1, VOCAB),))},
        {"sampler": Sampler(top_k=VOCAB + 1)},
        {"sampler": Sampler(logprobs=-1)},
        {"sampler": Sampler(prompt_logprobs=VOCAB + 1)},
    ],
)
def test_a_bad_admission(admission):
    with pytest.raises(IndexError):
        launch(admission, {})
