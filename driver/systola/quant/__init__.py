"""Conversions between real values and quantized formats.

The names in `__all__` are public. The modules that they come from are not.
"""

from systola.quant.conversions import (
    from_affine,
    from_fixed_point,
    from_float16,
    normalise,
    to_affine,
    to_fixed_point,
    to_float16,
)

__all__ = [
    "from_affine",
    "from_fixed_point",
    "from_float16",
    "normalise",
    "to_affine",
    "to_fixed_point",
    "to_float16",
]
