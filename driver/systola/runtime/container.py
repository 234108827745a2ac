"""The file format of saved programs: a preamble, a JSON document, its blobs, and a SHA-256 of all three."""

import dataclasses
import hashlib
import json
import struct
from typing import Any

from systola.compiler.layers import HostStep
from systola.compiler.pipeline import Compiled, Segment, Stay, compile_graph, rewrite
from systola.errors import InputError
from systola.graph.model import Graph
from systola.graph.serialize import from_document, to_document
from systola.quant.arithmetic import Arithmetic
from systola.spec import commands
from systola.spec.config import Config, with_settings

MAGIC = b"SYSTOLA\0"
FORMAT_VERSION = 1
_PREAMBLE = struct.Struct("<8sIQ")
"""Magic, format version, and the document's length."""
_DIGEST_BYTES = hashlib.sha256().digest_size


def _outline(graph: Graph) -> str:
    return hashlib.sha256(repr(graph.nodes).encode()).hexdigest()


def dump(compiled: Compiled) -> bytes:
    graph, constants = to_document(compiled.graph)
    blobs = bytearray()

    def span(blob: bytes) -> list[int]:
        blobs.extend(blob)
        return [len(blobs) - len(blob), len(blobs)]

    document = {
        "graph": graph,
        "graph_constants": span(constants),
        "config": compiled.config.to_dict(),
        "arithmetic": compiled.arithmetic.name,
        **({"trace": span(compiled.trace)} if compiled.trace else {}),
        # What follows is a cache, which a release with other commands or passes works out again.
        "command_set": commands.VERSION,
        "rewritten": _outline(compiled.rewritten),
        "notices": compiled.notices,
        "steps": [dataclasses.asdict(step) for step in compiled.steps],
    }
    text = json.dumps(document, default=span).encode()
    content = _PREAMBLE.pack(MAGIC, FORMAT_VERSION, len(text)) + text + blobs
    return content + hashlib.sha256(content).digest()


def _step(saved: dict[str, Any], blobs: bytes) -> Segment | HostStep:
    if "reason" in saved:
        return HostStep(**saved)
    return Segment(
        commands=blobs[slice(*saved["commands"])],
        constants=blobs[slice(*saved["constants"])],
        inputs=dict(saved["inputs"]),
        outputs=dict(saved["outputs"]),
        working_sizes=tuple(saved["working_sizes"]),
        layers=tuple(saved["layers"]),
        marks=tuple(saved["marks"]),
        stays=tuple(Stay(*stay) for stay in saved.get("stays", ())),
    )


def load(content: bytes) -> Compiled:
    if not content.startswith(MAGIC):
        raise InputError("this is not a saved Systola program")
    body, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
    if len(body) < _PREAMBLE.size or hashlib.sha256(body).digest() != digest:
        raise InputError("the saved program is truncated or damaged: its checksum is wrong; compile it again")
    _, version, length = _PREAMBLE.unpack_from(body)
    if version > FORMAT_VERSION:
        raise InputError(
            f"the program has format {version}, and this release reads up to {FORMAT_VERSION}; upgrade it"
        )
    text, blobs = body[_PREAMBLE.size :][:length], body[_PREAMBLE.size + length :]
    try:
        document = json.loads(text)
        graph = from_document(document["graph"], blobs[slice(*document["graph_constants"])])
        config, arithmetic = (
            with_settings(Config(), document["config"]),
            Arithmetic.named(document["arithmetic"]),
        )
        rewritten, trace = rewrite(graph, config), blobs[slice(*document.get("trace", (0, 0)))]
        if document["command_set"] == commands.VERSION and document["rewritten"] == _outline(rewritten):
            steps = tuple(_step(saved, blobs) for saved in document["steps"])
            return Compiled(graph, rewritten, config, arithmetic, steps, tuple(document["notices"]), trace)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"the saved program is malformed: {error!r}") from None
    return dataclasses.replace(compile_graph(graph, config, arithmetic), trace=trace)
