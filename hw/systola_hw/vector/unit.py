"""One lane of the vector unit."""

from typing import Any

from amaranth import Cat, Module, Mux
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out, connect, flipped

from systola.spec.commands import ADD_FRACTION_BITS, TABLE_BYTES, TABLES, Vector
from systola_hw.parts import OPERAND, add_at, clamp, delayed, layout, named
from systola_hw.rams import ConstantRam, beat_port

FACTOR_SLICE = 17
"""With a sign bit, it fills a port of a DSP block."""


class VectorLane(wiring.Component):
    """Element-wise work on the way out of the requant unit: a weighted sum, a clamp and a table.

    `command` must hold still while values are in the lane.
    """

    LATENCY = 4 + ConstantRam.LATENCY

    def __init__(self, beat_bytes: int) -> None:
        self._beat_bytes = beat_bytes
        super().__init__(
            {
                "command": In(layout(Vector)),
                "value": In(OPERAND),
                "operand": In(OPERAND),
                "tables": In(beat_port(beat_bytes)),
                "result": Out(8),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        command = self.command
        m.submodules.tables = tables = ConstantRam(TABLES * TABLE_BYTES, self._beat_bytes, 1)
        connect(m, flipped(self.tables), tables.write)

        terms = (self.value, command.sum.first), (self.operand, command.sum.second)
        lows = [delayed(m, code * factor[:FACTOR_SLICE], name="low") for code, factor in terms]
        highs = [delayed(m, code * factor.shift_right(FACTOR_SLICE), name="high") for code, factor in terms]
        # The way from a DSP block can take most of a cycle, which leaves time for one adder.
        low, high = delayed(m, lows[0] + lows[1], name="low"), delayed(m, highs[0] + highs[1], name="high")
        total = named(m, "total", add_at(low, high, FACTOR_SLICE))
        rounding = Mux(total < 0, command.sum.negative, command.sum.positive)
        rounded = delayed(m, (total + rounding).shift_right(ADD_FRACTION_BITS), name="rounded")
        byte = delayed(m, (clamp(rounded, command.sum_clamp) + command.zero_point)[:8], name="byte")

        m.d.comb += tables.row.eq(Cat(byte, command.table))
        m.d.comb += self.result.eq(Mux(command.use_table, tables.data, delayed(m, byte, ConstantRam.LATENCY)))
        return m
