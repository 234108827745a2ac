"""Transposed convolutions, matrix products, int16 and dynamic quantization, against the frameworks."""

import itertools

import numpy as np
import pytest

from support.corpus import corpus_path
from support.oracles import assert_golden_equals_framework
from support.tflite_builder import FileBuilder, GraphBuilder, random_codes, random_feeds, save_tflite
from systola.frontends import read_model
from systola.golden import run_graph
from systola.quant.arithmetic import Arithmetic

INT16_MODELS = [
    *("add0", "conv0", "conv2", "conv4", "conv14", "leaky_relu0", "leaky_relu22", "pad0", "quantize0"),
    *("quantize1", "strided_slice0", "sub0", "transpose_conv0", "transpose_conv1", "transpose_conv3"),
]


def compare(path, arithmetic="litert"):
    return assert_golden_equals_framework(path, arithmetic, [random_feeds(read_model(path))])[0]


def assert_bit_exact(path, samples):
    graph = read_model(path)
    for sample, tensors in zip(samples, assert_golden_equals_framework(path, "litert", samples), strict=True):
        values = run_graph(graph, sample, Arithmetic.named("litert"))
        for name in graph.outputs:
            np.testing.assert_array_equal(values[name], tensors[name], err_msg=name)


@pytest.mark.parametrize(
    ("arithmetic", "dtype"),
    [("litert", np.int8), ("litert", np.uint8), ("litert", np.int16), ("tflite-micro", np.int8)],
)
def test_transposed_convolutions_of_random_geometry(arithmetic, dtype, tmp_path):
    builder = GraphBuilder(1, dtype)
    rng = builder.rng
    for case in range(40):
        builder.input((2, *rng.integers(1, 7, 3).tolist())).transpose_conv(
            5,
            rng.integers(1, 6, 2),
            stride=rng.integers(1, 4, 2),
            padding=["same", "valid"][case % 2],
            activation=rng.choice(["none", "relu", "relu6"]),
            **({"bias": None} if case % 3 == 0 else {}),
        )
    compare(save_tflite(builder.build(), tmp_path / "model.tflite"), arithmetic)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_matrix_products_with_each_adjoint_and_broadcast(dtype, tmp_path):
    builder = GraphBuilder(2, dtype)
    batches = [((), ()), ((3,), (3,)), ((2, 1), (3,)), ((), (2, 2))]
    for (left, right), adjoint_a, adjoint_b in itertools.product(batches, (False, True), (False, True)):
        shape = (*right, *((41, 9) if adjoint_b else (9, 41)))
        constant = builder.constant(random_codes(builder.rng, shape, dtype))
        for other in (constant, builder.input(shape).last):
            builder.input((*left, *((9, 60) if adjoint_a else (60, 9))))
            builder.batch_matmul(other, adjoint_a=adjoint_a, adjoint_b=adjoint_b)
    compare(save_tflite(builder.build(), tmp_path / "model.tflite"))


