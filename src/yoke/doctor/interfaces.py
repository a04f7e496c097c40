"""The host's network interfaces, and the variables that name them."""

import os

import psutil

from yoke.errors import StartError


def interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address.partition("%")[0] for entry in entries):
            return name
    return None


def check_named_interfaces() -> None:
    """NCCL takes a list of prefixes, of whole names after `=`, or of prefixes to avoid after `^`."""
    names = psutil.net_if_addrs()
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        value = os.environ.get(variable, "")
        wanted = tuple(value.removeprefix("=").split(","))
        if not value.startswith("^") and not any(name.startswith(wanted) for name in names):
            raise StartError(
                f"{variable} is {value!r}, but the interfaces are {', '.join(names)}.", "interface-not-found"
            )
