"""Graphs whose inputs and outputs are awkward to lay out in buffers."""

import numpy as np

from support.tflite_builder import GraphBuilder
from systola.graph.model import Quantization
from systola.graph.operators import Dequantize, Quantize


def quantize(builder, scale, zero_point, dtype="int8", source=None):
    source = builder.tensors[source or builder.last]
    quantization = Quantization((float(np.float32(scale)),), (zero_point,))
    return builder._node(Quantize(), [source.name], source.shape, quantization, dtype)


def dequantize(builder, source=None):
    source = builder.tensors[source or builder.last]
    return builder._node(Dequantize(), [source.name], source.shape, None, np.float32)


def several_tensors():
    """One input is never read, the others are read last first, and two outputs are the same bytes."""
    builder = (
        GraphBuilder().input((1, 5), name="late").input((1, 3), name="unread").input((1, 7), name="early")
    )
    dense = builder.dense(5).last
    total = builder.add("late").last
    return builder.build([builder.reshape((5, 1)).last, dense, total])


def float_edges():
    """QUANTIZE after a reshape, after a layer and twice, and an output both as floats and as codes."""
    builder = GraphBuilder().input((1, 3, 4), name="image", dtype=np.float32).reshape((1, 12))
    dense = quantize(builder, 0.25, -3).dense(6).last
    builder.input((1, 6), name="offset", dtype=np.float32)
    first, second = (quantize(builder, 0.3, 5, source="offset").last for _ in range(2))
    total = builder.add(first, source=dense).add(second).last
    return builder.build(
        [dequantize(builder, total).reshape((2, 3)).last, total, dequantize(builder, dense).last]
    )


def converting(shape, scale, zero_point, dtype):
    builder = GraphBuilder(dtype=dtype).input(shape, name="real", dtype=np.float32)
    return dequantize(quantize(builder, scale, zero_point, dtype).clamp(1, 100)).build()
