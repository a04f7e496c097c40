"""The ladder: what a start gives up, one rung at a time, when its GPUs fail the pre-flight."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Workaround:
    change: str
    cost: str
    variables: Mapping[str, str] = field(default_factory=dict)


OWN_CARD, EAGER, STAGED = "own-card", "eager", "staged"

# A node is told only the names, so the head cannot put anything else into a worker's environment.
WORKAROUNDS = {
    OWN_CARD: Workaround("each worker sees only its own card", "NCCL may lose direct access between cards"),
    EAGER: Workaround("CUDA graphs are off", "small batches decode more slowly"),
    "small-buffers": Workaround(
        "NCCL has one channel and small buffers",
        "long prompts get less bandwidth",
        {"NCCL_MAX_NCHANNELS": "1", "NCCL_BUFFSIZE": "1048576"},
    ),
    "no-p2p": Workaround(
        "NCCL goes through the host's memory", "less bandwidth between cards", {"NCCL_P2P_DISABLE": "1"}
    ),
    "no-cumem-host": Workaround(
        "NCCL uses plain shared memory", "little, given room in /dev/shm", {"NCCL_CUMEM_HOST_ENABLE": "0"}
    ),
    "no-nvls": Workaround("NCCL does not sum in the switch", "slower sums", {"NCCL_NVLS_ENABLE": "0"}),
    "no-shm": Workaround(
        "NCCL uses sockets in place of shared memory",
        "more latency in every layer",
        {"NCCL_SHM_DISABLE": "1"},
    ),
    "no-ib": Workaround("NCCL uses TCP in place of RDMA", "far slower links", {"NCCL_IB_DISABLE": "1"}),
    STAGED: Workaround(
        "tensors are staged through the host, with no NCCL and nothing pinned",
        "no CUDA graphs, and much slower steps",
    ),
}

_THROUGH_NCCL = {
    "pinned-memory-limit": ("small-buffers", "no-shm", STAGED),
    "shm-too-small": ("small-buffers", "no-shm", STAGED),
    "p2p-broken": ("no-p2p", "no-shm", STAGED),
    "nccl-cumem-host": ("no-cumem-host", "no-shm", STAGED),
    "nvls-bind-failed": ("no-nvls", STAGED),
    "ib-memlock": ("no-ib", STAGED),
    "ib-fabric-error": ("no-ib", STAGED),
    "nccl-no-graph-capture": (EAGER,),
    "library-mismatch": (STAGED,),
    "interface-not-found": (STAGED,),
    "wrong-interface": (STAGED,),
    "peer-port-blocked": (STAGED,),
    "collectives-failed": ("no-p2p", "no-shm", "no-ib", STAGED),
}


def next_rung(cause: str, taken: Collection[str], *, nccl: bool) -> str | None:
    """What to give up next. A rung that would override one of the user's own variables is passed over."""
    rungs = (OWN_CARD,) if cause == "wsl-multi-gpu-init" else _THROUGH_NCCL.get(cause, ()) if nccl else ()
    untried = (name for name in rungs if name not in taken)
    return next((name for name in untried if not os.environ.keys() & WORKAROUNDS[name].variables), None)
