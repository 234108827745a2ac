import shutil

import pytest

from support.corpus import unavailable
from systola.errors import MissingToolError
from systola_sim.soc.toolchain import CrossCompiler


@pytest.fixture(scope="session")
def gcc():
    """The host's."""
    return shutil.which("gcc") or unavailable("needs gcc")


@pytest.fixture(scope="session")
def cross_compiler():
    try:
        return CrossCompiler.find()
    except MissingToolError as error:
        unavailable(str(error))
