"""The table from the file's operators to the graph's."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from systola.errors import InputError
from systola.frontends.tflite import products
from systola.frontends.tflite.site import Converted, Converter, Site, window_of
from systola.graph import operators as ops
from systola.graph.model import Tensor
from systola.graph.operators import Shape
from systola.graph.signatures.checks import axis_of, check_rank, require


def _pool(operator: type[ops.AveragePool2D | ops.MaxPool2D]) -> Callable[[Site], Converted]:
    def convert(site: Site) -> Converted:
        size = site.pair("Filter{}", "Height", "Width")
        window, shape = window_of(site, size, (1, 1), check_rank(site.inputs[0], 4)[3])
        return Converted(operator(window, site.activation()), site.inputs, shape)

    return convert


def _reshape(site: Site) -> Converted:
    if len(site.inputs) == 2 and len(site.inputs[1].shape) == 1:
        shape = site.integers(1)
    else:
        shape = site.option("NewShape") or site.outputs[0].shape
    return Converted(ops.Reshape(), site.inputs[:1], _completed(shape, site.inputs[0].size))


def _completed(shape: Shape, size: int) -> Shape:
    try:
        return np.broadcast_to(0, size).reshape(shape).shape
    except ValueError:
        raise InputError(f"cannot reshape {size} elements to {shape[:16]}") from None


def _squeeze(site: Site) -> Converted:
    axes = [axis_of(axis, len(site.shape)) for axis in site.option("SqueezeDims") or ()]
    axes = axes or [axis for axis, length in enumerate(site.shape) if length == 1]
    shape = tuple(length for axis, length in enumerate(site.shape) if axis not in axes)
    return Converted(ops.Reshape(), site.inputs, shape)


def _expand_dims(site: Site) -> Converted:
    axis = axis_of(site.integers(1, 1)[0], len(site.shape) + 1)
    return Converted(ops.Reshape(), site.inputs[:1], (*site.shape[:axis], 1, *site.shape[axis:]))


def _reduction(operator: type[ops.Mean | ops.ReduceMax]) -> Callable[[Site], Converted]:
    def convert(site: Site) -> Converted:
        axes = sorted({axis_of(axis, len(site.shape)) for axis in site.integers(1)})
        return Converted(operator(tuple(axes), bool(site.option("KeepDims"))), site.inputs[:1])

    return convert


def _pad(site: Site) -> Converted:
    source, _, *filling = site.inputs
    widths = site.integers(1, 2 * len(site.shape))
    value = source.quantization.zero_points[0] if source.quantization else 0
    for tensor in filling:
        if tensor.data is None or tensor.size != 1 or tensor.dtype != source.dtype or tensor.data.item() % 1:
            raise InputError(f"the value {tensor.name!r} must be one whole constant of the input's type")
        value = int(tensor.data.item())
    return Converted(ops.Pad(widths[0::2], widths[1::2], value), [source])


def _transpose(site: Site) -> Converted:
    rank = len(site.shape)
    return Converted(ops.Transpose(tuple(axis_of(a, rank) for a in site.integers(1, rank))), site.inputs[:1])


def _slice(site: Site) -> Converted:
    rank = len(site.shape)
    begin, sizes = site.integers(1, rank), site.integers(2, rank)
    count = tuple(n - b if size == -1 else size for n, b, size in zip(site.shape, begin, sizes, strict=True))
    return Converted(ops.Slice(begin, (1,) * rank, count), site.inputs[:1], count)


def _strided_slice(site: Site) -> Converted:
    """The masks spell a numpy index."""
    require(not site.option("Offset"), "the `offset` option is not supported")
    begins = site.integers(1)
    index: list[Any] = []
    for position, (begin, end, step) in enumerate(
        zip(begins, site.integers(2, len(begins)), site.integers(3, len(begins)), strict=True)
    ):
        open_begin, open_end, ellipsis, new_axis, shrink = (
            site.option(f"{mask}Mask") >> position & 1
            for mask in ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis")
        )
        if ellipsis or new_axis:
            index.append(... if ellipsis else None)
        elif shrink:
            index.append(0 if open_begin else begin)
        else:
            index.append(slice(None if open_begin else begin, None if open_end else end, step))
    try:
        shape = np.broadcast_to(0, site.shape)[tuple(index)].shape
    except (IndexError, ValueError) as error:
        raise InputError(f"cannot slice shape {site.shape}: {error}") from None
    entries = [entry for entry in index if entry is not None]
    gap = entries.index(...) if ... in entries else len(entries)
    before, after = entries[:gap], entries[gap + 1 :]
    entries = before + [slice(None)] * (len(site.shape) - len(before + after)) + after
    picked = [range(length)[entry] for length, entry in zip(site.shape, entries, strict=True)]
    ranges = [range(p, p + 1) if isinstance(p, int) else p for p in picked]
    operator = ops.Slice(
        tuple(r.start for r in ranges), tuple(r.step for r in ranges), tuple(map(len, ranges))
    )
    return Converted(operator, site.inputs[:1], shape)


def _concatenation(site: Site) -> Converted:
    require(site.activation() is ops.Activation.NONE, "a fused activation is not supported")
    return Converted(ops.Concatenation(axis_of(site.option("Axis"), len(site.shape))), site.inputs)


def _counted(site: Site, option: str, tensors: Sequence[Tensor]) -> int:
    require(site.option(option) == len(tensors), f"{option} is {site.option(option)}, not {len(tensors)}")
    return len(tensors)


def _split(site: Site) -> Converted:
    source, count = site.inputs[1], _counted(site, "NumSplits", site.outputs)
    axis = axis_of(site.integers(0, 1)[0], len(source.shape))
    return Converted(ops.Split(axis, (source.shape[axis] // count,) * count), [source])


def _split_v(site: Site) -> Converted:
    sizes = site.integers(1, _counted(site, "NumSplits", site.outputs))
    axis = axis_of(site.integers(2, 1)[0], len(site.shape))
    rest = site.shape[axis] - sum(sizes) - 1
    return Converted(ops.Split(axis, tuple(rest if size == -1 else size for size in sizes)), site.inputs[:1])


def _pack(site: Site) -> Converted:
    _counted(site, "ValuesCount", site.inputs)
    return Converted(ops.Pack(axis_of(site.option("Axis"), len(site.shape) + 1)), site.inputs)


def _unpack(site: Site) -> Converted:
    _counted(site, "Num", site.outputs)
    return Converted(ops.Unpack(axis_of(site.option("Axis"), len(site.shape))), site.inputs)


def _resize(operator: type[ops.ResizeNearestNeighbor | ops.ResizeBilinear]) -> Callable[[Site], Converted]:
    def convert(site: Site) -> Converted:
        height, width = site.integers(1, 2)
        flags = bool(site.option("AlignCorners")), bool(site.option("HalfPixelCenters"))
        return Converted(operator((height, width), *flags), site.inputs[:1])

    return convert


def _blocked(operator: type[ops.SpaceToBatch | ops.BatchToSpace]) -> Callable[[Site], Converted]:
    def convert(site: Site) -> Converted:
        block = site.integers(1)
        margins = site.integers(2, 2 * len(block))
        return Converted(operator(block, margins[0::2], margins[1::2]), site.inputs[:1])

    return convert


def _gather(site: Site) -> Converted:
    shared = site.option("BatchDims")
    shared += len(site.inputs[1].shape) if shared < 0 else 0
    return Converted(ops.Gather(axis_of(site.option("Axis"), len(site.shape)), shared), site.inputs)


def _arg_max(site: Site) -> Converted:
    return Converted(ops.ArgMax(axis_of(site.integers(1, 1)[0], len(site.shape))), site.inputs[:1])


def _sum(operator: type[ops.Add | ops.Sub]) -> Callable[[Site], Converted]:
    def convert(site: Site) -> Converted:
        tensors = [*site.inputs, *site.outputs]
        scales = [t.quantization.scales[0] for t in tensors if t.quantization and t.dtype == np.int16]
        powers = [scale for scale in scales if abs(math.remainder(math.log2(scale), 1)) < 1e-3]
        require(
            not site.option("PotScaleInt16") or len(powers) < 3,
            "asks for the int16 kernel for scales that are powers of two; export it with a newer converter",
        )
        return Converted(operator(site.activation()), site.inputs)

    return convert


def _plain(operator: ops.Operator) -> Callable[[Site], Converted]:
    return lambda site: Converted(operator, site.inputs)


def _activated(operator: type[ops.Mul | ops.Div]) -> Callable[[Site], Converted]:
    return lambda site: Converted(operator(site.activation()), site.inputs)


def _with_float(operator: type[ops.Softmax | ops.LeakyRelu], option: str) -> Callable[[Site], Converted]:
    return lambda site: Converted(operator(float(site.option(option))), site.inputs)


CONVERTERS = {
    "ADD": Converter("AddOptions", (2,), _sum(ops.Add)),
    "ARG_MAX": Converter("ArgMaxOptions", (2,), _arg_max),
    "AVERAGE_POOL_2D": Converter("Pool2DOptions", (1,), _pool(ops.AveragePool2D)),
    "BATCH_MATMUL": Converter("BatchMatMulOptions", (2,), products.batch_matmul),
    "BATCH_TO_SPACE_ND": Converter("BatchToSpaceNDOptions", (3,), _blocked(ops.BatchToSpace)),
    "CAST": Converter("CastOptions", (1,), _plain(ops.Cast())),
    "CONCATENATION": Converter("ConcatenationOptions", (), _concatenation),
    "CONV_2D": Converter("Conv2DOptions", (2, 3), products.conv),
    "DEPTHWISE_CONV_2D": Converter("DepthwiseConv2DOptions", (2, 3), products.depthwise),
    "DEQUANTIZE": Converter("DequantizeOptions", (1,), _plain(ops.Dequantize())),
    "DIV": Converter("DivOptions", (2,), _activated(ops.Div)),
    "EXPAND_DIMS": Converter("ExpandDimsOptions", (2,), _expand_dims),
    "FLOOR_DIV": Converter("FloorDivOptions", (2,), _plain(ops.FloorDiv())),
    "FULLY_CONNECTED": Converter("FullyConnectedOptions", (2, 3), products.dense),
    "GATHER": Converter("GatherOptions", (2,), _gather),
    "GATHER_ND": Converter("GatherNdOptions", (2,), _plain(ops.GatherNd())),
    "HARD_SWISH": Converter("HardSwishOptions", (1,), _plain(ops.HardSwish())),
    "LEAKY_RELU": Converter("LeakyReluOptions", (1,), _with_float(ops.LeakyRelu, "Alpha")),
    "LOGISTIC": Converter("NONE", (1,), _plain(ops.Logistic())),
    "MAX_POOL_2D": Converter("Pool2DOptions", (1,), _pool(ops.MaxPool2D)),
    "MEAN": Converter("ReducerOptions", (2,), _reduction(ops.Mean)),
    "MUL": Converter("MulOptions", (2,), _activated(ops.Mul)),
    "PACK": Converter("PackOptions", (), _pack),
    "PAD": Converter("PadOptions", (2,), _pad),
    "PADV2": Converter("PadV2Options", (2, 3), _pad),
    "QUANTIZE": Converter("QuantizeOptions", (1,), _plain(ops.Quantize())),
    "REDUCE_MAX": Converter("ReducerOptions", (2,), _reduction(ops.ReduceMax)),
    "RELU": Converter("NONE", (1,), _plain(ops.Relu(ops.Activation.RELU))),
    "RELU6": Converter("NONE", (1,), _plain(ops.Relu(ops.Activation.RELU6))),
    "RELU_N1_TO_1": Converter("NONE", (1,), _plain(ops.Relu(ops.Activation.RELU_N1_TO_1))),
    "RESHAPE": Converter("ReshapeOptions", (1, 2), _reshape),
    "RESIZE_BILINEAR": Converter("ResizeBilinearOptions", (2,), _resize(ops.ResizeBilinear)),
    "RESIZE_NEAREST_NEIGHBOR": Converter(
        "ResizeNearestNeighborOptions", (2,), _resize(ops.ResizeNearestNeighbor)
    ),
    "SLICE": Converter("SliceOptions", (3,), _slice),
    "SOFTMAX": Converter("SoftmaxOptions", (1,), _with_float(ops.Softmax, "Beta")),
    "SPACE_TO_BATCH_ND": Converter("SpaceToBatchNDOptions", (3,), _blocked(ops.SpaceToBatch)),
    "SPLIT": Converter("SplitOptions", (2,), _split),
    "SPLIT_V": Converter("SplitVOptions", (3,), _split_v),
    "SQRT": Converter("NONE", (1,), _plain(ops.Sqrt())),
    "SQUEEZE": Converter("SqueezeOptions", (1,), _squeeze),
    "STRIDED_SLICE": Converter("StridedSliceOptions", (4,), _strided_slice),
    "SUB": Converter("SubOptions", (2,), _sum(ops.Sub)),
    "TANH": Converter("NONE", (1,), _plain(ops.Tanh())),
    "TRANSPOSE": Converter("TransposeOptions", (2,), _transpose),
    "TRANSPOSE_CONV": Converter("TransposeConvOptions", (3, 4), products.transpose_conv),
    "UNPACK": Converter("UnpackOptions", (1,), _unpack),
}
