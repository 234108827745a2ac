import math

import numpy as np
import pytest

from systola.errors import InputError
from systola.quant.arithmetic import Arithmetic
from systola.quant.rounding import Rounding


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(InputError, match="unknown arithmetic 'tflite'; choose one of litert, tflite-micro"):
        Arithmetic.named("tflite")


@pytest.mark.parametrize(
    ("name", "operator", "input_dtype", "bias_dtype", "expected"),
    [
        ("litert", "CONV_2D", np.int8, None, Rounding.DOUBLE),
        ("litert", "CONV_2D", np.int16, np.int32, Rounding.DOUBLE),
        ("litert", "CONV_2D", np.int16, np.int64, Rounding.REDUCED),
        ("litert", "FULLY_CONNECTED", np.uint8, np.int32, Rounding.FLOAT64),
        ("litert", "FULLY_CONNECTED", np.int16, np.int64, Rounding.FLOAT64),
        ("tflite-micro", "FULLY_CONNECTED", np.int8, np.int32, Rounding.DOUBLE),
        ("tflite-micro", "FULLY_CONNECTED", np.int16, np.int64, Rounding.REDUCED),
    ],
)
def test_rounding_depends_on_operator_and_types(name, operator, input_dtype, bias_dtype, expected):
    assert Arithmetic.named(name).rounding(operator, input_dtype, bias_dtype) is expected


@pytest.mark.parametrize(
    ("bounds", "scale", "zero_point", "dtype", "expected"),
    [
        ((-math.inf, math.inf), 0.1, 5, np.int8, (-128, 127)),
        ((0, 6), 0.1, 5, np.int8, (5, 65)),
        ((0, 6), 1e-44, 5, np.uint8, (5, 255)),
        ((-1, 1), 2, 0, np.int8, (-1, 1)),
        # 1 / float32(0.4) is below 2.5, but the division is in float32, which rounds it up to the tie.
        ((-1, 1), float(np.float32(0.4)), 0, np.int8, (-3, 3)),
    ],
)
def test_clamp_range(bounds, scale, zero_point, dtype, expected):
    assert Arithmetic.named("litert").clamp_range(bounds, scale, zero_point, dtype) == expected


def test_scales_whose_multiplier_is_zero_times_infinity_are_refused():
    with pytest.raises(InputError, match="1e-30 of the input and 1e-42 of the output give no multiplier"):
        Arithmetic.named("qnnpack").scales("CONV_2D", 1e-30, (1e-30,), 1e-42)
