"""The modules that vLLM's users start with `python -m`. Each is `yoke serve`."""
