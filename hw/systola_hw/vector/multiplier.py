"""The product of two operands."""

from typing import Any

from amaranth import Module, Mux, Value, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from systola.spec.commands import OPERAND_BITS
from systola_hw.parts import OPERAND, add_at, delayed, named


class Multiplier(wiring.Component):
    """Made of adders: a DSP block for each lane would take `large` past the 360 of a small UltraScale+."""

    LATENCY = 1

    def __init__(self) -> None:
        super().__init__({"a": In(OPERAND), "b": In(OPERAND), "product": Out(signed(2 * OPERAND_BITS))})

    def elaborate(self, platform: Any) -> Module:
        m = Module()

        def times(bits: Value) -> Value:
            if len(bits) == 1:
                return Mux(bits, self.a, 0)
            half = len(bits) // 2
            return named(m, "partial", add_at(times(bits[:half]), times(bits[half:]), half))

        half = OPERAND_BITS // 2
        low, high = (delayed(m, times(bits), name="partial") for bits in (self.b[:half], self.b[half:-1]))
        negated = delayed(m, Mux(self.b[-1], -self.a, 0), name="negated")
        m.d.comb += self.product.eq(add_at(named(m, "partial", add_at(low, high, half)), negated, 2 * half))
        return m
