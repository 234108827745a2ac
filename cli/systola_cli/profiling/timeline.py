"""An inference on one axis of cycles. Its segments lie end to end, since the host's time is not counted."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from systola.compiler.pipeline import Compiled, Segment
from systola.spec import commands
from systola.spec.commands import Engine, Header, Mode, Ram, Region
from systola.spec.record import members, width_of
from systola_sim.bus import Capture


class Slice(NamedTuple):
    name: str
    start: int
    end: int
    details: Mapping[str, Any]


@dataclass(frozen=True)
class Timeline:
    segments: list[list[Slice]]
    """The layers of each. Their details are the report's."""
    engines: dict[Engine, list[Slice]]
    """The commands of each, if they were captured."""

    @property
    def layers(self) -> list[Slice]:
        return [layer for segment in self.segments for layer in segment]


def _fields(record: type, packed: int) -> dict[str, int]:
    return {member.name: packed >> member.offset & (1 << member.width) - 1 for member in members(record)}


def _decoded(program: bytes) -> Iterator[tuple[Engine, dict[str, int]]]:
    engines, word = {commands.opcode(engine): engine for engine in Engine}, commands.WORD_BITS // 8
    offset = 0

    def peek(words: int) -> int:
        return int.from_bytes(program[offset : offset + words * word], "little")

    while (opcode := _fields(Header, peek(1))["opcode"]) != commands.END:
        engine = engines[opcode]
        yield engine, _fields(commands.BODIES[engine], peek(commands.WORDS[engine]) >> width_of(Header))
        offset += commands.WORDS[engine] * word


def _name(kind: type[enum.IntEnum], code: int) -> str:
    """A saved program may hold a code that no compiler writes."""
    return next((member.name.lower() for member in kind if member == code), str(code))


def _described(engine: Engine, body: Mapping[str, int]) -> tuple[str, dict[str, Any]]:
    if engine is Engine.MATRIX:
        return "depthwise" if body["depthwise"] else "dense", {}
    if engine is Engine.VECTOR:
        return _name(Mode, body["mode"]), {"channels": body["channels"]}
    region = _name(Region, body["region"])
    name = _name(Ram, body["ram"]) if engine is Engine.LOAD else region
    return name, {"region": region, "bytes": body["rows"] * body["length"]}


def _commands(segment: Segment, capture: Capture, origin: int) -> Iterator[tuple[Engine, Slice]]:
    """An engine takes a command before it finishes the last. As with layers, the older one has the cycle."""

    def cycles_of(bit: int) -> Iterator[int]:
        return iter((origin + capture.cycles[capture.values >> bit & 1 == 1]).tolist())

    starts = {engine: cycles_of(engine) for engine in Engine}
    ends = {engine: cycles_of(len(Engine) + engine) for engine in Engine}
    free = dict.fromkeys(Engine, origin)
    for engine, body in _decoded(segment.commands):
        (name, details), taken, end = _described(engine, body), next(starts[engine]), next(ends[engine])
        yield engine, Slice(name, max(taken, free[engine]), end, details | {"taken_at": taken})
        free[engine] = end


def lay_out(compiled: Compiled, report: Mapping[str, Any], captures: Sequence[Capture] = ()) -> Timeline:
    costs = {layer["name"]: layer for layer in report["layers"]}
    timeline, now = Timeline([], {engine: [] for engine in Engine if captures}), 0
    for index, segment in enumerate(compiled.segments):
        if captures:
            for engine, command in _commands(segment, captures[index], now):
                timeline.engines[engine].append(command)
        timeline.segments.append([])
        for name in segment.layers:
            start, now = now, now + costs[name]["cycles"]
            timeline.segments[-1].append(Slice(name, start, now, costs[name]))
    return timeline
