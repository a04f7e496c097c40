"""One run of a batch file, from where its output ends."""

import json
import logging
import signal
import sys
from contextlib import closing
from itertools import chain

from tqdm import tqdm

from yoke.batch.lines import count_lines, read_lines
from yoke.batch.results import Results
from yoke.batch.runner import Runner
from yoke.batch.settings import BatchConfig
from yoke.config import EngineConfig
from yoke.log import show_logs

logger = logging.getLogger(__name__)

# A run that differs in these gives other replies, so it does not go on with this one's output.
_DECISIVE = (
    *("model", "revision", "tokenizer", "hf_overrides", "load_format", "dtype", "quantization"),
    *("generation_config", "override_generation_config", "chat_template", "default_chat_template_kwargs"),
    *("tool_call_parser", "reasoning_parser", "mm_processor_kwargs"),
)


def run_job(config: EngineConfig, settings: BatchConfig) -> None:
    assert settings.input_file and settings.output_file
    show_logs()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    names = settings.served_model_name or (config.model,)
    setup = json.dumps([names, *(getattr(config, name) for name in _DECISIVE)], sort_keys=True)
    total, lines = count_lines(settings.input_file), read_lines(settings.input_file, setup)
    first = next(lines, None)  # an input that cannot be read leaves no output behind
    with closing(Results(settings.output_file)) as results:
        rest = results.resume(chain([first] if first else [], lines))
        if results.written:
            logger.info("%s has the first %d results already.", results.path, results.written)
        if first := next(rest, None):
            pace = 0.1 if sys.stderr.isatty() else 10  # seconds; a log keeps every state of the bar
            try:
                with (
                    closing(Runner(config, names)) as runner,
                    tqdm(total=total, initial=results.written, unit="request", mininterval=pace) as bar,
                ):
                    for ready in runner.answer(chain([first], rest)):
                        results.write(ready)
                        bar.set_postfix_str(f"{results.failed} failed", refresh=False)
                        bar.update(len(ready))
            except KeyboardInterrupt:
                logger.warning(
                    "Stopped after %d results. The same command goes on from there.", results.written
                )
                raise
        log = logger.warning if results.failed else logger.info
        log("%s has %d results, of which %d are errors.", results.path, results.written, results.failed)
