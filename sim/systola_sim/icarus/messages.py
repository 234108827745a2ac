"""What passes between `IcarusBus` and the bench in the simulator's process.

The bus sends a `Setup`, and then calls, each the name of a method of the bench with its arguments. The bench
sends a `Message` with arguments, any number of times until `DONE`.
"""

import enum
from dataclasses import dataclass

DESCRIPTOR = "SYSTOLA_BENCH_DESCRIPTOR"
"""The environment variable with the bench's end of the pipe."""


@dataclass(frozen=True)
class Setup:
    has_master: bool
    reset_cycles: int
    access_cycles: int


class Message(enum.Enum):
    LOAD = enum.auto()
    """Address and length. The answer is the bytes, or None outside every buffer."""
    STORE = enum.auto()
    """Address and bytes. The answer is as for `LOAD`."""
    UNKNOWN = enum.auto()
    """The outputs that hold an X or a Z. The simulation ends."""
    DONE = enum.auto()
    """The call's result, and the cycles so far."""
