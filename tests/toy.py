"""A model, a grammar and a back end made of hashes, and the replies that they must give.

A position's state is a hash of everything before it, so a block that is shared wrongly, freed early or
never written shows at once. The model mostly follows its last token, so that it repeats itself and
drafts are often right.
"""

from collections import deque
from types import SimpleNamespace

from yoke.backends.batch import IMAGE
from yoke.protocol import NONE_ALLOWED
from yoke.sampling import Score

VOCAB, EOS = 11, 10


def choose(state, last, history, allowed):
    noise = hash((state, *history))
    favourite = noise // 16 if noise % 16 == 0 else last * 3 + 1
    order = ((favourite + rank) % VOCAB for rank in range(VOCAB))
    return next((token for token in order if token in allowed), NONE_ALLOWED)


def score(state, token):
    return Score(-(hash((state, token)) % 1000), 1, [], [])


def features(image):
    return [hash((*image.pixels, index)) for index in range(image.rows * image.columns)]


class ToyMatcher:
    """As much of llguidance's matcher as the core uses. Grammar 0 neither ends early nor breaks down."""

    def __init__(self, grammar, tokens=()):
        self.grammar, self.tokens, self.refused = grammar, tokens, False

    def allowed(self):
        if len(self.tokens) >= 30 - self.grammar % 25:
            return {EOS}
        return set(range(EOS)) - {hash((self.grammar, *self.tokens)) % 30}

    def deep_copy(self):
        return ToyMatcher(self.grammar, self.tokens)

    def consume_token(self, token):
        self.refused |= token not in self.allowed()
        self.tokens += (token,)

    def consume_tokens(self, tokens):
        for token in tokens:
            self.consume_token(token)

    def compute_bitmask(self):
        return sum(1 << token for token in self.allowed()).to_bytes(4, "little")

    def is_error(self):
        return self.refused or (self.grammar % 3 == 1 and hash(self.tokens) % 20 == 0)

    def get_error(self):
        return "too complex\nand its state"


def prompt_states(add):
    """Each position's state, and the coordinate of the text that follows."""
    cells = {}
    for image in add.images:
        for index, feature in enumerate(features(image)):
            cells[image.start + index] = (feature, *divmod(index, image.columns), image)
    states, origin = [len(add.cache_salt)], 0
    for position, token in enumerate(add.prompt):
        value, down, across, image = cells.get(position, (token, 0, 0, None))
        states.append(hash((states[-1], value, origin, origin + down, origin + across)))
        origin += max(image.rows, image.columns) * (position + 1 == image.stop) if image else 1
    return states[1:], origin


def expected_prompt_scores(add):
    return [score(*pair) for pair in zip(prompt_states(add)[0], add.prompt[1:], strict=False)]


def expected_reply(add):
    """Its tokens, finish and scores, and words of its error, worked out one token at a time."""
    (*_, state), origin = prompt_states(add)
    sampler, output, scores = add.sampler, [], []
    last = IMAGE if add.images and add.images[-1].stop == len(add.prompt) else add.prompt[-1]
    while len(output) < add.max_tokens:
        allowed = set(sampler.allowed_tokens or range(VOCAB))
        if add.grammar:
            matcher = ToyMatcher(add.grammar.grammar, tuple(output))
            if matcher.is_error():
                return output, "error", scores, "cannot go on: too complex"
            allowed &= matcher.allowed()
        if len(output) < sampler.min_tokens and not (add.grammar and allowed <= sampler.stop_tokens):
            allowed -= sampler.stop_tokens
        allowed -= {word[-1] for word in sampler.bad_words if (*output, word[-1])[-len(word) :] == word}
        last = choose(state, last, add.prompt + output if sampler.presence_penalty else [], allowed)
        if last == NONE_ALLOWED:
            return output, "error", scores, "No token can come next"
        output.append(last)
        scores.append(score(state, last))
        if last in sampler.stop_tokens:
            return output, "stop", scores, ""
        state, origin = hash((state, last, origin, origin, origin)), origin + 1
    return output, "length", scores, ""


class ToyBackend:
    """A rank that has a `leader` takes its draws and its features, as collectives would bring them."""

    logit_rows = 5

    def __init__(self, salts, leader=None):
        self._salts, self._leader = salts, leader
        self._cache, self._drawn, self.shared = {}, {}, deque()

    def capture(self, model, batch):
        self.batch = batch

    def mark(self):
        return SimpleNamespace(synchronize=lambda: None)

    def forward(self):
        batch, size = self.batch, self.batch.block_size
        runs = (self._leader or self).batch.features
        seen = {first + index: value for first, values in runs for index, value in enumerate(values)}
        tokens = [self._resolve(token) for token in batch.tokens[: batch.token_count[0]].tolist()]
        assert {index for index, token in enumerate(tokens) if token == IMAGE} == set(seen)
        self.outputs = []
        for chunk, row in enumerate(batch.rows[: batch.chunk_count[0]].tolist()):
            first, stop = batch.starts[chunk : chunk + 2].tolist()
            state, start, blocks = (
                len(self._salts[row]),
                batch.positions[first],
                batch.block_table[row].tolist(),
            )
            for position in range(start):
                before, after = self._cache[blocks[position // size], position % size]
                assert before == state
                state = after
            for position, index in enumerate(range(first, stop), start):
                after = hash((state, seen.get(index, tokens[index]), *batch.coordinates[:, index].tolist()))
                self._cache[blocks[position // size], position % size] = state, after
                state = after
                self.outputs.append((state, tokens[index]))

    def project(self, picks):
        self._logits = [self.outputs[pick] for pick in picks]

    def sample(self, draws):
        if self._leader:
            tokens = self._leader.shared.popleft()
        else:
            tokens = [self._draw(*pair, draws) for pair in zip(self._logits, draws.settings, strict=True)]
            self.shared.append(tokens)
        self._drawn.update(zip(draws.settings["row"].tolist(), tokens, strict=True))
        self._tokens = tokens
        return lambda: tokens

    def score(self, rows, tokens, top):
        tokens = tokens or [self._tokens[row] for row in rows]
        scores = [score(self._logits[row][0], token) for row, token in zip(rows, tokens, strict=True)]
        return lambda: scores

    def _draw(self, logits, setting, draws):
        lists = {"mask": draws.masks, "bias": draws.bias_tokens, "history": draws.history}
        mask, bans, history = (
            values[setting[f"{name}_start"] : setting[f"{name}_stop"]].tolist()
            for name, values in lists.items()
        )
        allowed = {token for token in range(VOCAB) if not mask or mask[token // 8] >> token % 8 & 1}
        return choose(*logits, map(self._resolve, history), allowed - set(bans))

    def _resolve(self, token):
        return token if token >= 0 else max(self._drawn[-1 - token], 0)
