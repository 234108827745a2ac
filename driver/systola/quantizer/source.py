"""What the quantizer needs of a float model, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from systola.graph.model import Graph
from systola.quant.modes import Mode
from systola.quantizer.deviation import Layer
from systola.quantizer.formats import Format, Step

Tensors = Mapping[str, np.ndarray]

QUANTIZED_ALREADY = (
    "this model is quantized already; run it as it is, or give the float model that it came from"
)


@dataclass(frozen=True)
class Quantized:
    layers: Sequence[Layer]
    graph: Graph
    run: Callable[[Tensors], Tensors]
    """From the float model's inputs to the real value of each layer's tensor, by the float model's names."""
    content: Callable[[], bytes]
    """A file of the float model's kind."""


class Source(Protocol):
    """A float model."""

    suffix: str
    arithmetic: str
    interface: Graph
    """It has the model's inputs and notices, and names its outputs."""
    constants: Tensors
    """Those among the steps' inputs."""

    def steps(self, mode: Mode) -> list[Step]: ...

    def run(self, feeds: Tensors) -> Tensors:
        """The inputs, and every tensor that is computed."""

    def rewrite(self, formats: Mapping[str, Format], mode: Mode, integer_io: bool) -> Quantized: ...
