"""Any config file is read or refused, and any valid config builds and is exact."""

import json

import numpy as np
import pytest

from rtl.random_graphs import FAMILIES, random_graph
from rtl.random_operators import KINDS, Dice
from support import devices
from support.fuzzing import FIRST_SEED, SCALE, assert_ends_well, damaged, edge
from systola import Config
from systola.compiler.pipeline import compile_graph
from systola.quant.arithmetic import Arithmetic
from systola.spec.config import HARDWARE, resolve

TOML = b"""\
preset = "tiny"  # the rest are changes
array = "4x8"
lanes = 2
activation_kib = 0x40
dma = false
passes.fusion = true

[memory]
latency = 1_00
stall = 0.25
"""
KEYS = [
    *HARDWARE,
    "preset",
    "array",
    "dma",
    "memory",
    "passes",
    "memory.stall",
    "memory.seed",
    "passes.layout",
]
VALUES = ['"8x8"', '"small"', "true", "nan", "-inf", "1e400", "0.5", "[8]", "{}", "{a.b = 1}", "1979-05-27"]
VALUES += ["9" * 5000, "0x" + "f" * 5000, "[" * 2000, "{a=" * 2000, "{" + "a." * 2000 + "a=1}", '"\\u0000"']
MAKERS = [
    *(lambda seed, family=family: random_graph(family, seed) for family in FAMILIES),
    *(lambda seed, kind=kind: kind(Dice(seed)) for kind in KINDS),
]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def any_config(rng):
    """A size is as often at a limit as it is between them, where it is seldom a power of two."""
    fields = {
        name: pick(rng, (allowed[0], allowed[-1], pick(rng, allowed[:40]), pick(rng, allowed)))
        if isinstance(allowed, range)
        else pick(rng, allowed)
        for name, allowed in HARDWARE.items()
    }
    fields["lanes"] = pick(rng, [lanes for lanes in HARDWARE["lanes"] if lanes <= fields["columns"]])
    return Config(**fields, dma=bool(rng.random() < 0.8))


def damaged_file(rng):
    return damaged(TOML, rng)


def odd_settings(rng):
    values = [*VALUES, *(str(edge(rng)) for _ in VALUES)]
    return "".join(f"{pick(rng, KEYS)} = {pick(rng, values)}\n" for _ in range(rng.integers(1, 3))).encode()


@pytest.mark.parametrize("content", [damaged_file, odd_settings])
def test_any_config_file_is_read_or_refused(content, tmp_path):
    def attempt(rng):
        (tmp_path / "npu.toml").write_bytes(content(rng))
        config = resolve(tmp_path / "npu.toml")
        assert Config.preset("small", **json.loads(json.dumps(config.to_dict()))) == config

    assert all(assert_ends_well(attempt, 500))


def test_any_graph_compiles_for_any_config():
    def attempt(rng):
        graph = pick(rng, MAKERS)(int(rng.integers(1 << 30)))
        compile_graph(graph, any_config(rng), Arithmetic.named("litert"))

    assert assert_ends_well(attempt, 40) == (40 * SCALE, 0)


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 1 + SCALE // 5))
def test_any_config_builds_and_equals_the_golden_model(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    config = any_config(rng)
    print(config)
    monkeypatch.setitem(devices.CONFIGS, str(config), config)
    for make in MAKERS * min(SCALE, 3):
        own = int(rng.integers(1 << 30))
        feed = "dma" if config.dma and rng.random() < 0.85 else "mmio"
        devices.assert_rtl_equals_golden(make(own), str(config), seed=own, feed=feed, host_ops=None)
