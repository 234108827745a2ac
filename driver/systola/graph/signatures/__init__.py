"""What each operator demands of its tensors, and the output shapes that follow."""

from systola.graph.signatures import elementwise, linear, movement  # noqa: F401
from systola.graph.signatures.checks import CODES, axis_of, check_window, output_shapes, require

__all__ = ["CODES", "axis_of", "check_window", "output_shapes", "require"]
