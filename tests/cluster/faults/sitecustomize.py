"""With this folder on PYTHONPATH, real workers misbehave on cue. The cues are files in $FAULTS."""

import os
import sys
import time
from pathlib import Path

POISON = 444

if "yoke.worker" in sys.orig_argv:
    from yoke.protocol import Station, Step
    from yoke.worker.link import Link

    cues, receive = Path(os.environ["FAULTS"]), Link.receive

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
        if kind is Step:
            time.sleep(0.002)  # so that streams are still open when a test strikes, on any machine
        return message

    Link.receive = receive_badly
