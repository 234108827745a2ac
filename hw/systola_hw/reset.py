"""Resets that stay local."""

from typing import Any

from amaranth import Elaboratable, Fragment, ResetInserter, Value


class OwnReset(Elaboratable):
    """`part` under `reset` alone: the resets of what surrounds it, and of its domain, no longer reach it.

    `reset` must therefore follow from those. As a register beside the part, it spares every flip-flop a gate
    fed from across the die, which would set the clock.
    """

    def __init__(self, part: Elaboratable, reset: Value) -> None:
        self._part = ResetInserter(reset)(part)

    def elaborate(self, platform: Any) -> Fragment:
        fragment = Fragment.get(self._part, platform)
        _shield(fragment)
        return fragment


def _shield(fragment: Fragment) -> None:
    for statement in fragment.statements.get("sync", ()):
        for signal in statement._lhs_signals():
            signal._reset_less = True
    for child, _, _ in fragment.subfragments:
        _shield(child)
