"""What a step's result means for one of its requests."""

import math

from yoke.core.drafts import accepted
from yoke.core.messages import Counters, Finish, Update
from yoke.core.request import Request
from yoke.protocol import NONE_ALLOWED, NOT_FINITE, Chunk, StepResult


def take_result(request: Request, chunk: Chunk, result: StepResult, counters: Counters) -> Update | None:
    """Give the request what its chunk brought. Returns the news for the front end, if there is any."""
    if chunk.score_prompt and not _keep_prompt_scores(request, chunk, result):
        return _fail(request, NOT_FINITE)
    finish: Finish | None = None
    if chunk.draws:
        last = result.tokens[chunk.row]
        tokens = [last]
        if chunk.draws > 1:
            tokens = _check_draft(chunk, result, counters)
            last = tokens[-1]
        if last < 0:
            return _fail(request, last)
        request.tokens += tokens
        request.crashes = 0
        if last in request.sampler.stop_tokens:
            finish = "stop"
        elif len(request.tokens) == request.limit:
            finish = "length"
    elif chunk.stop == request.limit:  # it was only a prompt
        tokens, finish = [], "length"
    else:
        return None

    update = Update(request.id, tokens, None, None, request.cached_tokens, finish)
    if result.scores and chunk.row in result.scores:
        update.scores = result.scores[chunk.row][: len(tokens)]
    if request.queued is not None:
        update.queued, update.prompt_scores = request.queued, request.prompt_scores
        request.queued = request.prompt_scores = None
    return update


def _check_draft(chunk: Chunk, result: StepResult, counters: Counters) -> list[int]:
    tokens = accepted(chunk.tokens[1 - chunk.draws :], [*result.checks[chunk.row], result.tokens[chunk.row]])
    counters.drafts += 1
    counters.draft_tokens += chunk.draws - 1
    counters.accepted_tokens += len(tokens) - 1
    return tokens


def _keep_prompt_scores(request: Request, chunk: Chunk, result: StepResult) -> bool:
    """False if they are not finite."""
    assert request.prompt_scores is not None
    scores = request.prompt_scores[chunk.start : chunk.stop] = result.prompt_scores[chunk.row]
    return not any(math.isnan(score.logprob) for score in scores)


def _fail(request: Request, drawn: int) -> Update | None:
    """A draw that is no token ends the request, unless its mask was only late."""
    if drawn == NOT_FINITE:
        error = "The model's logits are NaN or infinite. The checkpoint may be damaged."
    elif drawn == NONE_ALLOWED:
        error = "No token can come next: the grammar, allowed_token_ids, bad_words and min_tokens leave none."
    elif request.grammar and request.grammar.error:
        error = f"The structured output's grammar cannot go on: {request.grammar.error}"
    else:
        assert request.seat
        request.seat.unsure = True
        return None
    return Update(request.id, [], finish="error", error=error, invalid=drawn != NOT_FINITE)
