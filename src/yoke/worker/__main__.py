"""The worker's process: `python -m yoke.worker SOCKET_DESCRIPTOR`."""

import ctypes
import gc
import os
import signal
import sys
import traceback

from yoke.errors import YokeError
from yoke.protocol import Failed, Station
from yoke.worker.link import Link

_PR_SET_PDEATHSIG = 1


def main() -> None:
    # The link ends a worker whose parent has gone, unless the worker is frozen. Then the kernel does.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    link = Link(int(sys.argv[1]))
    try:
        station = link.receive(Station)
        os.sched_setaffinity(0, station.cpus)  # before any library starts threads or touches memory
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads stall beside a busy server
        gc.disable()  # a start makes little garbage, and collecting takes a tenth of its time
        from yoke.worker.service import serve

        serve(link, station)
    except YokeError as error:
        link.send(Failed.of(error))
    except Exception as error:
        # torch, CUDA and NCCL report a fault of the machine as a RuntimeError, which the core diagnoses.
        if not isinstance(error, RuntimeError):
            traceback.print_exc()
        link.send(Failed(f"A worker failed with {type(error).__name__}: {error}"))
    os._exit(1)


if __name__ == "__main__":
    main()
