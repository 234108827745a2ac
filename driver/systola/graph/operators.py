"""Operator definitions: the attributes of each, and its count of multiply-accumulates.

Saved programs store each NAME, attribute name and enumeration member's name, so none of them may change.

The output of a convolution or matrix product is *raw* when it is an integer tensor without quantization:
the sum plus the bias, unrounded, as int32 for 8-bit inputs and as int64 for int16 inputs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar, dataclass_transform

from systola.graph.attributes import Activation, DynamicForm, Pattern, Shape, Window

_POINT = Window((1, 1))


@dataclass(frozen=True)
class Operator:
    NAME: ClassVar[str]
    PATTERN: ClassVar[Pattern]

    def macs(self, inputs: Sequence[Shape], output: Shape) -> int:
        return 0


_Class = TypeVar("_Class", bound=type[Operator])


@dataclass_transform(frozen_default=True)
def _operator(name: str, pattern: Pattern) -> Callable[[_Class], _Class]:
    """Makes a frozen dataclass, whose fields are the operator's attributes."""

    def define(own: _Class) -> _Class:
        own.NAME, own.PATTERN = name, pattern
        dataclass(frozen=True)(own)
        return own

    return define


@_operator("CONV_2D", Pattern.OUTPUT_FUSABLE)
class Conv2D(Operator):
    """Inputs: image, weights (outputs, height, width, inputs of one group), optional bias."""

    window: Window
    activation: Activation = Activation.NONE

    def macs(self, inputs: Sequence[Shape], output: Shape) -> int:
        return math.prod(output) * math.prod(inputs[1][1:])


@_operator("DEPTHWISE_CONV_2D", Pattern.OUTPUT_FUSABLE)
class DepthwiseConv2D(Operator):
    """Inputs: image, weights (1, height, width, outputs), optional bias."""

    window: Window
    activation: Activation = Activation.NONE

    def macs(self, inputs: Sequence[Shape], output: Shape) -> int:
        return math.prod(output) * math.prod(self.window.size)


@_operator("FULLY_CONNECTED", Pattern.OUTPUT_FUSABLE)
class FullyConnected(Operator):
    """Inputs: rows in any shape, weights (outputs, inputs), optional bias."""

    activation: Activation = Activation.NONE

    def macs(self, inputs: Sequence[Shape], output: Shape) -> int:
        return math.prod(output) * inputs[1][1]


@_operator("TRANSPOSE_CONV", Pattern.OUTPUT_FUSABLE)
class TransposeConv(Operator):
    """Inputs: image, weights (outputs, height, width, inputs), optional bias.

    Adds x[i] * w[k] at i * stride + k * dilation - padding. The output may have any size.
    """

    window: Window
    activation: Activation = Activation.NONE

    def macs(self, inputs: Sequence[Shape], output: Shape) -> int:
        return math.prod(inputs[0][:3]) * math.prod(inputs[1])


@_operator("BATCH_MATMUL", Pattern.OUTPUT_FUSABLE)
class BatchMatMul(Operator):
    """Inputs: two stacks of matrices, whose leading axes broadcast. An adjoint operand is transposed."""

    adjoint_a: bool = False
    adjoint_b: bool = False

    def macs(self, inputs: Sequence[Shape], output: Shape) -> int:
        return math.prod(output) * inputs[0][-2 if self.adjoint_a else -1]


@_operator("DYNAMIC_QUANTIZE", Pattern.OPAQUE)
class DynamicQuantize(Operator):
    """Cuts a float32 input into equal parts, and quantizes each by its own range.

    Outputs: the codes, which are declared with scale 1 and zero point 0; each part's true scale (float32);
    each part's true zero point (int32).
    """

    form: DynamicForm


