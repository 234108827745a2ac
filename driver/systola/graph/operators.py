"""Operator definitions: the attributes of each, and its count of multiply-accumulates.

Saved programs store each NAME, attribute name and enumeration member's name, so none of them may change.

The output of a convolution or matrix product is *raw* when it is an integer tensor without quantization:
the sum plus the bias, unrounded, as int32 for 8-bit inputs and as int64 for int16 inputs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from systola.graph.attributes import Activation, DynamicForm, Pattern, Shape, Window

_POINT = Window((1, 1))


@dataclass(frozen=True)
class Operator:
    NAME: ClassVar[str]
    PATTERN: ClassVar[Pattern]

    def macs(self, inputs: Sequence[Shape], output: Shape) -> int:
        return 0


@dataclass(frozen=True)
class Conv2D(Operator):
    """Inputs: image, weights (outputs, height, width, inputs of one group), optional bias."""

    NAME = "CONV_2D"
    PATTERN = Pattern.OUTPUT_FUSABLE
    window: Window
    activation: Activation = Activation.NONE

    def macs(self, inputs: Sequence[Shape], output: Shape) -> int:
        return math.prod(output) * math.prod(inputs[1][1:])


@dataclass(frozen=True)
class DepthwiseConv2D(Operator):
    """Inputs: image, weights (1, height, width, outputs), optional bias."""

    NAME = "DEPTHWISE_CONV_2D"
    PATTERN = Pattern.OUTPUT_FUSABLE
    window: Window
    activation: Activation = Activation.NONE

    def macs(self, inputs: Sequence[Shape], output: Shape) -> int:
        return math.prod(output) * math.prod(self.window.size)


@dataclass(frozen=True)
class FullyConnected(Operator):
    """Inputs: rows in any shape, weights (outputs, inputs), optional bias."""

    NAME = "FULLY_CONNECTED"
    PATTERN = Pattern.OUTPUT_FUSABLE
    activation: Activation = Activation.NONE

    def macs(self, inputs: Sequence[Shape], output: Shape) -> int:
        return math.prod(output) * inputs[1][1]


@dataclass(frozen=True)
class TransposeConv(Operator):
    """Inputs: image, weights (outputs, height, width, inputs), optional bias.

    Adds x[i] * w[k] at i * stride + k * dilation - padding. The output may have any size.
    """

    NAME = "TRANSPOSE_CONV"
    PATTERN = Pattern.OUTPUT_FUSABLE
    window: Window
    activation: Activation = Activation.NONE

    def macs(self, inputs: Sequence[Shape], output: Shape) -> int:
        return math.prod(inputs[0][:3]) * math.prod(inputs[1])


@dataclass(frozen=True)
class BatchMatMul(Operator):
    """Inputs: two stacks of matrices, whose leading axes broadcast. An adjoint operand is transposed."""

    NAME = "BATCH_MATMUL"
    PATTERN = Pattern.OUTPUT_FUSABLE
    adjoint_a: bool = False
    adjoint_b: bool = False

    def macs(self, inputs: Sequence[Shape], output: Shape) -> int:
        return math.prod(output) * inputs[0][-2 if self.adjoint_a else -1]


@dataclass(frozen=True)
class DynamicQuantize(Operator):
    """Cuts a float32 input into equal parts, and quantizes each by its own range.

    Outputs: the codes, which are declared with scale 1 and zero point 0; each part's true scale (float32);
    each part's true zero point (int32).
    """

    NAME = "DYNAMIC_QUANTIZE"
    PATTERN = Pattern.OPAQUE
    form: DynamicForm


@dataclass(frozen=True)
class DynamicRescale(Operator):
    """Takes raw sums over `DynamicQuantize`'s codes to float32.

    Inputs: the sums; the parts' scales; their zero points; the weights less their own zero points, summed to
    (height, width, outputs); the weights' scales (outputs); optional float32 bias. `window` and `image` are
    the convolution's window and its input's height and width, which tell the taps that met padding.
    """

    NAME = "DYNAMIC_RESCALE"
    PATTERN = Pattern.OPAQUE
    window: Window = _POINT
    image: tuple[int, int] = (1, 1)
    activation: Activation = Activation.NONE
    joins_scales: bool = True
    """Whether a sum is multiplied by the product of the scales, or by the weights' and then the input's."""


@dataclass(frozen=True)
class Add(Operator):
    """Inputs: two tensors that broadcast."""

    NAME = "ADD"
    PATTERN = Pattern.BROADCAST
    activation: Activation = Activation.NONE


@dataclass(frozen=True)
class AveragePool2D(Operator):
    """The mean leaves out padding."""

    NAME = "AVERAGE_POOL_2D"
    PATTERN = Pattern.OUTPUT_FUSABLE
    window: Window
    activation: Activation = Activation.NONE


@dataclass(frozen=True)
class MaxPool2D(Operator):
    NAME = "MAX_POOL_2D"
    PATTERN = Pattern.OUTPUT_FUSABLE
    window: Window
    activation: Activation = Activation.NONE


@dataclass(frozen=True)
class Reshape(Operator):
    """One input, whose bytes take the output's shape."""

    NAME = "RESHAPE"
    PATTERN = Pattern.INJECTIVE


