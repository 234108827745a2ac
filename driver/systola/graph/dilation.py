"""Older converters spell a dilated convolution as SPACE_TO_BATCH_ND, a plain one, and BATCH_TO_SPACE_ND."""

from collections import Counter
from dataclasses import replace

from systola.graph import limits
from systola.graph import operators as ops
from systola.graph.model import Graph, Node


def _joined(graph: Graph, first: Node, middle: Node, last: Node) -> Node | None:
    scatter, convolution, gather = first.operator, middle.operator, last.operator
    if not (
        isinstance(scatter, ops.SpaceToBatch)
        and isinstance(convolution, ops.Conv2D | ops.DepthwiseConv2D)
        and isinstance(gather, ops.BatchToSpace)
        and scatter.block == gather.block
        and len(scatter.block) == 2
        and convolution.window.stride == convolution.window.dilation == (1, 1)
        and all(
            graph.inputs_of(n)[0].quantization == graph.outputs_of(n)[0].quantization for n in (first, last)
        )
    ):
        return None
    top, left = (
        scatter.before[axis] + convolution.window.padding[axis] * scatter.block[axis] - gather.before[axis]
        for axis in (0, 1)
    )
    if min(top, left) < 0 or max(top, left, *scatter.block) > limits.WINDOW:
        return None
    window = replace(convolution.window, dilation=(scatter.block[0], scatter.block[1]), padding=(top, left))
    inputs = (first.inputs[0], *middle.inputs[1:])
    return Node(middle.name, replace(convolution, window=window), inputs, last.outputs)


def fold_dilations(graph: Graph) -> Graph:
    """Each such triple becomes one node, unless something else reads the tensors within it."""
    readers = Counter([*graph.outputs, *(name for node in graph.nodes for name in node.inputs)])
    producers = {node.outputs[0]: node for node in graph.nodes if readers[node.outputs[0]] == 1}
    nodes, tensors = {node.name: node for node in graph.nodes}, dict(graph.tensors)
    for last in graph.nodes:
        middle = producers.get(last.inputs[0])
        first = producers.get(middle.inputs[0]) if middle else None
        if first and middle and (joined := _joined(graph, first, middle, last)):
            nodes[last.name] = joined
            for node in (first, middle):
                del nodes[node.name], tensors[node.outputs[0]]
    return replace(graph, tensors=tensors, nodes=tuple(nodes.values()))
