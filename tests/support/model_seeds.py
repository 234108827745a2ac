"""Small sound models for the fuzzers to damage. Together they hold every operator that is read."""

import numpy as np

from support.file_builder import FileBuilder
from support.onnx_builder import OnnxBuilder

_STRIDES = {"StrideH": 2, "StrideW": 1}
_POOL = {"FilterHeight": 2, "FilterWidth": 3, **_STRIDES}
_MICROSOFT = "com.microsoft"


def _weighted(b, kind, x, shape, axis=0, dynamic=False, **options):
    dtype = {"uint8": np.uint8, "float32": np.int8 if dynamic else np.float32}.get(b.dtype.name, np.int8)
    count = shape[axis] if dtype == np.int8 else 1
    scales = {"scales": (0.02, 0.03, 0.04, 0.05)[:count], "zero_points": (0,) * count, "axis": axis}
    weights = b.constant(np.arange(np.prod(shape)).reshape(shape) % 7, dtype, **scales)
    bias_type = {"int16": np.int64, "float32": np.float32}.get(b.dtype.name, np.int32)
    operands = [b.constant([1, 8, 6, 2]), weights, x] if kind == "TRANSPOSE_CONV" else [x, weights]
    return b.operator(kind, [*operands, b.constant(range(shape[axis]), bias_type)], **options)


def _probabilities(b):
    scale, zero_point = {"int16": (2.0**-15, 0), "int8": (1 / 256, -128)}.get(b.dtype.name, (1 / 256, 0))
    return [b.tensor(scale=scale, zero_point=zero_point)]


def _dilated(b, x):
    block, margins = b.constant([2, 2]), b.constant([[1, 1], [0, 2]])
    blocks = b.operator("SPACE_TO_BATCH_ND", [x, block, margins])
    inner = _weighted(b, "CONV_2D", blocks, (2, 2, 2, 2), StrideH=1, StrideW=1)
    b.operator("BATCH_TO_SPACE_ND", [inner, block, margins])


def _shape_arithmetic(b, x):
    def integers(kind, *inputs, **options):
        return b.operator(kind, inputs, [b.tensor(dtype=np.int32)], **options)

    bounds = map(b.constant, ([0], [1], [1]))
    batch = integers("STRIDED_SLICE", integers("SHAPE", x), *bounds, ShrinkAxisMask=1)
    rows = integers("SUB", integers("ADD", integers("MUL", batch, b.constant(4)), batch), batch)
    front = integers("CAST", integers("PACK", batch, rows, ValuesCount=2))
    b.operator("RESHAPE", [x, integers("CONCATENATION", front, b.constant([-1]), Axis=0)])


def _pruned(b, x):
    """Tensor 1 is for the caller to store sparsely."""
    stored, dense = b.constant(np.ones((3, 8)), np.int8, zero_point=0), b.tensor((3, 8), zero_point=0)
    b.operator("FULLY_CONNECTED", [x, b.operator("DENSIFY", [stored], [dense])])


def _two(b):
    return [b.tensor(), b.tensor()]


def _one(kind, *constants, **options):
    return lambda b, x: b.operator(kind, [x, *map(b.constant, constants)], **options)


def _binary(kind):
    return lambda b, x: b.operator(kind, [x, b.constant([2, 5], b.dtype)])


