"""Runs one step: build the batch, forward, sample."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from yoke.backends.base import Backend
from yoke.backends.batch import Batch
from yoke.layers.decoder import Decoder
from yoke.protocol import Allocate, Chunk, Load, Step, StepResult
from yoke.shard import Place
from yoke.worker.rows import RowTable

Item = TypeVar("Item")


class Runner:
    def __init__(self, backend: Backend, decoder: Decoder, place: Place, load: Load, sizes: Allocate) -> None:
        config = load.config
        max_blocks = -(-sizes.max_model_len // config.block_size)
        max_tokens = min(config.max_num_batched_tokens, sizes.blocks * config.block_size)
        batch = Batch(max_tokens, config.max_num_seqs, max_blocks, config.block_size)
        decoder.allocate(sizes.blocks, config.block_size, sizes.max_model_len)
        backend.capture(decoder, batch)
        self._backend, self._vocab_size = backend, load.model.vocab_size
        self._place = place
        self._rows = RowTable(batch, self._vocab_size, sizes.blocks, sizes.max_model_len)

    def run(self, step: Step) -> StepResult:
        result = StepResult(step.epoch, step.number)
        for admission in step.admissions:
            self._rows.admit(admission)
        if not step.chunks:
            return result
        self._rows.fill_batch(step.chunks)
        self._backend.forward()
        if self._place.after:
            return result

        drawing = []  # each chunk that samples, with the index of its last token in the batch
        first = 0
        for chunk in step.chunks:
            if chunk.score_prompt:
                self._score_prompt(chunk, first, result)
            first += chunk.stop - chunk.start
            if chunk.sample:
                drawing.append((chunk, first - 1))
        for piece in self._slices(drawing):
            self._backend.project([pick for _, pick in piece])
            self._sample([chunk for chunk, _ in piece], result)
        return result

    def _sample(self, chunks: Sequence[Chunk], result: StepResult) -> None:
        tokens = self._backend.sample(self._rows.draws(chunks)).tolist()
        wanted: dict[int, list[int]] = {}  # rows of logits to score, by the number of alternatives
        for index, (chunk, token) in enumerate(zip(chunks, tokens, strict=True)):
            row = self._rows[chunk.row]
            result.tokens[chunk.row] = token
            # The row's next step may be here already. After NOT_FINITE, the core discards its result.
            row.tokens.append(max(token, 0))
            if row.sampler.logprobs is not None and token >= 0 and self._place.speaks:
                wanted.setdefault(min(row.sampler.logprobs, self._vocab_size), []).append(index)
        for top, indices in wanted.items():
            scores = self._backend.score(indices, [tokens[index] for index in indices], top)
            result.scores.update(zip((chunks[index].row for index in indices), scores, strict=True))

    def _score_prompt(self, chunk: Chunk, first: int, result: StepResult) -> None:
        row = self._rows[chunk.row]
        top = min(row.sampler.prompt_logprobs or 0, self._vocab_size)
        scores = result.prompt_scores[chunk.row] = []
        for positions in self._slices(range(chunk.start, min(chunk.stop, row.prompt_length - 1))):
            self._backend.project([first + position - chunk.start for position in positions])
            if self._place.speaks:
                following = [row.tokens[position + 1] for position in positions]
                scores += self._backend.score(range(len(positions)), following, top)

    def _slices(self, items: Sequence[Item]) -> Iterator[Sequence[Item]]:
        """Logits are computed a slice at a time, so their memory does not grow with the prompt."""
        size = self._backend.logit_rows
        return (items[start : start + size] for start in range(0, len(items), size))
