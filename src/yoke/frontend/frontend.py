"""Starts the engine, and joins the requests that go into it with the updates that come out."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

from yoke.config import EngineConfig
from yoke.core.engine import Engine
from yoke.core.messages import Abort, Health, Update
from yoke.frontend import limits
from yoke.frontend.chat import ChatTemplate
from yoke.frontend.choice import Choice
from yoke.frontend.defaults import read_defaults
from yoke.frontend.generation import Generation
from yoke.frontend.images.reader import ImageReader
from yoke.frontend.tokenizer import Tokenizer, load_pretrained
from yoke.frontend.validator import Validator
from yoke.hub import locate, locate_tokenizer
from yoke.log import show_logs
from yoke.model_config import read_model_config


class Observer(Protocol):
    """Follows every choice, on the thread that applies updates. `now` is by `time.monotonic`."""

    def advanced(self, choice: Choice, new_tokens: int, now: float) -> None:
        """`length` counts the new tokens, but `first_token` and `last_token` are still as before them."""

    def ended(self, choice: Choice, now: float) -> None:
        """Called once for each choice. After an error it has no `finish_reason`."""


class Frontend:
    """`start`, `apply` and `abort` belong to one thread at a time. The rest is safe in any."""

    _STREAMS = False  # requests may arrive while others are being read

    def __init__(self, config: EngineConfig, deliver: Callable[[list[Update]], None]) -> None:
        """Returns while the workers still load. `deliver` must get each step's updates to `apply`."""
        show_logs()
        self.config = config
        self._folder = folder = locate(config)
        self._tokenizer_folder = locate_tokenizer(config) if config.tokenizer else folder
        self.model = model = read_model_config(folder, config)
        self.max_body_bytes = limits.MAX_BODY_BYTES_WITH_IMAGES if model.vision else limits.MAX_BODY_BYTES
        self.observer: Observer | None = None
        self._open: dict[int, tuple[Generation, Choice]] = {}
        self._started = False
        defaults = read_defaults(folder, config.generation_config, config.override_generation_config)
        images = ImageReader(model.vision, config) if model.vision else None
        self.engine = Engine(config, model, folder, deliver)
        try:
            pretrained = self._load_pretrained()
            self.tokenizer = Tokenizer(pretrained)
            self.chat = ChatTemplate(
                pretrained,
                config.chat_template,
                variables=config.default_chat_template_kwargs,
                tool_call_parser=config.tool_call_parser,
                reasoning_parser=config.reasoning_parser,
                vision=model.vision,
            )
            self.defaults = replace(
                defaults, eos_tokens=defaults.eos_tokens | ({pretrained.eos_token_id} - {None})
            )
            self.validator = Validator(
                self.tokenizer, self.defaults, model.vocab_size, 0, config.max_logprobs, images
            )
            if self._STREAMS and self.validator.grammars.end_tokens:
                self.validator.grammars.index()  # now, while no stream can be held up
        except BaseException:
            self.engine.close()
            raise

    def wait_ready(self) -> None:
        """Blocks until requests can be validated and run. If it raises, the engine is closed."""
        try:
            capacity = self.engine.wait_ready()
        except BaseException:
            self.engine.close()
            raise
        self.validator.max_model_len = capacity.max_model_len
        self._started = True

    @property
    def health(self) -> Health:
        """The engine's health, except that it is not ready before `wait_ready` has returned."""
        health = self.engine.health
        return health if self._started or health in ("failed", "closed") else "starting"

    @property
    def open_sequences(self) -> int:
        return len(self._open)

    @cached_property
    def public_tokenizer(self) -> Any:
        """A second copy for users, since calling transformers' object can turn on truncation in it."""
        return self._load_pretrained()

    def start(self, generations: Iterable[Generation]) -> None:
        added = {
            choice.id: (generation, choice) for generation in generations for choice in generation.choices
        }
        self._open |= added
        self.engine.send([choice.message() for _, choice in added.values()])

    def apply(self, updates: list[Update]) -> None:
        observer, now = self.observer, time.monotonic()
        for update in updates:
            entry = self._open.get(update.request_id)
            if entry is None:  # it was on its way when the choice was aborted
                continue
            generation, choice = entry
            length = choice.length
            generation.advance(choice, update)
            if observer and choice.length > length:
                observer.advanced(choice, choice.length - length, now)
                choice.first_token, choice.last_token = choice.first_token or now, now
            if generation.error:
                self.abort([generation])
            elif choice.finish_reason:
                del self._open[choice.id]
                if observer:
                    observer.ended(choice, now)
                if not update.finish:  # a stop string, which the core cannot see
                    self.engine.send([Abort(choice.id)])

    def abort(self, generations: Iterable[Generation]) -> None:
        """Free whatever the generations still hold in the core. It does nothing to finished ones."""
        aborted: list[Choice] = []
        for generation in generations:
            aborted += [choice for choice in generation.choices if self._open.pop(choice.id, None)]
            generation.end()
        if aborted:
            self.engine.send([Abort(choice.id) for choice in aborted])
        if self.observer:
            for choice in aborted:
                self.observer.ended(choice, time.monotonic())

    def close(self) -> None:
        self.engine.close()
        self.validator.grammars.close()

    def _load_pretrained(self) -> Any:
        return load_pretrained(
            self._tokenizer_folder, model_folder=self._folder, optional=self.config.load_format == "dummy"
        )
