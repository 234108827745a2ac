"""Signatures of element-wise operators, pools and reductions."""

import math

import numpy as np

from systola.graph import operators as ops
from systola.graph.curves import CURVES
from systola.graph.model import Tensor
from systola.graph.operators import Shape
from systola.graph.signatures.checks import (
    ANY_CODES,
    CODES,
    INTEGERS,
    REALS,
    Tensors,
    broadcast,
    check_alike,
    check_axis,
    check_counts,
    check_dtype,
    check_rank,
    check_scales,
    output_shapes,
    quantized_as,
    quantized_like,
    require,
    unary,
    windowed,
)

_DIVIDENDS: dict[type, tuple[str, ...]] = {ops.Div: ("float32",), ops.FloorDiv: ("float32", *INTEGERS)}
_CURVED = (*CODES, "float32")
"""The types for which a curve, such as a sigmoid, has a kernel."""


@output_shapes.register
def _pool(
    operator: ops.AveragePool2D | ops.MaxPool2D | ops.MeanPool2D, inputs: Tensors, outputs: Tensors
) -> list[Shape]:
    image, output = unary(inputs, outputs, REALS)
    check_rank(image, 4)
    if isinstance(operator, ops.MeanPool2D):
        require(min(operator.counted) >= 0, f"the counted padding {operator.counted} is < 0")
    else:
        quantized_like(output, image)
    window = operator.window
    shapes = windowed(window, image, output, image.shape[3])
    require(window.dilation == (1, 1), f"has dilation {window.dilation}, but a pool takes none")
    for axis in (0, 1):
        last = (output.shape[1 + axis] - 1) * window.stride[axis] - window.padding[axis]
        require(
            window.padding[axis] < window.size[axis] and last < image.shape[1 + axis],
            f"a window of {window.size} lies wholly in the padding",
        )
    return shapes


@output_shapes.register
def _binary(
    operator: ops.Add | ops.Sub | ops.Mul | ops.Div | ops.FloorDiv, inputs: Tensors, outputs: Tensors
) -> list[Shape]:
    check_counts(inputs, outputs, [2], 1)
    check_alike(*inputs, *outputs, dtypes=_DIVIDENDS.get(type(operator), (*REALS, *INTEGERS)))
    return [broadcast(inputs[0].shape, inputs[1].shape)]


def _probabilities(output: Tensor) -> None:
    if output.dtype == np.int16:
        quantized_as(output, 2**-15, 0)
    elif output.quantization:
        quantized_as(output, 1 / 256, np.iinfo(output.dtype).min)


@output_shapes.register
def _softmax(operator: ops.Softmax, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    source, output = unary(inputs, outputs, REALS)
    require(source.shape, "the input has no axis")
    scale = source.scale if source.quantization else 1
    require(
        2**-26 < operator.beta * scale < math.inf,
        f"beta {operator.beta:g} times the input's scale {scale:g} must be finite and above 2**-26",
    )
    _probabilities(output)
    return [source.shape]


@output_shapes.register
def _scaled_softmax(operator: ops.ScaledSoftmax, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    source, _ = unary(inputs, outputs, CODES)
    require(source.shape, "the input has no axis")
    return [source.shape]


@output_shapes.register
def _curve(operator: ops.Curve, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    name, given = operator.function, len(operator.parameters)
    require(name in CURVES, f"function {name!r} is unknown; upgrade Systola")
    require(given == CURVES[name][0], f"{name} has {given} parameters, but takes {CURVES[name][0]}")
    return [unary(inputs, outputs, ["float32"])[0].shape]


@output_shapes.register
def _mean(operator: ops.Mean, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    return _reduced(operator, unary(inputs, outputs, REALS)[0].shape)


@output_shapes.register
def _reduce_max(operator: ops.ReduceMax, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    source, output = unary(inputs, outputs, REALS)
    quantized_like(output, source)
    return _reduced(operator, source.shape)


def _reduced(operator: ops.Mean | ops.ReduceMax, shape: Shape) -> list[Shape]:
    for axis in operator.axes:
        check_axis(axis, len(shape))
    require(len(set(operator.axes)) == len(operator.axes), f"axes {operator.axes} repeat")
    kept = [axis for axis in range(len(shape)) if operator.keep_dims or axis not in operator.axes]
    return [tuple(1 if axis in operator.axes else shape[axis] for axis in kept)]


@output_shapes.register
def _quantize(operator: ops.Quantize, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    check_counts(inputs, outputs, [1], 1)
    if inputs[0].dtype != np.float32:
        check_dtype(inputs[0], *ANY_CODES, "int32")
        check_scales(inputs[0], 1)
    check_dtype(outputs[0], *ANY_CODES, "int32")
    check_scales(outputs[0], 1)
    return [inputs[0].shape]


@output_shapes.register
def _dequantize(operator: ops.Dequantize, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    check_counts(inputs, outputs, [1], 1)
    check_alike(inputs[0], dtypes=(*ANY_CODES, "float16"))
    check_dtype(outputs[0], "float32")
    return [inputs[0].shape]


@output_shapes.register
def _relu(operator: ops.Relu, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    return [unary(inputs, outputs, REALS)[0].shape]


@output_shapes.register
def _tanh(operator: ops.Tanh, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    return [unary(inputs, outputs, _CURVED)[0].shape]


@output_shapes.register
def _sqrt(operator: ops.Sqrt, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    return [unary(inputs, outputs, ["float32"])[0].shape]


@output_shapes.register
def _leaky_relu(operator: ops.LeakyRelu, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    require(math.isfinite(operator.alpha), f"alpha is {operator.alpha}, but must be finite")
    return [unary(inputs, outputs, REALS)[0].shape]


@output_shapes.register
def _logistic(operator: ops.Logistic, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    source, output = unary(inputs, outputs, _CURVED)
    _probabilities(output)
    return [source.shape]


@output_shapes.register
def _hard_swish(operator: ops.HardSwish, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    source, output = unary(inputs, outputs, _CURVED)
    if source.quantization:
        require(
            source.scale < min(128 * output.scale, 2**24),
            f"the input's scale {source.scale:g} must be below 2**24 "
            f"and 128 times the output's {output.scale:g}",
        )
    return [source.shape]


@output_shapes.register
def _clamp(operator: ops.Clamp, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    source, output = unary(inputs, outputs, ANY_CODES)
    quantized_like(output, source)
    limits = np.iinfo(source.dtype)
    require(
        limits.min <= operator.low <= operator.high <= limits.max,
        f"bounds {operator.low} to {operator.high} must be in order and within {source.dtype}",
    )
    return [source.shape]


@output_shapes.register
def _lookup(operator: ops.Lookup, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    check_counts(inputs, outputs, [1], 1)
    check_alike(inputs[0], dtypes=CODES)
    check_alike(outputs[0], dtypes=CODES)
    require(len(operator.table) == 256, f"the table has {len(operator.table)} entries, but must have 256")
    limits = np.iinfo(outputs[0].dtype)
    for entry in (min(operator.table), max(operator.table)):
        require(limits.min <= entry <= limits.max, f"the table's entry {entry} is outside {outputs[0].dtype}")
    return [inputs[0].shape]


@output_shapes.register
def _cast(operator: ops.Cast, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    check_counts(inputs, outputs, [1], 1)
    return [inputs[0].shape]


@output_shapes.register
def _arg_max(operator: ops.ArgMax, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    check_counts(inputs, outputs, [1], 1)
    check_alike(outputs[0], dtypes=INTEGERS)
    shape = inputs[0].shape
    check_axis(operator.axis, len(shape))
    return [shape[: operator.axis] + shape[operator.axis + 1 :]]
