"""Builds Verilator's model of a config as a shared library, once."""

import hashlib
import importlib.metadata
import logging
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import systola.spec
import systola_hw
from systola.spec.commands import OUTSTANDING_BURSTS
from systola.spec.config import Config, describe, hardware
from systola_sim.bus import ACCESS_CYCLES, RESET_CYCLES, STALL_BITS
from systola_sim.cache import BUILD_SECONDS, cache_folder, cached
from systola_sim.tools import Verilator

HARNESS = [Path(__file__).with_name(name) for name in ("harness.cpp", "memory.h", "waves.h")]
OPTIMISING = (
    *("-O3", "--x-assign", "fast", "--x-initial", "fast", "--no-timing", "-Wno-fatal", "-Wno-lint"),
    *("--output-split-cfuncs", "300"),  # g++ takes five times as long over whole functions
)
MAKE_FLAGS = ("-MAKEFLAGS", "OPT_FAST=-O2 OPT_GLOBAL=-O1")
_NOT_RTL = ("integration", "synthesis")

_log = logging.getLogger("systola")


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
        *OPTIMISING,
        *("-CFLAGS", f"-fPIC -fvisibility=hidden {defines}", "-LDFLAGS", f"-shared{own_library}"),
        *MAKE_FLAGS,
        *(("--trace-fst", "--timescale", "1us/100ns") if waves else ()),
    ]


def rtl_sources() -> list[Path]:
    roots = [Path(package.__path__[0]) for package in (systola_hw, systola.spec)]
    return [
        source
        for root in roots
        for source in sorted(root.rglob("*.py"))
        if source.relative_to(root).parts[0] not in _NOT_RTL
    ]


def key(config: Config, verilator: Verilator, arguments: list[str], sources: Iterable[Path]) -> str:
    """Covers all that shapes a simulator, without importing Amaranth."""
    versions = [verilator.version, importlib.metadata.version("amaranth"), sys.platform, platform.machine()]
    digest = hashlib.sha256(repr([hardware(config), arguments, versions]).encode())
    for source in (*rtl_sources(), *sources):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def verilate(
    config: Config, verilator: Verilator, arguments: list[str], sources: Iterable[Path], target: Path
) -> None:
    """Builds in a folder that holds `sources` and the NPU as systola.v, and copies what `-o` names."""
    from systola_hw.export import to_verilog  # A warm run must not pay for importing Amaranth.

    verilator.build_tool("make")
    verilator.build_tool("C++ compiler")
    # make cannot work in a path with spaces, which the cache may have, and TMPDIR too.
    parent = "/tmp" if " " in str(Path(tempfile.gettempdir()).resolve()) else None
    with tempfile.TemporaryDirectory(prefix="systola-", dir=parent) as name:
        folder = Path(name)
        (folder / "systola.v").write_text(to_verilog(config))
        for source in sources:
            shutil.copy(source, folder)
        verilator.run([*arguments, "-j", str(os.cpu_count() or 1)], timeout=BUILD_SECONDS, folder=folder)
        shutil.copy(folder / "obj_dir" / arguments[arguments.index("-o") + 1], target)


def _build(config: Config, verilator: Verilator, library: Path, waves: bool) -> None:
    arguments = _arguments(config, waves) + (verilator.compression_arguments() if waves else [])
    kind = "the simulator with waves" if waves else "the simulator"
    _log.info(f"Building {kind} for {describe(config)}. This takes a minute or two, once.")
    verilate(config, verilator, arguments, HARNESS, library)


def library_for(config: Config, *, waves: bool = False) -> Path:
    """Tracing slows a model even while it is off, so `waves` gives a library of its own."""
    verilator = Verilator.find()
    digest = key(config, verilator, _arguments(config, waves), HARNESS)
    return cached(
        cache_folder() / f"verilator-{config.rows}x{config.columns}-{digest}.so",
        lambda target: _build(config, verilator, target, waves),
    )
