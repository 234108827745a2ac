import numpy as np
import pytest

from support import fuzzing
from systola.errors import InputError


def _crash(rng):
    return [][0]


def _hang(rng):
    while True:
        pass


def _refuse_after_a_huge_allocation(rng):
    try:
        np.zeros(1 << 32, np.uint8)
    except MemoryError:
        raise InputError("too large") from None


def _overflow(rng):
    return np.float32(1e38) * np.float32(1e38)


@pytest.mark.parametrize("attempt", [_crash, _hang, _refuse_after_a_huge_allocation, _overflow])
def test_the_fuzzer_reports_each_kind_of_bad_end_with_its_seed(attempt, monkeypatch):
    for name, value in {"_CPU_SECONDS": 0.2, "SCALE": 1, "FIRST_SEED": 7}.items():
        monkeypatch.setattr(fuzzing, name, value)
    with pytest.raises(AssertionError, match=r"1 seeds, first SYSTOLA_FUZZ_SEED=7"):
        fuzzing.assert_ends_well(attempt, 1)
