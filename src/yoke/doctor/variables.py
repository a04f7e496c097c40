"""Which environment variables a bug report may show."""

import re
from collections.abc import Mapping

HIDDEN = "(set, not shown)"

_RELEVANT = re.compile(
    r"(YOKE|VLLM|NCCL|GLOO|CUDA|NVIDIA|TORCH|PYTORCH|TRITON|NUMBA|OMP|MKL|RAY|HF|UCX|FI|MASTER|WSL)_\w+"
    r"|LD_LIBRARY_PATH|LD_PRELOAD|CC|(?i:(HTTPS?|ALL|NO)_PROXY)"
)
# Values are shown only for settings that are known to be harmless. A list of secrets could never be whole.
_HARMLESS = re.compile(
    r"(NCCL|GLOO|OMP|MKL|NUMBA|TORCH_NCCL)_\w+"
    r"|(CUDA|NVIDIA)_(VISIBLE_DEVICES|DEVICE_ORDER|HOME|VERSION|MODULE_LOADING|DRIVER_CAPABILITIES)"
    r"|PYTORCH_(CUDA_)?ALLOC_CONF|TORCH_CUDA_ARCH_LIST|TRITON_CACHE_DIR|YOKE_CPU_ISA"
    r"|HF_(HOME|HUB_CACHE|ENDPOINT)|RAY_(ADDRESS|TMPDIR)|MASTER_(ADDR|PORT)|VLLM_HOST_IP"
    r"|UCX_(TLS|NET_DEVICES)|FI_PROVIDER|WSL_DISTRO_NAME|LD_LIBRARY_PATH|LD_PRELOAD|CC"
)
_SECRET_NAME = re.compile(r"TOKEN|KEY|SECRET|PASS|PWD|CRED|AUTH|COOKIE|SESSION|SIGN|PRIVATE|CERT")
_SWITCH = re.compile(r"\d|true|false", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"\b(hf_[A-Za-z0-9]{16}|sk-|gh[pousr]_|github_pat_|AKIA|eyJ)|[A-Za-z0-9]{32}|\?")


def shown_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """That a relevant variable is set is always told, and its value where that is safe."""
    return {
        name: _shown(name, value) for name, value in sorted(environment.items()) if _RELEVANT.fullmatch(name)
    }


def _shown(name: str, value: str) -> str:
    if _SECRET_NAME.search(name.upper()):
        return HIDDEN
    if _SWITCH.fullmatch(value):
        return value
    value = _bare_address(value)
    safe = _HARMLESS.fullmatch(name) and value.isprintable() and not _SECRET_VALUE.search(value)
    return value if safe else HIDDEN


def _bare_address(value: str) -> str:
    """A URL can hold credentials before its host, in its path and in its query."""
    scheme, separator, rest = value.partition("://")
    if not separator:
        return value.rpartition("@")[2]
    if re.search(r"[?#].*@", rest):  # the `@` may be the query's, and then what follows is no host
        return f"{scheme}://..."
    return f"{scheme}://" + re.split(r"[/?#;]", rest.rpartition("@")[2])[0]
