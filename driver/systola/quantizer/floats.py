"""Reads the graph of a float .tflite file."""

from dataclasses import replace
from pathlib import Path

from systola.frontends.imported import FLOAT_MARK
from systola.frontends.tflite import container, reader
from systola.golden import run_node
from systola.graph.model import Graph
from systola.graph.signatures import require
from systola.quant.arithmetic import Arithmetic
from systola.quantizer.source import QUANTIZED_ALREADY

LITERT = Arithmetic.named("litert")


def read_float(path: Path, content: bytes) -> Graph:
    file = container.unpack(content)
    coded = [t.name for t in file.tensors if t.scales and not t.type.startswith("FLOAT")]
    require(coded in ([], [FLOAT_MARK]), QUANTIZED_ALREADY)  # Older files have the mark as a tensor.
    return _fold_constants(reader.to_graph(replace(file, description=FLOAT_MARK), str(path)))


def _fold_constants(graph: Graph) -> Graph:
    """Such as the DEQUANTIZE that widens float16 weights."""
    tensors, nodes, outputs = dict(graph.tensors), [], set(graph.outputs)
    for node in graph.nodes:
        constants = [data for name in node.inputs if (data := tensors[name].data) is not None]
        if len(constants) < len(node.inputs) or outputs.intersection(node.outputs):
            nodes.append(node)
            continue
        for name, data in zip(node.outputs, run_node(graph, node, constants, LITERT), strict=True):
            tensors[name] = replace(tensors[name], data=data)
    used = {*graph.inputs}.union(*(node.inputs + node.outputs for node in nodes))
    return replace(graph, tensors={n: t for n, t in tensors.items() if n in used}, nodes=tuple(nodes))
