"""Which Systola works a point out."""

import functools
import hashlib
import importlib.metadata
from pathlib import Path

import systola
import systola_cli
import systola_hw
import systola_sim

_SOURCE_SUFFIXES = (".py", ".cpp", ".h")


@functools.cache
def release() -> str:
    """The version and a digest of the sources, since an edit can change cycles as an upgrade does."""
    digest = hashlib.sha256()
    for package in (systola, systola_hw, systola_sim, systola_cli):
        for source in sorted(Path(package.__path__[0]).rglob("*")):
            if source.suffix in _SOURCE_SUFFIXES and source.stem.isidentifier():
                digest.update(source.read_bytes())
    return f"{importlib.metadata.version('systola')}+{digest.hexdigest()[:8]}"
