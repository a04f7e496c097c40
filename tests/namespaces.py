"""Hosts made of network namespaces, with no route to anything but one another."""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

HEAD, NODE = "10.77.0.1", "10.77.0.2"
needed = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


@contextmanager
def two_hosts():
    """The names of two namespaces, whose `wire` interfaces are joined."""
    head, node = (f"yoke-{os.getpid()}-{role}" for role in ("head", "node"))
    try:
        ip(f"netns add {head}")
        ip(f"netns add {node}")
        ip(f"link add wire netns {head} type veth peer name wire netns {node}")
        for name, address in ((head, HEAD), (node, NODE)):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield head, node
    finally:
        for name in (head, node):
            subprocess.run(["ip", "netns", "delete", name])


@contextmanager
def inside(name):
    """The sockets, threads and processes that this thread makes meanwhile are in the namespace."""

    def enter(file):
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0

    with open("/proc/thread-self/ns/net") as own, open(f"/run/netns/{name}") as other:
        enter(other)
        try:
            yield
        finally:
            enter(own)
