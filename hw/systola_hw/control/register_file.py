"""The register map behind an AXI4-Lite port."""

from collections.abc import Sequence
from typing import Any

from amaranth import Cat, Module, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In

from systola.spec.registers import ADDRESS_BITS, Access, Register
from systola_hw import axi


class RegisterPort:
    """The device's side of one register.

    `value` is what a read returns: the register file keeps it for a plain read-write register, and the device
    drives it for the others. `read` and `write` last one cycle, and `written` is valid with `write`.
    """

    def __init__(self, register: Register) -> None:
        shape = data.StructLayout({field.name: field.width for field in register.fields})
        name = register.name.lower()
        self.value = Signal(shape, name=name, init=register.unpack(register.reset))
        self.written = Signal(shape, name=f"{name}_written")
        self.read = Signal(name=f"{name}_read")
        self.write = Signal(name=f"{name}_write")


class RegisterFile(wiring.Component):
    """Answers every access within a few cycles, whatever the engines do.

    An unmapped offset gets an error response. A write to a read-only register is ignored, and a write-only
    register reads as 0. Index it with a `Register` for that register's port.
    """

    def __init__(self, registers: Sequence[Register]) -> None:
        self._ports = {register: RegisterPort(register) for register in registers}
        super().__init__({"axi": In(axi.lite(ADDRESS_BITS))})

    def __getitem__(self, register: Register) -> RegisterPort:
        return self._ports[register]

    def _writes(self, m: Module) -> None:
        bus = self.axi
        address = Signal.like(bus.awaddr)
        word = Signal.like(bus.wdata)
        strobes = Signal.like(bus.wstrb)
        has_address = Signal()
        has_word = Signal()
        m.d.comb += [bus.awready.eq(~has_address), bus.wready.eq(~has_word)]
        with m.If(bus.awvalid & bus.awready):
            m.d.sync += [address.eq(bus.awaddr), has_address.eq(1)]
        with m.If(bus.wvalid & bus.wready):
            m.d.sync += [word.eq(bus.wdata), strobes.eq(bus.wstrb), has_word.eq(1)]
        with m.If(bus.bready):
            m.d.sync += bus.bvalid.eq(0)

        masked = Signal.like(word)
        m.d.comb += masked.eq(word & Cat(strobe.replicate(8) for strobe in strobes))
        m.d.comb += [port.written.eq(masked) for port in self._ports.values()]
        with m.If(has_address & has_word & ~bus.bvalid):
            m.d.sync += [has_address.eq(0), has_word.eq(0), bus.bvalid.eq(1), bus.bresp.eq(axi.OKAY)]
            with m.Switch(address[2:]):
                for register, port in self._ports.items():
                    with m.Case(register.offset >> 2):
                        if register.access is Access.READ_WRITE:
                            for byte, strobe in enumerate(strobes):
                                with m.If(strobe):
                                    bits = slice(8 * byte, 8 * byte + 8)
                                    m.d.sync += port.value.as_value()[bits].eq(word[bits])
                        elif register.access is not Access.READ:
                            m.d.comb += port.write.eq(1)
                with m.Default():
                    m.d.sync += bus.bresp.eq(axi.SLAVE_ERROR)

    def _reads(self, m: Module) -> None:
        bus = self.axi
        address = Signal.like(bus.araddr)
        has_address = Signal()
        m.d.comb += bus.arready.eq(~has_address)
        with m.If(bus.arvalid & bus.arready):
            m.d.sync += [address.eq(bus.araddr), has_address.eq(1)]
        with m.If(bus.rready):
            m.d.sync += bus.rvalid.eq(0)
        with m.If(has_address & ~bus.rvalid):
            m.d.sync += [has_address.eq(0), bus.rvalid.eq(1), bus.rresp.eq(axi.OKAY)]
            with m.Switch(address[2:]):
                for register, port in self._ports.items():
                    with m.Case(register.offset >> 2):
                        m.d.sync += bus.rdata.eq(port.value)
                        m.d.comb += port.read.eq(1)
                with m.Default():
                    m.d.sync += [bus.rdata.eq(0), bus.rresp.eq(axi.SLAVE_ERROR)]

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        self._writes(m)
        self._reads(m)
        return m
