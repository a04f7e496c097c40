"""Compiles constraints into the matchers whose masks the core applies."""

import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING

from yoke.errors import RequestError
from yoke.frontend import checks, grammar_trial, lark, limits
from yoke.frontend.structured import StructuredOutputsParams
from yoke.frontend.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 32
_NOUNS = {
    "json": "JSON schema",
    "json_object": "whitespace pattern",  # all that could be at fault
    "regex": "regular expression",
    "choice": "list of choices",
    "grammar": "grammar",
    "structural_tag": "structural tag",
}

_compiling = threading.Semaphore(4)  # each may take as much memory as its trial did
_stack_lock = threading.Lock()


class Grammars:
    """Safe to use from several threads. Compiling releases the GIL."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: frozenset[int]) -> None:
        self.end_tokens = sorted(token for token in eos_tokens if 0 <= token < vocab_size)
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._indexing = threading.Lock()
        self._index: LLTokenizer | None = None
        self._matcher = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def index(self) -> "LLTokenizer":
        """The vocabulary as a trie. The first call holds the GIL for some tenths of a second."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._indexing:
            if self._index is None:
                vocabulary = _Vocabulary(self._tokenizer, self._vocab_size, self.end_tokens)
                self._index = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=self.end_tokens)
                names = {
                    token: vocabulary.tokens[token].decode(errors="replace")
                    for token in vocabulary.special_token_ids
                    if token < self._vocab_size
                }
                self._trials = grammar_trial.Trials(self._vocab_size, names)
                vocabulary.greedy, vocabulary.tokens = self._index.greedy_tokenize, []
            return self._index

    def matcher(
        self,
        params: StructuredOutputsParams,
        reasoning_start: str | None = None,
        reasoning_end: str | None = None,
    ) -> "LLMatcher":
        """A matcher at its start. It is shared, so only copies of it may advance."""
        noun = _NOUNS[params.kind]
        try:
            if not self.end_tokens:
                raise RequestError("Structured output needs an EOS token, and this model has none.")
            text = checks.text(
                f"The {noun}", lark.grammar(params, self._tokenizer), limits.MAX_GRAMMAR_LENGTH
            )
            parts = [{"name": "answer", "lark_grammar": text}]
            if reasoning_end:
                whole = lark.after_reasoning(reasoning_start, reasoning_end, "@answer", self._tokenizer)
                parts.insert(0, {"name": "reply", "lark_grammar": whole})
            return self._matcher(json.dumps({"grammars": parts}, ensure_ascii=False), noun)
        except RequestError as error:
            raise RequestError(str(error), params.field) from None

    def close(self) -> None:
        if self._index:
            self._trials.close()

    def _compile(self, source: str, noun: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        index = self.index()
        if not self._trials.survives(source):
            raise RequestError(
                f"The {noun} is too hard: compiling it passes the limit of {grammar_trial.SECONDS} s, "
                f"of {grammar_trial.MEMORY_BYTES >> 30} GiB, or of the depth of its rules."
            )

        def build() -> LLMatcher:
            matcher = LLMatcher(index, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
            matcher.compute_bitmask()  # finds a grammar with no way to start, and every copy reuses the work
            return matcher

        with _compiling:
            matcher = _with_stack(2 * grammar_trial.STACK_BYTES, build)
        if cause := matcher.get_error():
            if cause.startswith("NoExtension"):
                raise RequestError(f"No text satisfies the {noun}.")
            if noun != _NOUNS["grammar"]:  # the place is in Lark that the user never saw
                cause = re.sub(r"^(at )?\d+\(\d+\): (failed to compile JSON schema: )?", "", cause)
            raise RequestError(f"The {noun} is invalid or not supported: {_brief(cause)}")
        return matcher


class _Vocabulary:
    """The model's tokens as llguidance asks for them. They are spelt as replies spell them.

    Its own reader of tokenizer.json fails on a vocabulary that the model has cut short, and on fixed text
    that the tokenizer would normalize or take for an added token.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: list[int]) -> None:
        self.tokens = tokenizer.vocabulary(size)
        self.eos_token_id, self.bos_token_id = end_tokens[0], None
        self.special_token_ids = list(special := tokenizer.special | set(end_tokens))
        self.greedy: Callable[[str], list[int]] = lambda text: []
        self._tokenizer = tokenizer
        self._is_text: Callable[[int], bool] = lambda token: token < size and token not in special
        self._split = lru_cache(1024)(self._usual_tokens)

    def __call__(self, text: str | bytes) -> list[int]:
        """Tokens for text that the grammar fixes. They must spell it exactly."""
        return self._split(text if isinstance(text, str) else text.decode())

    def _usual_tokens(self, text: str) -> list[int]:
        # A control character goes first, to take the space that some tokenizers put before a text.
        tokens = self._tokenizer.encode(f"\x02{text}", add_special_tokens=False)
        pieces, data = list(map(self._tokenizer.token_bytes, tokens)), text.encode()
        while sum(map(len, pieces)) > len(data):
            del tokens[0], pieces[0]
        return tokens if b"".join(pieces) == data and all(map(self._is_text, tokens)) else self.greedy(text)


def _with_stack(size: int, build: Callable[[], "LLMatcher"]) -> "LLMatcher":
    """The compiler recurses along chains of rules, and to overflow its stack would kill the process."""
    with ThreadPoolExecutor(1, "yoke-grammar") as pool:
        with _stack_lock:
            usual = threading.stack_size(size)  # address space, until it is touched
            try:
                future = pool.submit(build)
            finally:
                threading.stack_size(usual)
        return future.result()


def _brief(cause: str) -> str:
    """llguidance's message, without the numbered lines of source that follow it. Its ends say the most."""
    words = " ".join(re.split(r"\n +\d+ \| |<non-verbose/>", cause, maxsplit=1)[0].split())
    return words if len(words) <= 500 else f"{words[:250]} ... {words[-250:]}"
