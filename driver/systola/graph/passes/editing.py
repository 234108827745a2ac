"""What the passes share."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from types import UnionType

from systola.graph.model import Graph, Node


def readers(graph: Graph) -> Counter[str]:
    """How many nodes read each tensor. Being an output counts as one more."""
    return Counter(name for node in graph.nodes for name in set(node.inputs)) + Counter(graph.outputs)


def without_unread(graph: Graph, nodes: Iterable[Node], kind: type | UnionType) -> Graph:
    """The graph with these nodes, less those of one kind whose output nothing reads any more."""
    kept: list[Node] = []
    read = set(graph.outputs)
    for node in reversed(list(nodes)):
        if not isinstance(node.operator, kind) or read.intersection(node.outputs):
            kept.append(node)
            read.update(node.inputs)
    return replace(graph, nodes=tuple(reversed(kept)))