@_operator("DYNAMIC_RESCALE", Pattern.OPAQUE)
class DynamicRescale(Operator):
    """Takes raw sums over `DynamicQuantize`'s codes to float32.

    Inputs: the sums; the parts' scales; their zero points; the weights less their own zero points, summed to
    (height, width, outputs); the weights' scales (outputs); optional float32 bias. `window` and `image` are
    the convolution's window and its input's height and width, which tell the taps that met padding.
    """

    window: Window = _POINT
    image: tuple[int, int] = (1, 1)
    activation: Activation = Activation.NONE
    joins_scales: bool = True
    """Whether a sum is multiplied by the product of the scales, or by the weights' and then the input's."""


@_operator("ADD", Pattern.BROADCAST)
class Add(Operator):
    """Inputs: two tensors that broadcast."""

    activation: Activation = Activation.NONE


@_operator("AVERAGE_POOL_2D", Pattern.OUTPUT_FUSABLE)
class AveragePool2D(Operator):
    """The mean leaves out padding."""

    window: Window
    activation: Activation = Activation.NONE


@_operator("MAX_POOL_2D", Pattern.OUTPUT_FUSABLE)
class MaxPool2D(Operator):
    window: Window
    activation: Activation = Activation.NONE


@_operator("RESHAPE", Pattern.INJECTIVE)
class Reshape(Operator):
    """One input, whose bytes take the output's shape."""


@_operator("SOFTMAX", Pattern.OPAQUE)
class Softmax(Operator):
    """Along the last axis."""

    beta: float = 1.0


@_operator("SUB", Pattern.BROADCAST)
class Sub(Operator):
    """Inputs: two tensors that broadcast."""

    activation: Activation = Activation.NONE


@_operator("MUL", Pattern.BROADCAST)
class Mul(Operator):
    """Inputs: two tensors that broadcast."""

    activation: Activation = Activation.NONE


@_operator("MEAN", Pattern.REDUCTION)
class Mean(Operator):
    axes: tuple[int, ...]
    keep_dims: bool = False


@_operator("REDUCE_MAX", Pattern.REDUCTION)
class ReduceMax(Operator):
    axes: tuple[int, ...]
    keep_dims: bool = False


@_operator("CLAMP", Pattern.ELEMENTWISE)
class Clamp(Operator):
    """The bounds are codes, and the output is quantized as the input is."""

    low: int
    high: int


@_operator("LOOKUP", Pattern.ELEMENTWISE)
class Lookup(Operator):
    """`table` has an output code for each of the 256 input codes, from the lowest up."""

    table: tuple[int, ...]


@_operator("QUANTIZE", Pattern.ELEMENTWISE)
class Quantize(Operator):
    """From float32, or from other codes."""


@_operator("DEQUANTIZE", Pattern.ELEMENTWISE)
class Dequantize(Operator):
    pass


@_operator("RELU", Pattern.ELEMENTWISE)
class Relu(Operator):
    """A clamp on its own, which also rescales."""

    activation: Activation = Activation.RELU


@_operator("LEAKY_RELU", Pattern.ELEMENTWISE)
class LeakyRelu(Operator):
    alpha: float


@_operator("LOGISTIC", Pattern.ELEMENTWISE)
class Logistic(Operator):
    pass


@_operator("TANH", Pattern.ELEMENTWISE)
class Tanh(Operator):
    pass


@_operator("HARD_SWISH", Pattern.ELEMENTWISE)
class HardSwish(Operator):
    pass


@_operator("PAD", Pattern.INJECTIVE)
class Pad(Operator):
    """`before` and `after` have an entry for each axis. `value` is a code."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    value: int


@_operator("TRANSPOSE", Pattern.INJECTIVE)
class Transpose(Operator):
    permutation: tuple[int, ...]


@_operator("SLICE", Pattern.INJECTIVE)
class Slice(Operator):
    """Along each axis, `count` elements from `begin` on, `step` apart. They take the output's shape."""

    begin: tuple[int, ...]
    step: tuple[int, ...]
    count: tuple[int, ...]

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(
            slice(begin, end if (end := begin + step * count) >= 0 else None, step)
            for begin, step, count in zip(self.begin, self.step, self.count, strict=True)
        )


