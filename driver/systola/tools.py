"""Where outside programs are looked for, and how a missing package is installed. Private."""

import importlib.metadata
import os
import re
import shutil
import sysconfig


def search_path() -> str:
    """The Python environment's scripts, as if it were activated, and then PATH."""
    return os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])


def find_program(*names: str) -> str | None:
    """The path of the first of these that is installed."""
    return next(filter(None, (shutil.which(name, path=search_path()) for name in names)), None)


def install_command(extra: str) -> str:
    """Names the extra's packages, since `pip install ".[extra]"` works only in a checkout."""
    pattern = re.compile(rf"(.*?) *; *extra == ['\"]{extra}['\"]")
    packages = filter(None, map(pattern.fullmatch, importlib.metadata.requires("systola") or ()))
    quoted = (f'"{found[1]}"' if re.search(r"[<>[]", found[1]) else found[1] for found in packages)
    return f"pip install {' '.join(quoted)}"
