import re

import numpy as np
import pytest

from systola import SystolaError, quant

NAN, INF = float("nan"), float("inf")


def same(actual, expected, dtype):
    np.testing.assert_array_equal(actual, np.array(expected, dtype), strict=True)


def test_normalising_subtracts_each_channels_mean_and_then_multiplies():
    pixels = np.array([[0, 128, 255]], np.uint8)
    same(quant.normalise(pixels, [1, 2, 3], [0.5, 2, -1]), [[-0.5, 252, -252]], np.float32)
    same(quant.normalise([NAN, INF, -3e38], 3e38, 1), [NAN, INF, -INF], np.float32)


def test_affine_codes_round_ties_to_even_before_the_zero_point_is_added():
    same(quant.to_affine([0.25, 0.75, 1.25, -0.25], 0.5, 3, np.uint8), [3, 5, 5, 3], np.uint8)


def test_the_affine_quotient_is_rounded_to_float32_first():
    # The float32 numbers nearest to 0.35 and 0.1 have the quotient 3.49999989, and 3.5 in float32.
    same(quant.to_affine(0.35, 0.1, 0, np.int8), 4, np.int8)


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("uint8", 0, 255), ("int8", -128, 127), ("int16", -32768, 32767)]
)
def test_affine_codes_saturate_and_nan_gives_the_zero_point(dtype, low, high):
    values = [-INF, -1e300, -1e9, NAN, 1e9, 3e38, INF]
    same(quant.to_affine(values, 0.01, 7, dtype), [low] * 3 + [7] + [high] * 3, dtype)


def test_affine_codes_do_not_wrap_when_the_zero_point_is_taken_off():
    same(quant.from_affine(np.array([0, 255], np.uint8), 0.5, 200), [-100, 27.5], np.float32)
    same(quant.from_affine(np.array([-128, 127], np.int8), [1, 2], [127, -128]), [-255, 510], np.float32)


def test_fixed_point_rounds_ties_to_even_and_saturates():
    values = [0.125, 0.375, -0.625, 32, -32.25, NAN, INF, -INF]
    same(quant.to_fixed_point(values, 2, np.int8), [0, 2, -2, 127, -128, 0, 127, -128], np.int8)
    same(quant.to_fixed_point([24, 40, 1e9], -4, np.int16), [2, 2, 32767], np.int16)
    same(quant.from_fixed_point(np.array([-128, 3], np.int8), 7), [-1, 3 / 128], np.float32)
    same(quant.from_fixed_point(np.array([32767], np.int16), -2), [131068], np.float32)


@pytest.mark.parametrize(
    ("value", "bits"),
    [
        (1, 0x3C00),
        (2 - 2**-20, 0x3FFF),
        (-0.3, 0xB4CC),
        (2**-14, 0x0400),
        (0.9999 * 2**-14, 0x0000),
        (-(2**-15), 0x8000),
        (65503, 0x7BFE),
        (65536, 0x7BFF),
        (INF, 0x7BFF),
        (-INF, 0xFBFF),
        (NAN, 0x7E00),
        (-NAN, 0x7E00),
    ],
)
def test_float16_truncates_flushes_and_saturates(value, bits):
    same(quant.to_float16(value).view(np.uint16), bits, np.uint16)


def test_every_normal_float16_survives_the_round_trip_and_the_others_widen_exactly():
    bits = (np.arange(0x0400, 0x7C00) | np.array([[0], [0x8000]])).astype(np.uint16)
    same(quant.to_float16(quant.from_float16(bits.view(np.float16))).view(np.uint16), bits, np.uint16)
    others = np.array([0x0001, 0xFC00, 0x7E00], np.uint16).view(np.float16)
    same(quant.from_float16(others), [2**-24, -INF, NAN], np.float32)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (quant.normalise, ([1, 2], [1, 2, 3], 1), "mean has the shape (3,)"),
        (quant.normalise, ([1, 2], 0, NAN), "scale is nan"),
        (quant.normalise, ("12", 0, 1), "values must be real numbers"),
        (quant.normalise, ([[1], [1, 2]], 0, 1), "values must be real numbers"),
        (quant.to_affine, (1, 0, 0, "int8"), "scale is 0.0"),
        (quant.to_affine, (1, 1, 128, "int8"), "zero_point is 128, but must be from -128 to 127"),
        (quant.to_affine, (1, 1, 0.5, "int8"), "zero_point must be integers"),
        (quant.to_affine, (1, 1, 0, "byte8"), "the codes are 'byte8'"),
        (quant.from_affine, ([1.0], 1, 0), "codes must be integers"),
        (quant.to_fixed_point, (1, 127, "int8"), "from -126 to 126"),
        (quant.to_fixed_point, (1, 0, "uint8"), "the codes are uint8"),
        (quant.from_fixed_point, (np.uint8(1), 0), "the codes are uint8"),
        (quant.from_float16, (np.uint16(1),), "view raw bits as np.float16"),
    ],
)
def test_a_bad_argument_is_named(function, arguments, message):
    with pytest.raises(SystolaError, match=re.escape(message)):
        function(*arguments)
