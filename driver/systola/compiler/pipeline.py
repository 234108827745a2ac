"""The compiler's stages: rewrite, lower, fuse, and for each run of layers plan, schedule and encode."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from systola.compiler import timeline
from systola.compiler.aliasing import address_in_place
from systola.compiler.fusion import fuse
from systola.compiler.layers import HostStep, Layer
from systola.compiler.lowering import lower, storages
from systola.compiler.memory import MemoryPlan, plan_memory
from systola.compiler.schedule import schedule
from systola.compiler.views import Storage
from systola.graph.model import Graph
from systola.graph.passes import fold_flattenings, fold_pads, sink_transposes
from systola.quant.arithmetic import Arithmetic
from systola.spec.commands import Region
from systola.spec.config import Config


class Stay(NamedTuple):
    """Where a tensor lies from one layer of a segment to another, for the memory map."""

    tensor: str
    on_chip: bool
    """If not, in the scratch region."""
    address: int
    size: int
    first: int
    last: int


@dataclass(frozen=True)
class Segment:
    """One run of the NPU, from start to interrupt."""

    commands: bytes = field(repr=False)
    constants: bytes = field(repr=False)
    inputs: Mapping[str, int]
    """Tensors, each with its offset in the input region."""
    outputs: Mapping[str, int]
    working_sizes: tuple[int, ...]
    """Of the scratch, input and output regions."""
    layers: tuple[str, ...]
    """The nodes whose ends are marked, in order."""
    marks: tuple[int, ...]
    """The estimated cycle at which each layer ends, and then the run."""
    stays: tuple[Stay, ...] = field(default=(), repr=False)

    @property
    def sizes(self) -> dict[Region, int]:
        return dict(zip(Region, (len(self.commands), len(self.constants), *self.working_sizes), strict=True))


@dataclass(frozen=True)
class Compiled:
    graph: Graph
    rewritten: Graph
    """`rewrite` of the graph: the nodes and tensors that the steps name."""
    config: Config
    arithmetic: Arithmetic
    steps: tuple[Segment | HostStep, ...]
    notices: tuple[str, ...]
    trace: bytes = field(default=b"", repr=False)
    """For a PyTorch module, its calls as data, which lets `verify` make them again."""

    @property
    def segments(self) -> list[Segment]:
        return [step for step in self.steps if isinstance(step, Segment)]


def _stays(layers: Sequence[Layer], plan: MemoryPlan) -> tuple[Stay, ...]:
    uses = [(storage, index) for index, layer in enumerate(layers) for storage in layer.reads + layer.writes]
    first, last = dict(reversed(uses)), dict(uses)
    scratch = {
        storage: offset for storage, (place, offset) in plan.external.items() if place is Region.SCRATCH
    }
    return tuple(
        Stay(storage.name, storage in plan.on_chip, address, storage.size, first[storage], last[storage])
        for storage, address in {**plan.on_chip, **scratch}.items()
    )


def _segment(layers: Sequence[Layer], wanted: Collection[Storage], config: Config) -> Segment:
    plan = plan_memory(layers, wanted, config)
    scheduled = schedule(layers, plan, config)
    timed = timeline.predict(scheduled.commands, config)
    inputs, outputs = (
        {storage.name: offset for storage, (place, offset) in plan.external.items() if place is region}
        for region in (Region.INPUT, Region.OUTPUT)
    )
    return Segment(
        commands=timeline.encode(timed, config),
        constants=scheduled.constants,
        inputs=inputs,
        outputs=outputs,
        working_sizes=tuple(map(plan.region_size, (Region.SCRATCH, Region.INPUT, Region.OUTPUT))),
        layers=tuple(layer.name for layer in layers),
        marks=tuple(timeline.marks(timed)),
        stays=_stays(layers, plan),
    )


def rewrite(graph: Graph, config: Config) -> Graph:
    graph = fold_flattenings(sink_transposes(graph)) if config.passes.layout else graph
    return fold_pads(graph) if config.passes.fusion else graph


def compile_graph(original: Graph, config: Config, arithmetic: Arithmetic) -> Compiled:
    graph = rewrite(original, config)
    stored, nodes = storages(graph), {node.name: node for node in graph.nodes}

    def reads(step: Layer | HostStep) -> list[Storage]:
        return step.reads if isinstance(step, Layer) else [stored[name] for name in nodes[step.name].inputs]

    lowered = lower(graph, stored, config, arithmetic)
    notices = [notice for step in lowered if isinstance(step, Layer) for notice in step.notices]
    outputs = {stored[name] for name in graph.outputs}
    patterns = {name: node.operator.PATTERN for name, node in nodes.items()}
    fused = fuse(lowered, patterns, reads, outputs) if config.passes.fusion else lowered
    last_read = {storage: index for index, step in enumerate(fused) for storage in reads(step)}

    steps: list[Segment | HostStep] = []
    end = 0
    for _, run in itertools.groupby(fused, type):
        members = list(run)
        end += len(members)
        steps += [step for step in members if isinstance(step, HostStep)]
        if layers := [step for step in members if isinstance(step, Layer)]:
            wanted = outputs | {storage for storage, index in last_read.items() if index >= end}
            layers = address_in_place(layers, wanted) if config.passes.fusion else layers
        if layers:
            steps.append(_segment(layers, wanted, config))
    return Compiled(original, graph, config, arithmetic, tuple(steps), (*graph.notices, *notices))
