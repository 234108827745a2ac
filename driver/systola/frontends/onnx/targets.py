"""Looks ahead from each tensor to the scale that its readers give it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

import onnx

from systola.errors import InputError
from systola.frontends.assembly.values import Format
from systola.frontends.onnx import computing, quantized
from systola.frontends.onnx.site import Site, Target

_SEEN_THROUGH = ("Identity", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
"""ONNX Runtime moves a QuantizeLinear up through these."""
_MOVING = (
    *_SEEN_THROUGH,
    *("Concat", "DepthToSpace", "Dropout", "Flatten", "Gather", "GlobalMaxPool", "Pad", "ReduceMax"),
    *("SpaceToDepth", "Split"),
)
"""These give the same codes whether they run before quantization or after it."""
_CLIPS = ("Clip", "Relu")

SiteOf = Callable[[onnx.NodeProto], Site]
"""Gives a node with those of its inputs that are already known."""


def _moves(site: Site, index: int) -> bool:
    kind = site.node.op_type
    nearest = kind in ("Resize", "Upsample") and site.attribute("mode", "nearest") == "nearest"
    return kind == "Concat" or (index == 0 and (nearest or kind in _MOVING))


def _wanted_by(site: Site, index: int, own: Target | None) -> Target | None:
    """`own` is the target of the node's outputs."""
    kind = site.node.op_type
    if kind == "QuantizeLinear" and index == 0:
        return Target(quantized.quantize_format(site))
    if own and kind in _CLIPS and index == 0:
        redundant = tuple(own.format.encode(computing.bounds(site))) == own.format.limits
        return Target(own.format, own.fused and redundant)
    return Target(own.format, own.fused and kind in _SEEN_THROUGH) if own and _moves(site, index) else None


def _agreed(wishes: Sequence[Target | None]) -> Target | None:
    if len({wish and wish.format for wish in wishes}) != 1 or wishes[0] is None:
        return None
    return wishes[0] if len(wishes) == 1 else Target(wishes[0].format, fused=False)


def find_targets(
    nodes: Sequence[onnx.NodeProto], outputs: Collection[str], site_of: SiteOf
) -> list[Target | None]:
    """For each node, the codes that all its outputs become, if there are such."""
    wishes: dict[str, list[Target | None]] = defaultdict(list, {name: [None] for name in outputs})
    targets = []
    for node in reversed(nodes):
        targets.append(own := _agreed([wish for name in node.output for wish in wishes[name]]))
        for index, name in enumerate(node.input if node.op_type not in ("Shape", "Size") else ()):
            wish = None
            with suppress(InputError):  # Converting the node reports it.
                wish = _wanted_by(site_of(node), index, own)
            wishes[name].append(wish)
    return targets[::-1]


def input_format(name: str, nodes: Sequence[onnx.NodeProto], site_of: SiteOf, unscaled: Format) -> Format:
    """An integer input has the scale with which it is first dequantized."""
    names = {name}
    for node in nodes:
        for index in (index for index, own in enumerate(node.input) if own in names):
            with suppress(InputError):
                if index in quantized.operands_of(node.op_type, len(node.input)):
                    found = site_of(node).format_at(index + 1, unscaled.dtype)
                    return found if found.dtype == unscaled.dtype else unscaled
                if _moves(site_of(node), index):
                    names.update(node.output)
    return unscaled
