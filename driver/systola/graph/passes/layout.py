"""Moves transposes towards the outputs, where they meet, merge and often cancel."""

from dataclasses import replace

import numpy as np

from systola.graph.model import Graph, Node, Tensor
from systola.graph.names import Names
from systola.graph.operators import Operator, Pad, Pattern, Reshape, Shape, Transpose
from systola.graph.passes.editing import readers, without_unread


class _Sinker:
    """Takes the nodes in order, and keeps each transpose as late as it can go."""

    def __init__(self, graph: Graph) -> None:
        self.tensors = dict(graph.tensors)
        self.nodes: list[Node] = []
        self._names = Names(graph.tensors)
        self._readers = readers(graph)
        self._transposes: dict[str, tuple[Node, Shape]] = {}

    def _untransposed(self, tensor: Tensor, permutation: Shape) -> str:
        """A new tensor, which `permutation` takes to `tensor`."""
        inverse, name = np.argsort(permutation), self._names.fresh(f"{tensor.name}'")
        shape = (1,) * (len(permutation) - len(tensor.shape)) + tensor.shape
        data = None if tensor.data is None else tensor.data.reshape(shape).transpose(inverse).copy()
        self.tensors[name] = replace(
            tensor, name=name, shape=tuple(shape[a] for a in inverse), data=data, internal=True
        )
        return name

    def _transpose(self, node: Node, permutation: Shape) -> None:
        (source,), (result,) = node.inputs, node.outputs
        if source in self._transposes:
            earlier, first = self._transposes[source]
            source, permutation = earlier.inputs[0], tuple(first[axis] for axis in permutation)
        moved = [axis for axis in permutation if self.tensors[source].shape[axis] > 1]
        node = replace(
            node, operator=Reshape() if moved == sorted(moved) else Transpose(permutation), inputs=(source,)
        )
        self.nodes.append(node)
        # One that relabels its codes has to stay, as its readers would otherwise see the old scale.
        same_meaning = self.tensors[source].quantization == self.tensors[result].quantization
        if isinstance(node.operator, Transpose) and same_meaning:
            self._transposes[result] = node, permutation

    def _sink_below(self, node: Node) -> bool:
        """Runs `node` before its inputs' transposes, if they are alike and it alone reads them."""
        computed = [name for name in node.inputs if self.tensors[name].data is None]
        if not computed or any(name not in self._transposes or self._readers[name] > 1 for name in computed):
            return False
        (transpose, permutation), *others = (self._transposes[name] for name in computed)
        result, operator = self.tensors[node.outputs[0]], _before_transpose(node.operator, permutation)
        if (
            operator is None
            or len(result.shape) != len(permutation)
            or (result.quantization and len(result.quantization.scales) > 1)
            or any(p != permutation for _, p in others)
            # The NPU transposes only bytes.
            or result.dtype.itemsize > self.tensors[computed[0]].dtype.itemsize
        ):
            return False
        inputs = tuple(
            self._transposes[name][0].inputs[0]
            if name in computed
            else self._untransposed(self.tensors[name], permutation)
            for name in node.inputs
        )
        middle = (self._untransposed(result, permutation),)
        self.nodes.append(Node(node.name, operator, inputs, middle))
        self._transpose(replace(transpose, inputs=middle, outputs=node.outputs), permutation)
        return True

    def take(self, node: Node) -> None:
        if isinstance(node.operator, Transpose):
            self._transpose(node, node.operator.permutation)
        elif not self._sink_below(node):
            self.nodes.append(node)


def _before_transpose(operator: Operator, permutation: Shape) -> Operator | None:
    """The operator that does the same on the other side of a transpose, if there is one."""
    if isinstance(operator, Pad):
        before, after = (
            tuple(widths[a] for a in np.argsort(permutation)) for widths in (operator.before, operator.after)
        )
        return replace(operator, before=before, after=after)
    return operator if operator.PATTERN <= Pattern.BROADCAST else None


def sink_transposes(graph: Graph) -> Graph:
    """One that moves only axes of length 1 becomes a reshape, which costs nothing."""
    sinker = _Sinker(graph)
    for node in graph.nodes:
        sinker.take(node)
    return without_unread(replace(graph, tensors=sinker.tensors), sinker.nodes, Transpose)
