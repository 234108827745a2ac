"""Signatures of the operators that move elements."""

import math

import numpy as np

from systola.graph import operators as ops
from systola.graph.operators import Shape
from systola.graph.signatures.checks import (
    INTEGERS,
    NUMBERS,
    REALS,
    Tensors,
    check_alike,
    check_axis,
    check_counts,
    check_dtype,
    check_rank,
    check_resampled,
    output_shapes,
    quantized_like,
    require,
    unary,
)


@output_shapes.register
def _reshape(operator: ops.Reshape, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    check_counts(inputs, outputs, [1], 1)
    source, output = inputs[0], outputs[0]
    check_dtype(output, source.dtype.name)
    require(source.size == output.size, f"cannot reshape {source.shape} to {output.shape}")
    return [output.shape]


def _one_for_each_axis(shape: Shape, **attributes: tuple[int, ...]) -> None:
    for name, values in attributes.items():
        require(len(values) == len(shape), f"{name} {values} must have an entry for each axis of {shape}")


@output_shapes.register
def _pad(operator: ops.Pad, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    source, _ = unary(inputs, outputs, NUMBERS)
    require(source.shape, "the input has no axis")
    _one_for_each_axis(source.shape, before=operator.before, after=operator.after)
    require(min(operator.before + operator.after) >= 0, f"padding {operator.before}, {operator.after} is < 0")
    limits = np.iinfo(source.dtype if source.dtype.kind in "iu" else np.int32)
    require(limits.min <= operator.value <= limits.max, f"value {operator.value} is outside {source.dtype}")
    return [tuple(map(sum, zip(operator.before, source.shape, operator.after, strict=True)))]


@output_shapes.register
def _transpose(operator: ops.Transpose, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    shape = unary(inputs, outputs, NUMBERS)[0].shape
    require(
        sorted(operator.permutation) == list(range(len(shape))),
        f"{operator.permutation} is not a permutation of {len(shape)} axes",
    )
    return [tuple(shape[axis] for axis in operator.permutation)]


@output_shapes.register
def _slice(operator: ops.Slice, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    source, output = unary(inputs, outputs, NUMBERS)
    _one_for_each_axis(source.shape, begin=operator.begin, step=operator.step, count=operator.count)
    for length, begin, step, count in zip(
        source.shape, operator.begin, operator.step, operator.count, strict=True
    ):
        require(
            step != 0 and count > 0 and 0 <= begin < length and 0 <= begin + (count - 1) * step < length,
            f"cannot take {count} elements from {begin} on, {step} apart, along an axis of {length}",
        )
    return [output.shape if output.size == math.prod(operator.count) else operator.count]


def _joined(inputs: Tensors, outputs: Tensors) -> Shape:
    check_counts(inputs, outputs, [max(len(inputs), 1)], 1)
    check_alike(*inputs, *outputs, dtypes=NUMBERS)
    return inputs[0].shape


@output_shapes.register
def _concatenation(operator: ops.Concatenation, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    first, axis = _joined(inputs, outputs), operator.axis
    check_axis(axis, len(first))
    for tensor in inputs:
        check_rank(tensor, len(first))
        require(
            tensor.shape[:axis] + tensor.shape[axis + 1 :] == first[:axis] + first[axis + 1 :],
            f"shapes {first} and {tensor.shape} differ outside axis {axis}",
        )
        if tensor.dtype != np.uint8:
            quantized_like(tensor, outputs[0])
    return [(*first[:axis], sum(tensor.shape[axis] for tensor in inputs), *first[axis + 1 :])]


@output_shapes.register
def _pack(operator: ops.Pack, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    first, axis = _joined(inputs, outputs), operator.axis
    check_axis(axis, len(first) + 1)
    for tensor in inputs:
        require(tensor.shape == first, f"shapes {first} and {tensor.shape} differ")
        quantized_like(tensor, outputs[0])
    return [(*first[:axis], len(inputs), *first[axis:])]


def _parted(inputs: Tensors, outputs: Tensors, axis: int) -> tuple[Shape, int, Shape]:
    """The input's shape before, at and after `axis`."""
    check_counts(inputs, outputs, [1], max(len(outputs), 1))
    check_alike(*inputs, *outputs, dtypes=NUMBERS)
    shape = inputs[0].shape
    check_axis(axis, len(shape))
    return shape[:axis], shape[axis], shape[axis + 1 :]


@output_shapes.register
def _split(operator: ops.Split, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    before, length, after = _parted(inputs, outputs, operator.axis)
    check_counts(inputs, outputs, [1], len(operator.sizes))
    require(sum(operator.sizes) == length, f"sizes {operator.sizes} do not add up to {length}")
    return [(*before, size, *after) for size in operator.sizes]


@output_shapes.register
def _unpack(operator: ops.Unpack, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    before, length, after = _parted(inputs, outputs, operator.axis)
    check_counts(inputs, outputs, [1], length)
    return [before + after] * length


@output_shapes.register
def _resize(
    operator: ops.ResizeNearestNeighbor | ops.ResizeBilinear, inputs: Tensors, outputs: Tensors
) -> list[Shape]:
    bilinear = isinstance(operator, ops.ResizeBilinear)
    batch, _, _, channels = check_rank(unary(inputs, outputs, REALS if bilinear else NUMBERS)[0], 4)
    require(
        not (bilinear and operator.align_corners and operator.half_pixel_centers),
        "aligns both corners and centres",
    )
    check_resampled(operator.size)
    return [(batch, *operator.size, channels)]


@output_shapes.register
def _resample(operator: ops.Resample | ops.Interpolate, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    image, _ = unary(inputs, outputs, NUMBERS if isinstance(operator, ops.Resample) else REALS)
    check_rank(image, 4)
    for positions, length in zip((operator.rows, operator.columns), image.shape[1:3], strict=True):
        require(all(0 <= p <= length - 1 for p in positions), f"a position lies outside an axis of {length}")
    return [(image.shape[0], len(operator.rows), len(operator.columns), image.shape[3])]


def _blocked(operator: ops.SpaceToBatch | ops.BatchToSpace, inputs: Tensors, outputs: Tensors) -> Shape:
    shape, block = unary(inputs, outputs, NUMBERS)[0].shape, operator.block
    require(0 < len(block) < len(shape) and min(block) > 0, f"block {block} does not fit shape {shape}")
    _one_for_each_axis(block, before=operator.before, after=operator.after)
    require(
        min(operator.before + operator.after) >= 0, f"margins {operator.before}, {operator.after} are < 0"
    )
    return shape


@output_shapes.register
def _space_to_batch(operator: ops.SpaceToBatch, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    (batch, *lengths), block = _blocked(operator, inputs, outputs), operator.block
    for axis, size in enumerate(block):
        padded = operator.before[axis] + lengths[axis] + operator.after[axis]
        require(padded % size == 0, f"blocks of {size} do not divide a padded length of {padded}")
        lengths[axis] = padded // size
    return [(batch * math.prod(block), *lengths)]


@output_shapes.register
def _batch_to_space(operator: ops.BatchToSpace, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    (batch, *lengths), block = _blocked(operator, inputs, outputs), operator.block
    require(batch % math.prod(block) == 0, f"blocks of {block} do not divide a batch of {batch}")
    for axis, size in enumerate(block):
        lengths[axis] = lengths[axis] * size - operator.before[axis] - operator.after[axis]
    return [(batch // math.prod(block), *lengths)]


def _indexed(inputs: Tensors, outputs: Tensors) -> tuple[Shape, Shape]:
    check_counts(inputs, outputs, [2], 1)
    check_alike(inputs[0], outputs[0], dtypes=NUMBERS)
    check_dtype(inputs[1], *INTEGERS)
    return inputs[0].shape, inputs[1].shape


@output_shapes.register
def _gather(operator: ops.Gather, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    (values, indices), axis, shared = _indexed(inputs, outputs), operator.axis, operator.batch_axes
    check_axis(axis, len(values))
    require(
        0 <= shared <= axis and values[:shared] == indices[:shared],
        f"shapes {values} and {indices} do not share {shared} axes before axis {axis}",
    )
    return [values[:axis] + indices[shared:] + values[axis + 1 :]]


@output_shapes.register
def _gather_nd(operator: ops.GatherNd, inputs: Tensors, outputs: Tensors) -> list[Shape]:
    values, indices = _indexed(inputs, outputs)
    require(indices and indices[-1] <= len(values), f"indices of shape {indices} do not fit shape {values}")
    return [indices[:-1] + values[indices[-1] :]]
