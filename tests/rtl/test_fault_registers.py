"""What FAULT, FAULT_COMMAND and FAULT_ADDRESS hold after each fault, in the midst of good commands."""

import numpy as np
import pytest

from support.devices import verilator_bus
from support.streams import NO_WAITS, Arena, transfer
from systola import Buffer
from systola.errors import DeviceError, DeviceTimeoutError
from systola.spec import registers
from systola.spec.commands import Axis, Codes, Combine, Engine, Matrix, Region, encode
from systola.spec.registers import Fault, Source

SIZE = 4096
NOWHERE = 0xDEAD_0000
both_engines = pytest.mark.parametrize("engine", [Engine.LOAD, Engine.STORE], ids=["load", "store"])
both_feeds = pytest.mark.parametrize("feed", ["dma", "mmio"])


def copies(count):
    """Each takes 40 more bytes from the input to the output."""
    return b"".join(
        encode(Engine.LOAD, transfer(Region.INPUT, 40 * index, 40, address=40 * index), NO_WAITS)
        + encode(
            Engine.STORE, transfer(Region.OUTPUT, 40 * index, 40, address=40 * index), (index + 1, 0, 0, 0)
        )
        for index in range(count)
    )


@pytest.fixture
def arena():
    """Each test must leave it fit for an exact run."""
    arena = Arena(verilator_bus("tiny"), SIZE)
    arena.bus.set_memory(20, 0.3, 1)
    yield arena
    source, target = arena.regions[Region.INPUT].data, arena.regions[Region.OUTPUT].data
    target[:] = 0
    arena.run(copies(5))
    np.testing.assert_array_equal(target, np.pad(source[:200], (0, SIZE - 200)))
    assert arena.fault() == (Fault.NONE, Source.CONTROL, 0, 0)


@both_feeds
@pytest.mark.parametrize("opcode", [0, 5, 6, 8, 15])
def test_an_illegal_opcode_gives_its_index_among_all_commands(arena, opcode, feed):
    with pytest.raises(DeviceError, match="fetched command 6 is illegal"):
        arena.run(copies(3) + opcode.to_bytes(4, "little") + copies(1), feed)
    assert arena.fault()[:3] == (Fault.ILLEGAL_COMMAND, Source.FETCH, 6)
    assert arena.changed_regions() <= {Region.OUTPUT}
    assert arena.refused_beats() == 0


@both_feeds
@both_engines
def test_a_row_outside_its_region_gives_its_command_and_address(arena, engine, feed):
    bad = transfer(Region.SCRATCH, SIZE - 150, 51, rows=2, stride=100)
    with pytest.raises(DeviceError, match=f"{engine.name.lower()} command 3 reaches outside"):
        arena.run(copies(3) + encode(engine, bad, NO_WAITS), feed)
    base = arena.regions[Region.SCRATCH].address if feed == "dma" else 0
    assert arena.fault() == (Fault.OUTSIDE_REGION, Source[engine.name], 3, base + SIZE - 50)
    assert arena.changed_regions() <= {Region.SCRATCH, Region.OUTPUT}
    assert arena.refused_beats() == 0


@both_engines
def test_an_error_response_gives_its_command_and_address_though_later_bursts_are_under_way(arena, engine):
    scratch = arena.regions[Region.SCRATCH]
    arena.regions[Region.SCRATCH] = Buffer(scratch.data, NOWHERE)
    bad = encode(engine, transfer(Region.SCRATCH, 0x123, 200), NO_WAITS)
    with pytest.raises(
        DeviceError, match=f"{engine.name.lower()} command 3 with an error at address 0xdead0123"
    ):
        arena.run(copies(3) + bad + bad)
    assert arena.fault() == (Fault.BUS_ERROR, Source[engine.name], 3, NOWHERE + 0x123)
    assert arena.changed_regions() <= {Region.OUTPUT}
    assert arena.refused_beats() > 0


def test_memory_that_falls_silent_at_any_moment_is_a_time_out_that_a_reset_ends(arena):
    for moment in range(0, 160, 11):
        arena.bus.write(registers.WATCHDOG.offset, 100)
        arena.bus.set_memory(20, 0, 0)
        run = arena.start(copies(5))
        assert not arena.bus.run_cycles(moment)
        arena.bus.set_memory(20, 1, 0)
        with pytest.raises(DeviceTimeoutError, match="watchdog"):
            list(run)
        assert arena.fault()[:2] == (Fault.WATCHDOG, Source.CONTROL)
        assert arena.npu.read(registers.STATUS) == registers.STATUS.pack(busy=1)
        arena.bus.reset()
        arena.bus.set_memory(20, 0, 0)
        assert arena.changed_regions() <= {Region.OUTPUT}
        assert arena.refused_beats() == 0


def test_a_wait_that_nothing_ends_is_a_time_out(arena):
    arena.bus.write(registers.WATCHDOG.offset, 300)
    with pytest.raises(DeviceTimeoutError, match="watchdog"):
        arena.run(encode(Engine.STORE, transfer(Region.OUTPUT, 0, 8), (1, 0, 0, 0)))
    assert arena.changed_regions() == set()


def test_an_abort_ends_a_store_whose_bank_the_array_never_lets_go(arena):
    still = Axis(start=0, limit=4, step=0, tap_step=0, count=4000, taps=4000)
    endless = Matrix(
        **dict.fromkeys(("address", "weights", "weight_zero_point", "interleaved", "depthwise", "bank"), 0),
        **dict.fromkeys(("first", "later"), Combine.ADD),
        inner=still,
        outer=still,
        depth=4,
        blocks=1,
        codes=Codes(0, False),
    )
    store = transfer(Region.OUTPUT, 0, 4)
    arena.start(encode(Engine.MATRIX, endless, NO_WAITS) + copies(1) + encode(Engine.STORE, store, NO_WAITS))
    assert not arena.bus.run_cycles(500)
    assert arena.changed_regions() <= {Region.OUTPUT}
    assert arena.fault()[:2] == (Fault.ABORTED, Source.CONTROL)
