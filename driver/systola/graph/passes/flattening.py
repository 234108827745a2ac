"""Folds the transpose before a dense layer into its weights, as after flattening an NCHW image."""

import math
from dataclasses import replace

import numpy as np

from systola.graph.model import Graph, Node, Tensor
from systola.graph.names import Names
from systola.graph.operators import FullyConnected, Reshape, Transpose
from systola.graph.passes.editing import without_unread


def _folded(node: Node, transpose: Node | None, tensors: dict[str, Tensor], names: Names) -> Node:
    """Adds the new weights to `tensors`. Float sums depend on their order, so they stay as they are."""
    if not (
        transpose and isinstance(transpose.operator, Transpose) and isinstance(node.operator, FullyConnected)
    ):
        return node
    source, rows, weights = (tensors[name] for name in (transpose.inputs[0], *node.inputs[:2]))
    if weights.data is None or rows.quantization is None or rows.quantization != source.quantization:
        return node
    permutation, (outputs, depth) = transpose.operator.permutation, weights.shape
    kept = next((axis for axis, moved in enumerate(permutation) if axis != moved), 0)
    if depth % math.prod(source.shape[kept:]):
        return node
    columns = weights.data.reshape(outputs, -1, *(source.shape[axis] for axis in permutation[kept:]))
    data = columns.transpose(0, 1, *np.argsort(permutation[kept:]) + 2).reshape(weights.shape)
    name = names.fresh(f"{weights.name}'")
    tensors[name] = replace(weights, name=name, data=data, internal=True)
    return replace(node, inputs=(source.name, name, *node.inputs[2:]))


def fold_flattenings(graph: Graph) -> Graph:
    producers = {name: node for node in graph.nodes for name in node.outputs}
    tensors, owners, names = dict(graph.tensors), graph.owners(), Names(graph.tensors)
    nodes = tuple(
        _folded(node, producers.get(owners[node.inputs[0]]), tensors, names) for node in graph.nodes
    )
    return (
        graph
        if nodes == graph.nodes
        else without_unread(replace(graph, tensors=tensors), nodes, Transpose | Reshape)
    )
