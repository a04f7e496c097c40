"""`LLM`: generation for a list of prompts, in one blocking call."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count, groupby
from os import PathLike
from queue import SimpleQueue
from typing import Any, Self

from yoke.config import EngineConfig
from yoke.core.messages import Update
from yoke.errors import RequestError
from yoke.frontend import checks
from yoke.frontend.frontend import Frontend
from yoke.frontend.generation import Generation
from yoke.frontend.outputs import OutputReader, RequestOutput
from yoke.frontend.params import SamplingParams
from yoke.frontend.prompts import Prompt, split_prompts
from yoke.frontend.replies.tools import read_tools
from yoke.frontend.unsupported import refuse_unsupported
from yoke.frontend.validator import Request
from yoke.keywords import engine_config

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. The keywords are the flags of `yoke serve`, with underscores.

    Its workers end with `shutdown`, at the end of a `with` block, when it is collected, or at exit.
    """

    def __init__(self, model: str | PathLike[str] = EngineConfig.model, **settings: Any) -> None:
        # Updates are applied on the caller's thread, so no event loop is needed or disturbed.
        self._steps: SimpleQueue[list[Update]] = SimpleQueue()
        self._turn = threading.Lock()
        self._request_ids = count()
        self._frontend = Frontend(engine_config(model, settings), self._steps.put)
        self._close = weakref.finalize(self, self._frontend.close)
        self._frontend.wait_ready()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. Nothing runs unless every prompt is valid."""
        refuse_unsupported({"lora_request": lora_request})
        requests = self._validate(split_prompts(prompts), sampling_params, priority)
        return self._run(requests, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """One output for each conversation, in order."""
        refuse_unsupported({"lora_request": lora_request})
        entries, offered = checks.items("messages", messages), read_tools(tools)
        prompts = [
            self._frontend.chat.render(
                conversation,
                tools=offered,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=chat_template_kwargs,
                template=chat_template,
            )
            for conversation in (entries if entries and isinstance(entries[0], list | tuple) else [entries])
        ]
        for prompt in prompts:
            prompt["mm_processor_kwargs"] = mm_processor_kwargs or {}
        markers = self._frontend.chat.call_markers(offered, chat_template)
        # The template has written the special tokens.
        requests = self._validate(prompts, sampling_params, None, add_special_tokens=False, markers=markers)
        return self._run(requests, use_tqdm)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers' object."""
        return self._frontend.public_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What applies when a call has no `sampling_params`."""
        return SamplingParams(**self._frontend.defaults.sampling)

    def shutdown(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _validate(
        self, prompts: list[Any], params: Params, priority: Sequence[int] | None, **options: Any
    ) -> list[Request]:
        settings = zip(
            _for_each("sampling_params", params, len(prompts)),
            _for_each("priority", priority or 0, len(prompts)),
            strict=True,
        )
        requests: list[Request] = []
        # Neighbours with equal settings share one check of them, and one copy.
        for (shared, rank), group in groupby(zip(settings, prompts, strict=True), key=lambda pair: pair[0]):
            requests += self._frontend.validator.requests(
                [prompt for _, prompt in group], shared, priority=rank, **options
            )
        return requests

    def _run(self, requests: list[Request], use_tqdm: bool) -> list[RequestOutput]:
        from tqdm import tqdm  # not at the top, where it would delay the workers' start

        frontend, tokenizer = self._frontend, self._frontend.tokenizer
        ended: list[int] = []
        generations = [
            Generation([request], tokenizer, partial(ended.append, place), stream=False)
            for place, request in enumerate(requests)
        ]
        readers = [OutputReader(str(next(self._request_ids)), each, tokenizer, True) for each in generations]
        outputs: dict[int, RequestOutput] = {}
        tokens = 0
        # With miniters=0 the bar's count of tokens moves even while no prompt ends.
        bar = tqdm(total=len(requests), desc="Generating", unit="prompt", miniters=0, disable=not use_tqdm)
        with self._turn, bar:
            try:
                frontend.start(generations)
                while len(outputs) < len(requests):
                    updates = self._steps.get()
                    frontend.apply(updates)
                    outputs |= {place: readers[place].read() for place in ended}
                    tokens += sum(len(update.tokens) for update in updates)
                    bar.set_postfix_str(f"{tokens} tokens", refresh=False)
                    bar.update(len(ended))
                    ended.clear()
            finally:  # matters after an error or Ctrl-C, which leave the engine idle and usable
                frontend.abort(generations)
        return [outputs[place] for place in range(len(requests))]


def _for_each(name: str, value: object, prompts: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * prompts
    if len(value) != prompts:
        raise RequestError(f"{name} has {len(value)} entries for {prompts} prompts.", name)
    return value