@dataclass(frozen=True)
class Softmax(Operator):
    """Along the last axis."""

    NAME = "SOFTMAX"
    PATTERN = Pattern.OPAQUE
    beta: float = 1.0


@dataclass(frozen=True)
class Sub(Operator):
    """Inputs: two tensors that broadcast."""

    NAME = "SUB"
    PATTERN = Pattern.BROADCAST
    activation: Activation = Activation.NONE


@dataclass(frozen=True)
class Mul(Operator):
    """Inputs: two tensors that broadcast."""

    NAME = "MUL"
    PATTERN = Pattern.BROADCAST
    activation: Activation = Activation.NONE


@dataclass(frozen=True)
class Mean(Operator):
    NAME = "MEAN"
    PATTERN = Pattern.REDUCTION
    axes: tuple[int, ...]
    keep_dims: bool = False


@dataclass(frozen=True)
class ReduceMax(Operator):
    NAME = "REDUCE_MAX"
    PATTERN = Pattern.REDUCTION
    axes: tuple[int, ...]
    keep_dims: bool = False


@dataclass(frozen=True)
class Clamp(Operator):
    """The bounds are codes, and the output is quantized as the input is."""

    NAME = "CLAMP"
    PATTERN = Pattern.ELEMENTWISE
    low: int
    high: int


@dataclass(frozen=True)
class Lookup(Operator):
    """`table` has an output code for each of the 256 input codes, from the lowest up."""

    NAME = "LOOKUP"
    PATTERN = Pattern.ELEMENTWISE
    table: tuple[int, ...]


@dataclass(frozen=True)
class Quantize(Operator):
    """From float32, or from other codes."""

    NAME = "QUANTIZE"
    PATTERN = Pattern.ELEMENTWISE


@dataclass(frozen=True)
class Dequantize(Operator):
    NAME = "DEQUANTIZE"
    PATTERN = Pattern.ELEMENTWISE


@dataclass(frozen=True)
class Relu(Operator):
    """A clamp on its own, which also rescales."""

    NAME = "RELU"
    PATTERN = Pattern.ELEMENTWISE
    activation: Activation = Activation.RELU


@dataclass(frozen=True)
class LeakyRelu(Operator):
    NAME = "LEAKY_RELU"
    PATTERN = Pattern.ELEMENTWISE
    alpha: float


@dataclass(frozen=True)
class Logistic(Operator):
    NAME = "LOGISTIC"
    PATTERN = Pattern.ELEMENTWISE


@dataclass(frozen=True)
class Tanh(Operator):
    NAME = "TANH"
    PATTERN = Pattern.ELEMENTWISE


@dataclass(frozen=True)
class HardSwish(Operator):
    NAME = "HARD_SWISH"
    PATTERN = Pattern.ELEMENTWISE


@dataclass(frozen=True)
class Pad(Operator):
    """`before` and `after` have an entry for each axis. `value` is a code."""

    NAME = "PAD"
    PATTERN = Pattern.INJECTIVE
    before: tuple[int, ...]
    after: tuple[int, ...]
    value: int


@dataclass(frozen=True)
class Transpose(Operator):
    NAME = "TRANSPOSE"
    PATTERN = Pattern.INJECTIVE
    permutation: tuple[int, ...]


@dataclass(frozen=True)
class Slice(Operator):
    """Along each axis, `count` elements from `begin` on, `step` apart. They take the output's shape."""

    NAME = "SLICE"
    PATTERN = Pattern.INJECTIVE
    begin: tuple[int, ...]
    step: tuple[int, ...]
    count: tuple[int, ...]

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(
            slice(begin, end if (end := begin + step * count) >= 0 else None, step)
            for begin, step, count in zip(self.begin, self.step, self.count, strict=True)
        )


@dataclass(frozen=True)
class Concatenation(Operator):
    """uint8 inputs are rescaled to the output's quantization; others already have it."""

    NAME = "CONCATENATION"
    PATTERN = Pattern.INJECTIVE
    axis: int


@dataclass(frozen=True)
class Split(Operator):
    NAME = "SPLIT"
    PATTERN = Pattern.INJECTIVE
    axis: int
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Pack(Operator):
    """Stacks its inputs along a new axis."""

    NAME = "PACK"
    PATTERN = Pattern.INJECTIVE
    axis: int


