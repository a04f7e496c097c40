"""Launches one step: build the batch, forward, sample."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from yoke.backends.base import Backend, Event
from yoke.backends.batch import Batch
from yoke.layers.decoder import Decoder
from yoke.protocol import Allocate, Chunk, Load, Step, StepResult
from yoke.shard import Place
from yoke.worker.rows import RowTable

Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class Launch:
    """A step that the device may still be running. Steps finish in the order of their launch."""

    result: StepResult
    readers: list[Callable[[], None]]  # each fills in a part of the result
    end: Event

    def finish(self) -> StepResult:
        self.end.synchronize()
        for read in self.readers:
            read()
        return self.result


class Runner:
    def __init__(self, backend: Backend, decoder: Decoder, place: Place, load: Load, sizes: Allocate) -> None:
        config = load.config
        max_blocks = -(-sizes.max_model_len // config.block_size)
        max_tokens = min(config.max_num_batched_tokens, sizes.blocks * config.block_size)
        batch = self._batch = Batch(max_tokens, config.max_num_seqs, max_blocks, config.block_size)
        decoder.allocate(sizes.blocks, config.block_size, sizes.max_model_len)
        backend.capture(decoder, batch)
        self._backend, self._vocab_size = backend, load.model.vocab_size
        self._place = place
        self._rows = RowTable(batch, self._vocab_size, sizes.blocks, sizes.max_model_len)

    def launch(self, step: Step) -> Launch:
        result = StepResult(step.epoch, step.number)
        readers: list[Callable[[], None]] = []
        for admission in step.admissions:
            self._rows.admit(admission)
        if step.chunks:
            self._rows.fill_batch(step.chunks)
            self._backend.forward()
            if not self._place.after:
                readers += self._read_out(step.chunks, result)
        return Launch(result, readers, self._backend.mark())

    def _read_out(self, chunks: Sequence[Chunk], result: StepResult) -> Iterator[Callable[[], None]]:
        starts = self._batch.starts[: len(chunks) + 1].tolist()
        for index in [index for index, chunk in enumerate(chunks) if chunk.score_prompt]:
            yield self._score_prompt(chunks[index], starts[index] - chunks[index].start, result)
        drawing = [chunk for chunk in chunks if chunk.sample]
        picks = [stop - 1 for chunk, stop in zip(chunks, starts[1:], strict=True) if chunk.sample]
        for some, their_picks in zip(self._slices(drawing), self._slices(picks), strict=True):
            self._backend.project(their_picks)
            yield self._sample(some, result)

    def _sample(self, chunks: Sequence[Chunk], result: StepResult) -> Callable[[], None]:
        tokens = self._backend.sample(self._rows.draws(chunks))
        rows = self._rows.expect(chunks)  # by the time of `read`, their numbers may belong to other requests
        wanted: dict[int, list[int]] = {}  # rows of logits to score, by the number of alternatives
        for index, row in enumerate(rows):
            if row.sampler.logprobs is not None and self._place.speaks:
                wanted.setdefault(min(row.sampler.logprobs, self._vocab_size), []).append(index)
        scored = [(indices, self._backend.score(indices, None, top)) for top, indices in wanted.items()]

        def read() -> None:
            for chunk, row, token in zip(chunks, rows, tokens(), strict=True):
                result.tokens[chunk.row] = token
                # The row's next step may be here already. After NOT_FINITE, the core discards its result.
                row.tokens[chunk.stop] = token if token > 0 else 0
            for indices, scores in scored:
                result.scores.update(zip((chunks[index].row for index in indices), scores(), strict=True))

        return read

    def _score_prompt(self, chunk: Chunk, offset: int, result: StepResult) -> Callable[[], None]:
        """`offset` leads from a position to its index in the batch."""
        row = self._rows[chunk.row]
        top = min(row.sampler.prompt_logprobs or 0, self._vocab_size)
        slices = []
        for positions in self._slices(range(chunk.start, min(chunk.stop, row.prompt_length - 1))):
            self._backend.project([offset + position for position in positions])
            if self._place.speaks:
                following = [row.tokens[position + 1] for position in positions]
                slices.append(self._backend.score(range(len(positions)), following, top))

        def read() -> None:
            result.prompt_scores[chunk.row] = [score for scores in slices for score in scores()]

        return read

    def _slices(self, items: Sequence[Item]) -> Iterator[Sequence[Item]]:
        """Logits are computed a slice at a time, so their memory does not grow with the prompt."""
        size = self._backend.logit_rows
        return (items[start : start + size] for start in range(0, len(items), size))
