"""Runs hand-made commands, in regions that lie between guard bytes."""

import numpy as np

from systola import Buffer
from systola.runtime.npu import Npu
from systola.spec import commands, registers
from systola.spec.commands import Ram, Region, Transfer
from systola.spec.config import MemoryModel
from systola.spec.registers import Fault, Source

PAGE = 4096
NO_WAITS = (0, 0, 0, 0)


def transfer(region, offset, length, rows=1, stride=0, address=0):
    shape = {"length": length, "rows": rows, "stride": stride, "ram_stride": length}
    return Transfer(region=region, offset=offset, ram=Ram.ACTIVATIONS, address=address, **shape)


class Arena:
    """One buffer of random bytes, in which each region starts a page and has a page of guard on each side.

    Beyond it, memory answers with errors, which the bus counts.
    """

    def __init__(self, bus, size):
        self.bus, self.npu, self._size = bus, Npu(bus, MemoryModel()), size
        self._pitch = -(-size // PAGE) * PAGE + PAGE
        self._whole = bus.allocate(PAGE + len(Region) * self._pitch)
        self._whole.data[:] = np.random.default_rng(0).integers(0, 256, len(self._whole.data), np.uint8)
        self.regions = {region: self._region(region, size) for region in Region}

    def _region(self, region, size):
        start = PAGE + region * self._pitch
        return Buffer(self._whole.data[start : start + size], self._whole.address + start)

    def start(self, stream, feed="dma"):
        """Appends the end command. Returns the driver's run, which has just started."""
        stream = commands.terminate(stream, self.npu.config.bus_bits // 8)
        assert len(stream) <= self._size
        self.regions[Region.COMMANDS] = self._region(Region.COMMANDS, len(stream))
        self.regions[Region.COMMANDS].data[:] = np.frombuffer(stream, np.uint8)
        self._before, self._errors = self._whole.data.copy(), self.bus.memory_errors()
        run = self.npu.run(self.regions, feed)
        next(run)
        return run

    def run(self, stream, feed="dma"):
        for _ in self.start(stream, feed):
            pass

    def fault(self):
        """Code, source, command index and address."""
        fault = registers.FAULT.unpack(self.npu.read(registers.FAULT))
        command, address = map(self.npu.read, (registers.FAULT_COMMAND, registers.FAULT_ADDRESS))
        return Fault(fault["code"]), Source(fault["source"]), command, address

    def refused_beats(self):
        return self.bus.memory_errors() - self._errors

    def changed_regions(self):
        """Stops the run, and fails if it changed a guard byte."""
        self.npu.stop()
        changed, regions = self._whole.data != self._before, set()
        for region, buffer in self.regions.items():
            inside = changed[PAGE + region * self._pitch :][: len(buffer.data)]
            if inside.any():
                regions.add(region)
            inside[:] = False
        assert not changed.any(), f"wrote at {self._whole.address + changed.argmax():#x}, outside all regions"
        return regions
