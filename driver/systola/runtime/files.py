"""Reads and writes users' files, with errors that name them."""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from systola.errors import InputError

PathLike = str | os.PathLike[str]

_LARGEST = 1 << 32
_CHUNK = 1 << 24


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"give the path of a file, not an object of type {type(path).__name__}")
    return Path(path)


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[io.BufferedReader]:
    try:
        with as_path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def whole(file: io.BufferedReader, limit: int, kind: str) -> bytes:
    """All of a file or a pipe, unless it is longer than `limit`."""
    chunks: list[bytes] = []
    size, total = os.fstat(file.fileno()).st_size, 0
    while max(size, total) <= limit:
        if not (chunk := file.read(max(size - total, _CHUNK))):
            return b"".join(chunks)
        chunks.append(chunk)
        total += len(chunk)
    raise InputError(f"{file.name} is larger than {limit >> 20:,} MiB, the limit for {kind}")


def read(path: PathLike, size: int = -1) -> bytes:
    with reading(path) as file:
        return whole(file, _LARGEST, "any file") if size < 0 else file.read(size)


def write(path: PathLike, content: bytes) -> None:
    """A failure leaves a file as it was. A pipe or a device is written in place."""
    target = as_path(path)
    try:
        if target.exists() and not target.is_file():
            target.write_bytes(content)
            return
        target = target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            partial = Path(folder, target.name)
            partial.write_bytes(content)
            partial.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