@_operator("CONCATENATION", Pattern.INJECTIVE)
class Concatenation(Operator):
    """uint8 inputs are rescaled to the output's quantization; others already have it."""

    axis: int


@_operator("SPLIT", Pattern.INJECTIVE)
class Split(Operator):
    axis: int
    sizes: tuple[int, ...]


@_operator("PACK", Pattern.INJECTIVE)
class Pack(Operator):
    """Stacks its inputs along a new axis."""

    axis: int


@_operator("UNPACK", Pattern.INJECTIVE)
class Unpack(Operator):
    """One output for each index along `axis`, without that axis."""

    axis: int


@_operator("RESIZE_NEAREST_NEIGHBOR", Pattern.INJECTIVE)
class ResizeNearestNeighbor(Operator):
    size: tuple[int, int]
    align_corners: bool = False
    half_pixel_centers: bool = False


@_operator("RESIZE_BILINEAR", Pattern.INJECTIVE)
class ResizeBilinear(Operator):
    size: tuple[int, int]
    align_corners: bool = False
    half_pixel_centers: bool = False


@_operator("SPACE_TO_BATCH_ND", Pattern.INJECTIVE)
class SpaceToBatch(Operator):
    """Pads the axes after the first, then makes a batch of each position within a block."""

    block: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]


@_operator("BATCH_TO_SPACE_ND", Pattern.INJECTIVE)
class BatchToSpace(Operator):
    """The inverse of `SpaceToBatch`: `before` and `after` are cut off."""

    block: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]


@_operator("GATHER", Pattern.INJECTIVE)
class Gather(Operator):
    """Inputs: values, and indices along `axis`. The two share their first `batch_axes` axes."""

    axis: int
    batch_axes: int = 0


@_operator("GATHER_ND", Pattern.INJECTIVE)
class GatherNd(Operator):
    """Inputs: values, and indices whose last axis holds a position in the values' leading axes."""


@_operator("ARG_MAX", Pattern.REDUCTION)
class ArgMax(Operator):
    """The first of equal maxima."""

    axis: int


@_operator("CAST", Pattern.ELEMENTWISE)
class Cast(Operator):
    """Converts the stored numbers, whatever their quantization."""


@_operator("DIV", Pattern.BROADCAST)
class Div(Operator):
    activation: Activation = Activation.NONE


@_operator("FLOOR_DIV", Pattern.BROADCAST)
class FloorDiv(Operator):
    pass


@_operator("SQRT", Pattern.ELEMENTWISE)
class Sqrt(Operator):
    pass


@_operator("MEAN_POOL_2D", Pattern.OUTPUT_FUSABLE)
class MeanPool2D(Operator):
    """The mean of the real values in each window, whatever the output's quantization.

    `counted` has the rows and columns of padding that count as zeros: top, left, bottom and right.
    """

    window: Window
    counted: tuple[int, int, int, int] = (0, 0, 0, 0)

    def counts(self, axis: int, inputs: int, outputs: int) -> list[int]:
        """Along one axis, how many values each output is the mean of."""
        window, first, last = self.window, -self.counted[axis], inputs + self.counted[axis + 2]
        starts = (output * window.stride[axis] - window.padding[axis] for output in range(outputs))
        return [min(start + window.size[axis], last) - max(start, first) for start in starts]


@_operator("SCALED_SOFTMAX", Pattern.OPAQUE)
class ScaledSoftmax(Operator):
    """ONNX Runtime's softmax from codes to codes of any quantization, along the last axis."""


@_operator("CURVE", Pattern.ELEMENTWISE)
class Curve(Operator):
    """One of `graph.curves`, on float32."""

    function: str
    parameters: tuple[float, ...] = ()


@_operator("RESAMPLE", Pattern.INJECTIVE)
class Resample(Operator):
    """An image made of the input's rows and columns with these indices."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]


@_operator("INTERPOLATE", Pattern.INJECTIVE)
class Interpolate(Operator):
    """Bilinear, in float32, at these positions within the input. A result in codes loses its fraction."""

    rows: tuple[float, ...]
    columns: tuple[float, ...]
