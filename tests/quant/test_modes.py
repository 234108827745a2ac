import itertools
import re

import numpy as np
import pytest

from systola import Device, SystolaError, ops
from systola.quant import Mode, from_affine, quantize_weights

WEIGHTS = np.array([[-1.27, 0.5, 0.014, 1], [0, 0.254, 0.1, 2.54]])


def lists(arrays):
    codes, scales, zero_points = arrays
    return codes.tolist(), pytest.approx(scales.tolist()), zero_points.tolist()


def test_symmetric_weights_reach_127_in_each_channel_or_in_the_tensor():
    assert lists(quantize_weights(WEIGHTS)) == ([[-127, 50, 1, 100], [0, 13, 5, 127]], [0.01, 0.02], [0, 0])
    whole = quantize_weights(WEIGHTS * [[0.99], [1]], Mode.PER_TENSOR | Mode.SYMMETRIC)
    assert lists(whole) == ([[-63, 25, 1, 50], [0, 13, 5, 127]], [0.02], [0])


def test_asymmetric_weights_use_all_codes_and_represent_zero():
    weights = [[-0.55, 0, 2], [1, 2, 5.1]]
    expected = [[-128, -73, 127], [-78, -28, 127]], [0.01, 0.02], [-73, -128]
    assert lists(quantize_weights(weights, Mode.ASYMMETRIC)) == expected


def test_at_least_minus_127_leaves_out_the_lowest_code():
    mode = Mode.ASYMMETRIC | Mode.AT_LEAST_MINUS_127
    assert lists(quantize_weights([[-0.54, 0, 2]], mode)) == ([[-127, -73, 127]], [0.01], [-73])


def test_dither_carries_the_error_along_each_channel_alone():
    weights = np.array([[127, 0.4, 0.4, 0.4, 0.4, 0.4, 0.4]] * 2)
    assert quantize_weights(weights)[0].tolist() == [[127, 0, 0, 0, 0, 0, 0]] * 2
    assert quantize_weights(weights.T, Mode.DITHER, -1)[0].T.tolist() == [[127, 0, 1, 0, 1, 0, 0]] * 2


def test_pairwise_takes_its_scale_from_the_largest_pair():
    assert lists(quantize_weights([[3, -1, 3, 0, -2]], Mode.PAIRWISE)) == (
        [[96, -32, 96, 0, -64]],
        [1 / 32],
        [0],
    )


def test_dither_does_not_push_a_pair_beyond_its_bound():
    codes, *_ = quantize_weights([[0, 0.5, 64, 64, 0.9, 0.6, 63.5, 64.5]], Mode.PAIRWISE | Mode.DITHER)
    assert np.abs(codes.astype(int)).reshape(-1, 2).sum(1).max() == 128


def modes():
    for flags in itertools.product(
        [Mode.PER_TENSOR, Mode.PER_CHANNEL],
        [Mode.SYMMETRIC, Mode.ASYMMETRIC, Mode.PAIRWISE],
        [Mode(0), Mode.DITHER],
        [Mode(0), Mode.AT_LEAST_MINUS_127],
    ):
        yield Mode(sum(flag.value for flag in flags))


@pytest.mark.parametrize("mode", list(modes()), ids=lambda mode: mode.name)
def test_every_mode_keeps_its_bounds(mode):
    rng = np.random.default_rng(0)
    weights = rng.uniform(-1, 1.5, (3, 6, 40)) * rng.uniform(0.1, 1, 40)
    weights[..., 0] = 0
    codes, scales, zero_points = quantize_weights(weights, mode, 2)
    assert (codes.dtype, len(scales)) == (np.int8, 1 if Mode.PER_TENSOR in mode else 40)
    errors = ((from_affine(codes, scales, zero_points) - weights) / scales).reshape(-1, 40)
    assert np.abs(errors).max() < (1.51 if Mode.DITHER in mode else 0.501)
    if Mode.DITHER in mode:
        assert np.abs(errors.sum(0)).max() < 1.01
    assert codes.min() >= (-128 if Mode.ASYMMETRIC in mode and Mode.AT_LEAST_MINUS_127 not in mode else -127)
    assert zero_points.any() == (Mode.ASYMMETRIC in mode)
    if Mode.PAIRWISE in mode:
        assert np.abs(codes.astype(int)).reshape(-1, 2, 40).sum(1).max() == 128


def test_none_leaves_the_weights_in_float32():
    codes, scales, zero_points = quantize_weights(WEIGHTS, Mode.NONE)
    np.testing.assert_array_equal((codes - zero_points) * scales, WEIGHTS.astype(np.float32))


def test_the_result_is_what_an_operator_takes():
    weights = ops.Quantized(*quantize_weights(WEIGHTS, Mode.ASYMMETRIC))
    with Device.open("golden") as device:
        layer = ops.Linear(weights, output=ops.Format(np.int8, 0.1), device=device)
        result = layer(ops.Quantized(np.array([[1, 2, 3, 4]], np.int8), 1.0))
    assert result.codes.tolist() == [[38, 110]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((WEIGHTS, Mode.PER_TENSOR | Mode.PER_CHANNEL), "per-tensor and per-channel contradict"),
        ((WEIGHTS, Mode.SYMMETRIC | Mode.ASYMMETRIC | Mode.DITHER), "symmetric and asymmetric contradict"),
        ((WEIGHTS, Mode.ASYMMETRIC | Mode.PAIRWISE), "asymmetric and pairwise contradict"),
        ((WEIGHTS, Mode.NONE | Mode.AT_LEAST_MINUS_127), "none and at-least-minus-127 contradict"),
        ((WEIGHTS, "dither"), "Mode's flags, not 'dither'"),
        ((WEIGHTS, Mode.DITHER, 2), "no output channels along axis 2"),
        (([[]],), "shape (1, 0)"),
        (([[1, np.inf]],), "a weight is inf"),
    ],
)
def test_bad_flags_and_weights_are_refused(arguments, message):
    with pytest.raises(SystolaError, match=re.escape(message)):
        quantize_weights(*arguments)
