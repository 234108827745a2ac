"""Reads and runs the graph of a float .tflite file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from systola.frontends.tflite import container, reader
from systola.golden import run_node
from systola.golden.windows import taps
from systola.graph import operators as ops
from systola.graph.model import Graph, Node
from systola.graph.signatures import require
from systola.quant.arithmetic import Arithmetic
from systola.quantizer.source import FLOAT_MARK, QUANTIZED_ALREADY

LITERT = Arithmetic.named("litert")

_MARK = container.FileTensor(FLOAT_MARK, (1,), "INT8", b"\0", scales=(1.0,), zero_points=(0,))


def marked(file: container.ModelFile) -> container.ModelFile:
    return replace(file, tensors=(*file.tensors, _MARK))


def read_float(path: Path, content: bytes) -> Graph:
    file = container.unpack(content)
    coded = [t.name for t in file.tensors if t.scales and not t.type.startswith("FLOAT")]
    require(coded in ([], [FLOAT_MARK]), QUANTIZED_ALREADY)
    return _fold_constants(reader.to_graph(marked(file), str(path)))


def _fold_constants(graph: Graph) -> Graph:
    """Such as the DEQUANTIZE that widens float16 weights."""
    tensors, nodes = dict(graph.tensors), []
    for node in graph.nodes:
        constants = [data for name in node.inputs if (data := tensors[name].data) is not None]
        if len(constants) < len(node.inputs) or set(node.outputs) & set(graph.outputs):
            nodes.append(node)
            continue
        for name, data in zip(node.outputs, run_node(graph, node, constants, LITERT), strict=True):
            tensors[name] = replace(tensors[name], data=data)
    used = {*graph.inputs}.union(*(node.inputs + node.outputs for node in nodes))
    return replace(graph, tensors={n: t for n, t in tensors.items() if n in used}, nodes=tuple(nodes))


def run_float(graph: Graph, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """As `run_graph`, but products go through BLAS, as calibration needs no particular order of sums."""
    graph.check_feeds(feeds)
    values = dict(feeds)
    for node in graph.nodes:
        inputs = [values[t.name] if t.data is None else t.data for t in graph.inputs_of(node)]
        with np.errstate(all="ignore"):
            outputs = _product(graph, node, inputs) or run_node(graph, node, inputs, LITERT)
        values.update(zip(node.outputs, outputs, strict=True))
    return values


def _product(graph: Graph, node: Node, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Empty for any other node. Sums are float64, so that the ranges hardly depend on the CPU."""
    operator, shape = node.operator, graph.outputs_of(node)[0].shape
    if not isinstance(operator, ops.Conv2D | ops.FullyConnected):
        return []
    source, weights, *bias = (value.astype(np.float64) for value in inputs)
    if isinstance(operator, ops.FullyConnected):
        sums = (source.reshape(-1, weights.shape[1]) @ weights.T).reshape(shape)
    elif source.shape[3] == weights.shape[3]:
        sums = np.zeros(shape)
        for y, rows_out, rows_in in taps(operator.window, 0, source.shape[1], shape[1]):
            for x, columns_out, columns_in in taps(operator.window, 1, source.shape[2], shape[2]):
                pixels = source[:, rows_in, columns_in]
                sums[:, rows_out, columns_out] += np.tensordot(pixels, weights[:, y, x], (3, 1))
    else:
        return []
    return [np.clip(sums + sum(bias), *operator.activation.value).astype(np.float32)]
