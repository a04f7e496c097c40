"""What Triton needs to build its launcher, a small C module. Each is sought where Triton seeks it."""

import os
import shutil
import sysconfig
from pathlib import Path


def c_compiler() -> str | None:
    return os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")


def has_python_headers() -> bool:
    # Debian's default scheme may point into /usr/local, where they are not.
    return Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists()
