"""Hand-made loads and stores. The memory model fails any burst that crosses a 4 KiB line."""

import numpy as np
import pytest

from support.devices import CONFIGS, verilator_bus
from support.streams import transfer
from systola import Buffer
from systola.errors import DeviceError
from systola.runtime.npu import Npu
from systola.spec import commands, registers
from systola.spec.commands import Engine, Region
from systola.spec.config import MemoryModel

SIZE = 3 * 4096
UNTOUCHED = 0x5A
SOURCE = np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)


def start_copy(bus, load, store, feed="dma", command_bytes=None):
    """Returns the driver's run, which has just started, and the output region."""
    npu = Npu(bus, MemoryModel())
    stream = commands.encode(Engine.LOAD, load, (0, 0, 0, 0)) + commands.encode(
        Engine.STORE, store, (1, 0, 0, 0)
    )
    contents = dict.fromkeys(Region, np.full(SIZE, UNTOUCHED, np.uint8))
    contents[Region.COMMANDS] = np.frombuffer(commands.terminate(stream, npu.config.bus_bits // 8), np.uint8)
    if command_bytes:
        contents[Region.COMMANDS] = np.resize(contents[Region.COMMANDS], command_bytes)
    contents[Region.INPUT] = SOURCE
    buffers = {}
    for region, content in contents.items():
        buffers[region] = bus.allocate(len(content)) if feed == "dma" else Buffer(content.copy(), 0)
        buffers[region].data[:] = content
    run = npu.run(buffers, feed)
    next(run)
    return run, buffers[Region.OUTPUT].data


def copy(bus, load, store, feed="dma", command_bytes=None):
    run, output = start_copy(bus, load, store, feed, command_bytes)
    for _ in run:
        pass
    return output


@pytest.mark.parametrize(("offset", "length"), [(0x0FF8, 16), (0x0800, 8192), (0x0FFF, 2)])
@pytest.mark.parametrize("config", ["tiny", "small"])
def test_no_burst_crosses_a_4_kib_line(config, offset, length):
    bus = verilator_bus(config)
    output = copy(bus, transfer(Region.INPUT, offset, length), transfer(Region.OUTPUT, offset, length))
    assert all(address % 4096 == 0 for address in bus.buffers)
    expected = np.full(SIZE, UNTOUCHED, np.uint8)
    expected[offset:][:length] = SOURCE[offset:][:length]
    np.testing.assert_array_equal(output, expected)


@pytest.mark.parametrize("feed", ["dma", "mmio"])
@pytest.mark.parametrize("config", CONFIGS)
def test_strided_rows_move_at_any_alignment_and_touch_no_other_byte(config, feed):
    bus, rng = verilator_bus(config), np.random.default_rng(1)
    for seed in range(20):
        bus.set_memory(1 + seed, 0.3, seed)
        length, rows = int(rng.choice([1, 3, 16, 17, 273])), int(rng.integers(1, 9))
        source, target = rng.integers(3800, 4100, 2).tolist()
        gaps, address = rng.integers(0, 40, 2).tolist(), int(rng.integers(100))
        load = transfer(Region.INPUT, source, length, rows, length + gaps[0], address)
        store = transfer(Region.OUTPUT, target, length, rows, length + gaps[1], address)
        expected = np.full(SIZE, UNTOUCHED, np.uint8)
        for row in range(rows):
            expected[target + row * store.stride :][:length] = SOURCE[source + row * load.stride :][:length]
        np.testing.assert_array_equal(copy(bus, load, store, feed), expected)


def test_done_comes_only_after_the_last_write_response():
    bus, latency = verilator_bus("tiny"), 500
    bus.set_memory(latency, 0, 0)
    _, output = start_copy(bus, transfer(Region.INPUT, 0, 400), transfer(Region.OUTPUT, 0, 400))
    while not np.array_equal(output[:400], SOURCE[:400]):
        assert not bus.run_cycles(1)
    assert not bus.run_cycles(latency - 1)
    assert bus.run_cycles(20)
    assert bus.read(registers.INTERRUPT_STATUS.offset) == registers.INTERRUPT_STATUS.pack(done=1)


def test_a_transfer_may_end_on_the_last_byte_of_its_region():
    output = copy(
        verilator_bus("tiny"), transfer(Region.INPUT, SIZE - 5, 5), transfer(Region.OUTPUT, SIZE - 5, 5)
    )
    np.testing.assert_array_equal(output[-5:], SOURCE[-5:])


@pytest.mark.parametrize("feed", ["dma", "mmio"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"offset": SIZE - 4, "length": 5}, "reaches outside its region"),
        ({"offset": 2**32 - 4, "length": 8}, "reaches outside its region"),
        ({"offset": 0, "length": 4, "rows": 2, "stride": SIZE}, "reaches outside its region"),
        ({"offset": 0, "length": 0}, "is illegal"),
        ({"offset": 0, "length": 4, "rows": 0}, "is illegal"),
        ({"offset": 0, "length": 4, "region": 7}, "is illegal"),
    ],
)
@pytest.mark.parametrize("engine", ["load", "store"])
def test_a_bad_transfer_is_a_fault_that_names_its_engine(engine, arguments, message, feed):
    bus, good = (
        verilator_bus("tiny"),
        {"load": transfer(Region.INPUT, 0, 8), "store": transfer(Region.OUTPUT, 0, 8)},
    )
    bad = transfer(**{"region": good[engine].region} | arguments)
    with pytest.raises(DeviceError, match=f"{engine} command 0 {message}"):
        copy(bus, **good | {engine: bad}, feed=feed)
    np.testing.assert_array_equal(copy(bus, **good, feed=feed)[:8], SOURCE[:8])


def test_the_command_region_may_be_longer_than_any_transfer():
    load, store = transfer(Region.INPUT, 0, 64), transfer(Region.OUTPUT, 0, 64)
    output = copy(verilator_bus("tiny"), load, store, command_bytes=(1 << commands.ADDRESS_BITS) + 8)
    np.testing.assert_array_equal(output[:64], SOURCE[:64])
