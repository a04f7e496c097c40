"""A real engine, with its workers, driven by the core's own messages."""

import queue

import llguidance

from yoke.config import EngineConfig
from yoke.core.engine import Engine
from yoke.core.messages import Add
from yoke.hub import locate
from yoke.model_config import read_model_config


class Driver:
    def __init__(self, model, **settings):
        config = EngineConfig(model=str(model), distributed_executor_backend="mp", **settings)
        folder, self._updates, self._replies = locate(config), queue.SimpleQueue(), []
        self.engine = Engine(config, read_model_config(folder, config), folder, self._updates.put)
        self.engine.wait_ready()

    @property
    def counters(self):
        return self.engine.snapshot().counters

    def start(self, requests):
        """A request is `Add`'s fields. Returns a list for each, which `wait` fills with its updates."""
        adds = [Add(len(self._replies) + index, **request) for index, request in enumerate(requests)]
        self._replies += (replies := [[] for _ in adds])
        self.engine.send(adds)
        return replies

    def wait(self, replies):
        while not all(updates and updates[-1].finish for updates in replies):
            for update in self._updates.get(timeout=120):
                self._replies[update.request_id].append(update)
        return replies

    def run(self, requests):
        return self.wait(self.start(requests))

    def close(self):
        self.engine.close()


def joined(updates):
    """The tokens, and the scores of the prompt and the tokens."""
    assert updates[-1].error is None
    scores = [score for update in updates for score in (update.prompt_scores or []) + (update.scores or [])]
    return [token for update in updates for token in update.tokens], scores


def numbered(vocab):
    """A tokenizer for grammars that name their tokens, as `<[5]>`. Token 0 is its EOS."""

    class Numbers:
        eos_token_id, bos_token_id = 0, None
        tokens = tuple(b"<%d>" % token for token in range(vocab))

        def __call__(self, text):
            return []

    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(Numbers()), slices=[])
