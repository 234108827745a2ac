"""Saved programs taken apart and sealed again, by the format's description rather than by its code."""

import hashlib
import json
import struct


def opened(content):
    """The document and the blobs."""
    (length,) = struct.unpack_from("<Q", content, 12)
    return json.loads(content[20 : 20 + length]), content[20 + length : -32]


def checksummed(body):
    return body + hashlib.sha256(body).digest()


def sealed(document, blobs):
    """`document` may be text already."""
    text = document if isinstance(document, bytes) else json.dumps(document).encode()
    return checksummed(b"SYSTOLA\0" + struct.pack("<IQ", 1, len(text)) + text + bytes(blobs))
