"""Arithmetic on float32 and on integers that are not codes.

Sums run in the order of LiteRT's reference kernels, which makes them equal to those and the same on any CPU.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from systola.errors import InputError
from systola.golden.kernel import Call, plain_kernel
from systola.golden.windows import image_taps
from systola.graph import curves
from systola.graph import operators as ops

_exp = curves.in_float64(np.exp)


def _floor_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if not b.all():
        raise InputError("a divisor is 0")
    return np.floor(a.astype(np.float64) / b) if a.dtype.kind == "f" else a // b


def _total(values: np.ndarray) -> np.ndarray:
    """Along the last axis, from first to last."""
    return np.cumsum(values, -1)[..., -1:]


def _softmax(operator: ops.Softmax, x: np.ndarray) -> np.ndarray:
    terms = _exp((x - x.max(-1, keepdims=True)) * operator.beta)
    return terms / _total(terms)


def _logistic(operator: ops.Logistic, x: np.ndarray) -> np.ndarray:
    """Below -9, LiteRT takes the exponential itself."""
    return np.where(x < -9, _exp(x), 1 / (1 + _exp(-x)))


def _mean(operator: ops.Mean, x: np.ndarray) -> np.ndarray:
    count = math.prod(x.shape[axis] for axis in operator.axes)
    rows = np.moveaxis(x, operator.axes, range(-len(operator.axes), 0)).reshape(-1, count)
    return _total(rows) / count


_FUNCTIONS: dict[type[ops.Operator], Callable[..., np.ndarray]] = {
    ops.Add: lambda _, a, b: a + b,
    ops.Curve: lambda operator, x: curves.evaluate(operator.function, operator.parameters, x),
    ops.Dequantize: lambda _, x: x,
    ops.Div: lambda _, a, b: a / b,
    ops.FloorDiv: lambda _, a, b: _floor_divide(a, b),
    ops.HardSwish: lambda _, x: x * np.clip(x + 3, 0, 6) / 6,
    ops.LeakyRelu: lambda operator, x: np.where(x > 0, x, x * operator.alpha),
    ops.Logistic: _logistic,
    ops.Mean: _mean,
    ops.Mul: lambda _, a, b: a * b,
    ops.Relu: lambda _, x: x,
    ops.Softmax: _softmax,
    ops.Sqrt: lambda _, x: np.sqrt(x),
    ops.Sub: lambda _, a, b: a - b,
    ops.Tanh: lambda _, x: curves.in_float64(np.tanh)(x),
}


def _apply(operator: Any, call: Call) -> list[np.ndarray]:
    result = _FUNCTIONS[type(operator)](operator, *call.values)
    return [call.clamp(result, getattr(operator, "activation", ops.Activation.NONE))]


for _operator in _FUNCTIONS:
    plain_kernel.register(_operator, _apply)


@plain_kernel.register
def _average_pool(operator: ops.AveragePool2D, call: Call) -> list[np.ndarray]:
    image, shape = call.values[0], call.output.shape
    sums, counts = np.zeros(shape, image.dtype), np.zeros((1, *shape[1:3], 1), image.dtype)
    for _, outputs, inputs in image_taps(operator.window, image.shape, shape):
        sums[outputs] += image[inputs]
        counts[outputs] += 1
    return [call.clamp(sums / counts, operator.activation)]
