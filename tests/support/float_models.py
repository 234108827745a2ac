"""Float .tflite files with seeded random weights."""

import numpy as np

from support.file_builder import FileBuilder

SAME, VALID = 0, 1
RELU, RELU6 = 1, 3


class FloatBuilder(FileBuilder):
    def __init__(self):
        super().__init__(np.float32)
        self.rng = np.random.default_rng(0)

    def floats(self, values):
        return self.constant(values, np.float32)

    def weights(self, *shape, axis=0):
        return self.floats(self.rng.normal(0, np.sqrt(2 * shape[axis] / np.prod(shape)), shape))

    def bias(self, count):
        return self.floats(self.rng.normal(0, 0.3, count))

    def conv(self, inputs, kind="CONV_2D", stride=1, padding=SAME, activation=0):
        window = {"StrideH": stride, "StrideW": stride, "Padding": padding}
        return self.operator(kind, inputs, **window, FusedActivationFunction=activation)

    def pool(self, kind, source):
        return self.operator(
            kind, [source], StrideH=2, StrideW=2, FilterHeight=2, FilterWidth=2, Padding=VALID
        )


def classifier(path):
    """A mobile network in small: depthwise, residual, squeeze-excite, concatenation, pools, dense."""
    b = FloatBuilder()
    stem = b.conv([b.input((1, 12, 12, 3)), b.weights(8, 3, 3, 3), b.bias(8)], activation=RELU6)
    x = b.conv([stem, b.weights(1, 3, 3, 8, axis=3), b.bias(8)], "DEPTHWISE_CONV_2D")
    x = b.conv([b.operator("HARD_SWISH", [x]), b.weights(8, 1, 1, 8), b.bias(8)])
    x = b.operator("RELU", [b.operator("ADD", [x, stem])])
    mean = b.operator("MEAN", [x, b.constant([1, 2])], KeepDims=True)
    gate = b.operator("LOGISTIC", [b.conv([mean, b.weights(8, 1, 1, 8), b.bias(8)])])
    x = b.operator("MUL", [x, gate])
    x = b.operator("CONCATENATION", [b.pool("MAX_POOL_2D", x), b.pool("AVERAGE_POOL_2D", stem)], Axis=3)
    x = b.operator("RESHAPE", [x, b.constant([1, -1])])
    logits = b.operator("FULLY_CONNECTED", [x, b.weights(5, 576), -1])
    return b.save(path, [b.operator("SOFTMAX", [logits], Beta=1.0), logits])


def decoder(path):
    """Two inputs, upsampling, float16 weights, constants, and a concatenation of curves."""
    b = FloatBuilder()
    image, other = b.input((1, 4, 4, 4)), b.input((1, 8, 8, 4))
    halves = b.constant(b.rng.normal(0, 0.4, (4, 2, 2, 4)), np.float16)
    inputs = [b.constant([1, 8, 8, 4]), b.operator("DEQUANTIZE", [halves]), image, b.bias(4)]
    x = b.operator("LEAKY_RELU", [b.conv(inputs, "TRANSPOSE_CONV", stride=2)], Alpha=0.2)
    size = b.constant([8, 8])
    x = b.operator("SUB", [x, b.operator("RESIZE_NEAREST_NEIGHBOR", [image, size], AlignCorners=False)])
    smooth = b.operator("RESIZE_BILINEAR", [image, size], HalfPixelCenters=True)
    x = b.operator("ADD", [b.operator("MUL", [x, b.floats(0.7)]), b.bias(4)])
    curves = [b.operator("TANH", [other]), b.operator("LOGISTIC", [smooth])]
    x = b.operator("CONCATENATION", [x, *curves, b.operator("RELU_N1_TO_1", [other])], Axis=3)
    margins = b.constant([[0, 0], [1, 0], [0, 1], [0, 0]])
    x = b.conv([b.operator("PAD", [x, margins]), b.weights(4, 3, 3, 8), b.bias(4)], padding=VALID)
    return b.save(path, [x, b.operator("PADV2", [curves[1], margins, b.floats(3)])])


def oddments(path):
    """Moves, integer tensors, and operators that have no integer form."""
    b = FloatBuilder()
    x = b.operator("RELU6", [b.input((1, 4, 6))])
    x = b.operator("DIV", [b.operator("SQRT", [b.operator("ADD", [x, b.floats(1)])]), b.floats(2)])
    x = b.operator("FULLY_CONNECTED", [x, b.weights(6, 6), b.bias(6)], KeepNumDims=True)
    halves = [b.tensor(), b.tensor()]
    b.operator("SPLIT", [b.constant(2), x], halves, NumSplits=2)
    turned = b.operator("TRANSPOSE", [halves[1], b.constant([0, 2, 1])])
    x = b.operator("BATCH_MATMUL", [halves[0], turned], AdjX=False)
    bounds = [b.constant(values) for values in ([0, 0, 0], [1, 4, 4], [1, 2, 1])]
    rows = [b.tensor(), b.tensor()]
    b.operator("UNPACK", [b.operator("STRIDED_SLICE", [x, *bounds], ShrinkAxisMask=1)], rows, Num=2)
    x = b.operator("PACK", rows[::-1], ValuesCount=2, Axis=1)
    x = b.operator("GATHER", [x, b.constant([3, 0, 1])], Axis=0)
    best = b.operator("ARG_MAX", [x, b.constant(0)], [b.tensor(dtype=np.int32)], OutputType=2)
    return b.save(path, [b.operator("REDUCE_MAX", [x, b.constant([1])], KeepDims=False), best])
