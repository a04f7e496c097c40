"""Phrases that name no cause, but tell how far a run came and where it ran."""

FAILED = (
    "Traceback (most recent call last)",
    "{RuntimeError|ValueError|AssertionError|ImportError|OSError}:",
    "{DistBackendError|ChildFailedError|KeyboardInterrupt}",
    "Test NCCL failure",
    "unhandled {cuda|system} error",
    "terminate called after throwing",
    "Engine core initialization failed",
    "yoke: error:",
)

RAN = (
    "Application startup complete",
    "Uvicorn running on",
    "The server is fired up",
    "HTTP/1.1 200 OK",
    "Processed prompts",
    "Avg {prompt|generation} throughput",
    "init engine (profile, create kv cache, warmup model) took",
    "Avg bus bandwidth",
    "sanity check is successful",
    "Generated text:",
    "loss {|:|=} #.#",
    "tokens, and the context is #",
)

LOADED = (
    "{Loading model weights|Model loading} took",
    "Load weight end",
    "GPU blocks: #",
    *RAN,
)

CONNECTED = ("Init COMPLETE", *LOADED)

TIMED_OUT = (
    "caught collective operation timeout",
    "ran for # milliseconds before timing out",
    "Timeout at NCCL work",
    "watchdog got stuck for",
    "Timed out waiting #ms for {recv|send} operation",
    "failed to pass monitoredBarrier",
)

WSL = (
    "microsoft-standard",
    "WSL",
    "DESKTOP- ... NCCL {INFO|WARN}",  # the name that Windows gives a host
    "/usr/lib/wsl",
    "/dev/dxg",
)
