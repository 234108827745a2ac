"""Splits a model into what C converts at its inputs and outputs, and the one run of the NPU between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from systola.compiler.layers import HostStep
from systola.compiler.memory import aligned
from systola.compiler.pipeline import Compiled, Segment, compile_graph
from systola.errors import InputError
from systola.graph.model import Graph, Node, Tensor
from systola.graph.operators import Dequantize, Quantize, Reshape
from systola.spec.commands import Region

_CONVERTED = ("int8", "uint8", "int16")
_MOST_NAMED = 8


@dataclass(frozen=True)
class Edge:
    """An input or an output."""

    tensor: Tensor
    """As the model has it."""
    stored: Tensor
    """What lies in the buffer: the same elements, or their codes."""
    offset: int

    @property
    def is_float(self) -> bool:
        return self.tensor.dtype != self.stored.dtype


@dataclass(frozen=True)
class Embedded:
    compiled: Compiled
    inner: Compiled
    """Without the conversions."""
    segment: Segment
    sizes: dict[Region, int]
    """The segment's, with room for the inputs that it does not read."""
    inputs: tuple[Edge, ...]
    outputs: tuple[Edge, ...]


def _is_code_of(coded: Tensor, real: Tensor) -> bool:
    per_tensor = coded.quantization is not None and len(coded.quantization.scales) == 1
    return real.dtype == np.float32 and coded.dtype.name in _CONVERTED and per_tensor


def _conversions(graph: Graph) -> tuple[dict[str, Tensor], set[str]]:
    """The codes of each float input and output, by its owner, and the nodes that make or read them."""
    owners, codes, converting = graph.owners(), dict[str, Tensor](), set()
    outputs = {owners[name] for name in graph.outputs}
    for node in graph.nodes:
        if not isinstance(node.operator, Quantize | Dequantize):
            continue
        source, result = graph.inputs_of(node)[0], graph.outputs_of(node)[0]
        if owners[source.name] in graph.inputs and _is_code_of(result, source):
            first = codes.setdefault(owners[source.name], result)
            if (first.dtype, first.quantization) == (result.dtype, result.quantization):
                converting.add(node.name)
        elif result.name in outputs and _is_code_of(source, result):
            codes[result.name] = source
            converting.add(node.name)
    return codes, converting


def _refuse(steps: Sequence[HostStep], graph: Graph) -> InputError:
    operators = {node.name: node.operator.NAME for node in graph.nodes}
    lines = [f"  {step.name} ({operators[step.name]}): {step.reason}" for step in steps[:_MOST_NAMED]]
    if len(steps) > _MOST_NAMED:
        lines.append(f"  and {len(steps) - _MOST_NAMED} more, which `systola check` lists")
    return InputError(
        "in C the host only quantizes float inputs and dequantizes float outputs, but it would have to run\n"
        + "\n".join(lines)
        + "\nExport the model without these and compute them in your application, or run it from Python"
    )


def _between(graph: Graph, codes: dict[str, Tensor], converting: set[str]) -> Graph:
    """The graph from codes to codes. Left in, a late QUANTIZE would split the NPU's run in two."""
    owners, nodes = graph.owners(), list[Node]()
    for node in graph.nodes:
        if node.name in converting:
            first = codes.get(owners[node.inputs[0]])
            if first is not None and first.name != node.outputs[0]:
                nodes.append(replace(node, operator=Reshape(), inputs=(first.name,)))
        elif not (isinstance(node.operator, Reshape) and owners[node.outputs[0]] in codes):
            nodes.append(node)
    inputs, outputs = (
        tuple(codes[owners[name]].name if owners[name] in codes else name for name in names)
        for names in (graph.inputs, graph.outputs)
    )
    return replace(graph, nodes=tuple(nodes), inputs=inputs, outputs=outputs)


def embed(compiled: Compiled) -> Embedded:
    """Refuses a model that needs more of the host than systola_convert.c offers."""
    graph, inner = compiled.rewritten, compiled
    codes, converting = _conversions(graph)
    if left := [s for s in compiled.steps if isinstance(s, HostStep) and s.name not in converting]:
        raise _refuse(left, graph)
    if converting:
        inner = compile_graph(_between(graph, codes, converting), compiled.config, compiled.arithmetic)
    owners, tensors = inner.rewritten.owners(), inner.rewritten.tensors
    computed = {name: offset for segment in inner.segments for name, offset in segment.outputs.items()}

    outputs = []
    for own, name in zip(compiled.graph.outputs, inner.rewritten.outputs, strict=True):
        if owners[name] not in computed:
            raise InputError(
                f"the output {own!r} is a constant or a copy of an input, so the NPU never writes it; "
                "export the model without that output"
            )
        outputs.append(Edge(compiled.graph.tensors[own], tensors[name], computed[owners[name]]))

    (segment,) = inner.segments
    inputs, sizes = [], segment.sizes
    for own, name in zip(compiled.graph.inputs, inner.rewritten.inputs, strict=True):
        offset = segment.inputs.get(name, sizes[Region.INPUT])
        sizes[Region.INPUT] = max(sizes[Region.INPUT], aligned(offset + tensors[name].nbytes))
        inputs.append(Edge(compiled.graph.tensors[own], tensors[name], offset))
    return Embedded(compiled, inner, segment, sizes, tuple(inputs), tuple(outputs))