@pytest.mark.parametrize("arithmetic", ["litert", "tflite-micro"])
def test_int16_operators(arithmetic, tmp_path):
    builder = GraphBuilder(3, np.int16)
    for case in range(8):
        image = builder.input((2, 9, 8, 6)).last
        bias = {"bias_dtype": np.int32} if case % 2 else {}
        other = builder.conv(6, 3, activation="relu6", **bias).depthwise(3).last
        builder.dense(7, keep_dims=True, **bias)
        builder.dense(7, keep_dims=True, bias=None, source=image)
        for method in (builder.add, builder.sub, builder.mul):
            method(other, source=image)
        builder.max_pool(3, padding="same").average_pool(2, stride=1, padding="same")
        builder.mean(source=image)
        builder.input((30, [2, 12, 300, 50][case % 4]), 2 ** builder.rng.uniform(-16, -10)).softmax(
            [1, 0.7][case // 4]
        )
    compare(save_tflite(builder.build(), tmp_path / "model.tflite"), arithmetic)


@pytest.mark.parametrize("name", INT16_MODELS)
def test_int16_models_give_their_published_outputs(name):
    graph = read_model(corpus_path(f"int16_ops/{name}.tflite"))

    def published(role, tensor):
        rows = np.loadtxt(
            corpus_path(f"int16_ops/{name}_{role}_{tensor.dtype}.csv"), tensor.dtype, delimiter=","
        )
        return rows.reshape(tensor.shape)

    feeds = {n: published(f"input{index}", graph.tensors[n]) for index, n in enumerate(graph.inputs)}
    (output,) = graph.outputs
    for arithmetic in ("litert", "tflite-micro"):
        result = run_graph(graph, feeds, Arithmetic.named(arithmetic))[output]
        np.testing.assert_array_equal(result, published("golden", graph.tensors[output]))


@pytest.mark.parametrize("model", ["arm_dscnn_int16", "mlperf_dscnn_dynrange", "mnist_pruned_dynrange"])
def test_public_model_matches_in_every_tensor(model):
    compare(corpus_path(f"models/{model}.tflite"))


def test_dynamic_quantization_is_bit_exact_with_padding_and_batches(tmp_path):
    builder, rng = FileBuilder(np.float32), np.random.default_rng(4)
    x = builder.input((4, 7, 6, 4))

    def operands(shape, axis, count):
        scales = tuple(rng.uniform(0.001, 0.01, count))
        codes = rng.integers(-127, 128, shape)
        weights = builder.constant(codes, np.int8, scales=scales, zero_points=(0,) * count, axis=axis)
        return [x, weights, builder.constant(rng.normal(0, 3, shape[axis]), np.float32)]

    for padding, stride, activation in [(0, 1, 0), (0, 2, 1), (1, 1, 3)]:
        window = {"Padding": padding, "StrideH": stride, "StrideW": 1, "FusedActivationFunction": activation}
        for count, asymmetric in itertools.product((1, 8), (False, True)):
            builder.operator(
                "FULLY_CONNECTED", operands((8, 24), 0, count), AsymmetricQuantizeInputs=asymmetric
            )
        for count in (1, 8):
            builder.operator("CONV_2D", operands((8, 3, 2, 4), 0, count), **window)
        builder.operator("DEPTHWISE_CONV_2D", operands((1, 3, 3, 8), 3, 8), DepthMultiplier=2, **window)
    path = builder.save(tmp_path / "model.tflite")
    image = rng.normal(1, 2, (4, 7, 6, 4)).astype(np.float32)
    image[1], image[2], image[3] = np.abs(image[1]), -np.abs(image[2]), 0
    assert_bit_exact(path, [{"t0": image}])
    graph = read_model(path)
    assert [(node.name, graph.macs(node)) for node in graph.nodes[:3]] == [
        ("fully_connected_0/quantize", 0),
        ("fully_connected_0", 28 * 24 * 8),
        ("fully_connected_0/rescale", 0),
    ]


def test_float_products_are_bit_exact(tmp_path):
    builder, rng = FileBuilder(np.float32), np.random.default_rng(5)
    x = builder.operator("DEQUANTIZE", [builder.input((2, 5, 5, 4), 0.37, dtype=np.int8)])

    def real(*shape):
        return builder.constant(rng.normal(0, 1, shape), np.float32)

    half = builder.operator("DEQUANTIZE", [builder.constant(rng.normal(0, 1, (6, 3, 3, 2)), np.float16)])
    strides = {"StrideH": 2, "StrideW": 1}
    builder.operator("CONV_2D", [x, half, real(6)], FusedActivationFunction=1, **strides)
    builder.operator("DEPTHWISE_CONV_2D", [x, real(1, 3, 3, 8), real(8)], DepthMultiplier=2, **strides)
    builder.operator(
        "TRANSPOSE_CONV", [builder.constant([2, 10, 5, 3]), real(3, 3, 3, 4), x, real(3)], **strides
    )
    builder.operator("FULLY_CONNECTED", [x, real(3, 100), real(3)])
    builder.operator("BATCH_MATMUL", [x, x], AdjY=True)
    path = builder.save(tmp_path / "model.tflite")
    assert_bit_exact(path, [random_feeds(read_model(path))])
