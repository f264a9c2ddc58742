import functools
import sys

import pytest
from native.builds import build


@pytest.fixture(scope="session")
def built(pytestconfig):
    """Gives the folder of a configuration's programs. It is kept, so later runs compile only changes."""
    if sys.platform != "linux":
        pytest.skip("the emulators and sanitizers are set up for Linux")
    return functools.cache(lambda name: build(name, pytestconfig.rootpath / "build/drivers" / name))
