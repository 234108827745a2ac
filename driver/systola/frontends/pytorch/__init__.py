"""Reads PyTorch modules by running them once. Only `tracing` and `arguments` need torch."""

from systola.frontends.pytorch import elementwise, movement, products  # noqa: F401
from systola.frontends.pytorch.calls import CONVERTERS

__all__ = ["CONVERTERS"]