@dataclass(frozen=True)
class Unpack(Operator):
    """One output for each index along `axis`, without that axis."""

    NAME = "UNPACK"
    PATTERN = Pattern.INJECTIVE
    axis: int


@dataclass(frozen=True)
class ResizeNearestNeighbor(Operator):
    NAME = "RESIZE_NEAREST_NEIGHBOR"
    PATTERN = Pattern.INJECTIVE
    size: tuple[int, int]
    align_corners: bool = False
    half_pixel_centers: bool = False


@dataclass(frozen=True)
class ResizeBilinear(Operator):
    NAME = "RESIZE_BILINEAR"
    PATTERN = Pattern.INJECTIVE
    size: tuple[int, int]
    align_corners: bool = False
    half_pixel_centers: bool = False


@dataclass(frozen=True)
class SpaceToBatch(Operator):
    """Pads the axes after the first, then makes a batch of each position within a block."""

    NAME = "SPACE_TO_BATCH_ND"
    PATTERN = Pattern.INJECTIVE
    block: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]


@dataclass(frozen=True)
class BatchToSpace(Operator):
    """The inverse of `SpaceToBatch`: `before` and `after` are cut off."""

    NAME = "BATCH_TO_SPACE_ND"
    PATTERN = Pattern.INJECTIVE
    block: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]


@dataclass(frozen=True)
class Gather(Operator):
    """Inputs: values, and indices along `axis`. The two share their first `batch_axes` axes."""

    NAME = "GATHER"
    PATTERN = Pattern.INJECTIVE
    axis: int
    batch_axes: int = 0


@dataclass(frozen=True)
class GatherNd(Operator):
    """Inputs: values, and indices whose last axis holds a position in the values' leading axes."""

    NAME = "GATHER_ND"
    PATTERN = Pattern.INJECTIVE


@dataclass(frozen=True)
class ArgMax(Operator):
    """The first of equal maxima."""

    NAME = "ARG_MAX"
    PATTERN = Pattern.REDUCTION
    axis: int


@dataclass(frozen=True)
class Cast(Operator):
    """Converts the stored numbers, whatever their quantization."""

    NAME = "CAST"
    PATTERN = Pattern.ELEMENTWISE


@dataclass(frozen=True)
class Div(Operator):
    NAME = "DIV"
    PATTERN = Pattern.BROADCAST
    activation: Activation = Activation.NONE


@dataclass(frozen=True)
class FloorDiv(Operator):
    NAME = "FLOOR_DIV"
    PATTERN = Pattern.BROADCAST


@dataclass(frozen=True)
class Sqrt(Operator):
    NAME = "SQRT"
    PATTERN = Pattern.ELEMENTWISE


@dataclass(frozen=True)
class MeanPool2D(Operator):
    """The mean of the real values in each window, whatever the output's quantization.

    `counted` has the rows and columns of padding that count as zeros: top, left, bottom and right.
    """

    NAME = "MEAN_POOL_2D"
    PATTERN = Pattern.OUTPUT_FUSABLE
    window: Window
    counted: tuple[int, int, int, int] = (0, 0, 0, 0)

    def counts(self, axis: int, inputs: int, outputs: int) -> list[int]:
        """Along one axis, how many values each output is the mean of."""
        window, first, last = self.window, -self.counted[axis], inputs + self.counted[axis + 2]
        starts = (output * window.stride[axis] - window.padding[axis] for output in range(outputs))
        return [min(start + window.size[axis], last) - max(start, first) for start in starts]


@dataclass(frozen=True)
class ScaledSoftmax(Operator):
    """ONNX Runtime's softmax from codes to codes of any quantization, along the last axis."""

    NAME = "SCALED_SOFTMAX"
    PATTERN = Pattern.OPAQUE


@dataclass(frozen=True)
class Curve(Operator):
    """One of `graph.curves`, on float32."""

    NAME = "CURVE"
    PATTERN = Pattern.ELEMENTWISE
    function: str
    parameters: tuple[float, ...] = ()


@dataclass(frozen=True)
class Resample(Operator):
    """An image made of the input's rows and columns with these indices."""

    NAME = "RESAMPLE"
    PATTERN = Pattern.INJECTIVE
    rows: tuple[int, ...]
    columns: tuple[int, ...]


@dataclass(frozen=True)
class Interpolate(Operator):
    """Bilinear, in float32, at these positions within the input. A result in codes loses its fraction."""

    NAME = "INTERPOLATE"
    PATTERN = Pattern.INJECTIVE
    rows: tuple[float, ...]
    columns: tuple[float, ...]
