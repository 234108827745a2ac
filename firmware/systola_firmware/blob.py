"""Writes the model blob that library/systola_model.c reads. Users keep these in flash, so it is fixed."""

import struct
import zlib

import numpy as np

from systola.compiler.memory import aligned
from systola.errors import InputError
from systola.golden import run_graph
from systola.graph.model import Graph, Node, Quantization, Tensor
from systola.graph.operators import Quantize
from systola.quant.arithmetic import Arithmetic
from systola.spec import commands
from systola.spec.commands import Region
from systola.spec.config import hardware
from systola_firmware.edges import Edge, Embedded

MAGIC = b"SYSM"
FORMAT = 1
TYPES = ("int8", "uint8", "int16", "int32", "int64", "float16", "float32")
"""In the order of `systola_type`."""
MAX_RANK = 8

_PREFIX = struct.Struct("<4s3I")
_HEADER = struct.Struct("<11I")
_RECORD = struct.Struct(f"<4Ifi2I{MAX_RANK}I")
_SIZED = (Region.COMMANDS, Region.CONSTANTS, Region.SCRATCH, Region.INPUT, Region.OUTPUT)
_CODES_OF_TIES = ([2, 3], [1, 3], [2, 2])
"""Of 0.5 and 1.5 with the scale 1 and the zero point 1, in the order of `systola_rounding`."""


def _rounding(arithmetic: Arithmetic) -> int:
    """Asks the golden model, which alone says how an arithmetic quantizes."""
    real = Tensor("real", (2,), np.dtype(np.float32))
    coded = Tensor("coded", (2,), np.dtype(np.uint8), Quantization((1.0,), (1,)))
    node = Node("quantize", Quantize(), (real.name,), (coded.name,))
    graph = Graph({real.name: real, coded.name: coded}, (node,), node.inputs, node.outputs)
    codes = run_graph(graph, {real.name: np.array([0.5, 1.5], np.float32)}, arithmetic)[coded.name]
    return _CODES_OF_TIES.index(codes.tolist())


def quantization(edge: Edge) -> tuple[float, int]:
    """The scale and the zero point, both 0 unless one pair covers the tensor."""
    stored = edge.stored
    per_tensor = stored.quantization is not None and len(stored.quantization.scales) == 1
    return (stored.scale, stored.zero_point) if per_tensor else (0.0, 0)


def _record(edge: Edge, name: int, rounding: int) -> bytes:
    shape = edge.tensor.shape
    return _RECORD.pack(
        *(name, TYPES.index(edge.stored.dtype.name), edge.is_float, rounding, *quantization(edge)),
        *(edge.offset, len(shape), *shape, *[1] * (MAX_RANK - len(shape))),
    )


def _padded(content: bytes, start: int = 0) -> bytes:
    return content + bytes(aligned(start + len(content)) - start - len(content))


def pack(model: Embedded) -> bytes:
    edges, config = model.inputs + model.outputs, list(hardware(model.compiled.config).values())
    rounding = _rounding(model.compiled.arithmetic)
    names_start = _PREFIX.size + _HEADER.size + 4 * len(config) + _RECORD.size * len(edges)
    records, names = b"", b""
    for edge in edges:
        records += _record(edge, names_start + len(names), rounding)
        names += edge.tensor.name.encode(errors="replace").replace(b"\0", b"?") + b"\0"
    names = _padded(names, names_start)
    program, constants = _padded(model.segment.commands), _padded(model.segment.constants)
    commands_start = names_start + len(names)
    size = commands_start + len(program) + len(constants)
    if (largest := max(size, *model.sizes.values())) >= 1 << 32:
        raise InputError(
            f"the model needs {largest:,} bytes in one piece, but the NPU's addresses have 32 bits"
        )
    header = _HEADER.pack(
        *(commands.VERSION, len(config), len(model.inputs), len(model.outputs)),
        *(commands_start, commands_start + len(program)),
        *(model.sizes[region] for region in _SIZED),
    )
    body = b"".join([header, struct.pack(f"<{len(config)}I", *config), records, names, program, constants])
    return _PREFIX.pack(MAGIC, FORMAT, size, zlib.crc32(body)) + body
