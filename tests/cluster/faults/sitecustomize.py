"""With this folder on PYTHONPATH, real workers misbehave on cue. The cues are files in $FAULTS."""

import os
import sys
import time
from pathlib import Path

POISON = 444
cues = Path(os.environ["FAULTS"])

if (cues / "impatient").exists() and "yoke.worker" not in sys.orig_argv:
    from yoke.cluster import wire

    wire.SILENCE_SECONDS = 3

if "yoke.worker" in sys.orig_argv:
    from yoke.protocol import Station, Step
    from yoke.worker.link import Link

    receive = Link.receive

    def receive_badly(link, kind):
        message = receive(link, kind)
        if kind is Station and (cues / f"dead-{message.rank}").exists():
            os._exit(3)
        if kind is Step and any(admission.tokens[0] == POISON for admission in message.admissions):
            os.abort()
        if kind is Step and message.chunks and (cues / "broken").exists():
            os._exit(4)
        if kind is Step and (cues / "stall").exists():
            (cues / "stall").unlink(missing_ok=True)
            time.sleep(600)
        if kind is Step and (cues / "slow").exists():
            time.sleep(0.05)
        return message

    Link.receive = receive_badly
