"""What a converter is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tflite

from systola.errors import InputError
from systola.frontends.tflite.container import names_of
from systola.graph import limits
from systola.graph import operators as ops
from systola.graph.model import Tensor
from systola.graph.operators import Shape
from systola.graph.signatures import check_window, require
from systola.graph.signatures.checks import check_rank

_MOST_AXES = 4 * limits.RANK
"""In a list of axes, where some may repeat."""
_ACTIVATIONS = names_of(tflite.ActivationFunctionType)


@dataclass(frozen=True)
class Site:
    """An operator as the file has it."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    options: Mapping[str, Any]

    @property
    def shape(self) -> Shape:
        return self.inputs[0].shape

    def option(self, name: str) -> Any:
        """An operator without its table has 0 for each option, as in LiteRT."""
        return self.options.get(name, 0)

    def pair(self, pattern: str, vertical: str = "H", horizontal: str = "W") -> tuple[int, int]:
        return self.option(pattern.format(vertical)), self.option(pattern.format(horizontal))

    def integers(self, index: int, count: int | None = None) -> tuple[int, ...]:
        """An operand that becomes an attribute."""
        tensor = self.inputs[index]
        if tensor.data is None or tensor.dtype.name not in ("int32", "int64"):
            raise InputError(f"tensor {tensor.name!r} must hold constant integers; export with fixed shapes")
        require(count in (None, tensor.size), f"tensor {tensor.name!r} has {tensor.size} values, not {count}")
        require(
            count or tensor.size <= _MOST_AXES, f"tensor {tensor.name!r} has too many values for its axes"
        )
        return tuple(tensor.data.ravel().tolist())

    def activation(self) -> ops.Activation:
        number = self.option("FusedActivationFunction")
        name, known = _ACTIVATIONS.get(number, str(number)), ops.Activation.__members__
        require(name in known, f"fused activation {name} is none of {', '.join(known)}")
        return known[name]


@dataclass(frozen=True)
class Dynamic:
    """How a float32 input is quantized on each run: the arguments of `graph.dynamic.expand`."""

    form: ops.DynamicForm
    parts: int
    joins_scales: bool = True


@dataclass(frozen=True)
class Converted:
    operator: ops.Operator
    inputs: Sequence[Tensor]
    shape: Shape | None = None
    """The output's, where the operator's attributes leave it open."""
    dynamic: Dynamic | None = None
    fixed: Mapping[str, Shape] = field(default_factory=dict)
    """Operands that are not constants, each with the value that was assumed for it."""


def plain_window(site: Site, size: Sequence[int], dilation: tuple[int, int]) -> ops.Window:
    window = ops.Window((size[0], size[1]), site.pair("Stride{}"), dilation)
    check_window(window)
    return window


def is_same(site: Site) -> bool:
    padding = site.option("Padding")
    require(padding in (tflite.Padding.SAME, tflite.Padding.VALID), f"padding {padding} is not SAME or VALID")
    return padding == tflite.Padding.SAME


def window_of(
    site: Site, size: Sequence[int], dilation: tuple[int, int], channels: int
) -> tuple[ops.Window, Shape]:
    batch, *image, _ = check_rank(site.inputs[0], 4)
    window, output = plain_window(site, size, dilation).placed(image, is_same(site))
    require(min(output) > 0, f"a window spanning {window.extent} does not fit an image of {tuple(image)}")
    return window, (batch, *output, channels)


@dataclass(frozen=True)
class Converter:
    table: str
    input_counts: tuple[int, ...]
    """Empty for any number but 0."""
    convert: Callable[[Site], Converted]
