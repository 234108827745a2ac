"""Seeded fuzzing: whatever the input, the end is a result or a `SystolaError`, soon and in little memory."""

import collections
import contextlib
import os
import resource
import signal
import traceback
import warnings
from pathlib import Path

import numpy as np

from systola import SystolaError

FIRST_SEED = int(os.environ.get("SYSTOLA_FUZZ_SEED", "0"))
SCALE = int(os.environ.get("SYSTOLA_FUZZ_SCALE", "1"))
"""How many times the quick run's cases to try."""

_CPU_SECONDS = 20
_MORE_BYTES = 1 << 30
_EDGES = [0, 1, 2, 7, 127, 128, 255, 256, 2**15 - 1, 2**16, 2**24, 2**27, 2**31 - 1, 2**32, 2**63 - 1]


class _Hang(BaseException):
    pass


def edge(rng):
    """A whole number of the kind that breaks a size or an index."""
    return _EDGES[rng.integers(len(_EDGES))] * int(rng.choice([1, -1])) + int(rng.choice([0, 0, -1]))


def damaged(content, rng):
    """`content` cut short, or with bytes flipped, overwritten, dropped or repeated."""
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4, 16])):
        if not content:
            break
        at, length = int(rng.integers(len(content))), int(rng.choice([1, 2, 4, 8]))
        match rng.integers(12):
            case 0:
                del content[at:]
            case 1:
                del content[at : at + length]
            case 2:
                content[at:at] = content[at : at + int(rng.integers(1, 64))]
            case 3 | 4 | 5 | 6:
                at -= at % length
                content[at : at + length] = (edge(rng) % 256**length).to_bytes(length, "little")
            case 7 | 8:
                content[at] = int(rng.integers(256))
            case _:
                content[at] ^= 1 << int(rng.integers(8))
    return bytes(content)


def _hang(*_):
    raise _Hang(f"more than {_CPU_SECONDS} s of CPU time")


@contextlib.contextmanager
def bounded():
    """Fails on a hang, a huge allocation or a numpy warning. CPU time, unlike the clock, ignores load."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGPROF, _hang)
    resource.setrlimit(resource.RLIMIT_AS, (used + _MORE_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS, 1)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.signal(signal.SIGPROF, handler)


def _ran_out_of_memory(error):
    return error is not None and (isinstance(error, MemoryError) or _ran_out_of_memory(error.__context__))


def assert_ends_well(attempt, cases):
    """Calls `attempt(rng)` with `cases` seeds, times SCALE. Returns how many gave a result, and a refusal."""
    results, refusals, faults = 0, 0, collections.defaultdict(list)
    for seed in range(FIRST_SEED, FIRST_SEED + cases * SCALE):
        try:
            with bounded():
                attempt(np.random.default_rng(seed))
            results += 1
        except (Exception, _Hang) as error:
            if isinstance(error, SystolaError) and not _ran_out_of_memory(error):
                refusals += 1
            else:
                place = traceback.extract_tb(error.__traceback__)[-2 if isinstance(error, _Hang) else -1]
                faults[type(error), place.filename, place.lineno].append((seed, traceback.format_exc(-6)))
    assert not faults, "\n".join(
        f"{len(found)} seeds, first SYSTOLA_FUZZ_SEED={found[0][0]}\n{found[0][1]}"
        for found in faults.values()
    )
    print(f"{results:,} results, {refusals:,} refusals")
    return results, refusals
