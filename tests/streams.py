"""Streams that are held open while something goes wrong."""

import threading
import time
from itertools import pairwise

from serving import eventually


class Stream(threading.Thread):
    def __init__(self, server, index, tokens):
        super().__init__(daemon=True)
        sampling = (
            {"temperature": 0.9, "seed": index, "frequency_penalty": 0.3} if index % 2 else {"temperature": 0}
        )
        self.request = {
            "model": "",
            "prompt": [7 + index] * (5 + 9 * index),
            "max_tokens": tokens,
            **sampling,
        }
        self.client, self.text, self.times, self.error = server.client, "", [], None
        self.start()

    def run(self):
        try:
            for chunk in self.client.completions.create(
                **self.request, stream=True, extra_body={"ignore_eos": True}
            ):
                self.text += chunk.choices[0].text
                self.finish = chunk.choices[0].finish_reason
                self.times.append(time.monotonic())
        except Exception as error:
            self.error = error

    @property
    def longest_pause(self):
        return max(later - earlier for earlier, later in pairwise(self.times))


def open_streams(server, tokens, count=8):
    """Returns once all are under way."""
    streams = [Stream(server, index, tokens) for index in range(count)]
    assert eventually(lambda: all(len(stream.times) > 1 for stream in streams), 60), server.log
    return streams


def texts(streams):
    for stream in streams:
        stream.join(120)
    assert [(stream.error, stream.finish) for stream in streams] == [(None, "length")] * len(streams)
    return [stream.text for stream in streams]
