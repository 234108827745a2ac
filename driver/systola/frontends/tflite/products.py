"""Converters for convolutions and matrix products."""

import math

import numpy as np
import tflite

from systola.frontends.tflite.site import Converted, Dynamic, Site, is_same, plain_window, window_of
from systola.graph import operators as ops
from systola.graph.model import Tensor
from systola.graph.operators import Shape
from systola.graph.signatures.checks import check_dtype, check_rank, require

_TYPES = {
    "int8": (("int8",), ("int32",)),
    "uint8": (("uint8",), ("int32",)),
    "int16": (("int8",), ("int64", "int32")),
    "float32": (("float32", "int8"), ("float32",)),
}
"""For each type of input, the format's types of weights and of bias. The first bias type is the default."""


def _check_weighted(site: Site, source: Tensor, weights: Tensor, *bias: Tensor) -> None:
    """A graph allows more than the frameworks do, and they would compute another model or none."""
    check_dtype(source, *_TYPES)
    weight_types, bias_types = _TYPES[source.dtype.name]
    check_dtype(site.outputs[0], source.dtype.name)
    check_dtype(weights, *weight_types)
    for tensor in bias:
        check_dtype(tensor, *bias_types)
    accumulator = bias[0].dtype.name if bias else bias_types[0]
    require(
        site.option("QuantizedBiasType") in (0, getattr(tflite.TensorType, accumulator.upper())),
        f"asks for accumulators other than {accumulator}; quantize the model again",
    )
    zero_points = weights.quantization.zero_points if weights.quantization else (0,)
    if weights.dtype == np.uint8:
        require(len(zero_points) == 1, f"uint8 weights have {len(zero_points)} scales, but must have one")
    else:
        zero_point = max(zero_points, key=abs, default=0)
        require(zero_point == 0, f"int8 weights have zero point {zero_point}, but the format demands 0")


def _dynamic_scales(site: Site) -> tuple[float, ...]:
    """The weights' scales if they meet a float32 input, which is then quantized on each run."""
    source, weights, *_ = site.inputs
    return weights.quantization.scales if weights.quantization and source.dtype == np.float32 else ()


def conv(site: Site) -> Converted:
    _check_weighted(site, *site.inputs)
    channels, *size, _ = check_rank(site.inputs[1], 4)
    window, shape = window_of(site, size, site.pair("Dilation{}Factor"), channels)
    # LiteRT has one kernel for weights whose scales are all equal, and another for the rest.
    scales, dynamic = set(_dynamic_scales(site)), None
    if len(scales) == 1:
        dynamic = Dynamic(ops.DynamicForm.SYMMETRIC, shape[0])
    elif scales:
        dynamic = Dynamic(ops.DynamicForm.ASYMMETRIC, shape[0], joins_scales=False)
    return Converted(ops.Conv2D(window, site.activation()), site.inputs, shape, dynamic)


def depthwise(site: Site) -> Converted:
    _check_weighted(site, *site.inputs)
    _, *size, channels = check_rank(site.inputs[1], 4)
    window, shape = window_of(site, size, site.pair("Dilation{}Factor"), channels)
    multiplier = site.option("DepthMultiplier")
    require(
        multiplier * site.shape[3] in (0, channels),
        f"depth multiplier {multiplier} does not turn {site.shape[3]} channels into {channels}",
    )
    dynamic = Dynamic(ops.DynamicForm.ASYMMETRIC, shape[0]) if _dynamic_scales(site) else None
    return Converted(ops.DepthwiseConv2D(window, site.activation()), site.inputs, shape, dynamic)


def dense(site: Site) -> Converted:
    _check_weighted(site, *site.inputs)
    require(not site.option("WeightsFormat"), "has shuffled weights; export them in the default format")
    channels, depth = check_rank(site.inputs[1], 2)
    leading: Shape = (site.inputs[0].size // depth,)
    if site.option("KeepNumDims"):
        require(site.shape[-1:] == (depth,), f"an input of shape {site.shape} does not end in {depth}")
        leading = site.shape[:-1]
    form = (
        ops.DynamicForm.ASYMMETRIC if site.option("AsymmetricQuantizeInputs") else ops.DynamicForm.SYMMETRIC
    )
    dynamic = Dynamic(form, max(math.prod(leading), 1)) if _dynamic_scales(site) else None
    return Converted(ops.FullyConnected(site.activation()), site.inputs, (*leading, channels), dynamic)


def transpose_conv(site: Site) -> Converted:
    """The output's shape is an operand. If it is not a constant, it is fixed at what the file declares."""
    sizes, weights, image, *bias = site.inputs
    _check_weighted(site, image, weights, *bias)
    if sizes.data is None:
        check_dtype(sizes, "int32")
        require(sizes.size == 4, f"tensor {sizes.name!r} has {sizes.size} values, not 4")
        shape = check_rank(site.outputs[0], 4)
    else:
        shape = site.integers(0, 4)
    _, height, width, _ = check_rank(weights, 4)
    window, _ = plain_window(site, (height, width), (1, 1)).placed(shape[1:3], is_same(site))
    fixed = {sizes.name: shape} if sizes.data is None else {}
    return Converted(
        ops.TransposeConv(window, site.activation()), [image, weights, *bias], shape, fixed=fixed
    )


def batch_matmul(site: Site) -> Converted:
    check_dtype(site.outputs[0], site.inputs[0].dtype.name)
    return Converted(ops.BatchMatMul(bool(site.option("AdjX")), bool(site.option("AdjY"))), site.inputs)
