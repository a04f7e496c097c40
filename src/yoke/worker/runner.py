"""Launches one step: build the batch, forward, sample."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from yoke.backends.base import Backend, Event
from yoke.backends.batch import Batch
from yoke.layers.decoder import Decoder
from yoke.protocol import UNMASKED, Allocate, Chunk, Load, Step, StepResult
from yoke.shard import Place
from yoke.worker.images import ImageTable
from yoke.worker.rows import RowTable

Item = TypeVar("Item")
# Finishes all earlier steps, and waits a while for a step's masks of some rows. Returns those that came.
CatchUp = Callable[[int, Set[int]], Mapping[int, Sequence[bytes]]]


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
        self._backend, self._place = backend, place
        self._rows = RowTable(batch, load.model.vocab_size, sizes.blocks, sizes.max_model_len)
        self._images = ImageTable(batch, decoder.encode if decoder.sees else None)

    def launch(self, step: Step, catch_up: CatchUp = lambda *_: {}) -> Launch:
        result = StepResult(step.epoch, step.number)
        readers: list[Callable[[], None]] = []
        for admission in step.admissions:
            self._rows.admit(admission)
            self._images.admit(admission)
        if step.chunks:
            self._rows.fill_batch(step.chunks)
            self._images.fill_batch(step.chunks, step.pixels)
            self._backend.forward()
            if not self._place.after:
                readers += self._read_out(step.chunks, result, catch_up)
        return Launch(result, readers, self._backend.mark())

    def _read_out(
        self, chunks: Sequence[Chunk], result: StepResult, catch_up: CatchUp
    ) -> Iterator[Callable[[], None]]:
        ends = (self._batch.starts[1 : len(chunks) + 1] - 1).tolist()  # each chunk's last index in the batch
        checks: list[Chunk] = []
        lasts, picks = chunks, ends
        if [chunk for chunk in chunks if chunk.draws != 1 or chunk.score_prompt]:  # most steps only decode
            for chunk, end in zip(chunks, ends, strict=True):
                if chunk.score_prompt:
                    yield self._score_prompt(chunk, end + 1 - chunk.stop, result)
            checks, picks = _draft_checks(chunks, ends)
            lasts = [chunk for chunk in chunks if chunk.draws]
            picks += [end for chunk, end in zip(chunks, ends, strict=True) if chunk.draws]

        drawn: list[int] = []
        for some, their_picks in zip(self._slices([*checks, *lasts]), self._slices(picks), strict=True):
            self._backend.project(their_picks)
            yield self._sample(some, drawn, result, catch_up)
        texts = self._rows.expect(lasts)  # by the time of `read`, the rows may belong to other requests

        def read() -> None:
            for check, token in zip(checks, drawn, strict=False):
                result.checks.setdefault(check.row, []).append(token)
            tokens = result.tokens
            for chunk, text, token in zip(lasts, texts, drawn[len(checks) :], strict=True):
                tokens[chunk.row] = token
                # The row's next step may be here already. After no token, the core discards its result.
                text[chunk.stop] = token if token > 0 else 0

        yield read

    def _sample(
        self, chunks: Sequence[Chunk], drawn: list[int], result: StepResult, catch_up: CatchUp
    ) -> Callable[[], None]:
        """Each chunk's last draw, from the logits that were just projected."""
        table, speaks = self._rows, self._place.speaks
        masks, unmasked = (
            self._masks(chunks, result.number, catch_up) if table.dependent and speaks else ({}, [])
        )
        tokens = self._backend.sample(table.draws(chunks, masks))
        wanted: dict[int, list[int]] = {}  # rows of logits to score, by the number of alternatives
        for index, chunk in enumerate(chunks if table.scored and speaks else ()):
            if (top := table[chunk.row].sampler.logprobs) is not None:
                wanted.setdefault(top, []).append(index)
        scored = [(indices, self._backend.score(indices, None, top)) for top, indices in wanted.items()]

        def read() -> None:
            drawn.extend(tokens())
            for index in unmasked:
                drawn[index - len(chunks)] = UNMASKED
            for indices, scores in scored:
                for index, score in zip(indices, scores(), strict=True):
                    result.scores.setdefault(chunks[index].row, []).append(score)

        return read

    def _masks(
        self, chunks: Sequence[Chunk], step: int, catch_up: CatchUp
    ) -> tuple[dict[tuple[int, int], bytes], list[int]]:
        """The grammars' masks by row and position, and the indices of the chunks that lack theirs."""
        masks, unmasked = {}, []
        if rows := self._rows.dependent.intersection([chunk.row for chunk in chunks]):
            guided = rows & self._rows.guided
            sent = catch_up(step, guided)
            for index, chunk in enumerate(chunks):
                if chunk.draws <= len(sent.get(chunk.row, ())):
                    masks[chunk.row, chunk.stop] = sent[chunk.row][chunk.draws - 1]
                elif chunk.row in guided:
                    unmasked.append(index)
        return masks, unmasked

    def _score_prompt(self, chunk: Chunk, offset: int, result: StepResult) -> Callable[[], None]:
        """`offset` leads from a position to its index in the batch."""
        row = self._rows[chunk.row]
        top = row.sampler.prompt_logprobs or 0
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


def _draft_checks(chunks: Sequence[Chunk], ends: Sequence[int]) -> tuple[list[Chunk], list[int]]:
    """Each chunk cut short at each position of its draft, and the index in the batch where that ends."""
    checks, picks = [], []
    for chunk, end in zip(chunks, ends, strict=True):
        if chunk.draws == 1:
            continue
        if chunk.draws > chunk.stop - chunk.start:
            raise IndexError("a chunk has more draws than positions")
        for draws in range(1, chunk.draws):
            checks.append(replace(chunk, stop=chunk.stop - chunk.draws + draws, draws=draws))
            picks.append(end - chunk.draws + draws)
    return checks, picks
