import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from folders import SMOL, folder_of, variant
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from yoke.errors import StartError
from yoke.frontend.detokenizer import Detokenizer
from yoke.frontend.tokenizer import Tokenizer, load_pretrained

TEXTS = [
    "Hello world",
    "  two\r\n\tspaces 12345",
    "😀 e\u0301 你好 \ufffd",
    "<|im_end|>a<|endoftext|> b",
    "\0",
]


def detokenize(tokenizer, tokens, skip_special_tokens=False):
    detokenizer = Detokenizer(tokenizer.spelling(skip_special_tokens))
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@pytest.mark.parametrize("model", [SMOL, "gpt2"])
def test_ids_and_special_tokens_are_those_of_auto_tokenizer(model):
    ours, theirs = load_pretrained(folder_of(model)), AutoTokenizer.from_pretrained(folder_of(model))
    assert (ours.bos_token, ours.eos_token) == (theirs.bos_token, theirs.eos_token)
    assert [Tokenizer(ours).encode(text, True) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]


def test_loading_and_rendering_a_chat_import_no_torch():
    script = f"""
import sys, pathlib, yoke
assert "msgspec" not in sys.modules
import yoke.server.launch, yoke.server.lifecycle
from yoke.frontend import chat, tokenizer
assert "transformers" not in sys.modules
pretrained = tokenizer.load_pretrained(pathlib.Path({str(folder_of(SMOL))!r}))
chat.ChatTemplate(pretrained, None).render([dict(role="user", content="hi")])
assert yoke.LLM and yoke.AsyncLLM and "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_processors_template_outranks_only_the_tokenizers(tmp_path):
    files = {"chat_template.json": b'{"chat_template": "old"}'}
    assert load_pretrained(variant(tmp_path / "a", SMOL, files)).chat_template == "old"
    files["chat_template.jinja"] = b"new"
    assert load_pretrained(variant(tmp_path / "b", SMOL, files)).chat_template == "new"


def test_a_folder_with_only_vocab_and_merges_loads(tmp_path):
    old = Tokenizer(load_pretrained(variant(tmp_path, "gpt2", {"tokenizer.json": None})))
    assert old.encode("Hello world", True) == [15496, 995]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tokenizer.json": None, "vocab.json": None}, "has no tokenizer"),
        ({"tokenizer.json": b"{"}, "Cannot load the tokenizer"),
    ],
)
def test_a_missing_or_broken_tokenizer_is_named(tmp_path, changes, words):
    with pytest.raises(StartError, match=words):
        load_pretrained(variant(tmp_path, "gpt2", changes))


@pytest.mark.parametrize("removed", [{}, {"tokenizer.json": None}])
def test_code_named_by_auto_map_is_not_imported(tmp_path, removed):
    marker = tmp_path / "imported"
    changes = {
        "custom.py": f"open({str(marker)!r}, 'w')".encode(),
        "config.json": {"auto_map": {"AutoConfig": "custom.Config"}},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["custom.Slow", "custom.Fast"]}},
    }
    loaded = load_pretrained(variant(tmp_path / "model", "gpt2", changes | removed))
    assert loaded.encode("Hello") == [15496]
    assert not marker.exists()


def test_truncation_saved_in_the_file_does_not_cut_prompts(tmp_path):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    folder = variant(tmp_path, "gpt2", {"tokenizer.json": {"truncation": truncation}})
    assert len(Tokenizer(load_pretrained(folder)).encode("one two three four", True)) == 4


@pytest.mark.parametrize("skip", [False, True])
def test_pieces_add_up_to_the_whole_decode(pretrained, tokenizer, skip):
    rng = random.Random(0)
    for _ in range(500):
        # The low ids are special tokens and single bytes, so most of these hold broken characters.
        tokens = [rng.randrange(rng.choice([260, 260, len(pretrained)])) for _ in range(rng.randrange(20))]
        assert "".join(detokenize(tokenizer, tokens, skip)) == pretrained.decode(
            tokens, skip_special_tokens=skip
        )


def test_other_threads_run_while_a_long_text_is_tokenized(tokenizer):
    with ThreadPoolExecutor() as pool:
        tokens, turns = pool.submit(tokenizer.encode, "Some words. " * 50_000, False), 0
        while not tokens.done():
            time.sleep(0.001)
            turns += 1
    assert len(tokens.result()) > 150_000
    assert turns > 10


def test_a_character_is_held_until_it_is_whole_or_the_text_ends(tokenizer):
    tokens = tokenizer.encode("🦩", False)
    assert len(tokens) > 1
    assert detokenize(tokenizer, tokens) == [""] * (len(tokens) - 1) + ["🦩", ""]
    assert detokenize(tokenizer, tokens[:-1])[-1] == "\ufffd"


def test_a_token_beyond_the_tokenizer_has_no_text(pretrained, tokenizer):
    assert tokenizer.token_bytes(len(pretrained) + 5) == b""


def test_sentencepiece_keeps_the_first_space_and_joins_byte_tokens():
    pieces = ["<unk>", "▁Hello", "▁world", "!", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, [], byte_fallback=True)
    )
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    reply = [2, *(4 + byte for byte in "é😀\n".encode()), 3]
    text = "".join(detokenize(Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend)), reply))
    assert backend.decode([1]) + text == backend.decode([1, *reply]) == "Hello worldé😀\n!"
