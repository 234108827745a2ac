"""Builds Verilator's model of a config as a shared library, once."""

import hashlib
import importlib.metadata
import logging
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import filelock
import platformdirs

import systola.spec
import systola_hw
from systola.errors import ToolError
from systola.spec.commands import OUTSTANDING_BURSTS
from systola.spec.config import Config, describe, hardware
from systola_sim.bus import ACCESS_CYCLES, RESET_CYCLES, STALL_BITS
from systola_sim.tools import Verilator

BUILD_SECONDS = 3600
HARNESS = [Path(__file__).with_name(name) for name in ("harness.cpp", "memory.h", "waves.h")]
_NOT_RTL = ("integration", "synthesis")

_log = logging.getLogger("systola")


def cache_folder() -> Path:
    return Path(os.environ.get("SYSTOLA_CACHE") or platformdirs.user_cache_dir("systola"))


def _arguments(config: Config, waves: bool) -> list[str]:
    constants = {
        "HAS_MASTER": int(config.dma),
        "BUS_BYTES": config.bus_bits // 8,
        "OUTSTANDING_BURSTS": OUTSTANDING_BURSTS,
        "STALL_BITS": STALL_BITS,
        "RESET_CYCLES": RESET_CYCLES,
        "ACCESS_CYCLES": ACCESS_CYCLES,
    }
    defines = " ".join(f"-D{name}={value}" for name, value in constants.items())
    # The compiler's C++ library may be newer than the one that Python has loaded.
    own_library = (
        " -static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL" if sys.platform == "linux" else ""
    )
    return [
        *(
            "--cc",
            "--exe",
            "--build",
            "--top-module",
            "systola",
            "-o",
            "model.so",
            "systola.v",
            "harness.cpp",
        ),
        *("-O3", "--x-assign", "fast", "--x-initial", "fast", "--no-timing", "-Wno-fatal", "-Wno-lint"),
        *("--output-split-cfuncs", "300"),  # g++ takes five times as long over whole functions
        *("-CFLAGS", f"-fPIC -fvisibility=hidden {defines}", "-LDFLAGS", f"-shared{own_library}"),
        *("-MAKEFLAGS", "OPT_FAST=-O2 OPT_GLOBAL=-O1"),
        *(("--trace-fst", "--timescale", "1us/100ns") if waves else ()),
    ]


def _key(config: Config, verilator: Verilator, waves: bool) -> str:
    """Covers all that shapes the library, without importing Amaranth."""
    versions = [verilator.version, importlib.metadata.version("amaranth"), sys.platform, platform.machine()]
    digest = hashlib.sha256(repr([hardware(config), _arguments(config, waves), versions]).encode())
    for package in (systola_hw, systola.spec):
        root = Path(package.__path__[0])
        for source in sorted(root.rglob("*.py")):
            if source.relative_to(root).parts[0] not in _NOT_RTL:
                digest.update(source.read_bytes())
    for source in HARNESS:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _build(config: Config, verilator: Verilator, library: Path, waves: bool) -> None:
    from systola_hw.export import to_verilog  # A warm run must not pay for importing Amaranth.

    verilator.build_tool("make")
    verilator.build_tool("C++ compiler")
    arguments = [*_arguments(config, waves), "-j", str(os.cpu_count() or 1)]
    if waves:
        arguments += verilator.compression_arguments()
    kind = "the simulator with waves" if waves else "the simulator"
    _log.info(f"Building {kind} for {describe(config)}. This takes a minute or two, once.")
    # make cannot work in a path with spaces, which the cache may have.
    with tempfile.TemporaryDirectory(prefix="systola-") as name:
        folder = Path(name)
        (folder / "systola.v").write_text(to_verilog(config))
        for source in HARNESS:
            shutil.copy(source, folder)
        verilator.run(arguments, timeout=BUILD_SECONDS, folder=folder)
        partial = library.with_suffix(".partial")
        shutil.copy(folder / "obj_dir" / "model.so", partial)
        partial.replace(library)


def library_for(config: Config, *, waves: bool = False) -> Path:
    """Tracing slows a model even while it is off, so `waves` gives a library of its own."""
    verilator = Verilator.find()
    key = _key(config, verilator, waves)
    library = cache_folder() / f"verilator-{config.rows}x{config.columns}-{key}.so"
    try:
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(library.with_suffix(".lock"), timeout=BUILD_SECONDS):
                if not library.exists():
                    _build(config, verilator, library, waves)
    except OSError as error:
        raise ToolError(
            f"cannot build a simulator in {library.parent}: {error}; set SYSTOLA_CACHE to a writable folder"
        ) from None
    return library
