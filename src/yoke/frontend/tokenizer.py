"""A checkpoint's tokenizer, loaded without importing torch."""

import re
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from yoke.errors import CheckpointError
from yoke.jsonfile import read_json

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 onwards, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def load_pretrained(folder: Path, *, model_folder: Path | None = None, optional: bool = False) -> Any:
    """The tokenizer as transformers' object. Code that the checkpoint names is never run.

    If it is `optional` and missing, each byte is a token.
    """
    import transformers  # a second of imports, best spent while the workers start

    loader: Any
    if (folder / "tokenizer.json").exists():
        loader = transformers.PreTrainedTokenizerFast
    elif any((folder / name).exists() for name in ("vocab.json", "tokenizer.model")):
        loader = transformers.AutoTokenizer  # converts the older formats, but imports torch
    elif optional:
        return transformers.PreTrainedTokenizerFast(tokenizer_object=_byte_tokenizer())
    else:
        raise CheckpointError(f"{folder} has no tokenizer. Copy the model's tokenizer.json into it.")
    try:
        pretrained = loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise CheckpointError(f"Cannot load the tokenizer in {folder}: {error}") from None

    # Older vision models keep the template that knows images apart, for their processor.
    if (folder / "chat_template.json").exists() and not (folder / "chat_template.jinja").exists():
        template = read_json(folder / "chat_template.json").get("chat_template")
        pretrained.chat_template = template or pretrained.chat_template
    # Some checkpoints, GPT-2 among them, name these tokens only in the model's config.
    config = read_json((model_folder or folder) / "config.json")
    for name in ("bos_token", "eos_token"):
        token = config.get(f"{name}_id")
        if getattr(pretrained, name) is None and token in range(len(pretrained)):
            setattr(pretrained, name, pretrained.convert_ids_to_tokens(token))
    return pretrained


def _byte_tokenizer() -> Any:
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(_BYTE_OF_LETTER, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, pretrained: Any) -> None:
        self._backend = backend = pretrained.backend_tokenizer
        backend.no_truncation()  # tokenizer.json may have been saved with either turned on
        backend.no_padding()
        added = backend.get_added_tokens_decoder()
        self._special_ids: dict[str, int] = {
            entry.content: token for token, entry in added.items() if entry.special
        }
        self.special = frozenset(self._special_ids.values())
        self.token_bytes: Callable[[int], bytes] = cache(self._token_bytes)
        self._plain_bytes: Callable[[int], bytes] = cache(
            lambda token: b"" if token in self.special else self.token_bytes(token)
        )

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def decode(self, tokens: list[int]) -> str:
        """The text of a whole prompt."""
        text: str = self._backend.decode_batch([tokens], skip_special_tokens=False)[0]
        return text

    def pieces(self, tokens: list[int]) -> list[str | None]:
        """The tokens as the vocabulary spells them."""
        return [self._backend.id_to_token(token) for token in tokens]

    def vocabulary(self, size: int) -> list[bytes]:
        """The bytes of each of a model's tokens."""
        return list(map(self._token_bytes, range(size)))

    def split_special(self, text: str) -> list[str | int]:
        """The special tokens that a text names, and the text between them."""
        parts: list[str] = self._special_names.split(text)
        return [self._special_ids.get(part, part) for part in parts if part]

    def special_in(self, texts: Iterable[str]) -> frozenset[int]:
        return frozenset(part for text in texts for part in self.split_special(text) if isinstance(part, int))

    def spelling(
        self, skip_special_tokens: bool, kept: frozenset[int] = frozenset()
    ) -> Callable[[int], bytes]:
        """Gives the bytes that a token adds to a reply. The special tokens in `kept` are never skipped."""
        if skip_special_tokens and kept:
            return lambda token: (self.token_bytes if token in kept else self._plain_bytes)(token)
        return self._plain_bytes if skip_special_tokens else self.token_bytes

    @cached_property
    def longest_token(self) -> int:
        """No token covers more characters than this."""
        return max(map(len, self._backend.get_vocab()))

    @cached_property
    def _special_names(self) -> re.Pattern[str]:
        names = sorted(self._special_ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    def _token_bytes(self, token: int) -> bytes:
        piece, decoder = self._backend.id_to_token(token), self._backend.decoder
        if piece is None:  # models pad their vocabulary beyond the tokenizer's
            return b""
        # SentencePiece decoders drop the space before the first token, so another goes first.
        text: str = decoder.decode(["a", piece])[1:] if decoder else f" {piece}"
        if "\ufffd" not in text or "\ufffd" in piece:
            return text.encode()
        # The token is part of a character, and the decoder has lost its bytes.
        if piece.startswith("<0x"):
            return bytes.fromhex(piece[3:-1])
        return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
