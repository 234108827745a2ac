"""The C library on the host, with the address and undefined-behaviour sanitizers, driving Verilator's model.

The address sanitizer has to be in a process from its start, so sanitized/check_*.py get their own pytest.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.corpus import unavailable
from support.devices import verilator_bus
from systola_firmware import header
from systola_firmware.emit import LIBRARY
from systola_sim.soc.toolchain import STRICT

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def sanitized_python(gcc, tmp_path_factory):
    def installed(name):
        found = subprocess.run(
            [gcc, f"-print-file-name={name}"], capture_output=True, text=True
        ).stdout.strip()
        return found if Path(found).is_absolute() else unavailable(f"needs GCC's {name}")

    folder, preloaded = tmp_path_factory.mktemp("sanitized"), installed("libasan.so")
    (folder / header.FILE_NAME).write_text(header.register_header())
    flags = ["-O1", "-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    flags += ["-shared", "-fPIC", "-DSYSTOLA_STOP_POLLS=2000", "-I", folder, "-o", folder / "systola.so"]
    subprocess.run([gcc, *STRICT, *flags, *LIBRARY.glob("*.c")], check=True)
    environment = os.environ | {
        "LD_PRELOAD": preloaded,
        "ASAN_OPTIONS": "detect_leaks=0",
        "SYSTOLA_SANITIZED_LIBRARY": str(folder / "systola.so"),
    }
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments], cwd=TESTS, env=environment, capture_output=True, text=True, timeout=3600
    )


def test_the_library_passes_its_checks(sanitized_python):
    # A build of these would crawl under the sanitizer.
    for config in ("tiny", "small", "cramped_4x8"):
        verilator_bus(config)
    # ctypes only warns of an exception in a hook. A sanitizer's report must not be captured.
    options = ["-q", "--capture=sys", "-W", "error::pytest.PytestUnraisableExceptionWarning"]
    checks = sorted(TESTS.glob("firmware/sanitized/check_*.py"))
    ended = sanitized_python("-m", "pytest", *options, "-p", "no:cacheprovider", *checks)
    assert ended.returncode == 0, ended.stdout + ended.stderr


def test_the_sanitizer_sees_a_read_just_behind_a_blob(sanitized_python):
    script = (
        "from firmware.sanitized.library import *\n"
        "call('load', Model(), exactly(b'SYSM\\1\\0\\0\\0\\x50' + bytes(67)), 80)"
    )
    assert "heap-buffer-overflow" in sanitized_python("-c", script).stderr
