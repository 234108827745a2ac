"""Public models and inputs, which live outside the repository."""

import os
from pathlib import Path

import pytest


def unavailable(reason):
    """Skips the test, except in CI, where a skip would hide that nothing was checked."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def corpus_path(relative):
    folder = os.environ.get("SYSTOLA_CORPUS")
    if not folder:
        unavailable(f"needs {relative}; set SYSTOLA_CORPUS to the folder of public models")
    path = Path(folder) / relative
    if not path.exists():
        pytest.fail(f"SYSTOLA_CORPUS is set, but {path} does not exist")
    return path
