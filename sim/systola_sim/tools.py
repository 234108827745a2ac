"""Runs outside programs, and finds those that Verilator's builds need."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from systola.errors import MissingToolError, ToolError
from systola.tools import find_program

INSTALL = {
    "verilator": "conda install -c conda-forge verilator, apt install verilator, or brew install verilator",
    "make": "apt install make, or xcode-select --install",
    "C++ compiler": "apt install g++, or xcode-select --install",
    "zlib and lz4": "conda install -c conda-forge zlib lz4-c, or apt install zlib1g-dev liblz4-dev",
}
OLDEST_VERILATOR = (5, 6)


def _missing(tool: str) -> MissingToolError:
    return MissingToolError(f"{tool} was not found; install it with {INSTALL[tool]}")


def python_path() -> str:
    """The PYTHONPATH under which another process imports what this one does."""
    return os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)


def run_tool(
    command: Sequence[str],
    *,
    name: str,
    timeout: float,
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> str:
    """Returns what it printed."""
    try:
        result = subprocess.run(
            command,
            cwd=folder,
            env=environment,
            timeout=timeout,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolError(f"{name} did not run to its end: {error}") from None
    if result.returncode != 0:
        raise ToolError(f"{name} failed:\n" + "\n".join(result.stderr.splitlines()[-20:]))
    return result.stdout


@dataclass(frozen=True)
class Verilator:
    program: Path
    version: str

    @classmethod
    def find(cls) -> "Verilator":
        found = find_program("verilator")
        if found is None:
            raise _missing("verilator")
        unversioned = cls(Path(found).resolve(), "")
        if " " in str(unversioned.program):
            raise MissingToolError(
                f"Verilator cannot run from a path with spaces, {unversioned.program}; install it elsewhere"
            )
        banner = unversioned.run(["--version"], timeout=60)
        version = re.search(r"(\d+)\.(\d+)", banner)
        if version is None or (int(version[1]), int(version[2])) < OLDEST_VERILATOR:
            raise MissingToolError(
                f"{found} is {banner.strip()!r}, but 5.006 or later is needed; use {INSTALL['verilator']}"
            )
        return cls(unversioned.program, version[0])

    @property
    def search_path(self) -> str:
        """conda-forge's Verilator keeps its own make and compiler beside it."""
        return os.pathsep.join([str(self.program.parent), *os.get_exec_path()])

    @property
    def _include(self) -> Path:
        return Path(self.run(["--getenv", "VERILATOR_ROOT"], timeout=60).strip(), "include")

    def compression_arguments(self) -> list[str]:
        """What a build with FST needs to find zlib and lz4, on which Verilator's packages do not depend."""
        prefix = self.program.parents[1]
        include = f"-idirafter{prefix / 'include'}"
        # Older releases bring their own lz4.
        needs_lz4 = "-llz4" in (self._include / "verilated.mk").read_text()
        for header in ["zlib.h", "lz4.h"] if needs_lz4 else ["zlib.h"]:
            command = [self.build_tool("C++ compiler"), include, "-E", "-x", "c++", "-"]
            if subprocess.run(
                command, input=f"#include <{header}>", text=True, capture_output=True
            ).returncode:
                raise MissingToolError(
                    f"waves need {header}, which {self.program}'s compiler does not find; "
                    f"install it where Verilator is, with {INSTALL['zlib and lz4']}"
                )
        return ["-CFLAGS", include, "-LDFLAGS", f"-L{prefix / 'lib'} -Wl,-rpath,{prefix / 'lib'}"]

    def build_tool(self, tool: str) -> str:
        """The path of `make` or the `C++ compiler`."""
        name = tool
        if tool != "make":
            rules = self._include / "verilated.mk"
            named = re.search(r"^CXX\s*=\s*(\S+)", rules.read_text(), re.MULTILINE)
            name = named[1] if named else "g++"
        found = shutil.which(name, path=self.search_path)
        if found is None:
            raise _missing(tool)
        return found

    def run(self, arguments: list[str], *, timeout: float, folder: Path | None = None) -> str:
        # An outer make's job server would otherwise serialise the build.
        environment = {**os.environ, "PATH": self.search_path, "MAKEFLAGS": ""}
        command = [str(self.program), *arguments]
        return run_tool(command, name=command[0], timeout=timeout, folder=folder, environment=environment)