_ANY_TYPE = [
    lambda b, x: _weighted(b, "CONV_2D", x, (4, 3, 2, 2), FusedActivationFunction=3, **_STRIDES),
    lambda b, x: _weighted(b, "CONV_2D", x, (4, 2, 2, 1), DilationHFactor=2, Padding=1, **_STRIDES),
    lambda b, x: _weighted(b, "DEPTHWISE_CONV_2D", x, (1, 3, 3, 4), 3, DepthMultiplier=2, **_STRIDES),
    lambda b, x: _weighted(b, "TRANSPOSE_CONV", x, (2, 3, 2, 2), **_STRIDES),
    lambda b, x: _weighted(b, "FULLY_CONNECTED", x, (3, 2), KeepNumDims=True),
    lambda b, x: _weighted(b, "FULLY_CONNECTED", _one("TRANSPOSE", [0, 3, 1, 2])(b, x), (3, 48)),
    lambda b, x: _weighted(
        b, "CONV_2D", _one("PAD", [0, 0, 1, 1, 2, 0, 0, 0])(b, x), (2, 3, 3, 2), **_STRIDES
    ),
    lambda b, x: b.operator("BATCH_MATMUL", [x, x], AdjY=True),
    lambda b, x: b.operator("SOFTMAX", [x], _probabilities(b), Beta=1.0),
    lambda b, x: b.operator("CONCATENATION", [x, x], Axis=-1),
    lambda b, x: b.operator("PACK", [x, x], ValuesCount=2, Axis=1),
    lambda b, x: b.operator("UNPACK", [x], _two(b), Num=2, Axis=3),
    lambda b, x: b.operator("SPLIT", [b.constant(2), x], _two(b), NumSplits=2),
    lambda b, x: b.operator("SPLIT_V", [x, b.constant([1, -1]), b.constant(1)], _two(b), NumSplits=2),
    lambda b, x: b.operator("PADV2", [x, b.constant([0, 1] * 4), b.constant([7], b.dtype)]),
    lambda b, x: b.operator("ARG_MAX", [x, b.constant(2)], [b.tensor(dtype=np.int32)], OutputType=2),
    lambda b, x: b.operator("CAST", [x], [b.tensor(dtype=np.int32)]),
    lambda b, x: b.operator("ADD", [x, _one("RELU")(b, x)], FusedActivationFunction=1, PotScaleInt16=False),
    *map(_binary, ("SUB", "MUL")),
    *(_one(kind, **_POOL) for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D")),
    *(_one(kind, [1, 2], KeepDims=True) for kind in ("MEAN", "REDUCE_MAX")),
    *(_one(kind, [7, 3], AlignCorners=True) for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")),
    *map(_one, ("RELU6", "RELU_N1_TO_1")),
    _one("LEAKY_RELU", Alpha=0.2),
    _one("RESHAPE", NewShape=(-1, 6)),
    _one("SQUEEZE", SqueezeDims=(0,)),
    _one("EXPAND_DIMS", -1),
    _one("SLICE", [0, 1, 2, 0], [1, 2, -1, 2]),
    _one("STRIDED_SLICE", [0, 3, 1], [1, 0, 5], [1, -1, 2], EndMask=2),
    _one("GATHER", [2, 0], Axis=1),
    _one("GATHER_ND", [[0, 1], [0, 3]]),
    _one("SPACE_TO_BATCH_ND", [2, 3], [[0, 2], [3, 0]]),
    _dilated,
    _shape_arithmetic,
]
_CURVES = [_one("TANH"), _one("HARD_SWISH"), lambda b, x: b.operator("LOGISTIC", [x], _probabilities(b))]
_CONVERSIONS = [
    lambda b, x: b.operator("QUANTIZE", [x], [b.tensor(scale=0.3, dtype=np.int8)]),
    lambda b, x: b.operator("DEQUANTIZE", [x], [b.tensor(dtype=np.float32)]),
]
_FLOATS = [
    *map(_binary, ("DIV", "FLOOR_DIV")),
    lambda b, x: b.operator("SQRT", [b.operator("MUL", [x, x])]),
    lambda b, x: b.operator("ADD", [x, b.operator("DEQUANTIZE", [b.constant([1, 2], np.float16)])]),
]
_DYNAMIC = [
    lambda b, x: _weighted(b, "CONV_2D", x, (4, 3, 2, 2), dynamic=True, **_STRIDES),
    lambda b, x: _weighted(b, "DEPTHWISE_CONV_2D", x, (1, 3, 3, 2), 3, dynamic=True, **_STRIDES),
    lambda b, x: _weighted(b, "FULLY_CONNECTED", x, (3, 8), dynamic=True),
]


def _file(build, dtype, path, ends_in_codes=False):
    b = FileBuilder(dtype)
    x = b.input((1, 4, 6, 2), signature=(-1, 4, 6, 2))
    build(b, x)
    if ends_in_codes:
        _CONVERSIONS[0](b, x)
    return b.save(path, input_aliases={"image": x}).read_bytes()


def float_tflite(path):
    """`path` is for scratch."""
    return [_file(build, np.float32, path) for build in _ANY_TYPE + _CURVES + _FLOATS]


def quantized_tflite(path):
    """The first has weights for the caller to store sparsely."""
    return [
        _file(_pruned, np.int8, path),
        *(_file(build, t, path) for t in (np.int8, np.uint8) for build in _ANY_TYPE + _CURVES + _CONVERSIONS),
        *(_file(build, np.int16, path) for build in _ANY_TYPE + _CONVERSIONS),
        *(_file(build, np.float32, path, True) for build in _ANY_TYPE + _CURVES + _FLOATS + _DYNAMIC),
    ]


def _node(kind, *constants, **attributes):
    return lambda b, x, _: getattr(b, kind)(x, *constants, **attributes)


def _folded(b, x, _):
    two = b.Constant(value_ints=[2])
    lengths = b.Cast(b.Abs(b.Neg(b.Sqrt(b.Pow(b.Cast(b.Shape(x), to=1), 2.0)))), to=7)
    front, _ = b.Split(b.Where(b.Not(b.Less(lengths, two)), lengths, b.Tile([1], [4])), [2, 2], outputs=2)
    whole = b.Floor(b.Ceil(b.Round(b.Reciprocal(b.Range(1.0, 5.0, 1.0)))))
    tests = b.Or(b.And(b.Equal(lengths, two), b.Greater(lengths, two)), b.Equal(b.Mod(lengths, two), two))
    rest = b.Div(b.Unsqueeze(b.Size(x), [0]), b.ReduceProd(b.Max(front, b.Min(front, two))))
    filled = b.Add(b.ConstantOfShape([24]), b.Gather(b.Add(whole, b.Cast(tests, to=1)), [1]))
    return b.Add(b.Reshape(x, b.Concat(front, rest, axis=0)), filled)


_WINDOW = {"kernel_shape": [2, 3], "strides": [2, 1], "pads": [1, 0, 0, 1]}
_TWICE = np.float32([1, 1, 2, 1.5])
_FUNCTIONS = "Abs Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Neg Relu Sigmoid Softplus Tanh"

_NODES = [
    lambda b, x, w: b.Conv(x, w(4, 2, 2, 3), b.weights(4), dilations=[1, 2], **_WINDOW),
    lambda b, x, w: b.Relu(b.Conv(b.Pad(x, [0, 0, 1, 1] * 2), w(2, 1, 3, 3), group=2, auto_pad="SAME_LOWER")),
    lambda b, x, w: b.Conv(b.Reshape(x, [0, 0, -1]), b.weights(3, 2, 5)),
    lambda b, x, w: b.ConvTranspose(x, w(2, 2, 2, 3), b.weights(2), output_padding=[1, 0], **_WINDOW),
    lambda b, x, w: b.ConvTranspose(x, w(2, 1, 2, 2), group=2, strides=[2, 2], output_shape=[8, 12]),
    lambda b, x, w: b.Gemm(b.Flatten(x), w(3, 48), b.weights(3), transB=1),
    lambda b, x, w: b.Gemm(b.Flatten(x, axis=3), w(8, 3), b.weights(6, 3), transA=1, alpha=0.5, beta=2.0),
    lambda b, x, w: b.MatMul(x, w(6, 3)),
    lambda b, x, w: b.MatMul(x, b.Transpose(x, perm=[0, 1, 3, 2])),
    *(lambda b, x, w, k=k: getattr(b, k)(x, w(2, 1, 6)) for k in ("Add", "Sub", "Mul", "PRelu")),
    lambda b, x, w: b.BatchNormalization(b.Conv(x, w(2, 2, 1, 1)), *[np.float32([1, 2])] * 4, epsilon=0.1),
    lambda b, x, w: b.Concat(*b.Split(x, [2, 4], axis=3, outputs=2)[::-1], axis=-1),
    lambda b, x, w: b.Squeeze(b.Unsqueeze(b.Dropout(b.Identity(x)), [-1]), [0]),
    lambda b, x, w: b.Reciprocal(b.Sqrt(b.Exp(b.Log(b.Add(b.Pow(x, 2.0), 1.0))))),
    lambda b, x, w: b.Cast(b.ArgMax(x, axis=2, keepdims=0), to=1),
    lambda b, x, w: b.DepthToSpace(b.SpaceToDepth(x, blocksize=2), blocksize=2, mode="CRD"),
    lambda b, x, w: b.Expand(b.GlobalMaxPool(x), [2, 1, 3, 2]),
    *map(_node, [*_FUNCTIONS.split(), "GlobalAveragePool"]),
    *(_node(kind, axis=1) for kind in ("Softmax", "LogSoftmax")),
    *(_node(kind, [2, 3], keepdims=0) for kind in ("ReduceMean", "ReduceMax")),
    *(_node("Pad", [0, 0, 1, 2, 0, 0, 2, 1], mode=mode) for mode in ("constant", "reflect", "edge")),
    _node("BatchNormalization", *[np.float32([1, 2])] * 4),
    _node("LayerNormalization", *[np.arange(6, dtype=np.float32)] * 2, axis=-1),
    _node("Div", 3.0),
    _node("Clip", -0.5, 0.25),
    _node("MaxPool", ceil_mode=1, **_WINDOW),
    _node("AveragePool", count_include_pad=1, **_WINDOW),
    _node("Slice", [1, -1], [9, -9], [2, 3], [2, -1]),
    _node("Gather", [3, 0, 1], axis=2),
    _node("Resize", "", _TWICE, nearest_mode="floor"),
    _node("Resize", "", "", [1, 2, 7, 9], mode="linear", coordinate_transformation_mode="align_corners"),
    _folded,
]
_EARLY_NODES = [
    _node("Upsample", np.float32([1, 1, 2, 2])),
    _node("Clip", min=-0.5, max=1.0),
    _node("Pad", pads=[0, 0, 1, 0, 0, 0, 0, 2], value=1.0),
    _node("Slice", starts=[1], ends=[3], axes=[2]),
    _node("Softmax", axis=2),
    _node("ReduceMean", axes=[1]),
    lambda b, x, w: b.Gemm(b.Flatten(b.Conv(x, w(2, 2, 3, 3))), w(16, 3), b.weights(3)),
]


def _qlinear_models():
    own, signed = (0.1, np.uint8(120)), (0.02, np.int8(0))
    by_channel, bias = (np.float32([0.02, 0.03]), np.int8([0, 0])), np.int32([5, -9])
    for build in (
        lambda b, x: b.QLinearConv(x, *own, np.ones((2, 2, 2, 3), np.int8), *by_channel, *own, bias),
        lambda b, x: b.QLinearMatMul(x, *own, np.ones((6, 2), np.int8), *signed, *own),
        lambda b, x: b.QGemm(b.Flatten(x), *own, np.ones((48, 2), np.int8), *by_channel, bias, *own),
        lambda b, x: b.QGemm(b.Flatten(x), *own, np.ones((48, 2), np.int8), *signed, bias, alpha=0.5),
        *(lambda b, x, k=k: getattr(b, k)(x, *own, x, *own, *own) for k in ("QLinearAdd", "QLinearMul")),
        lambda b, x: b.QLinearConcat(*own, x, *own, x, 0.3, np.uint8(9), axis=1),
        lambda b, x: b.QLinearAveragePool(x, *own, *own, channels_last=1, **_WINDOW),
        lambda b, x: b.QLinearGlobalAveragePool(x, *own, *own),
        lambda b, x: b.QLinearSigmoid(b.QLinearLeakyRelu(x, *own, *own, alpha=0.1), *own, *own),
        lambda b, x: b.QLinearSoftmax(x, *own, *own, axis=1, opset=13),
        lambda b, x: b.DequantizeLinear(b.Clip(x, np.uint8(3), np.uint8(200)), *own),
    ):
        b = OnnxBuilder()
        model = b.model(build(b, b.input([1, 2, 4, 6], np.uint8)))
        for node in model.graph.node:
            node.domain = _MICROSOFT if node.op_type.startswith("Q") else ""
        yield model


def _onnx_model(build, opset, zero_point):
    b = OnnxBuilder(opset=opset)

    def rounded(x, scale=0.05, zero=zero_point):
        return x if zero_point is None else b.through(x, scale, zero)

    x = rounded(b.input(["batch", 2, 4, 6]))
    return b.model(rounded(build(b, x, lambda *shape: rounded(b.weights(*shape), 0.01, np.int8(0)))))


def float_onnx(zero_point=None):
    return [
        *(_onnx_model(build, 20, zero_point) for build in _NODES),
        *(_onnx_model(build, 9, zero_point) for build in _EARLY_NODES),
    ]


def quantized_onnx():
    return [*float_onnx(np.int8(3)), *float_onnx(np.uint8(120)), *_qlinear_models()]
